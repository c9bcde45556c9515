"""Plain Python or NumPy work in the step."""

from collections.abc import Iterator

from stepscope.analyses.common.provenance import has_stacks
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity
from stepscope.diagnose.budget.pieces import total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, by_cause, cut, is_most_of, rule
from stepscope.diagnose.remedies import Advice
from stepscope.diagnose.wording import main_callee, sampled_cost


@rule(
    "python",
    finds="Plain Python, NumPy and the like",
    leaves=f"{assumptions.LESS_PYTHON.left:.0%}",
    seen_in=("stacks",),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    for pieces in by_cause(budget.sampled(Activity.PYTHON, Activity.NUMPY), budget.all_sampled):
        has_frames = any(each.frames for each in pieces)
        if not has_frames:
            title = "The host runs no operator for long stretches"
            otherwise = "" if has_stacks(budget.database) or budget.process["tool"] else ", or with_stack=True"
            advice = f"Find the line with `stepscope run`{otherwise}. It may be Python, files or waiting."
        elif is_most_of(total(each for each in pieces if each.activity is Activity.NUMPY), total(pieces)):
            title = "NumPy or another library computes in the step"
            advice = (
                "Compute this once or less often, or for the whole batch in one call, with torch where the data is."
            )
        else:
            title = "Plain Python work in the step"
            advice = "Replace the loop by tensor operations, compute it once outside the step, or do it less often."
        is_traced_by_torch = has_frames and not budget.process["watched"]
        gain = assumptions.LESS_TRACED_PYTHON if is_traced_by_torch else assumptions.LESS_PYTHON
        yield Candidate(
            title=title,
            remedy=Advice(advice),
            evidence=[f"Outside torch's operators, this takes {sampled_cost(budget, pieces)}.", *main_callee(pieces)],
            cuts=cut(pieces, gain.share),
            spread=gain.spread,
            is_one_off=budget.came_once(pieces),
        )
