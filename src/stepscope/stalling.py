"""The one rule for a step that is far slower than usual: the job saves by it, and readers list by it."""

from typing import NamedTuple

NEIGHBOURS = 32  # steps that say what is usual
FEWEST_NEIGHBOURS = 4
_SPREADS = 6  # beyond the upper quartile, so that steps which always vary are not stalls


class StallRule(NamedTuple):
    factor: float = 2.0
    ms: float = 50.0  # the least by which it is longer

    def longest_ordinary(self, lower_quartile: float, median: float, upper_quartile: float) -> float:
        """In nanoseconds, as the arguments are."""
        return max(median + self.least_extra(median), longest_usual(lower_quartile, upper_quartile))

    def least_extra(self, median: float) -> float:
        """By how much a step must be longer than the median to pass both options."""
        return max((self.factor - 1) * median, self.ms * 1e6)


def longest_usual(lower_quartile: float, upper_quartile: float) -> float:
    """The longest that the usual variation of a step, or of one of its phases, explains."""
    return upper_quartile + _SPREADS * (upper_quartile - lower_quartile)
