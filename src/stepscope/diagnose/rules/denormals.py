"""Numbers so near to zero that many processors compute on them in microcode."""

from collections.abc import Iterator

from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule, with_backward
from stepscope.diagnose.remedies import Switch
from stepscope.diagnose.wording import main_operators, work_each_step

_SOME = 0.002  # of a tensor's values
_SLOWED = 3  # times a healthy call's time; some processors have no penalty


@rule(
    "denormals",
    finds=f"Operators on a CPU that take {_SLOWED} times the usual time, and in whose tensors "
    "[the inspection](savings.md#the-inspection) saw denormal numbers",
    leaves="The usual time",
    seen_in=("operators", "roofline"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    operations = [] if budget.on_gpu else budget.operations("work")
    shares = budget.inspected.shares(operations, lambda row: row["denormal_share"])
    affected = with_backward((each for each in operations if shares[each] >= _SOME), operations)
    if slow := [each for each in affected if each.work_ns > _SLOWED * (each.usual_ns() or each.work_ns)]:
        most = max(shares[each.forward or each] for each in slow)
        yield Candidate(
            title="The step computes on denormal numbers",
            remedy=Switch.FLUSH_DENORMALS,
            evidence=[
                f"Up to {most:.1%} of a tensor's values are denormal.",
                f"{main_operators(slow)} take {work_each_step(budget, slow)} on them, far more than is usual.",
            ],
            cuts=cut(slow, lambda each: budget.share_computing(each) - (each.usual_ns() or 0) / each.work_ns),
            spread=assumptions.MENDED_OPERATOR,
            side="work",
        )
