"""Garbage collection, called or automatic."""

from collections.abc import Iterator

from stepscope.analyses.common.scope import ORDINARY
from stepscope.diagnose.budget.pieces import Activity
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, heaviest, total
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import ms


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    called, automatic = ledger.sampled(Activity.CALLED_COLLECTION), ledger.sampled(Activity.COLLECTION)
    pieces = called + automatic
    if not pieces:
        return
    (seen,) = ledger.rows(
        f"""
        SELECT count(*) FILTER (generation = 2) AS full, max(collections.duration_ns) AS longest_ns,
               (SELECT count(*) FROM steps WHERE process = $1 AND {ORDINARY}) AS steps
        FROM collections JOIN steps USING (process, step) WHERE process = $1 AND {ORDINARY}
        """
    )
    evidence = [
        f"Collections take {ledger.cost(pieces)}.",
        f"{seen['full']:,} in {seen['steps']} steps went through every object, in up to {ms(seen['longest_ns'])}.",
    ]
    if total(called) > total(automatic):
        title, share, spread = "The program calls the garbage collector", 0.98, (0.9, 1.2)
        fix = "Remove gc.collect(), or call it once in hundreds of steps. Tensors are freed without it."
        place = next((place for place, _ in heaviest((each.place, each.ns) for each in called)), None)
    else:
        title, share, spread, place = "Automatic garbage collection", 0.95, (0.7, 1.3), None
        fix = (
            "Call gc.freeze() after set-up, or raise gc.set_threshold(). Or keep fewer small objects: this line was "
            "allocating when collections began."
        )
    cuts = cut(pieces, share)
    yield Candidate("gc", title, fix, evidence, cuts, spread, place=place, is_one_off=ledger.came_once(pieces))
