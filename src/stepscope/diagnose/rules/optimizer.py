"""An optimizer that updates one tensor, or one term, at a time."""

import re
from collections.abc import Iterator

from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, total
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import counted, ms

_STEP_RANGE = re.compile(r"Optimizer\.step#(\w+)\.step")
_SAVED_BY_FUSING = {"Adam": 0.72, "AdamW": 0.72, "Adagrad": 0.6, "SGD": 0.5}
_SAVED_BY_FOREACH = 0.4
_SMALL_NS = 12_000
# torch's default on a CPU is this loop, so it is no fault until it is a large part of the step.
_LARGE_PART_ON_A_CPU = 0.25


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    operations = [each for each in ledger.operations() if each.phase == "optimizer"]
    names = [found[1] for name in ledger.stretch.names if (found := _STEP_RANGE.fullmatch(name))]
    if not (operations and names) or any("_fused_" in each.name for each in operations):
        return
    if not ledger.on_gpu and total(operations) < _LARGE_PART_ON_A_CPU * ledger.times.step_ns:
        return
    name, count = names[0], len(operations) / ledger.recorded_steps
    is_foreach = any("_foreach_" in each.name for each in operations)
    is_tiny = ledger.per_step(each.host_ns for each in operations) < _SMALL_NS * count
    if name in _SAVED_BY_FUSING:
        option, share = "Pass fused=True where it is made", _SAVED_BY_FUSING[name]
        share = 0.5 * share if ledger.on_gpu and is_foreach else max(share, 0.8 * is_tiny)
    elif not is_foreach and (ledger.on_gpu or is_tiny) and count > 16:
        option, share = (
            "Pass foreach=True where it is made, or write it with torch._foreach operators",
            _SAVED_BY_FOREACH,
        )
        share = 0.75 if ledger.on_gpu else share
    else:
        return
    yield Candidate(
        "optimizer",
        f"{name} updates {'one term' if is_foreach else 'one tensor'} at a time",
        f"{option}.",
        [f"It calls {counted(count, 'operator')} a step, which take {ms(ledger.work_per_step(operations))}."],
        cut(operations, share),
        (0.6, 1.2),
        of="both",
    )
