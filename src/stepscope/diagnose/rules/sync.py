"""The host waits for the device, which then has nothing to do until the host catches up."""

from collections.abc import Iterator

import numpy as np

from stepscope.diagnose.budget.pieces import Operation
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, heaviest
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import at, counted, ms
from stepscope.store.arrays import pick
from stepscope.store.intervals import containing

_READS = {"item", "_local_scalar_dense", "is_nonzero", "to", "_to_copy", "copy"}
_FEW_VALUES_NS = 20_000  # a longer copy is data that has to move


def suspects(ledger: StepBudget, pricing: SavingEstimator) -> Iterator[Candidate]:
    if not ledger.stretch.has_device:
        return
    stretch, graph = ledger.stretch, pricing.graph
    events, by_row = stretch.events, {each.row: each for each in ledger.operations(claimed_too=True)}
    found = []
    for number, wait in enumerate(graph.dependencies.waits):
        operation = by_row.get(int(ledger.call[wait.call]))
        if wait.cause in ("sync", "copy") and not (operation and operation.is_claimed):
            found.append((number, wait, operation))
    if ledger.scope.kind != "train":  # a result has to be read in the end, so a step's last wait stays
        issued = np.sort(graph.dependencies.issued)
        last_launches = issued[np.searchsorted(issued, stretch.steps.end) - 1]
        step = containing(stretch.steps, events["start"][[wait.call for _, wait, _ in found]])
        found = [each for each, at_step in zip(found, step, strict=True) if each[1].until < last_launches[at_step]]
    if not found:
        return
    waited = [(wait, wait.until - int(events["start"][wait.call])) for _, wait, _ in found]
    longest = found[max(range(len(found)), key=lambda position: waited[position][1])]
    name = longest[2].name if longest[2] else stretch.names[events["name"][longest[1].call]]
    lines = heaviest((stretch.lines[events["place"][wait.call]], ns + 1) for wait, ns in waited)
    calls = len({operation or wait.call for _, wait, operation in found}) / ledger.recorded_steps
    often = ("once" if calls == 1 else counted(calls, "time")) + " a step" * bool(ledger.scope.kind)
    waits = [number for number, _, _ in found]
    reads = _reads_of_values(ledger, {operation for _, _, operation in found if operation})
    blocked, calling = pricing.waited(waits), pricing.on_host(reads)
    evidence = [f"The host blocks {often}, for {ms(blocked)}."]
    if calling > blocked:
        title = f"Values are read from the GPU one at a time, in {name}"
    else:
        title = f"Waiting for the GPU in {name} leaves it idle afterwards"
        evidence.append("That waiting is the GPU's own work. The saving is the time for which it then stands idle.")
    if calling > blocked / 10:
        evidence.append(f"The calls that read take another {ms(calling)}.")
    if lines[1:]:
        evidence.append(f"It also blocks at {', '.join(at(place) for place, _ in lines[1:4])}.")
    yield Candidate(
        "sync",
        title,
        "Keep values on the GPU and read them every hundredth step, and avoid shapes that depend on the data.",
        evidence,
        cut(reads, 0.99),
        (0.6, 1.15),
        of="both",
        place=lines[0][0] if lines else None,
        waits=waits,
    )


def _reads_of_values(ledger: StepBudget, waiting: set[Operation]) -> list[Operation]:
    """Calls that only fetch a few values. They go with their waits, whereas `nonzero`, say, still has its work."""
    stretch = ledger.stretch
    is_download = stretch.named(stretch.work, lambda name: "DtoH" in name or "DeviceToHost" in name)
    does_more = set(pick(ledger.call, stretch.launchers)[~is_download].tolist())
    return [
        each
        for each in ledger.operations()
        if each in waiting and each.short_name in _READS and each.row not in does_more and each.work_ns < _FEW_VALUES_NS
    ]
