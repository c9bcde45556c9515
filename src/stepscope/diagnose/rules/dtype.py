"""Work in a type, or of a size, that the device is slow at."""

import math
import re
from collections.abc import Iterator, Mapping

from stepscope.analyses.common.stacks import NO_LINE, Line
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import Operation
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule
from stepscope.diagnose.remedies import Advice, Autocast, Float32
from stepscope.diagnose.wording import at, main_operators, sized, work_each_step
from stepscope.store.arrays import pick

_MUCH_FASTER = 3  # Another type is worth a change only if it is this many times faster.
_SLOWED_BY_MISALIGNMENT = 2  # times a healthy product's time
_HALF_THE_BYTES = 2
_NS_PER_SECOND = 1e9
_SINGLE_PRECISION_KERNEL = re.compile(r"sgemm|scudnn|f32f32_f32f32_f32")


@rule(
    "dtype",
    finds="float64; on a GPU, float32 where the half-precision peak is three times higher, and sizes that miss Tensor "
    "Cores; on a CPU, slow half precision",
    leaves="The roofline in the better type, at the usual efficiency",
    seen_in=("operators", "roofline"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    operations = [each for each in budget.operations("work") if each.work_ns]
    peaks = budget.peak.flops if budget.peak else {}
    yield from _float64(budget, operations, peaks)
    if budget.on_gpu:
        yield from _float32_on_a_gpu(budget, operations, peaks)
        yield from _misaligned(budget, operations)
    else:
        yield from _half_on_a_cpu(budget, operations, peaks)


def _float64(budget: StepBudget, operations: list[Operation], peaks: Mapping[str, float]) -> Iterator[Candidate]:
    if not (doubles := [each for each in operations if each.dtype in ("float64", "complex128")]):
        return
    least = assumptions.FLOAT32_SPEEDUP
    faster = peaks["fp32"] / peaks["fp64"] if {"fp32", "fp64"} <= peaks.keys() else least

    def saved(each: Operation) -> float:
        after_ns = each.work_ns / (max(faster, least) if each.is_matrix_work else least)
        if each.family == "convolution":  # These have no tuned float64 kernels, and gain more than the peaks differ.
            after_ns = min(each.usual_ns(faster, _HALF_THE_BYTES) or after_ns, after_ns)
        return budget.share_computing(each) * (1 - after_ns / each.work_ns)

    evidence = [
        f"Operators on float64 take {work_each_step(budget, doubles)}, most of it in {main_operators(doubles)}."
    ]
    if first := next((each.place for each in doubles if each.place != NO_LINE), None):
        evidence.append(f"The first{' in a step' if budget.scope.kind else ''} is at {at(first)}.")
    has_complex = any(each.dtype == "complex128" for each in doubles)
    yield Candidate(
        title="The step computes in float64",
        remedy=Float32(instead_of="complex128" if has_complex else "float64"),
        evidence=evidence,
        cuts=cut(doubles, saved),
        spread=assumptions.FLOAT64_TO_FLOAT32,
        side="work",
        to_change=_lines_that_bring_float64_in(budget),
    )


def _lines_that_bring_float64_in(budget: StepBudget) -> list[Line]:
    """Find where the steps turn arrays of float64 into tensors. Earlier ones are sought in the source."""
    rows = budget.rows(
        f"""
        SELECT file, line FROM events WHERE process = $1 AND {budget.scope.recorded} AND name = 'aten::lift_fresh'
        AND contains(types, 'double') AND shapes != '[[]]' AND file IS NOT NULL GROUP BY ALL ORDER BY min(start_ns)
        """
    )
    return [(row["file"], row["line"]) for row in rows]


def _float32_on_a_gpu(
    budget: StepBudget, operations: list[Operation], peaks: Mapping[str, float]
) -> Iterator[Candidate]:
    work = budget.recorded.work
    # A trace without shapes tells the precision only by its kernels' names.
    is_single = budget.recorded.named(work, _SINGLE_PRECISION_KERNEL.search)
    named = set(pick(budget.outermost, work["launch"][is_single]).tolist())
    singles = [
        each
        for each in operations
        if (each.is_matrix_work and each.precision == "fp32") or (not each.precision and each.row in named)
    ]
    faster = max(peaks.get("bf16", 0), peaks.get("fp16", 0)) / peaks.get("fp32", math.inf)
    if not singles or faster < _MUCH_FASTER:
        return
    most = min(faster / assumptions.TENSOR_CORE_SHORTFALL, assumptions.MOST_TENSOR_CORE_SPEEDUP)

    def saved(each: Operation) -> float:
        with_casts_ns = assumptions.CASTING_SLOWDOWN * (each.usual_ns(faster, _HALF_THE_BYTES) or 0)
        return 1 - max(with_casts_ns, each.work_ns / most) / each.work_ns

    half = "bfloat16" if "bf16" in peaks else "float16"
    yield Candidate(
        title="Matrix work runs in float32, without Tensor Cores",
        remedy=Autocast("cuda", half, has_tf32="tf32" in peaks),
        evidence=[
            f"It takes {work_each_step(budget, singles)}, and the device's {half} peak is {faster:.0f} times higher."
        ],
        cuts=cut(singles, saved),
        spread=assumptions.AUTOCAST,
        side="work",
    )


def _misaligned(budget: StepBudget, operations: list[Operation]) -> Iterator[Candidate]:
    slow = [
        each
        for each in operations
        if each.is_aligned is False
        and each.family == "matmul"
        and each.precision in ("fp16", "bf16", "tf32")
        and each.work_ns > _SLOWED_BY_MISALIGNMENT * (each.usual_ns() or math.inf)
    ]
    if not slow:
        return
    worst, (most, spread) = max(slow, key=lambda each: each.work_ns), assumptions.PADDED_SIZES
    yield Candidate(
        title="Matrix sizes do not suit Tensor Cores",
        remedy=Advice("Pad the sizes, such as the vocabulary's, to a multiple of 8, or better 64."),
        evidence=[
            f"{worst.name} on {sized(*worst.shapes)} is the slowest.",
            f"Such products take {work_each_step(budget, slow)}.",
        ],
        cuts=cut(slow, lambda each: min(1 - (each.usual_ns() or 0) / each.work_ns, most)),
        spread=spread,
        side="work",
    )


def _half_on_a_cpu(budget: StepBudget, operations: list[Operation], peaks: Mapping[str, float]) -> Iterator[Candidate]:
    def float32_ns(each: Operation) -> float:
        at_peak_ns = _NS_PER_SECOND * (each.flops or math.inf) / peaks["fp32"]
        dispatching_ns = budget.recorded.host_costs.dispatch_ns * each.events
        return at_peak_ns / assumptions.FIXED_PRODUCT_SHARE_OF_PEAK + dispatching_ns

    halves = [each for each in operations if each.is_matrix_work and each.dtype in ("float16", "bfloat16")]
    if "fp32" in peaks and (slow := [each for each in halves if each.work_ns > _MUCH_FASTER * float32_ns(each)]):
        yield Candidate(
            title=f"This processor has no fast {slow[0].dtype}",
            remedy=Float32(instead_of=str(slow[0].dtype)),
            evidence=[f"{main_operators(slow)} take {work_each_step(budget, slow)}, far more than float32 would."],
            cuts=cut(slow, lambda each: 1 - float32_ns(each) / each.work_ns),
            spread=assumptions.HALF_TO_FLOAT32,
            side="work",
        )
