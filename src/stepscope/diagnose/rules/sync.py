"""The host waits for the device, which then has nothing to do until the host catches up."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepscope.contract.units import counted, duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import Operation
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, heaviest, rule
from stepscope.diagnose.remedies import Advice
from stepscope.diagnose.replay.dependencies import Wait
from stepscope.diagnose.wording import at, each_step
from stepscope.store.arrays import pick
from stepscope.store.intervals import containing

_READS = {"item", "_local_scalar_dense", "is_nonzero", "to", "_to_copy", "copy"}
_FEW_VALUES_NS = 20_000  # A longer copy is data that has to move.
_WORTH_MENTIONING = 0.1  # of the time for which the host is blocked
_OTHER_LINES_NAMED = 3


class _Sync(NamedTuple):
    number: int  # Its position among the replay's waits.
    wait: Wait
    operation: Operation | None


@rule(
    "sync",
    finds="Waits for the GPU, except the one that ends an inference step",
    leaves=f"The replay without them, and {assumptions.RARER_READS.left:.0%} of the calls that only read a few values",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    if not (budget.recorded.has_device and (syncs := _avoidable_syncs(budget))):
        return
    recorded, events = budget.recorded, budget.recorded.events

    def length(sync: _Sync) -> int:
        return sync.wait.until - int(events["start"][sync.wait.call])

    longest = max(syncs, key=length)
    name = longest.operation.name if longest.operation else recorded.names[events["name"][longest.wait.call]]
    # Even a wait of no length names its line.
    by_line = heaviest((recorded.lines[events["place"][each.wait.call]], length(each) + 1) for each in syncs)
    lines = [line for line, _ in by_line]
    calls = budget.per_step(len({each.operation or each.wait.call for each in syncs}))
    waits = [each.number for each in syncs]
    reads = _reads_of_values(budget, {each.operation for each in syncs if each.operation})
    blocked_ns, reading_ns = budget.replayed.blocked_ns(waits), budget.replayed.host_ns(reads)
    often = each_step(budget, "once" if calls == 1 else counted(calls, "time"))
    evidence = [f"The host blocks {often}, for {duration(blocked_ns)}." if blocked_ns else f"The host blocks {often}."]
    if reading_ns > blocked_ns:
        title = f"Values are read from the GPU one at a time, in {name}"
    else:
        title = f"Waiting for the GPU in {name} leaves it idle afterwards"
        evidence.append(
            "The wait itself is no loss, since the GPU is working. The saving is the time for which it then "
            "stands idle."
        )
    if reading_ns > _WORTH_MENTIONING * blocked_ns:
        evidence.append(f"The calls that read take another {duration(reading_ns)}.")
    if others := lines[1:][:_OTHER_LINES_NAMED]:
        evidence.append(f"It also blocks at {', '.join(map(at, others))}.")
    yield Candidate(
        title=title,
        remedy=Advice(
            "Keep values on the GPU and read them every hundredth step, and avoid shapes that depend on the data."
        ),
        evidence=evidence,
        cuts=cut(reads, assumptions.RARER_READS.share),
        spread=assumptions.RARER_READS.spread,
        side="both",
        place=lines[0] if lines else None,
        waits=waits,
    )


def _avoidable_syncs(budget: StepBudget) -> list[_Sync]:
    recorded, dependencies = budget.recorded, budget.replayed.graph.dependencies
    by_row, claimed = {each.row: each for each in budget.all_operations}, budget.claimed("host")
    syncs = [
        _Sync(number, wait, by_row.get(int(budget.outermost[wait.call])))
        for number, wait in enumerate(dependencies.waits)
        if wait.cause in ("sync", "copy")
    ]
    # A wait in the emptying of the allocator's cache has another fix, and its own rule.
    is_free = recorded.named(recorded.events, lambda name: name.endswith("Free")) & (budget.outermost < 0)
    syncs = [each for each in syncs if each.operation not in claimed and not is_free[each.wait.call]]
    if budget.scope.kind == "train":
        return syncs
    # A result has to be read in the end, so a wait after the step's last launch stays.
    issued = np.sort(dependencies.issued)
    last_launches = issued[np.searchsorted(issued, recorded.steps.end) - 1]
    steps = containing(recorded.steps, recorded.events["start"][[each.wait.call for each in syncs]])
    return [each for each, step in zip(syncs, steps, strict=True) if each.wait.until < last_launches[step]]


def _reads_of_values(budget: StepBudget, waiting: set[Operation]) -> list[Operation]:
    """Pick the calls that only fetch a few values. They go with their waits, whereas `nonzero` still has its work."""
    recorded = budget.recorded
    is_download = recorded.named(recorded.work, lambda name: "DtoH" in name or "DeviceToHost" in name)
    does_more = set(pick(budget.outermost, recorded.launchers)[~is_download].tolist())
    return [
        each
        for each in budget.operations()
        if each in waiting and each.short_name in _READS and each.row not in does_more and each.work_ns < _FEW_VALUES_NS
    ]
