"""Transfers to the device that are pageable, or many."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

import numpy as np

from stepscope.diagnose.budget.pieces import Operation
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, by_line, cut
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import counted
from stepscope.store.arrays import pick, sum_by

_MANY = 8
_SMALL_NS = 200_000  # larger ones are data that has to move, as in offloading
_LONGEST_CALL_NS = 1_000_000


def suspects(ledger: StepBudget, pricing: SavingEstimator) -> Iterator[Candidate]:
    stretch, work = ledger.stretch, ledger.stretch.work
    if not stretch.has_device:
        return
    by_row = {each.row: each for each in ledger.operations()}
    uploads: dict[Operation, list[int]] = defaultdict(list)
    for row in np.flatnonzero(stretch.named(work, lambda name: "HtoD" in name or "HostToDevice" in name)).tolist():
        if work["launch"][row] >= 0 and (operation := by_row.get(int(ledger.call[work["launch"][row]]))):
            uploads[operation].append(row)
    # The first copy of a program also sets the device up, which no fix here would spare.
    own_ns = sum_by(
        pick(ledger.call, pricing.graph.segments.owner), pricing.graph.recorded.astype(int), len(ledger.call)
    )
    uploads = {each: rows for each, rows in uploads.items() if own_ns[each.row] < _LONGEST_CALL_NS + 4 * each.work_ns}
    pinned = stretch.named(work, lambda name: "Pinned" in name)
    repeated = [
        each
        for place, operations in by_line(uploads).items()
        if len(operations) >= _MANY * ledger.recorded_steps and median(each.work_ns for each in operations) < _SMALL_NS
        for each in operations
    ]
    if repeated:
        yield Candidate(
            "copy",
            "Many separate copies to the GPU",
            "Move constants there once, as buffers, and join what changes into one tensor before copying it.",
            [_how_many(ledger, uploads, repeated)],
            cut(repeated, 0.85),
            (0.5, 1.15),
            of="both",
            waits=pricing.waits_in(repeated),
        )
    blamed = set(repeated)
    if pageable := [each for each, rows in uploads.items() if not pinned[rows].all() and each not in blamed]:
        # Pinned memory about doubles the rate, and the host no longer waits.
        yield Candidate(
            "copy",
            "Copies to the GPU from pageable memory block the host",
            "Pass pin_memory=True to the DataLoader, and non_blocking=True to .to().",
            [_how_many(ledger, uploads, pageable)],
            cut(pageable, 0.6),
            (0.6, 1.3),
            of="both",
            waits=pricing.waits_in(pageable),
        )


def _how_many(ledger: StepBudget, uploads: dict[Operation, list[int]], chosen: list[Operation]) -> str:
    sizes = ledger.stretch.work["bytes"][[row for each in chosen for row in uploads[each]]]
    in_all = f", of {ledger.per_step(sizes.tolist()) / 2**20:,.2f} MiB in all" if (sizes >= 0).all() else ""
    return f"A step makes {counted(len(chosen) / ledger.recorded_steps, 'copy', 'copies')}{in_all}."
