"""Which steps stalled, judged by those before and after them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stepscope.contract.criteria import FEWEST_NEIGHBOURS, NEIGHBOURS, StallRule, longest_usual
from stepscope.store.arrays import Array

_STRIDE = 8  # steps that share their neighbours
_STRETCHES_A_SIDE = 3  # the quickest counts, so that a burst of slow steps is not its own measure


class Stalled(NamedTuple):
    row: int
    usual: Array  # rows of the ordinary steps near it


def stalled(rows: Array, durations: Array, phases: Sequence[Array], rule: StallRule) -> Iterator[Stalled]:
    """Of the steps of one kind. A job that turns slower for good has not stalled, so both sides must be quicker.

    Steps that vary can hide a stall, which then still stands out in its phase if that phase alone has the extra time.
    """
    if len(rows) <= FEWEST_NEIGHBOURS:
        return
    own, size = durations[rows], min(NEIGHBOURS, len(rows))
    blocks = np.arange(0, len(rows), _STRIDE)
    further = np.arange(_STRETCHES_A_SIDE)[:, None] * size
    firsts = np.stack([blocks - size - further, blocks + _STRIDE + further]).clip(0, len(rows) - size)
    starts, which = np.unique(firsts, return_inverse=True)

    def quartiles(lengths: Array) -> Array:
        return np.quantile(sliding_window_view(lengths, size)[starts], (0.25, 0.5, 0.75), axis=-1, method="lower")

    def exceeds(lengths: Array, limits: Array) -> Array:
        longest = limits[which.reshape(firsts.shape)].min(axis=1).max(axis=0)
        is_longer: Array = lengths > longest.repeat(_STRIDE)[: len(rows)]
        return is_longer

    lower, median, upper = quartiles(own)
    extra = np.vectorize(rule.least_extra, otypes=[float])(median)
    is_slow = exceeds(own, median + extra)
    is_stall = exceeds(own, np.maximum(median + extra, longest_usual(lower, upper)))
    for phase in phases if (is_slow & ~is_stall).any() else ():
        lower, median, upper = quartiles(phase[rows])
        is_stall |= is_slow & exceeds(phase[rows], np.maximum(median + extra, longest_usual(lower, upper)))
    ordinary = rows[~is_stall]
    for row in rows[is_stall].tolist():
        at = int(np.searchsorted(ordinary, row))
        yield Stalled(row, ordinary[max(at - NEIGHBOURS // 2, 0) : at + NEIGHBOURS // 2])
