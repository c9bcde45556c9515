"""Which operators took the extra time of a stall."""

from typing import NamedTuple

import numpy as np

from stepscope.ingest.derive.collectives import RUNS_ON_THE_HOST
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import EVALUATES_A_NODE, EventKind, Recording
from stepscope.store.arrays import Array, sum_by, where_value
from stepscope.store.intervals import Intervals, containing


class Excess(NamedTuple):
    operator: str | None = None
    operator_ns: int | None = None
    operator_usual_ns: int | None = None
    operator_calls: int | None = None
    operator_usual_calls: int | None = None
    in_operators_ns: int | None = None
    in_collectives_ns: int | None = None


class OperatorTimes:
    """Of the threads that do the step's work: the one that steps, and autograd's."""

    def __init__(self, recording: Recording, tree: Tree, thread: int) -> None:
        self._events, self._names = recording.events, list(recording.names)
        events = self._events
        is_node = where_value(self._names, events.code, lambda name: name.startswith(EVALUATES_A_NODE))
        works = np.isin(events.thread, np.append(np.unique(events.thread[is_node]), thread))
        communicates = where_value(self._names, events.code, RUNS_ON_THE_HOST.match)
        self._working = np.flatnonzero(works & (events.kind != EventKind.ANNOTATION))
        self._waiting = np.flatnonzero(communicates)
        self._self_time = tree.self_time()

    def excess(self, stall: Intervals, usual: Intervals) -> Excess:
        (time, calls, collectives), (usual_time, usual_calls, usual_collectives) = map(self._per_step, (stall, usual))
        in_collectives = max(round(collectives - usual_collectives), 0)
        if not calls.any():
            return Excess(in_operators_ns=0, in_collectives_ns=in_collectives)
        code = int(np.where(calls > 0, time - usual_time, -np.inf).argmax())
        return Excess(
            self._names[code],
            round(time[code]),
            round(usual_time[code]) if usual else None,
            round(calls[code]),
            round(usual_calls[code]) if usual else None,
            max(round(time.sum() - usual_time.sum()), 0),
            in_collectives,
        )

    def _per_step(self, steps: Intervals) -> tuple[Array, Array, float]:
        events, count, size = self._events, len(steps) or 1, len(self._names)
        rows, waits = (each[containing(steps, events.start[each]) >= 0] for each in (self._working, self._waiting))
        time, calls = sum_by(events.code[rows], self._self_time[rows], size), np.bincount(events.code[rows], None, size)
        return time / count, calls / count, float((events.end - events.start)[waits].sum()) / count
