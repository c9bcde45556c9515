"""Cuts the stepping thread's time into stretches that each have one phase and one step."""

from dataclasses import dataclass, field

import numpy as np

from stepscope.ingest.derive.nesting import nest
from stepscope.ingest.recording import Spans
from stepscope.store.arrays import Array, distinct, pick
from stepscope.store.intervals import Intervals, containing
from stepscope.store.schema import PHASES, UNCOUNTED_PHASES

PHASE_NAMES = (*PHASES, *UNCOUNTED_PHASES)
INPUT, FORWARD, BACKWARD, OPTIMIZER, OTHER, PROFILER, PAUSED = range(len(PHASE_NAMES))


@dataclass
class Steps(Intervals):
    number: Array = field(default_factory=lambda: np.empty(0, np.int64))
    samples: Array = field(default_factory=lambda: np.empty(0, np.int64))
    cut_short: Array = field(default_factory=lambda: np.empty(0, bool))  # not seen from start to end
    kind: Array = field(default_factory=lambda: np.empty(0, np.int64))  # into STEP_KINDS; -1 leaves it to the phases


def phase_spans(*parts: tuple[Intervals, Array | int]) -> Spans:
    """Gather intervals, each group with its phase. They may nest; the innermost counts."""
    code = np.concatenate([np.broadcast_to(phase, len(intervals)) for intervals, phase in parts])
    return Spans(
        start=np.concatenate([intervals.start for intervals, _ in parts]),
        end=np.concatenate([intervals.end for intervals, _ in parts]),
        thread=np.zeros(len(code), np.int32),
        code=code.astype(np.int32),
    )


class Timeline:
    def __init__(self, phases: Spans, steps: Steps, start_ns: int, end_ns: int, pauses: Intervals) -> None:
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
        self.is_unfinished = np.zeros(len(steps), bool)  # by step: the trace ended before its kernels ran
        self.device_clock: Array | None = None  # as `Watch.device_clock`, for a trace that is timed on the device

    def at(self, times: Array) -> tuple[Array, Array]:
        """The row of `steps` (-1 if none) and the phase at each time."""
        stretch = containing(self.stretches, times)
        return pick(self.step_row, stretch), pick(self.phase, stretch, OTHER)

    @property
    def uncounted(self) -> Intervals:
        return self.stretches.take(self.phase >= PROFILER)

    def split_steps(self, lengths: Array) -> Array:
        """Sum a length per stretch into a row per step and a column per phase, without pauses."""
        parts = np.zeros((len(self.steps) + 1, len(PHASE_NAMES)), np.int64)
        np.add.at(parts, (self.step_row, self.phase), lengths)
        return parts[:-1, : len(PHASES)]
