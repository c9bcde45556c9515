"""An optimizer that updates one tensor, or one term, at a time."""

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

import numpy as np

from stepscope.contract.units import counted, duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import Operation, total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule
from stepscope.diagnose.remedies import Advice, OptimizerOption, Remedy
from stepscope.diagnose.wording import each_step

# The classes of torch.optim. Those that also take `fused` are the keys of `assumptions.SAVED_BY_FUSING`.
WITH_FOREACH = {
    "ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD",
}  # fmt: skip
WITHOUT_OPTIONS = {
    "LBFGS",
    "Muon",
    "SparseAdam",
}  # Their work is not elementwise, so no rewrite would gather it either.

_FOR_ANOTHER_CLASS = Advice(
    "Update all tensors in each call, with the torch._foreach_* operators. See first whether this class has an option "
    "for that."
)
_SPARSE_GRADIENT = re.compile(r"embedding\w*_sparse_backward")
_LOOKUPS = {"embedding", "embedding_bag"}
_STEP_RANGE = re.compile(r"Optimizer\.step#(\w+)\.step")
_TINY_NS = 12_000  # The time of a shorter operator is mostly that of being called.
_FEW_OPERATORS = 16  # So few in a step leave foreach nothing to gather.
_LARGE_PART_ON_A_CPU = 0.25  # torch's default on a CPU is this loop, so it is no fault below this share of the step.


@rule(
    "optimizer",
    finds="No `fused` or `foreach`. On a CPU, where that is torch's default, only from a quarter of the step",
    leaves=f"{1 - assumptions.SAVED_BY_FUSING_TINY_UPDATES:.0%} to {1 - assumptions.SAVED_BY_FOREACH_ON_A_CPU:.0%}",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    for name, operations in _by_optimizer(budget).items():
        if any("_fused_" in each.name for each in operations):
            continue
        if budget.on_gpu or total(operations) >= _LARGE_PART_ON_A_CPU * budget.times.step_ns:
            yield from _faster_update(budget, name, operations)


def _by_optimizer(budget: StepBudget) -> dict[str, list[Operation]]:
    """Give each update to the class whose step began last. Muon, for one, is seldom used without AdamW beside it."""
    recorded, events = budget.recorded, budget.recorded.events
    rows = np.flatnonzero(recorded.named(events, _STEP_RANGE.fullmatch))
    rows = rows[np.argsort(events["start"][rows], kind="stable")]
    names = [_STEP_RANGE.sub(r"\1", recorded.names[name]) for name in events["name"][rows]]
    operations = [each for each in budget.operations() if each.phase == "optimizer"]
    begun = events["start"][rows].searchsorted(events["start"][[each.row for each in operations]], "right")
    found = defaultdict(list)
    for each, count in zip(operations, begun.tolist(), strict=True):
        if count:
            found[names[count - 1]].append(each)
    return found


def _faster_update(budget: StepBudget, name: str, operations: list[Operation]) -> Iterator[Candidate]:
    count, is_torchs = budget.per_step(len(operations)), _is_torchs(budget, name)
    is_foreach = any("_foreach_" in each.name for each in operations)
    is_tiny = fmean(each.host_ns for each in operations) < _TINY_NS
    remedy: Remedy
    if is_torchs and name in assumptions.SAVED_BY_FUSING and _can_be_fused(budget, name, operations):
        remedy, share = OptimizerOption(name, "fused"), assumptions.SAVED_BY_FUSING[name]
        if budget.on_gpu and is_foreach:
            share *= assumptions.LEFT_TO_FUSE_AFTER_FOREACH
        elif is_tiny:
            share = max(share, assumptions.SAVED_BY_FUSING_TINY_UPDATES)
    elif not is_foreach and (budget.on_gpu or is_tiny) and count > _FEW_OPERATORS:
        if name in WITHOUT_OPTIONS or _is_sparse(budget, operations):
            return
        remedy = OptimizerOption(name, "foreach") if is_torchs else _FOR_ANOTHER_CLASS
        share = assumptions.SAVED_BY_FOREACH_ON_A_GPU if budget.on_gpu else assumptions.SAVED_BY_FOREACH_ON_A_CPU
    else:
        return
    calls = each_step(budget, counted(count, "operator"))
    yield Candidate(
        title=f"{name} updates {'one term' if is_foreach else 'one tensor'} at a time",
        remedy=remedy,
        evidence=[f"It calls {calls}, which take {duration(budget.work_ns(operations))}."],
        cuts=cut(operations, share),
        spread=assumptions.FASTER_OPTIMIZER,
        side="both",
    )


def _is_torchs(budget: StepBudget, name: str) -> bool:
    """Libraries reuse torch's names, as transformers does for Adafactor. Only a stack can tell them apart."""
    query = "SELECT DISTINCT file FROM stacks WHERE process = ? AND function = ? AND file IS NOT NULL"
    files = [row["file"] for row in budget.database.rows(query, [budget.process["process"], f"{name}.step"])]
    return name in WITH_FOREACH and all("torch/optim/" in file.replace("\\", "/") for file in files)


def _can_be_fused(budget: StepBudget, name: str, operations: list[Operation]) -> bool:
    """Fused kernels refuse sparse gradients and complex weights, and older versions have Adagrad's only for CPUs."""
    is_complex = any(each.short_name == "view_as_real" or "complex" in (each.dtype or "") for each in operations)
    return not (is_complex or _is_sparse(budget, operations) or (name == "Adagrad" and budget.on_gpu))


def _is_sparse(budget: StepBudget, operations: list[Operation]) -> bool:
    """Whether these updates take a sparse gradient. Without shapes, any such gradient in the step may be theirs."""
    if not any(_SPARSE_GRADIENT.search(name) for name in budget.recorded.names):
        return False
    tables = {each.shapes[0] for each in budget.all_operations if each.short_name in _LOOKUPS and each.shapes}
    return not tables or any(not each.shapes or tables.intersection(each.shapes) for each in operations)
