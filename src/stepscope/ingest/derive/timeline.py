"""Cuts the stepping thread's time into stretches that each have one phase and one step.

Phases come from the calls that the watch saw, or that a trace shows.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stepscope.contract.layout import Call
from stepscope.contract.warnings import FORWARD_INFERRED
from stepscope.ingest.derive.nesting import nest
from stepscope.ingest.recording import Calls, Recording, Spans, concatenated
from stepscope.store.arrays import Array, column_of, distinct, pick
from stepscope.store.intervals import Intervals, containing
from stepscope.store.schema import PHASES, UNCOUNTED_PHASES

PHASE_NAMES = (*PHASES, *UNCOUNTED_PHASES)
INPUT, FORWARD, BACKWARD, OPTIMIZER, OTHER, PROFILER, PAUSED, FOLDED = range(len(PHASE_NAMES))
_PHASE_OF = {
    Call.FETCH: INPUT,
    Call.LOADER: INPUT,
    Call.FORWARD: FORWARD,
    Call.BACKWARD: BACKWARD,
    Call.OPTIMIZER: OPTIMIZER,
    Call.ZERO_GRAD: OPTIMIZER,
    Call.STEP: OTHER,
    Call.PAUSE: PROFILER,
}


@dataclass
class StepIntervals(Intervals):
    """A process's steps, in order of time."""

    number: Array = column_of(np.int64)
    samples: Array = column_of(np.int64)
    cut_short: Array = column_of(np.bool_, none=False)  # not seen from start to end
    kind: Array = column_of(np.int64)  # a position in STEP_KINDS, or -1 if its phases are to decide

    @classmethod
    def numbered(cls, start: Array, end: Array, **known: Array | int) -> Self:
        """By default steps are numbered from 0 and whole, and their samples and kinds are unknown."""
        return cls.of(start, end, **{"number": np.arange(len(start)), **known})


class StepTimeline:
    """For each of `stretches`, `phase` has its phase and `step_row` its row of `steps`."""

    def __init__(self, phases: Spans, steps: StepIntervals, start_ns: int, end_ns: int, pauses: Intervals) -> None:
        track = nest(phases).innermost()
        cuts = distinct(
            np.concatenate([track.time, steps.start, steps.end, pauses.start, pauses.end, [start_ns, end_ns]])
        )
        self.steps = steps
        self.stretches = Intervals(cuts[:-1], cuts[1:])
        innermost = track.at(np.zeros(len(self.stretches), np.int32), self.stretches.start)
        self.phase = pick(phases.code, innermost, OTHER).astype(np.int8)
        self.phase[containing(pauses, self.stretches.start) >= 0] = PAUSED
        self.step_row = containing(steps, self.stretches.start)
        self.is_unfinished = np.zeros(len(steps), bool)  # the steps whose kernels the trace ended before
        self.device_clock: Array | None = None  # for a trace that is timed on the device; see device/clock.py

    def at(self, times: Array) -> tuple[Array, Array]:
        """Return the row of `steps` and the phase at each time."""
        stretch = containing(self.stretches, times)
        return pick(self.step_row, stretch), pick(self.phase, stretch, OTHER)

    @property
    def uncounted(self) -> Intervals:
        """The stretches that count towards no step's time, because the profiler or a pause took them."""
        return self.stretches.take(self.phase >= PROFILER)

    def split_steps(self, lengths: Array | None = None) -> Array:
        """Sum the stretches' lengths, or other amounts, into a row per step and a column per counted phase."""
        if lengths is None:
            lengths = self.stretches.end - self.stretches.start
        parts = np.zeros((len(self.steps) + 1, len(PHASE_NAMES)), np.int64)
        np.add.at(parts, (self.step_row, self.phase), lengths)
        return parts[:-1, : len(PHASES)]


def phases_of(recording: Recording, calls: Calls, steps: StepIntervals) -> Spans:
    """Give each call its phase. Some gaps between a run's calls are forward too, as not all of it is in modules."""
    phases = np.array([_PHASE_OF[call] for call in Call])[calls.call]
    work = calls.take(np.flatnonzero(~np.isin(calls.call, (Call.ZERO_GRAD, Call.PAUSE))))
    if not (work and recording.watch):  # A trace's calls hold all of its operators, in modules or not.
        return phase_spans((calls, phases))
    work.reorder(np.argsort(work.start, kind="stable"))
    step = containing(steps, work.start)
    before, after = work.call[:-1], work.call[1:]
    opens_closure = (before == Call.OPTIMIZER) & (work.start[1:] < work.end[:-1]) & (after != Call.FETCH)
    gaps = Intervals(np.where(opens_closure, work.start[:-1], work.end[:-1]), work.start[1:])
    has_no_module = (after == Call.BACKWARD) & ~np.isin(step[1:], step[work.call == Call.FORWARD])
    recording.warn(
        FORWARD_INFERRED,
        int(np.count_nonzero(has_no_module & (step[1:] >= 0))),
        "In steps that call no nn.Module, forward is all the time before backward, hand-written updates included.",
    )
    is_forward = opens_closure | has_no_module | _within_a_forward_pass(work, step)
    return phase_spans((calls, phases), (gaps.take(is_forward & (gaps.end > gaps.start)), FORWARD))


def phase_spans(*parts: tuple[Intervals, Array | int]) -> Spans:
    """Gather groups of intervals, each with its phase. They may nest, and then the innermost counts."""
    return concatenated([Spans.of(each.start, each.end, thread=0, code=phase) for each, phase in parts])


def _within_a_forward_pass(work: Calls, step: Array) -> Array:
    """Mark the gaps that lie between modules that lead to backward, or hold the loss after the last of them.

    A gap before the first module runs again is not marked. It is the rest of a loop, such as an environment's step.
    """
    is_module = work.call == Call.FORWARD
    continues = np.append(False, is_module[:-1] & (step[1:] == step[:-1]))
    continues &= is_module | (work.call == Call.BACKWARD)
    firsts = np.flatnonzero(~continues)
    run = np.cumsum(~continues) - 1
    ends_in_backward = work.call[np.append(firsts[1:], len(work)) - 1] == Call.BACKWARD
    within: Array = continues & ends_in_backward[run] & (work.key != work.key[firsts][run])
    return within[1:]
