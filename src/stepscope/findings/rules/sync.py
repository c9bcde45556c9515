"""The host waits for the device, which then has nothing to do until the host catches up."""

from collections.abc import Iterator

import numpy as np

from stepscope.derive.intervals import containing
from stepscope.findings.ledger import Ledger
from stepscope.findings.pricing import Pricing
from stepscope.findings.suspect import Suspect, heaviest
from stepscope.findings.wording import at, ms


def suspects(ledger: Ledger, pricing: Pricing) -> Iterator[Suspect]:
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
    often = ("once" if calls == 1 else f"{calls:,.3g} times") + " a step" * bool(ledger.scope.kind)
    yield Suspect(
        "sync",
        f"Waiting for the GPU in {name} leaves it idle afterwards",
        "Keep values on the GPU and read them every hundredth step, and avoid shapes that depend on the data.",
        [
            f"The host blocks {often}, for {ms(ledger.per_step(ns for _, ns in waited))}.",
            "That waiting is the GPU's own work. The saving is only the time for which it then stands idle.",
            *([f"It also blocks at {', '.join(at(place) for place, _ in lines[1:4])}."] if lines[1:] else []),
        ],
        {},
        (0.6, 1.15),
        place=lines[0][0] if lines else None,
        waits=[number for number, _, _ in found],
    )
