"""Plain Python or NumPy work in the step."""

from collections.abc import Iterator

from stepscope.analyses.common.provenance import has_stacks
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity, is_in_an_environment
from stepscope.diagnose.budget.pieces import total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, by_cause, cut, is_most_of, rule
from stepscope.diagnose.remedies import Advice
from stepscope.diagnose.slow_calls import Stack, slow_call
from stepscope.diagnose.wording import main_callee, sampled_cost


@rule(
    "python",
    finds="Plain Python, NumPy and the like; slow library calls by name; the environments of reinforcement learning",
    leaves=f"{assumptions.LESS_PYTHON.left:.0%}, or {assumptions.FASTER_ENVIRONMENTS.left:.0%} of an environment",
    seen_in=("stacks",),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    for pieces in by_cause(budget.sampled(Activity.PYTHON, Activity.NUMPY), budget.all_sampled):
        has_frames = any(each.frames for each in pieces)
        call = slow_call(Stack(each.frames, each.callee, each.ns) for each in pieces)
        simulating = total(each for each in pieces if is_in_an_environment(each.frames, each.callee))
        gain = (
            assumptions.LESS_TRACED_PYTHON if has_frames and not budget.process["watched"] else assumptions.LESS_PYTHON
        )
        if not has_frames:
            title = "The host runs no operator for long periods"
            otherwise = "" if has_stacks(budget.database) or budget.process["tool"] else ", or with_stack=True"
            advice = f"Find the line with `stepscope run`{otherwise}. It may be Python, files or waiting."
        elif is_most_of(simulating, total(pieces)):
            title, gain = "The step waits for its environment", assumptions.FASTER_ENVIRONMENTS
            advice = (
                "Step the environments side by side: in processes, as AsyncVectorEnv does, if a step takes a "
                "millisecond or more, or else as arrays, as EnvPool does."
            )
        elif call and call.advice:
            title, advice = f"The step spends its time in {call.name}", call.advice
        elif is_most_of(total(each for each in pieces if each.activity is Activity.NUMPY), total(pieces)):
            title = "NumPy or another library computes in the step"
            advice = (
                "Compute this once or less often, or for the whole batch in one call, with torch where the data is."
            )
        else:
            title = "Plain Python work in the step"
            advice = "Replace the loop by tensor operations, compute it once outside the step, or do it less often."
        yield Candidate(
            title=title,
            remedy=Advice(advice),
            evidence=[
                f"Outside torch's operators, this takes {sampled_cost(budget, pieces)}.",
                *([] if call and call.advice else main_callee(pieces)),
            ],
            cuts=cut(pieces, gain.share),
            spread=gain.spread,
            place=call.place if call and call.advice else None,
            is_one_off=budget.came_once(pieces),
        )
