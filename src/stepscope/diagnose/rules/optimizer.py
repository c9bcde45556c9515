"""An optimizer that updates one tensor, or one term, at a time."""

import re
from collections.abc import Iterator
from statistics import fmean

from stepscope.contract.units import counted, duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule
from stepscope.diagnose.remedies import OptimizerOption
from stepscope.diagnose.wording import each_step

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
    operations = [each for each in budget.operations() if each.phase == "optimizer"]
    names = [found[1] for name in budget.recorded.names if (found := _STEP_RANGE.fullmatch(name))]
    if not (operations and names) or any("_fused_" in each.name for each in operations):
        return
    if not budget.on_gpu and total(operations) < _LARGE_PART_ON_A_CPU * budget.times.step_ns:
        return
    name, count = names[0], budget.per_step(len(operations))
    is_foreach = any("_foreach_" in each.name for each in operations)
    is_tiny = fmean(each.host_ns for each in operations) < _TINY_NS
    if name in assumptions.SAVED_BY_FUSING:
        remedy, share = OptimizerOption(name, "fused"), assumptions.SAVED_BY_FUSING[name]
        if budget.on_gpu and is_foreach:
            share *= assumptions.LEFT_TO_FUSE_AFTER_FOREACH
        elif is_tiny:
            share = max(share, assumptions.SAVED_BY_FUSING_TINY_UPDATES)
    elif not is_foreach and (budget.on_gpu or is_tiny) and count > _FEW_OPERATORS:
        remedy = OptimizerOption(name, "foreach")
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
