"""What the time that the stepping thread spent without a core means for findings."""

from stepscope.analyses.contention import MUCH_OF_THE_TIME, contention, kept_from_running, share_taken_by_others
from stepscope.contract.warnings import BUSY_MACHINE, warning
from stepscope.diagnose.budget.pieces import Activity
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.store.database import Row

__all__ = ["MUCH_OF_THE_TIME", "busy_machine", "share_off_the_cpu"]


def share_off_the_cpu(ledger: StepBudget) -> float:
    """Of its time in operators, where threads that compete for cores lose all that they lose."""
    found = contention(ledger.database, ledger.scope, ledger.process)
    in_torch = sum(each.ns for each in ledger.all_sampled if each.activity is Activity.TORCH)
    in_torch += sum(each.ns for each in ledger.operations(claimed_too=True))
    return min(max(found.lost_ns / max(in_torch, 1), found.share), 1)


def busy_machine(ledger: StepBudget) -> list[Row]:
    if (share := share_taken_by_others(ledger.database, ledger.scope, ledger.process)) is None:
        return []
    effect = "That is in its times and savings, so no operator is held to its roofline."
    return [warning(BUSY_MACHINE, f"{kept_from_running(share)} {effect}")]
