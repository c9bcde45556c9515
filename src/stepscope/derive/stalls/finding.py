"""Which steps stalled, judged by those before and after them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stepscope.stalling import FEWEST_NEIGHBOURS, NEIGHBOURS, StallRule
from stepscope.store.recording import Array

_STRIDE = 8  # steps that share their neighbours


class Stalled(NamedTuple):
    row: int
    usual: Array  # rows of the ordinary steps near it


def stalled(rows: Array, durations: Array, rule: StallRule) -> Iterator[Stalled]:
    """Of the steps of one kind. A job that turns slower for good has not stalled, so both sides must be quicker."""
    if len(rows) <= FEWEST_NEIGHBOURS:
        return
    own, size = durations[rows], min(NEIGHBOURS, len(rows))
    blocks = np.arange(0, len(rows), _STRIDE)
    firsts = np.stack([blocks - size, blocks + _STRIDE]).clip(0, len(rows) - size)
    quartiles = np.quantile(sliding_window_view(own, size)[firsts], (0.25, 0.5, 0.75), axis=-1, method="lower")
    longest = np.vectorize(rule.longest_ordinary, otypes=[float])(*quartiles).max(axis=0)
    is_stall = own > longest.repeat(_STRIDE)[: len(rows)]
    for at in np.flatnonzero(is_stall).tolist():
        near = slice(max(at - NEIGHBOURS // 2, 0), at + NEIGHBOURS // 2 + 1)
        if len(usual := rows[near][~is_stall[near]]):
            yield Stalled(int(rows[at]), usual)
