"""Garbage collection, called or automatic."""

from collections.abc import Iterator

from stepscope.analyses.common.scope import ORDINARY
from stepscope.contract.units import duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity
from stepscope.diagnose.budget.pieces import total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, heaviest_line, rule
from stepscope.diagnose.remedies import Switch
from stepscope.diagnose.wording import sampled_cost


@rule(
    "gc",
    finds="Collections, called or automatic",
    leaves=f"{assumptions.NO_CALLED_COLLECTIONS.left:.0%} to {assumptions.FEWER_AUTOMATIC_COLLECTIONS.left:.0%}",
    seen_in=("stacks", "steps"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    called, automatic = budget.sampled(Activity.CALLED_COLLECTION), budget.sampled(Activity.COLLECTION)
    if not (pieces := called + automatic):
        return
    (seen,) = budget.rows(
        f"""
        SELECT count(*) FILTER (generation = 2) AS full, max(collections.duration_ns) AS longest_ns,
               (SELECT count(*) FROM steps WHERE process = $1 AND {ORDINARY}) AS steps
        FROM collections JOIN steps USING (process, step) WHERE process = $1 AND {ORDINARY}
        """
    )
    longest = duration(seen["longest_ns"])
    is_called = total(called) > total(automatic)
    gain = assumptions.NO_CALLED_COLLECTIONS if is_called else assumptions.FEWER_AUTOMATIC_COLLECTIONS
    yield Candidate(
        title="The program calls the garbage collector" if is_called else "Automatic garbage collection",
        remedy=Switch.SKIP_COLLECTIONS if is_called else Switch.FREEZE_HEAP,
        evidence=[
            f"Collections take {sampled_cost(budget, pieces)}.",
            f"{seen['full']:,} in {seen['steps']} steps went through every object, in up to {longest}.",
        ],
        cuts=cut(pieces, gain.share),
        spread=gain.spread,
        place=heaviest_line((each.place, each.ns) for each in called) if is_called else None,
        is_one_off=budget.came_once(pieces),
    )
