"""Transfers to the device that are pageable, or many."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

import numpy as np

from stepscope.contract.units import counted, size
from stepscope.diagnose import assumptions
from stepscope.diagnose.assumptions import Gain
from stepscope.diagnose.budget.pieces import Operation
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, by_line, cut, rule
from stepscope.diagnose.remedies import Advice, Remedy, Switch
from stepscope.diagnose.wording import a_step
from stepscope.store.arrays import pick, sum_by

_MANY = 8  # copies from one line in a step
_SMALL_NS = 200_000  # A longer copy is data that has to move, as in offloading.
# A call that takes longer than these two together was doing something besides copying.
_LONGEST_CALL_NS = 1_000_000
_LONGEST_CALL_IN_COPIES = 4


@rule(
    "copy",
    finds="Copies to the GPU that are pageable, or many and small",
    leaves=f"{assumptions.PINNED_COPIES.left:.0%} or {assumptions.JOINED_COPIES.left:.0%}, and no wait",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    if not budget.recorded.has_device:
        return
    work, uploads = budget.recorded.work, _uploads(budget)

    def candidate(title: str, remedy: Remedy, operations: list[Operation], gain: Gain) -> Candidate:
        sizes = work["bytes"][[row for each in operations for row in uploads[each]]]
        in_all = f", of {size(round(budget.per_step(sum(sizes.tolist()))))} in all" if (sizes >= 0).all() else ""
        return Candidate(
            title=title,
            remedy=remedy,
            evidence=[f"{a_step(budget)} makes {counted(budget.per_step(len(operations)), 'copy', 'copies')}{in_all}."],
            cuts=cut(operations, gain.share),
            spread=gain.spread,
            side="both",
            waits=budget.replayed.waits_in(operations),
        )

    repeated = [
        each
        for own in by_line(uploads)
        if budget.per_step(len(own)) >= _MANY and median(each.work_ns for each in own) < _SMALL_NS
        for each in own
    ]
    if repeated:
        advice = Advice(
            "Move constants there once, as buffers, and join what changes into one tensor before copying it."
        )
        yield candidate("Many separate copies to the GPU", advice, repeated, assumptions.JOINED_COPIES)
    is_pinned, blamed = budget.recorded.named(work, lambda name: "Pinned" in name), set(repeated)
    if pageable := [each for each, rows in uploads.items() if not is_pinned[rows].all() and each not in blamed]:
        title = "Copies to the GPU from pageable memory block the host"
        yield candidate(title, Switch.PINNED_MEMORY, pageable, assumptions.PINNED_COPIES)


def _uploads(budget: StepBudget) -> dict[Operation, list[int]]:
    """Return the operations that copy to the device, each with the rows of its copies in `RecordedSteps.work`."""
    recorded, graph = budget.recorded, budget.replayed.graph
    by_row = {each.row: each for each in budget.operations()}
    is_upload = recorded.named(recorded.work, lambda name: "HtoD" in name or "HostToDevice" in name)
    launcher = pick(budget.outermost, recorded.work["launch"])
    uploads = defaultdict(list)
    for row in np.flatnonzero(is_upload).tolist():
        if operation := by_row.get(int(launcher[row])):
            uploads[operation].append(row)
    # The first copy of a program also sets the device up, which no fix here would spare.
    own_ns = sum_by(pick(budget.outermost, graph.segments.owner), graph.as_recorded.astype(int), len(budget.outermost))
    return {
        each: rows
        for each, rows in uploads.items()
        if own_ns[each.row] < _LONGEST_CALL_NS + _LONGEST_CALL_IN_COPIES * each.work_ns
    }
