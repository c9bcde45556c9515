"""One process's steps, ready to be replayed, and a change to replay them with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepscope.analyses.common.scope import Scope
from stepscope.diagnose import assumptions
from stepscope.diagnose.replay.dependencies import find_dependencies
from stepscope.diagnose.replay.recorded_steps import RecordedSteps, load_recorded_steps
from stepscope.diagnose.replay.segments import corrected_weights, cut_segments, host_threads, watched_phases
from stepscope.ingest.derive.device.clock import sets_the_pace
from stepscope.store.arrays import Array, pick
from stepscope.store.database import Database
from stepscope.store.intervals import containing


@dataclass
class GraphChange:
    """A factor on the time of each segment and of each piece of device work, and a mark on each wait that remains."""

    host: Array
    device: Array
    waits: Array

    def __and__(self, other: "GraphChange") -> "GraphChange":
        return GraphChange(self.host * other.host, self.device * other.device, self.waits & other.waits)


class StepGraph:
    """The host's segments, the device's work and the dependencies between them.

    `as_recorded` is the host's own work in each segment. `weights` is the same without the profiler's cost, if
    `watched` gives the phases' true lengths.
    """

    def __init__(self, recorded: RecordedSteps, watched: Array | None) -> None:
        self.recorded, self.is_corrected = recorded, watched is not None
        events, work = recorded.events, recorded.work
        self.threads = threads = host_threads(recorded)
        self.dependencies = found = find_dependencies(recorded, threads)
        self.wait_calls = np.array([wait.call for wait in found.waits], np.int64)
        until = np.array([wait.until for wait in found.waits], np.int64)
        self.segments = segments = cut_segments(recorded, threads, np.append(until, found.issued.clip(min=0)))

        blocked_until = np.full(len(events["id"]), -1)
        blocked_until[self.wait_calls] = until
        call = pick(recorded.tree.nearest(blocked_until >= 0), segments.owner)
        self.is_blocked = (call >= 0) & (segments.end <= pick(blocked_until, call))
        lengths = np.where(segments.phase >= 0, segments.end - segments.start, 0)
        is_first = segments.start == pick(events["start"], call)
        # A call that blocks keeps, in its first segment, the time that it would take if it did not.
        all_launches_block = any(wait.cause == "blocking" for wait in found.waits)  # They then cannot measure that.
        costs = assumptions.USUAL_HOST if all_launches_block else recorded.host_costs
        unblocked = np.where(is_first, lengths.clip(max=costs.runtime_call_ns), 0)
        self.as_recorded: Array = np.where(self.is_blocked, unblocked, lengths).astype(float)
        self.weights = self.as_recorded
        if watched is not None:
            self.weights = corrected_weights(recorded, segments, self.as_recorded, self.is_blocked, watched)

        self.durations: Array = (work["end"] - work["start"]).astype(float)
        self.step_of_work = np.where(work["launch"] >= 0, containing(recorded.steps, found.issued), -1)
        self.sets_the_pace = sets_the_pace(work["stream"], work["role"] == "compute") | (recorded.kind is None)
        # Earlier work that is in the capture is replayed, and so can be made faster.
        earlier = work["end"][self.sets_the_pace & (found.issued < 0)]
        is_unseen = recorded.backlog_ns > earlier.max(initial=0) + assumptions.BACKLOG_SLACK_NS
        self.unseen_backlog_ns = recorded.backlog_ns if is_unseen else 0
        self.collectives = np.flatnonzero((work["role"] == "communication") & (self.step_of_work >= 0))
        self.collectives = self.collectives[np.argsort(found.issued[self.collectives], kind="stable")]

    @property
    def unexplained(self) -> dict[int, int]:
        """The waits for work that the capture lacks, without the part that comes before the first step."""
        start, backlog = self.recorded.work["start"], self.recorded.backlog_ns
        return {row: min(ns, max(int(start[row]) - backlog, 0)) for row, ns in self.dependencies.unexplained.items()}

    def unchanged(self) -> GraphChange:
        return GraphChange(
            np.ones(len(self.segments)), np.ones(len(self.durations)), np.ones(len(self.wait_calls), bool)
        )


def load_graph(
    database: Database, scope: Scope, process: Mapping[str, Any], events_wanted: int, numbers: Sequence[int] = ()
) -> StepGraph:
    recorded = load_recorded_steps(database, scope, process, events_wanted, numbers)
    return StepGraph(recorded, watched_phases(database, scope, process))
