"""One process's mean step as a read-only list of pieces, with what rules need to know about the capture."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from stepscope.analyses.common.scope import Scope
from stepscope.analyses.common.stacks import StackTable
from stepscope.analyses.contention import Contention, contention
from stepscope.analyses.ranks.cause import HOST_WAITS
from stepscope.analyses.ranks.comparison import RanksResult
from stepscope.contract.warnings import STEPS_ARE_CYCLES
from stepscope.diagnose.activities import Activity
from stepscope.diagnose.budget.inspected import Inspected
from stepscope.diagnose.budget.operations import OperatorCalls, outermost_operators
from stepscope.diagnose.budget.pieces import Operation, Piece, SampledPiece, Side, total
from stepscope.diagnose.budget.replayed import ReplayedSteps
from stepscope.diagnose.budget.samples import MeanStep, mean_step, sampled_pieces
from stepscope.diagnose.budget.sizing import Sizing
from stepscope.diagnose.replay.recorded_steps import RecordedSteps, load_recorded_steps
from stepscope.peaks.peak import Peak, Peaks
from stepscope.store.arrays import Array
from stepscope.store.database import Database, Row

_EVENTS_OF_A_TRACE = 30_000
_EVENTS_OF_A_RUN = 250_000  # This is all of a default window, since a fault may be in only one of its steps.
_STEPS_TO_COME_AGAIN = 10
_NEARLY_ALL = 0.9


@dataclass(frozen=True, eq=False, kw_only=True)
class StepBudget:
    """A rule's one argument. `sampled()` and `operations()` give the pieces that no earlier finding has claimed."""

    database: Database
    scope: Scope
    process: Row  # Its row of the table `processes`.
    ranks: RanksResult | None  # The comparison of the job's ranks, if it has several.
    peak: Peak | None
    contention: Contention
    stacks: StackTable
    times: MeanStep
    recorded: RecordedSteps
    outermost: Array  # For each of the recorded events, the row of the operation that holds it, or -1.
    replayed: ReplayedSteps
    inspected: Inspected
    all_sampled: Sequence[SampledPiece]
    all_operations: Sequence[Operation]  # They are in the order in which they ran, and none loads data.
    loading_operations: Sequence[Operation]
    claimed_on_host: frozenset[Piece] = frozenset()
    claimed_work: frozenset[Piece] = frozenset()

    @property
    def on_gpu(self) -> bool:
        """Whether the step computes on a GPU, even if the capture has none of its kernels."""
        return self.recorded.has_device or (
            self.process["watched"] and self.process["device_name"] not in (None, "CPU")
        )

    @property
    def steps_are_cycles(self) -> bool:
        """Whether a step is a whole cycle of acting and learning, or of optimizers that take turns."""
        return bool(self.rows(f"FROM warnings WHERE process = $1 AND code = '{STEPS_ARE_CYCLES}'"))

    def sampled(self, *activities: Activity) -> list[SampledPiece]:
        return [
            each
            for each in self.all_sampled
            if each.activity in activities and each.ns and each not in self.claimed_on_host
        ]

    def operations(self, side: Side | None = None) -> list[Operation]:
        """Return those of which that side is unclaimed, or by default either side."""
        claimed = self.claimed(side) if side else self.claimed_on_host & self.claimed_work
        return [each for each in self.all_operations if each not in claimed]

    def claimed(self, side: Side) -> frozenset[Piece]:
        """Return the pieces that a fix to that side can no longer save."""
        if side == "both":
            return self.claimed_on_host | self.claimed_work
        return self.claimed_on_host if side == "host" else self.claimed_work

    def without(self, pieces: Collection[Piece], side: Side) -> "StepBudget":
        """Return what is left once a finding has these pieces. Only an operation on a GPU has two sides to claim."""
        whole = [each for each in pieces if not (self.on_gpu and isinstance(each, Operation))]
        return replace(
            self,
            claimed_on_host=self.claimed_on_host.union(whole if side == "work" else pieces),
            claimed_work=self.claimed_work.union(whole if side == "host" else pieces),
        )

    def rows(self, query: str) -> list[Row]:
        """Run a query in which `$1` stands for this process."""
        return self.database.rows(query, [self.process["process"]])

    def per_step(self, amount: float) -> float:
        """Turn a total over the recorded steps into a mean."""
        return amount / self.recorded.count

    def work_ns(self, operations: Iterable[Operation]) -> float:
        """Return the time of these operations in a step, which on a GPU is that of their kernels."""
        return sum(self.per_step(each.work_ns) for each in operations) if self.on_gpu else total(operations)

    def share_computing(self, operation: Operation) -> float:
        """Return the share of an operation's work that depends on its inputs' size, unlike the cost of calling it."""
        calling_ns = 0 if self.on_gpu else self.recorded.host_costs.dispatch_ns * operation.events
        return max(1 - calling_ns / max(operation.work_ns, 1), 0)

    def came_once(self, pieces: Iterable[SampledPiece]) -> bool:
        """Whether nearly all of their time lies in one step, of so many that a regular cost would have come again."""
        by_steps: Counter[frozenset[int]] = Counter()
        for each in pieces:
            by_steps[each.steps] += round(each.ns)
        in_one = max((ns for steps, ns in by_steps.items() if len(steps) == 1), default=0)
        return self.times.steps >= _STEPS_TO_COME_AGAIN and in_one > _NEARLY_ALL * by_steps.total()

    def share_off_the_cpu(self) -> float:
        """Return the share of its time in operators for which the stepping thread had no core.

        Threads that compete for cores lose all that they lose inside operators.
        """
        in_torch = total(each for each in self.all_sampled if each.activity is Activity.TORCH)
        in_torch += total(self.all_operations)
        return min(max(self.contention.lost_ns / max(in_torch, 1), self.contention.share), 1)


def load_budget(
    database: Database, scope: Scope, process: Row, peaks: Peaks, ranks: RanksResult | None = None
) -> StepBudget:
    events_wanted = _EVENTS_OF_A_RUN if process["watched"] else _EVENTS_OF_A_TRACE
    recorded = load_recorded_steps(database, scope, process, events_wanted)
    stacks, times = StackTable(database, process["process"]), mean_step(database, process, scope.kind)
    outermost = outermost_operators(recorded)
    calls = OperatorCalls(database, recorded, peaks, outermost)
    sizing = Sizing(database, scope, recorded, sampled_pieces(database, process, times, stacks), calls)

    # What this rank loses as a straggler goes first, so that other findings say what every rank would gain.
    late_on_host: dict[str, float] = {}
    if ranks and (late := ranks["late"]) and late["phase"] and process["rank"] == ranks["straggler"]:
        late_ns = min(late["phase_ns"] or 0, late["late_ns"])
        sizing.set_aside(late["phase"], (late["file"], late["line"]), late_ns)
        late_on_host = {} if late["on_device"] else {late["phase"]: late_ns}
    # A host that waits for gloo would seem to be running operators or Python.
    for wait in _host_waits(database, scope, process) if ranks else ():
        sizing.set_aside(wait["phase"], (wait["file"], wait["line"]), wait["ns"], is_waiting=True)

    sampled, operations = sizing.pieces()
    return StepBudget(
        database=database,
        scope=scope,
        process=process,
        ranks=ranks,
        peak=next((peak for (owner, _), peak in peaks.of.items() if owner == process["process"]), None),
        contention=contention(database, scope, process),
        stacks=stacks,
        times=times,
        recorded=recorded,
        outermost=outermost,
        replayed=ReplayedSteps(database, scope, recorded, outermost, late_on_host),
        inspected=Inspected(database, process["process"]),
        all_sampled=tuple(sampled),
        all_operations=tuple(each for each in operations if each.phase != "input"),
        loading_operations=tuple(each for each in operations if each.phase == "input"),
    )


def _host_waits(database: Database, scope: Scope, process: Row) -> list[Row]:
    return database.rows(
        f"""
        SELECT phase, file, line, median(ns) AS ns FROM (
            SELECT step, phase, file, line, sum(exposed_ns) AS ns FROM {HOST_WAITS}
            WHERE process = $1 AND {scope.recorded} GROUP BY ALL
        ) GROUP BY ALL ORDER BY ALL
        """,
        [process["process"]],
    )
