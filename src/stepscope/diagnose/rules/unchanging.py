"""Results that are the same in every step, and are computed in every step all the same."""

from collections.abc import Iterator
from itertools import pairwise

from stepscope.analyses.common.stacks import Line
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity
from stepscope.diagnose.budget.pieces import SampledPiece, total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, heaviest, rule
from stepscope.diagnose.remedies import Advice
from stepscope.diagnose.wording import at, main_operators, time_each_step

_ALL = 0.99
_WORKING = (Activity.PYTHON, Activity.NUMPY, Activity.TORCH, Activity.INPUT, Activity.IO)


@rule(
    "unchanging",
    finds=(
        "Operators and functions whose results were the same in both steps of [the "
        "inspection](savings.md#the-inspection)"
    ),
    leaves=f"{assumptions.COMPUTED_ONCE.left:.0%}",
    seen_in=("operators", "stacks"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    everything, (gain, spread) = budget.operations("both"), assumptions.COMPUTED_ONCE
    shares = budget.inspected.shares(everything, lambda row: row["is_unchanging"])
    operations = [each for each in everything if shares[each]]
    measure = [each for each in everything if each.is_matrix_work] or everything
    is_all_the_same = sum(each.work_ns * shares[each] for each in measure) > _ALL * sum(
        each.work_ns for each in measure
    )
    if is_all_the_same and budget.scope.kind != "train":  # The program is timing one input.
        return
    calls = {((row["file"], row["line"]), row["callee"]) for row in budget.inspected.unchanging_calls}
    inside = {each: call for each in budget.sampled(*_WORKING) if (call := _outermost_call(each, calls))}
    if not (operations or inside):
        return
    in_operators = sum(budget.work_ns([each]) * shares[each] for each in operations)
    evidence = []
    if callers := heaviest((place, each.ns) for each, (place, _) in inside.items()):
        callee = next(name for place, name in inside.values() if place == callers[0][0])
        evidence.append(f"{callee}, called at {at(callers[0][0])}, returned the same in two steps.")
    if in_operators > total(inside) or not callers:
        evidence.append(f"In two steps, {main_operators(operations)} had the same inputs and the same results.")
    yield Candidate(
        title="A result that never changes is computed again in every step",
        remedy=Advice("Compute it once and keep it: as a buffer of the module, or behind functools.cache."),
        evidence=[*evidence, f"That takes {time_each_step(budget, in_operators + total(inside))}."],
        cuts=cut(operations, lambda each: gain * shares[each]) | cut(inside, gain),
        spread=spread,
        side="both",
        to_change=[place for place, _ in callers[:1]] or _callers(budget, calls, {each.place for each in operations}),
    )


def _outermost_call(piece: SampledPiece, calls: set[tuple[Line, str]]) -> tuple[Line, str] | None:
    made = ((caller.place, callee.function) for caller, callee in pairwise(piece.frames))
    return next((call for call in made if call in calls), None)


def _callers(budget: StepBudget, calls: set[tuple[Line, str]], places: set[Line]) -> list[Line]:
    """Find the call of the function that holds most of these lines, whose samples have gone to its operators."""
    seen = [(_outermost_call(each, calls), each.sampled_ns) for each in budget.all_sampled if each.place in places]
    return [place for place, _ in heaviest((call[0], ns) for call, ns in seen if call)[:1]]
