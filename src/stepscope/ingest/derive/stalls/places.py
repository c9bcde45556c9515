"""Where in the program a stall spent its extra time, by stack samples."""

from typing import NamedTuple

import numpy as np

from stepscope.ingest.derive.stacks import user_stacks
from stepscope.ingest.derive.timeline import Timeline
from stepscope.ingest.recording import Recording, Samples
from stepscope.store.arrays import Array, pick, sum_by
from stepscope.store.intervals import Intervals, containing

_LEAST_SHARE = 0.25  # of the extra time; a line with less may be a chance sample of ordinary work


class Place(NamedTuple):
    stack: int | None = None
    callee: str | None = None
    sampled_ns: int | None = None
    unsampled_ns: int | None = None


class Places:
    def __init__(self, recording: Recording, samples: Samples, timeline: Timeline, ordinary: Intervals) -> None:
        """`samples` are all of the stepping thread, or all of workers."""
        self._names, self._samples = list(recording.names), samples.take(np.argsort(samples.end, kind="stable"))
        site_of_stack = np.array([site for _, site in recording.stacks], np.int64)
        self._line = pick(site_of_stack, pick(user_stacks(recording), self._samples.stack)) + 1
        self._phase = timeline.at(self._samples.end)[1]
        self._lines = len(recording.sites) + 1
        rows = containing(ordinary, self._samples.end) >= 0
        weights = (self._samples.end - self._samples.start)[rows]
        self._usual = sum_by(self._line[rows], weights, self._lines) / (len(ordinary) or 1)

    def of(self, start_ns: int, end_ns: int, phase: int | None, extra_ns: int, only_users: bool = False) -> Place:
        rows = np.arange(*np.searchsorted(self._samples.end, [start_ns, end_ns + 1]))
        if phase is not None:
            rows = rows[self._phase[rows] == phase]
        if only_users:
            rows = rows[self._line[rows] > 0]
        if not len(rows):
            return Place()
        weights = self._samples.end[rows] - self._samples.start[rows].clip(min=start_ns)
        lines, line = np.unique(self._line[rows], return_inverse=True)
        beyond_usual = sum_by(line, weights, len(lines)) - self._usual[lines]
        if beyond_usual.max() < _LEAST_SHARE * extra_ns:
            return Place()
        on_it = line == beyond_usual.argmax()
        row = _heaviest(rows[on_it], self._samples.stack[rows[on_it]], weights[on_it])
        callee = self._samples.callee[row]
        named = self._names[callee] if callee >= 0 else None
        return Place(
            int(self._samples.stack[row]), named, min(round(beyond_usual.max()), extra_ns), int(weights[on_it].max())
        )


def _heaviest(rows: Array, stacks: Array, weights: Array) -> int:
    distinct, first, group = np.unique(stacks, return_index=True, return_inverse=True)
    return int(rows[first[sum_by(group, weights, len(distinct)).argmax()]])
