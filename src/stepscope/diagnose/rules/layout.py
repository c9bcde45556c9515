"""Images that are stored channel by channel, which convolutions have to reorder and pooling reads slowly."""

import math
import re
from collections.abc import Iterator

from stepscope.contract.units import duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import Operation, Piece
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule, with_backward
from stepscope.diagnose.remedies import Switch
from stepscope.diagnose.wording import main_operators, work_each_step
from stepscope.store.arrays import pick, sum_by

_LARGE_PART_ON_A_CPU = 0.12  # The estimate there is rough, so it is no fault until this share of the step.
_TRANSPOSING_KERNEL = re.compile(r"nchwToNhwc|nhwcToNchw|batched_transpose", re.IGNORECASE)


@rule(
    "layout",
    finds="Convolutions of images that are not `channels_last`: on a GPU by cuDNN's kernels that transpose them, and "
    f"on a CPU from a saving of {_LARGE_PART_ON_A_CPU:.0%} of the step",
    leaves="No transposing; on a CPU, convolutions without the reordering of their tensors, and "
    f"{1 - assumptions.SAVED_OF_POOLING_BY_CHANNELS_LAST:.0%} of pooling",
    seen_in=("operators", "roofline"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    operations = budget.operations("work")
    cuts = _transposing(budget, operations) if budget.on_gpu else _reordering(operations)
    affected = [each for each in operations if cuts.get(each)]
    saved_ns = sum(budget.work_ns([each]) * cuts[each] for each in affected)
    if not affected or (not budget.on_gpu and saved_ns < _LARGE_PART_ON_A_CPU * budget.times.step_ns):
        return
    evidence = f"{main_operators(affected)} take {work_each_step(budget, affected)} on tensors in that layout."
    if budget.on_gpu:
        evidence = f"Kernels that only transpose them take {duration(saved_ns)}, in {main_operators(affected)}."
    modules = budget.rows(f"SELECT model FROM modules WHERE process = $1 AND module = {affected[0].module:d}")
    yield Candidate(
        title="Images are not stored channels-last",
        remedy=Switch.CHANNELS_LAST,
        evidence=[evidence],
        cuts=cuts,
        spread=assumptions.CHANNELS_LAST,
        side="work",
        clue=modules[0]["model"].partition("#")[0] if modules else "",
    )


def _transposing(budget: StepBudget, operations: list[Operation]) -> dict[Piece, float]:
    work = budget.recorded.work
    lengths = (work["end"] - work["start"]) * budget.recorded.named(work, _TRANSPOSING_KERNEL.search)
    spent = sum_by(pick(budget.outermost, budget.recorded.launchers), lengths, len(budget.outermost))
    return cut((each for each in operations if spent[each.row]), lambda each: spent[each.row] / each.work_ns)


def _reordering(operations: list[Operation]) -> dict[Piece, float]:
    images = [each for each in operations if not each.node and _is_channels_first(each) and each.dtype != "float64"]
    affected = with_backward((each for each in images if each.family in ("convolution", "pooling")), operations)
    saved = {each: _saved_on_a_cpu(each) for each in affected}
    gained_ns = sum(each.ns * share for each, share in saved.items() if share > 0)
    net_ns = sum(each.ns * share for each, share in saved.items())
    is_worth_it = net_ns > 0 and any(each.family == "convolution" for each in images)
    return cut(affected, lambda each: saved[each] * net_ns / gained_ns) if is_worth_it else {}


def _saved_on_a_cpu(operation: Operation) -> float:
    """Activations need no more reordering, but weights then need more. Where those are larger, the change loses."""
    forward = operation.forward or operation
    if forward.family == "pooling":
        return assumptions.SAVED_OF_POOLING_BY_CHANNELS_LAST
    if operation.family != "convolution" or len(forward.shapes) < 2:
        return 0
    activations, weights = 2 * math.prod(forward.shapes[0]), math.prod(forward.shapes[1])
    reordering_ns = assumptions.PASSES_TO_REORDER * (operation.memory_ns or 0)
    share = min(reordering_ns / max(operation.work_ns, 1), assumptions.MOST_SAVED_OF_A_CONVOLUTION)
    return share * (activations - weights) / (activations + weights)


def _is_channels_first(operation: Operation) -> bool:
    """The weights count too, since they decide the layout of the result."""
    if not (operation.shapes and operation.strides and len(operation.shapes[0]) == 4):
        return False
    images = [
        (shape, strides) for shape, strides in zip(operation.shapes, operation.strides, strict=False) if len(shape) == 4
    ]
    told = [
        strides[1] > 1 for shape, strides in images if shape[1] > 1 and math.prod(shape[2:]) > 1 and len(strides) == 4
    ]
    return bool(told) and all(told)
