"""One process's steps, ready to be replayed, and a change to replay them with."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepscope.analyses.common.scope import Scope
from stepscope.diagnose.replay.dependencies import find_dependencies
from stepscope.diagnose.replay.recorded_steps import RecordedSteps, load_recorded_steps
from stepscope.diagnose.replay.segments import corrected, cut_segments, host_threads, watched_phases
from stepscope.ingest.derive.device.clock import sets_the_pace
from stepscope.store.arrays import Array, pick
from stepscope.store.database import Database, Row
from stepscope.store.intervals import containing

_PROMPT_NS = 100_000  # by which a kernel follows one that it waited for
_CALL_NS = 3_000  # what a call that blocks would take if it did not


@dataclass
class GraphChange:
    """Factors on the time of each segment and each piece of device work, and the waits that remain."""

    host: Array
    device: Array
    waits: Array

    def __and__(self, other: "GraphChange") -> "GraphChange":
        return GraphChange(self.host * other.host, self.device * other.device, self.waits & other.waits)


class StepGraph:
    """`recorded` is the host's own work in each segment, and `weights` the same without the profiler's cost."""

    def __init__(self, stretch: RecordedSteps, watched: Array | None) -> None:
        self.stretch, self.is_corrected = stretch, watched is not None
        events, work, threads = stretch.events, stretch.work, host_threads(stretch)
        self.threads = threads
        self.dependencies = found = find_dependencies(stretch, threads)
        self.wait_calls = np.array([wait.call for wait in found.waits], np.int64)
        until = np.array([wait.until for wait in found.waits], np.int64)
        self.segments = segments = cut_segments(stretch, threads, np.append(until, found.issued.clip(min=0)))

        blocked_until = np.full(len(events["id"]), -1)
        blocked_until[self.wait_calls] = until
        call = pick(stretch.tree.nearest(blocked_until >= 0), segments.owner)
        self.is_blocked = (call >= 0) & (segments.end <= pick(blocked_until, call))
        lengths = (segments.end - segments.start) * (segments.phase >= 0)
        is_first = segments.start == pick(events["start"], call)
        self.recorded: Array = np.where(self.is_blocked, lengths.clip(max=_CALL_NS) * is_first, lengths).astype(float)
        self.weights = self.recorded
        if watched is not None:
            self.weights = corrected(stretch, segments, self.recorded, self.is_blocked, watched)

        self.durations: Array = (work["end"] - work["start"]).astype(float)
        self.step_of_work = np.where(work["launch"] >= 0, containing(stretch.steps, found.issued), -1)
        self.sets_the_pace = sets_the_pace(work["stream"], work["role"] == "compute") | stretch.is_one_pass
        # Earlier work that is in the capture is replayed, and so can be made faster.
        earlier = work["end"][self.sets_the_pace & (found.issued < 0)]
        self.unseen_backlog_ns = stretch.backlog_ns * (stretch.backlog_ns > earlier.max(initial=0) + _PROMPT_NS)
        self.collectives = np.flatnonzero((work["role"] == "communication") & (self.step_of_work >= 0))
        self.collectives = self.collectives[np.argsort(found.issued[self.collectives], kind="stable")]

    @property
    def unexplained(self) -> dict[int, int]:
        """The waits for work that the capture lacks, without the part that comes before the first step."""
        start, backlog = self.stretch.work["start"], self.stretch.backlog_ns
        return {row: min(ns, max(int(start[row]) - backlog, 0)) for row, ns in self.dependencies.unexplained.items()}

    def unchanged(self) -> GraphChange:
        return GraphChange(
            np.ones(len(self.segments)), np.ones(len(self.durations)), np.ones(len(self.wait_calls), bool)
        )


def load_graph(
    database: Database, scope: Scope, process: Row, events_wanted: int, numbers: Sequence[int] = ()
) -> StepGraph:
    watched = watched_phases(database, scope, process["process"]) if process["watched"] else None
    return StepGraph(load_recorded_steps(database, scope, process, events_wanted, numbers), watched)
