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
        spread = upper_quartile + _SPREADS * (upper_quartile - lower_quartile)
        return max(self.factor * median, median + self.ms * 1e6, spread)
