"""Tells memory that keeps growing from warm-up and noise. The job and the readers both use this one rule."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from operator import sub
from statistics import median
from typing import NamedTuple

MEASURES = ("heap", "resident", "device")  # The log has them in this order.
FEWEST_READINGS = 9
# Less than this, over all the readings, is never growth. The system counts resident memory coarsely.
LEAST_RISE = {"device": 16 << 10, "heap": 16 << 10, "resident": 16 << 20}
# Growth that nothing explains is ignored until it reaches this. Libraries' caches fill slowly too.
LARGE_RISE = 32 << 20

_RISE_OVER_NOISE = 12
_START_UP_READINGS = 2  # The first readings may be high for other reasons.

Reading = tuple[int, int]  # A step and a size.


class Growth(NamedTuple):
    bytes_per_step: float
    steps: int

    @property
    def rise(self) -> float:
        return self.bytes_per_step * self.steps


def undisturbed(readings: Iterable[tuple[int, int, bool]]) -> list[Reading]:
    """Cut out the steps, and the change of size, that lead up to each reading marked as following a window."""
    kept: list[Reading] = []
    step_offset = size_offset = 0
    for step, size, follows_window in readings:
        if kept and follows_window:
            step_offset, size_offset = step - kept[-1][0], size - kept[-1][1]
        elif not kept or step - step_offset > kept[-1][0]:
            kept.append((step - step_offset, size - size_offset))
    return kept


def growth(readings: Sequence[Reading], least_rise: int) -> Growth | None:
    """Measure the longest tail of the readings that rises all along. The last readings must be the highest."""
    sizes = [size for _, size in readings]
    if len(sizes) < FEWEST_READINGS or max(sizes[-FEWEST_READINGS // 2 :]) < max(sizes[_START_UP_READINGS:]):
        return None
    length = len(readings)
    while length >= FEWEST_READINGS:
        found = _steady_rise(readings[-length:])
        if found and found.rise >= least_rise and not _repeats(sizes, length, found.rise):
            return found
        length = length * 3 // 4
    return None


def _repeats(sizes: list[int], length: int, rise: float) -> bool:
    """Whether memory has risen like this before and fallen back, as a list of an epoch's results does."""
    tail, before = sizes[-length:], sizes[_START_UP_READINGS:-length]
    deepest_fall = max(map(sub, accumulate(tail, max), tail))
    return deepest_fall > rise / 3 or max(before, default=tail[0]) > max(tail) - rise / 2


def _steady_rise(readings: Sequence[Reading]) -> Growth | None:
    def slope(earlier: Reading, later: Reading) -> float:
        return (later[1] - earlier[1]) / (later[0] - earlier[0])

    found = Growth(median(map(slope, readings, readings[len(readings) // 2 :])), readings[-1][0] - readings[0][0])
    offsets = [size - found.bytes_per_step * step for step, size in readings]
    middle = median(offsets)
    if found.rise <= _RISE_OVER_NOISE * median(abs(offset - middle) for offset in offsets):
        return None
    parts = 4 if len(readings) <= 32 else 8
    marks = [readings[(len(readings) - 1) * part // parts] for part in range(parts + 1)]
    return found if all(slope(*part) >= found.bytes_per_step / 4 for part in pairwise(marks)) else None
