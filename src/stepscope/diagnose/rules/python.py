"""Plain Python or NumPy work in the step."""

from collections.abc import Iterator

from stepscope.analyses.common.provenance import has_stacks, is_from_nvtx
from stepscope.diagnose.budget.pieces import Activity
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, by_cause, cut, total
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import main_callee


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    for pieces in by_cause(ledger.sampled(Activity.PYTHON, Activity.NUMPY), ledger.all_sampled):
        spent, is_watched = total(pieces), ledger.process["watched"]
        is_numpy = total(each for each in pieces if each.activity is Activity.NUMPY) > spent / 2
        evidence = [f"Outside torch's operators, this takes {ledger.cost(pieces)}."]
        if not any(each.frames for each in pieces):
            title = "The host runs no operator for long stretches"
            has_no_use = has_stacks(ledger.database) or is_from_nvtx(ledger.database)
            also = "" if has_no_use else ", or with_stack=True"
            fix = f"Find the line with `stepscope run`{also}. It may be Python, files or waiting."
        elif is_numpy:
            title = "NumPy or another library computes in the step"
            fix = "Compute this once or less often, or for the whole batch in one call, with torch where the data is."
        else:
            title = "Plain Python work in the step"
            fix = "Replace the loop by tensor operations, compute it once outside the step, or do it less often."
        if calls := main_callee(pieces):
            evidence.append(f"Most of it is in {calls}.")
        # torch's own tracing of stacks slows Python, by how much is unknown.
        is_traced = not is_watched and any(each.frames for each in pieces)
        share, spread = (0.6, (0.3, 1.6)) if is_traced else (0.92, (0.6, 1.1))
        yield Candidate("python", title, fix, evidence, cut(pieces, share), spread, is_one_off=ledger.came_once(pieces))
