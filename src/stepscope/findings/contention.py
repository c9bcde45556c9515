"""How much of its time in operators the stepping thread spent without a core."""

from stepscope.analyses.table import warning
from stepscope.findings.ledger import Ledger
from stepscope.findings.pieces import Activity
from stepscope.store.database import Row

MUCH_OF_THE_TIME = 0.25
_WAITING = (Activity.INPUT, Activity.IO, Activity.SLEEP)


def share_off_the_cpu(ledger: Ledger) -> float:
    """0 where that says nothing, as on a GPU, which the thread waits for."""
    (steps,) = ledger.rows(
        "SELECT sum(cpu_ns) / sum(duration_ns) AS on_cpu FROM steps "
        f"WHERE process = $1 AND cpu_ns IS NOT NULL AND {ledger.scope.steady}"
    )
    if ledger.on_gpu or steps["on_cpu"] is None:
        return 0
    waiting = sum(each.ns for each in ledger.all_sampled if each.activity in _WAITING)
    in_torch = sum(each.ns for each in ledger.all_sampled if each.activity is Activity.TORCH)
    in_torch += sum(each.ns for each in ledger.operations(claimed_too=True))
    return min(max(float((1 - steps["on_cpu"]) * ledger.times.step_ns - waiting) / max(in_torch, 1), 0), 1)


def busy_machine(ledger: Ledger) -> list[Row]:
    """Ranks are off the CPU while they wait for each other, and a process's own threads have their rule."""
    share = share_off_the_cpu(ledger)
    in_operators = sum(each.ns for each in ledger.operations())
    if share < MUCH_OF_THE_TIME or (ledger.process["world_size"] or 1) > 1 or in_operators < ledger.times.step_ns / 2:
        return []
    message = (
        f"The stepping thread was kept from running for {share:.0%} of its time in operators: by other processes, a "
        "CPU quota, or a thread that holds the GIL. That is in its times and savings, so no operator is held to its "
        "roofline."
    )
    return [warning("busy_machine", message)]
