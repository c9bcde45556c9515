"""Work in a type, or of a size, that the device is slow at."""

import math
import re
from collections.abc import Iterator, Mapping

from stepscope.analyses.common.stacks import NO_LINE
from stepscope.diagnose.budget.pieces import Operation, is_matrix_work, usual_ns
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import at, main_operators, ms, sized
from stepscope.store.arrays import pick

_MUCH_FASTER = 3
_SINGLE_PRECISION_KERNEL = re.compile(r"sgemm|scudnn|f32f32_f32f32_f32")
_DISPATCH_NS = 1_000
_SLOWED_BY_MISALIGNMENT = 2


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    operations = [each for each in ledger.operations() if each.work_ns and not each.is_work_claimed]
    peaks = ledger.peak.flops if ledger.peak else {}
    yield from _doubles(ledger, operations, peaks)
    if ledger.on_gpu:
        yield from _singles(ledger, operations, peaks)
        yield from _misaligned(ledger, operations)
    else:
        yield from _halves_on_a_cpu(ledger, operations, peaks)


def _doubles(ledger: StepBudget, operations: list[Operation], peaks: Mapping[str, float]) -> Iterator[Candidate]:
    doubles = [each for each in operations if each.dtype in ("float64", "complex128")]
    if not doubles:
        return
    faster = peaks["fp32"] / peaks["fp64"] if {"fp32", "fp64"} <= peaks.keys() else 2

    def saved(each: Operation) -> float:
        # Convolutions have no tuned float64 kernels, so they gain more than the peaks differ.
        tuned = each.family == "convolution" and usual_ns(each, faster, 2)
        halved = each.work_ns / (max(faster, 2) if is_matrix_work(each) else 2)
        working = 1 if ledger.on_gpu else max(1 - _DISPATCH_NS * each.events / each.work_ns, 0)
        return working * (1 - min(tuned or halved, halved) / each.work_ns)

    first = next((each.place for each in doubles if each.place != NO_LINE), None)
    yield Candidate(
        "dtype",
        "The step computes in float64",
        "Convert the data and the model with .float(). NumPy makes float64 arrays unless told otherwise.",
        [f"Operators on float64 take {_time(ledger, doubles)} a step, most of it in {main_operators(doubles)}."]
        + ([f"The first in a step is at {at(first)}."] if first else []),
        cut(doubles, saved),
        (0.75, 1.3),
        of="work",
    )


def _singles(ledger: StepBudget, operations: list[Operation], peaks: Mapping[str, float]) -> Iterator[Candidate]:
    fastest = max(peaks.get("bf16", 0), peaks.get("fp16", 0))
    work = ledger.stretch.work
    by_name = ledger.stretch.named(work, _SINGLE_PRECISION_KERNEL.search)  # all that a trace without shapes tells
    named = set(pick(ledger.call, work["launch"][by_name]).tolist())
    singles = [
        each
        for each in operations
        if (is_matrix_work(each) and each.precision == "fp32") or (not each.precision and each.row in named)
    ]
    if not singles or fastest < _MUCH_FASTER * peaks.get("fp32", math.inf):
        return
    faster = fastest / peaks["fp32"]

    def saved(each: Operation) -> float:
        # Casting the inputs takes part of the gain, and small problems do not fill Tensor Cores.
        return 1 - max(1.5 * (usual_ns(each, faster, 2) or 0), each.work_ns / min(faster / 3, 5)) / each.work_ns

    half, tf32 = "bfloat16" if "bf16" in peaks else "float16", "tf32" in peaks
    yield Candidate(
        "dtype",
        "Matrix work runs in float32, without Tensor Cores",
        f'Use torch.autocast("cuda", torch.{half})'
        + (', or torch.set_float32_matmul_precision("high").' if tf32 else ".")
        + " Check that the results hold up.",
        [f"It takes {_time(ledger, singles)} a step, and the device's {half} peak is {faster:.0f} times higher."],
        cut(singles, saved),
        (0.6, 1.25),
        of="work",
    )


def _misaligned(ledger: StepBudget, operations: list[Operation]) -> Iterator[Candidate]:
    slow = [
        each
        for each in operations
        if each.is_aligned is False
        and each.family == "matmul"
        and each.precision in ("fp16", "bf16", "tf32")
        and each.work_ns > _SLOWED_BY_MISALIGNMENT * (usual_ns(each) or math.inf)
    ]
    if slow:
        worst = max(slow, key=lambda each: each.work_ns)
        yield Candidate(
            "dtype",
            "Matrix sizes do not suit Tensor Cores",
            "Pad the sizes, such as the vocabulary's, to a multiple of 8, or better 64.",
            [
                f"{worst.name} on {' and '.join(map(sized, worst.shapes))} is the slowest.",
                f"Such products take {_time(ledger, slow)} a step.",
            ],
            cut(slow, lambda each: min(1 - (usual_ns(each) or 0) / each.work_ns, 0.75)),
            (0.5, 1.2),
            of="work",
        )


def _halves_on_a_cpu(
    ledger: StepBudget, operations: list[Operation], peaks: Mapping[str, float]
) -> Iterator[Candidate]:
    def in_float32(each: Operation) -> float:
        return 1e9 * (each.flops or math.inf) / peaks["fp32"] / 0.5 + _DISPATCH_NS * each.events

    halves = [each for each in operations if is_matrix_work(each) and each.dtype in ("float16", "bfloat16")]
    if "fp32" in peaks and (slow := [each for each in halves if each.work_ns > _MUCH_FASTER * in_float32(each)]):
        yield Candidate(
            "dtype",
            f"This processor has no fast {slow[0].dtype}",
            "Compute in float32 here.",
            [f"{main_operators(slow)} take {_time(ledger, slow)} a step, far more than float32 would."],
            cut(slow, lambda each: 1 - in_float32(each) / each.work_ns),
            (0.75, 1.15),
            of="work",
        )


def _time(ledger: StepBudget, operations: list[Operation]) -> str:
    return ms(ledger.work_per_step(operations))
