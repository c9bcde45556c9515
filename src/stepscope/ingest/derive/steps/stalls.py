"""Finds the steps that were far slower than those before and after them, and builds the table `stalls`."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stepscope.contract.criteria import FEWEST_NEIGHBOURS, NEIGHBOURS, StallRule, longest_usual
from stepscope.contract.warnings import STALLS_LEFT_OUT
from stepscope.ingest.derive.attribution.host_events import AttributedEvents
from stepscope.ingest.derive.steps.stall_causes import StallCauses
from stepscope.ingest.derive.steps.table import TimedSteps
from stepscope.ingest.folded_log import FoldedStall
from stepscope.ingest.recording import Recording, Samples, Site
from stepscope.store.arrays import Array
from stepscope.store.columns import Columns
from stepscope.store.schema import OWNER, STEP_KINDS, TABLES

_STRIDE = 8  # This many steps share their neighbours.
_STRETCHES_A_SIDE = 3  # The quickest counts, so that a burst of slow steps is not its own measure.
# Steps with a prompt are not judged, since their time depends on its length.
_KINDS_THAT_REPEAT = [STEP_KINDS.index(kind) for kind in ("train", "decode", "inference", "eval")]
_OTHER = STEP_KINDS.index("other")  # Beside steps that run a model, these are only what is left over.
MOST_STALLS = 1_000

StallRow = dict[str, Any]  # Columns that are left out are null.


def stall_columns(recording: Recording, steps: TimedSteps, samples: Samples, host: AttributedEvents | None) -> Columns:
    """Build the table. Without `host`, only the flight recorder's rings can name the operators of a stall."""
    rows = stall_rows(recording, steps, samples, host, MOST_STALLS)
    return {column.name: [row.get(column.name) for row in rows] for column in TABLES["stalls"].columns[len(OWNER) :]}


def stall_rows(
    recording: Recording, steps: TimedSteps, samples: Samples, host: AttributedEvents | None, most: int | None
) -> list[StallRow]:
    """Describe the longest stalls, in order."""
    watch, intervals = recording.watch, steps.timeline.steps
    rule = watch.stall_rule if watch else StallRule()
    is_ordinary = (steps.steady | steps.after_change) & ~intervals.cut_short
    found: dict[int, Array] = {}
    for kind in _KINDS_THAT_REPEAT if (steps.kind != _OTHER).any() else [_OTHER]:
        found.update(_stalled(steps, np.flatnonzero(is_ordinary & (steps.kind == kind)), rule))
    stalls = list(found)
    is_ordinary[stalls] = False
    unended = [each for each in watch.rings if each.is_ongoing] if watch else []
    if watch and (excerpt := watch.excerpt):
        stalls = [row for row in stalls if excerpt.start_ns <= intervals.start[row] < excerpt.end_ns]
        unended = [each for each in unended if excerpt.start_ns <= each.start_ns < excerpt.end_ns]
    rows: list[StallRow] = []
    left_out = 0
    if watch and (folded := watch.folded) and not watch.excerpt:
        stalls = [row for row in stalls if not folded.start_ns <= intervals.start[row] < folded.next.start_ns]
        rows, left_out = [_unfolded(recording, each) for each in folded.stalls], folded.stalls_left_out
    count = len(stalls) + len(rows)
    causes = StallCauses(recording, steps, is_ordinary, samples, host) if stalls or unended else None
    if causes:
        rows += (causes.of_step(row, found[row]) for row in sorted(stalls, key=lambda row: -steps.duration[row])[:most])
    rows = sorted(sorted(rows, key=lambda row: -row["duration_ns"])[:most], key=lambda row: row["step"])
    recording.warn(STALLS_LEFT_OUT, left_out + count - len(rows), f"Only the {len(rows):,} longest stalls are listed.")
    return rows + [causes.of_unended_step(each) for each in unended[-1:] if causes]


def _unfolded(recording: Recording, stall: FoldedStall) -> StallRow:
    stack = -1
    for frame in stall.frames:
        stack = recording.stacks[stack, recording.sites[Site(*frame)]]
    return {**stall.cells, "stack": stack if stack >= 0 else None, "worker_stack": None}


def _stalled(steps: TimedSteps, rows: Array, rule: StallRule) -> Iterator[tuple[int, Array]]:
    """Yield each stall among these steps of one kind, with the ordinary steps near it.

    A job that turns slower for good has not stalled, so both sides must be quicker. Steps that vary can hide a
    stall, which then still stands out in its phase if that phase alone has the extra time.
    """
    if len(rows) <= FEWEST_NEIGHBOURS:
        return
    own, size = steps.duration[rows], min(NEIGHBOURS, len(rows))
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
    if (is_slow & ~is_stall).any():
        for in_phase in steps.parts[rows].T:
            lower, median, upper = quartiles(in_phase)
            is_stall |= is_slow & exceeds(in_phase, np.maximum(median + extra, longest_usual(lower, upper)))
    ordinary = rows[~is_stall]
    for row in rows[is_stall].tolist():
        at = int(np.searchsorted(ordinary, row))
        yield row, ordinary[max(at - NEIGHBOURS // 2, 0) : at + NEIGHBOURS // 2]
