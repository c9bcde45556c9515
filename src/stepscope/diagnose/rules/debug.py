"""Aids to debugging that were left on."""

from collections.abc import Iterator

from stepscope.analyses.common.stacks import NO_LINE
from stepscope.diagnose.budget.pieces import Activity, Operation
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, total
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import counted, ms

_CHECKS = {"isnan", "isinf", "isfinite"}
_READS_A_CHECK = {"any", "all", "_is_any_true", "_is_all_true", "item", "is_nonzero", "logical_or", "__or__"}
_TRACERS = {
    "tracemalloc": ("tracemalloc follows every allocation", "Remove tracemalloc.start(), or unset PYTHONTRACEMALLOC."),
    "tracer": ("A debugger, coverage tool or Python profiler is on", "Run the job without it."),
}


def suspects(ledger: StepBudget, pricing: SavingEstimator) -> Iterator[Candidate]:
    settings = {row["name"]: row for row in ledger.rows("FROM settings WHERE process = $1")}
    operations = ledger.operations()
    checks = _checks(operations)
    in_backward, tracebacks = [each for each in checks if each.node], ledger.sampled(Activity.TRACEBACKS)
    is_anomaly_mode = any(each.short_name == "_is_any_true" for each in in_backward)
    if is_anomaly_mode or (tracebacks and "anomaly" in settings):
        made = settings.get("anomaly")
        # Tracebacks are taken inside the forward operators, whose times therefore say nothing to other rules.
        distorted = cut((each for each in operations if each.phase == "forward"), 0)
        yield Candidate(
            "debug",
            "Autograd's anomaly mode is on",
            "Remove torch.autograd.set_detect_anomaly(True), or detect_anomaly().",
            [
                f"Forward saves a traceback for each operator, which takes {ms(total(tracebacks))} a step.",
                "Backward checks each result for NaN.",
            ],
            distorted | cut([*tracebacks, *in_backward], 1),
            (0.85, 1.5),
            of="both",
            place=(made["file"], made["line"]) if made else None,
            waits=pricing.waits_in(in_backward),
        )
    elif checks:
        yield Candidate(
            "debug",
            "Tensors are checked for NaN or infinity in every step",
            "Check only the loss, or only every hundredth step.",
            [f"The checks call {counted(len(checks) / ledger.recorded_steps, 'operator')} a step."],
            cut(checks, 0.98),
            (0.8, 1.2),
            of="both",
            waits=pricing.waits_in(checks),
        )
    for name in _TRACERS.keys() & settings.keys():
        # They slow Python several times, and operators not at all.
        in_python = cut(ledger.sampled(Activity.PYTHON, Activity.INPUT), 0.7)
        around_operators = cut(
            operations, lambda each: 0.7 * (1 - each.host_ns / ledger.recorded_steps / (each.ns or 1))
        )
        evidence = ["It slows every Python call or allocation. The saving is a guess from the time in Python."]
        yield Candidate("debug", *_TRACERS[name], evidence, in_python | around_operators, (0.3, 1.4), place=NO_LINE)
    if ledger.stretch.has_device:
        waits = [number for number, wait in enumerate(pricing.graph.dependencies.waits) if wait.cause == "blocking"]
        evidence = [f"{len(waits) / ledger.recorded_steps:,.0f} launches a step return only when their kernel is done."]
        if waits:
            yield Candidate(
                "debug", "Every launch blocks", "Unset CUDA_LAUNCH_BLOCKING.", evidence, {}, (0.8, 1.3), waits=waits
            )


def _checks(operations: list[Operation]) -> list[Operation]:
    """A test for NaN whose answer is read. One that selects values is part of the computation."""
    found: list[Operation] = []
    pending: list[Operation] = []
    for each in operations:
        if each.short_name in _CHECKS or (pending and each.short_name in _READS_A_CHECK):
            pending.append(each)
            if each.short_name in ("item", "is_nonzero"):
                found += pending
                pending = []
        else:
            pending = []
    return found
