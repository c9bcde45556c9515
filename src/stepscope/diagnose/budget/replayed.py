"""Places the budget's pieces in the replay, which tells what they cost beside a GPU."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepscope.analyses.common.scope import Scope
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import Operation
from stepscope.diagnose.replay.graph import StepGraph
from stepscope.diagnose.replay.recorded_steps import RecordedSteps
from stepscope.diagnose.replay.segments import SEGMENTS_PER_EVENT, watched_phases, without_profiler_cost
from stepscope.diagnose.replay.simulation import HOST, Replay, replay
from stepscope.store.arrays import Array, pick
from stepscope.store.database import Database
from stepscope.store.schema import PHASES

_LONGEST_LEAD_IN_NS = 200_000  # A longer time before an operator is other work than calling it.


@dataclass(frozen=True, eq=False)
class ReplayedSteps:
    """The recorded steps as a graph without the profiler's cost. It is built on first use, so never for a CPU."""

    database: Database
    scope: Scope
    recorded: RecordedSteps
    outermost: Array
    late_on_host: dict[str, float]  # By phase, the time that the finding about a straggler accounts for.

    @cached_property
    def graph(self) -> StepGraph:
        recorded, process = self.recorded, self.recorded.process
        graph = StepGraph(recorded, watched_phases(self.database, self.scope, process))
        segments = graph.segments
        if not graph.is_corrected:
            cost_ns = recorded.host_costs.profiler_event_ns / SEGMENTS_PER_EVENT
            graph.weights = without_profiler_cost(graph.as_recorded, cost_ns)
            has_samples = "FROM samples WHERE process = ? LIMIT 1"
            if not process["watched"] and self.database.rows(has_samples, [process["process"]]):
                is_slowed = (pick(self.outermost, segments.owner) < 0) & (segments.phase > PHASES.index("input"))
                graph.weights[is_slowed] *= assumptions.LEFT_BETWEEN_OPERATORS_WITH_STACKS
        # A straggler's lateness would hide the device's work from the other fixes.
        for phase, ns in self.late_on_host.items():
            rows = segments.in_phase(phase)
            if phase_ns := graph.weights[rows].sum() / max(len(recorded.steps), 1):
                graph.weights[rows] *= max(1 - ns / phase_ns, 0)
        return graph

    @cached_property
    def unchanged(self) -> Replay:
        return replay([self.graph], [self.graph.unchanged()])[0]

    @cached_property
    def operator_of_segment(self) -> Array:
        """The outermost operator of each segment. Time between two goes with the second, if that is of its phase."""
        segments = self.graph.segments
        operator = pick(self.outermost, segments.owner)
        busy = np.flatnonzero(operator >= 0)
        following = pick(busy, np.searchsorted(busy, np.arange(len(operator))).clip(max=len(busy) - 1))
        leads_in = pick(segments.phase, following) == segments.phase
        leads_in &= segments.end - segments.start < _LONGEST_LEAD_IN_NS
        return np.where((operator < 0) & leads_in, pick(operator, following), operator)

    @property
    def is_between_operators(self) -> Array:
        return pick(self.outermost, self.graph.segments.owner) < 0

    def host_ns(self, operations: Iterable[Operation]) -> float:
        """Return the host's own work for these operations in a step, without their waits."""
        inside = np.isin(self.operator_of_segment, [each.row for each in operations])
        return float(self.graph.weights[inside].sum()) / self.recorded.count

    def waits_in(self, operations: Iterable[Operation]) -> list[int]:
        """Return the numbers of the graph's waits that lie inside these operations."""
        if not self.recorded.has_device:
            return []
        inside = np.isin(self.outermost[self.graph.wait_calls], [each.row for each in operations])
        return np.flatnonzero(inside).tolist()

    def blocked_ns(self, waits: Sequence[int]) -> float:
        """Return for how long these waits block the host in a step."""
        return float(self._delay_by_wait[list(waits)].sum()) / self.recorded.count

    @cached_property
    def _delay_by_wait(self) -> Array:
        run, waits = self.unchanged, self.graph.dependencies.waits
        for_start = np.array([waits[number].for_start for number in run.wait_order], bool)
        released = np.where(for_start, run.start[run.released_by], run.end[run.released_by])
        reached = np.append(0, np.cumsum(run.weights))[run.wait_positions]
        delay_so_far = np.maximum.accumulate(np.where(run.released_by == HOST, 0, released - reached))
        delays = np.zeros(len(waits))
        delays[run.wait_order] = np.diff(delay_so_far, prepend=0)
        return delays
