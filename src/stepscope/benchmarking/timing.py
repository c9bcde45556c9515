"""Times calls in alternating rounds, and sums them up.

Neighbouring samples share the machine's state, and an interval that took them for independent would be far too narrow.
So medians, intervals and ratios are all of the rounds' medians.
"""

import math
from collections.abc import Callable, Sequence
from itertools import repeat
from statistics import fmean, median
from time import perf_counter_ns
from typing import Annotated, Literal, NamedTuple, TypedDict

from stepscope.analyses.timings import median_interval, paired_ratio
from stepscope.benchmarking.variants import Variant

_ROUNDS = 20
_FEWEST_ROUNDS = 10
# A sample lasts this many times as long as reading the clock and synchronising do.
_TIMES_THE_OVERHEAD = 100
# A shorter call notices caches that the variant before it has emptied.
_SHORT_CALL_NS = 10_000_000
_FEWEST_FOR_P95 = 20

Direction = Literal["forward", "backward", "total"]
Rounds = Sequence[Sequence[float]]


class TimeFigures(TypedDict):
    """The time of one call."""

    median_ns: Annotated[int, "The median of the rounds' medians"]
    low_ns: Annotated[int | None, "The low end of its 95% interval, from 6 samples on"]
    high_ns: Annotated[int | None, "The high end of that interval"]
    mean_ns: Annotated[int, "The mean of all samples"]
    p95_ns: Annotated[int | None, "Their 95th percentile, from 20 samples on"]
    items_per_second: Annotated[float | None, "The throughput at the median"]
    samples: Annotated[int, "The number of samples"]


class RatioFigures(TypedDict):
    """A variant's time against the first variant's."""

    ratio: Annotated[float | None, "Its time over the first variant's, so that less is faster"]
    ratio_low: Annotated[float | None, "The low end of that ratio's 95% interval"]
    ratio_high: Annotated[float | None, "The high end of that interval"]
    within_noise: Annotated[bool | None, "Whether that interval includes 1"]


class _Sample(NamedTuple):
    """The nanoseconds of one call."""

    forward: float
    backward: float

    @property
    def total(self) -> float:
        return self.forward + self.backward


class VariantTimer:
    """Takes one variant's samples, a round at a time."""

    def __init__(self, variant: Variant, synchronize: Callable[[], None]) -> None:
        self.variant = variant
        self.calls_per_sample = 1
        self.rounds: list[list[_Sample]] = []
        self.typical_ns = 0.0
        self._synchronize = synchronize

    def warm_up(self, calls: int, duration_ns: float) -> None:
        """Make these calls, and then more for this long. Compiling could otherwise use up all of the time."""
        with self.variant.blamed():
            samples = [self._sample() for _ in range(calls)]
            deadline = perf_counter_ns() + duration_ns
            while not samples or perf_counter_ns() < deadline:
                samples.append(self._sample())
        overhead = median(self._overhead_ns() for _ in range(21))
        forward = max(median(sample.forward for sample in samples) - overhead, overhead / 4, 1)
        self.calls_per_sample = max(math.ceil(overhead * _TIMES_THE_OVERHEAD / forward), 1)
        self.typical_ns = median(sample.total for sample in samples)

    def take_turn(self, samples: int, duration_ns: float) -> None:
        """Add a round of at least this many samples, which lasts at least this long."""
        with self.variant.blamed():
            deadline = perf_counter_ns() + duration_ns
            if self.typical_ns < _SHORT_CALL_NS:
                self._sample()
            taken: list[_Sample] = []
            while len(taken) < samples or perf_counter_ns() < deadline:
                taken.append(self._sample())
        self.rounds.append(taken)

    def times(self, direction: Direction) -> Rounds | None:
        if direction != "forward" and not self.variant.runs_backward:
            return None
        return [[getattr(sample, direction) for sample in samples] for samples in self.rounds]

    def _sample(self) -> _Sample:
        variant, synchronize = self.variant, self._synchronize
        function, args, kwargs = variant.function, variant.args, variant.kwargs
        all_but_the_last = repeat(None, self.calls_per_sample - 1)
        synchronize()
        start = perf_counter_ns()
        for _ in all_but_the_last:
            function(*args, **kwargs)
        output = function(*args, **kwargs)
        synchronize()
        forward = (perf_counter_ns() - start) / self.calls_per_sample
        if not variant.runs_backward:
            return _Sample(forward, 0)
        backward = variant.prepare_backward(output)
        synchronize()
        start = perf_counter_ns()
        # The gradients are held, because freeing them is not part of backward.
        _gradients = backward()
        synchronize()
        return _Sample(forward, perf_counter_ns() - start)

    def _overhead_ns(self) -> int:
        start = perf_counter_ns()
        self._synchronize()
        return perf_counter_ns() - start


def time_in_rounds(
    timers: Sequence[VariantTimer], seed: Callable[[int], None], duration_ns: float, repeats: int | None
) -> None:
    """Each variant gets `repeats` samples, or else about `duration_ns`."""
    rounds = min(repeats or _ROUNDS, _ROUNDS)
    deadline = perf_counter_ns() + duration_ns * len(timers)
    for number in range(rounds):
        # Rounds come in pairs, so that each variant goes first as often as last.
        if not repeats and number >= _FEWEST_ROUNDS and number % 2 == 0 and perf_counter_ns() > deadline:
            return
        for timer in reversed(timers) if number % 2 else timers:
            seed(number)
            if repeats:
                timer.take_turn(len(range(number, repeats, rounds)), 0)
            else:
                timer.take_turn(1, duration_ns / rounds)


def time_figures(rounds: Rounds, items: float | None) -> TimeFigures:
    medians = list(map(median, rounds))
    ordered = sorted(sample for samples in rounds for sample in samples)
    middle, interval = median(medians), median_interval(medians)
    return {
        "median_ns": round(middle),
        "low_ns": round(interval[0]) if interval else None,
        "high_ns": round(interval[1]) if interval else None,
        "mean_ns": round(fmean(ordered)),
        "p95_ns": round(ordered[math.ceil(len(ordered) * 95 / 100) - 1]) if len(ordered) >= _FEWEST_FOR_P95 else None,
        "items_per_second": items * 1e9 / middle if items and middle else None,
        "samples": len(ordered),
    }


def ratio_figures(rounds: Rounds, baseline: Rounds | None) -> RatioFigures:
    ratio = paired_ratio(list(map(median, baseline)), list(map(median, rounds))) if baseline else None
    if ratio is None:
        return {"ratio": None, "ratio_low": None, "ratio_high": None, "within_noise": None}
    within_noise = None if ratio.verdict == "unknown" else ratio.verdict == "no_change"
    return {"ratio": ratio.estimate, "ratio_low": ratio.low, "ratio_high": ratio.high, "within_noise": within_noise}
