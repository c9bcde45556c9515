"""Aids to debugging that were left on."""

from collections.abc import Iterator

from stepscope.analyses.common.stacks import NO_LINE, Line
from stepscope.contract.units import counted
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity
from stepscope.diagnose.budget.pieces import Operation, total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule
from stepscope.diagnose.remedies import Advice, Switch, UnsetVariable
from stepscope.diagnose.wording import each_step, time_each_step

_CHECKS = {"isnan", "isinf", "isfinite"}
_READS = {"item", "is_nonzero"}
_LEADS_TO_A_READ = {"any", "all", "_is_any_true", "_is_all_true", "logical_or", "__or__"}
_TRACERS = {
    "tracemalloc": ("tracemalloc follows every allocation", "Remove tracemalloc.start(), or unset PYTHONTRACEMALLOC."),
    "tracer": ("A debugger, coverage tool or Python profiler is on", "Run the job without it."),
}


@rule(
    "debug",
    finds="Anomaly mode, checks for NaN, `CUDA_LAUNCH_BLOCKING`; tracemalloc, debuggers and Python profilers",
    leaves=f"Nothing; for the last three, {assumptions.TRACER_OFF.left:.0%} of the time in Python",
    seen_in=("stacks",),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    settings = {row["name"]: (row["file"], row["line"]) for row in budget.rows("FROM settings WHERE process = $1")}
    checks = _checks_for_nan(budget.operations())
    in_backward = [each for each in checks if each.node]
    is_checked_by_autograd = any(each.short_name == "_is_any_true" for each in in_backward)
    if is_checked_by_autograd or ("anomaly" in settings and budget.sampled(Activity.TRACEBACKS)):
        yield _anomaly_mode(budget, in_backward, settings.get("anomaly"))
    elif checks:
        yield _own_checks(budget, checks)
    for name, (title, advice) in _TRACERS.items():
        if name in settings:
            yield _tracer(budget, title, advice)
    if budget.recorded.has_device:
        yield from _blocking_launches(budget)


def _anomaly_mode(budget: StepBudget, checks: list[Operation], set_at: Line | None) -> Candidate:
    tracebacks = budget.sampled(Activity.TRACEBACKS)
    cost = f", which takes {time_each_step(budget, total(tracebacks))}" if tracebacks else ""
    # Tracebacks are taken inside the forward operators, whose times therefore say nothing to other rules.
    distorted = cut((each for each in budget.operations() if each.phase == "forward"), 0)
    return Candidate(
        title="Autograd's anomaly mode is on",
        remedy=Switch.ANOMALY_MODE_OFF,
        evidence=[f"Forward saves a traceback for each operator{cost}.", "Backward checks each result for NaN."],
        cuts=distorted | cut([*tracebacks, *checks], assumptions.ANOMALY_MODE_OFF.share),
        spread=assumptions.ANOMALY_MODE_OFF.spread,
        side="both",
        place=set_at,
        waits=budget.replayed.waits_in(checks),
    )


def _own_checks(budget: StepBudget, checks: list[Operation]) -> Candidate:
    return Candidate(
        title="Tensors are checked for NaN or infinity in every step",
        remedy=Advice("Check only the loss, or only every hundredth step."),
        evidence=[f"The checks call {each_step(budget, counted(budget.per_step(len(checks)), 'operator'))}."],
        cuts=cut(checks, assumptions.FEWER_NAN_CHECKS.share),
        spread=assumptions.FEWER_NAN_CHECKS.spread,
        side="both",
        waits=budget.replayed.waits_in(checks),
    )


def _tracer(budget: StepBudget, title: str, advice: str) -> Candidate:
    share, spread = assumptions.TRACER_OFF
    in_python = cut(budget.sampled(Activity.PYTHON, Activity.INPUT), share)
    around_operators = cut(
        budget.operations(), lambda each: share * (1 - budget.per_step(each.host_ns) / (each.ns or 1))
    )
    return Candidate(
        title=title,
        remedy=Advice(advice),
        evidence=["It slows every Python call or allocation. The saving is a guess from the time in Python."],
        cuts=in_python | around_operators,
        spread=spread,
        place=NO_LINE,
    )


def _blocking_launches(budget: StepBudget) -> Iterator[Candidate]:
    all_waits = budget.replayed.graph.dependencies.waits
    if waits := [number for number, wait in enumerate(all_waits) if wait.cause == "blocking"]:
        launches = each_step(budget, f"{budget.per_step(len(waits)):,.0f} launches")
        yield Candidate(
            title="Every launch blocks",
            remedy=UnsetVariable("CUDA_LAUNCH_BLOCKING"),
            evidence=[f"{launches} return only when their kernel is done."],
            spread=assumptions.LAUNCH_BLOCKING_OFF,
            waits=waits,
        )


def _checks_for_nan(operations: list[Operation]) -> list[Operation]:
    """Find the tests for NaN whose answer is read. One that selects values is part of the computation."""
    found: list[Operation] = []
    pending: list[Operation] = []
    for each in operations:
        if each.short_name in _CHECKS or (pending and each.short_name in _LEADS_TO_A_READ):
            pending.append(each)
            continue
        if pending and each.short_name in _READS:
            found += [*pending, each]
        pending = []
    return found
