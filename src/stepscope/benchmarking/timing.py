"""Warm-up, and timed calls in alternating rounds."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import repeat
from statistics import fmean, median
from time import perf_counter_ns
from typing import Any, NamedTuple

from stepscope.benchmarking.variants import Variant, tensors

_ROUNDS = 20
_FEWEST_ROUNDS = 10
# A sample lasts this many times as long as reading the clock and synchronising do.
_TIMES_THE_OVERHEAD = 100
# A shorter call notices caches that the variant before it has emptied.
_SHORT_CALL_NS = 10_000_000


class CallTime(NamedTuple):
    """Nanoseconds for one call."""

    forward: float
    backward: float

    @property
    def total(self) -> float:
        return self.forward + self.backward


class VariantTimer:
    def __init__(self, variant: Variant, synchronize: Callable[[], None]) -> None:
        self.variant = variant
        self.calls_per_sample = 1
        self.rounds: list[list[CallTime]] = []
        self.typical_ns = 0.0
        self._synchronize = synchronize

    def warm_up(self, calls: int, duration_ns: float) -> None:
        """The duration comes after the calls, since compiling could use all of it."""
        with self.variant.blamed():
            samples = [self._sample() for _ in range(calls)]
            deadline = perf_counter_ns() + duration_ns
            while not samples or perf_counter_ns() < deadline:
                samples.append(self._sample())
        overhead = statistics.median(self._overhead_ns() for _ in range(21))
        forward = max(statistics.median(sample.forward for sample in samples) - overhead, overhead / 4, 1)
        self.calls_per_sample = max(math.ceil(overhead * _TIMES_THE_OVERHEAD / forward), 1)
        self.typical_ns = statistics.median(sample.total for sample in samples)

    def take_turn(self, samples: int, duration_ns: float) -> None:
        """At least this many samples, for at least this long."""
        with self.variant.blamed():
            deadline = perf_counter_ns() + duration_ns
            if self.typical_ns < _SHORT_CALL_NS:
                self._sample()
            taken: list[CallTime] = []
            while len(taken) < samples or perf_counter_ns() < deadline:
                taken.append(self._sample())
        self.rounds.append(taken)

    def _sample(self) -> CallTime:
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
            return CallTime(forward, 0)
        _, backward = variant.backward.prepare(list(tensors(output).values()))
        synchronize()
        start = perf_counter_ns()
        _gradients = backward()  # held, because freeing them is not part of backward
        synchronize()
        return CallTime(forward, perf_counter_ns() - start)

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
        # In pairs, so that each variant goes first as often as last.
        if not repeats and number >= _FEWEST_ROUNDS and number % 2 == 0 and perf_counter_ns() > deadline:
            return
        for timer in reversed(timers) if number % 2 else timers:
            seed(number)
            if repeats:
                timer.take_turn(len(range(number, repeats, rounds)), 0)
            else:
                timer.take_turn(1, duration_ns / rounds)


# MERGED Medians, intervals and ratios.
#
# MERGED Neighbouring samples share the machine's mood, and an interval that took them for independent would be far too
# MERGED narrow. So the unit of evidence is a round's median.

Rounds = Sequence[Sequence[float]]

_FEWEST_FOR_P95 = 20


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Holds the true median at least 95% of the time, whatever the distribution. That takes six values."""
    count, ordered = len(values), sorted(values)
    dropped, ways = -1, 0
    while (ways := ways + math.comb(count, dropped + 1)) / 2**count <= 0.025:
        dropped += 1
    return (ordered[dropped], ordered[-1 - dropped]) if dropped >= 0 else None


def time_figures(rounds: Rounds, items: float | None) -> dict[str, Any]:
    medians = [median(samples) for samples in rounds]
    ordered = sorted(sample for samples in rounds for sample in samples)
    middle, interval = median(medians), median_interval(medians)
    return {
        "median_ns": round(middle),
        "low_ns": interval and round(interval[0]),
        "high_ns": interval and round(interval[1]),
        "mean_ns": round(fmean(ordered)),
        "p95_ns": round(ordered[math.ceil(len(ordered) * 95 / 100) - 1]) if len(ordered) >= _FEWEST_FOR_P95 else None,
        "items_per_second": items * 1e9 / middle if items and middle else None,
        "samples": len(ordered),
    }


def ratio_figures(rounds: Rounds, baseline: Rounds | None) -> dict[str, Any]:
    """Each round is compared with the baseline's same round, which cancels drift."""
    pairs = zip(map(median, rounds), map(median, baseline or ()), strict=False)
    ratios = [own / other for own, other in pairs if other]
    interval = median_interval(ratios)
    return {
        "ratio": median(ratios) if ratios else None,
        "ratio_low": interval and interval[0],
        "ratio_high": interval and interval[1],
        "within_noise": interval and interval[0] <= 1 <= interval[1],
    }
