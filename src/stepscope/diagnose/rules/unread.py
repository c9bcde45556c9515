"""Results that nobody reads, whole or in large part."""

import math
from collections.abc import Iterator

from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import Operation
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule, with_backward
from stepscope.diagnose.remedies import Advice, Remedy, Switch
from stepscope.diagnose.wording import main_operators, sized, work_each_step

_SMALL_PART = 0.35  # of a result's rows
_NEARLY_ALL = 0.9  # If this much of a step's matrix work is unread, the program is timing a model.
_LABELLED_ROWS = Advice("Pick the positions whose labels count before the last layer, and apply it only to those.")


@rule(
    "unread",
    finds=f"Results that no operator reads; products of which under {_SMALL_PART:.0%} of the rows are read, or have "
    "labels. It needs [the inspection](savings.md#the-inspection)",
    leaves=f"{assumptions.NOT_COMPUTED.left:.0%}, and the rows that are read",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    operations = budget.operations("both")
    yield from _partly_read(budget, operations)
    yield from _never_read(budget, operations)


def _partly_read(budget: StepBudget, operations: list[Operation]) -> Iterator[Candidate]:
    inspected, (gain, spread) = budget.inspected, assumptions.NOT_COMPUTED
    # Rows of padding have no labels either, and are another rule's.
    limit = _SMALL_PART * inspected.real_share
    unread = inspected.shares(operations, lambda row: 1 - row["share_read"] if 0 < row["share_read"] < limit else 0)
    if not (products := [each for each in operations if unread[each] and each.family == "matmul"]):
        return
    largest = max(products, key=lambda each: each.work_ns)
    use = min(inspected.calls_like(largest), key=lambda row: row["share_read"] or 1)
    remedy: Remedy = Switch.LAST_LOGITS
    if "loss" in use["reader"] and (
        losses := [each for each in operations if _is_its_loss(each, largest, use["reader"])]
    ):
        remedy, unread = _LABELLED_ROWS, unread | dict.fromkeys(losses, unread[largest])
    affected = with_backward((each for each in operations if unread[each]), operations)
    # The gradient of a slice is as large as the whole, and goes with it.
    result = (*largest.shapes[0][:-1],) if largest.shapes else ()
    slices = [each for each in operations if each.forward and _takes_a_part(each.forward, result)]
    yield Candidate(
        title="A layer computes rows that nobody reads",
        remedy=remedy,
        evidence=[
            f"{largest.name} runs on {sized(*largest.shapes[:2])}, and {use['reader']} uses "
            f"{use['share_read']:.1%} of its rows.",
            f"With all that depends on its size, it takes {work_each_step(budget, [*affected, *slices])}.",
        ],
        cuts=cut(affected, lambda each: gain * unread[each.forward or each] * budget.share_computing(each))
        | cut(slices, gain * unread[largest]),
        spread=spread,
        side="work",
        place=largest.place,
    )


def _is_its_loss(operation: Operation, product: Operation, name: str) -> bool:
    """A loss that ignores labels is given all the rows, unlike one that follows a slice."""
    return operation.name == name and bool(operation.shapes) and 2 * _rows(operation) > _rows(product)


def _rows(operation: Operation) -> int:
    """Count the rows of a product's or a loss's activations. A bias comes first in some products."""
    shape = next((each for each in operation.shapes if len(each) > 1), (1, 1))
    is_loss_over_positions = "loss" in operation.name and len(shape) > 2
    return math.prod(shape) // shape[1 if is_loss_over_positions else -1]


def _takes_a_part(operation: Operation, leading: tuple[int, ...]) -> bool:
    is_slice = operation.short_name in ("select", "slice", "narrow", "index", "index_select")
    return is_slice and bool(operation.shapes) and operation.shapes[0][:-1] == leading


def _never_read(budget: StepBudget, operations: list[Operation]) -> Iterator[Candidate]:
    unread = budget.inspected.shares(operations, lambda row: row["share_read"] == 0)
    dead, products = [each for each in operations if unread[each]], [each for each in operations if each.is_matrix_work]
    measure = products or operations
    if sum(each.work_ns * unread[each] for each in measure) >= _NEARLY_ALL * sum(each.work_ns for each in measure):
        return
    gain, spread = assumptions.NOT_COMPUTED
    yield Candidate(
        title="A result is computed that nobody reads",
        remedy=Advice("Leave it out, or compute it only in the steps that use it."),
        evidence=[
            f"In the inspected step, nothing used what {main_operators(dead)} led to.",
            f"That takes {work_each_step(budget, dead)}.",
        ],
        cuts=cut(dead, lambda each: gain * unread[each]),
        spread=spread,
        side="both",
    )
