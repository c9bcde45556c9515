"""Work on positions that only pad a batch."""

import json
import math
from collections.abc import Iterator

from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import Operation, Shape
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, grouped, rule, with_backward
from stepscope.diagnose.remedies import Advice, Switch
from stepscope.diagnose.wording import work_each_step
from stepscope.store.database import Row

_PAST_THE_LONGEST = 0.2  # Padding to a round size adds less than this share of the positions.
_MOSTLY_PADDING = 0.45  # Any batch of mixed lengths has some, so that is a fault only below this share of real ones.
_STRIDES = (1, 2, 4, 8, 16, 32)  # by which convolutions shorten a sequence of numbers
_SORT_BY_LENGTH = Advice(
    "Put sequences of like length into one batch, by sorting or a sampler with buckets, or pack several into one row."
)


@rule(
    "padding",
    finds=f"Batches of which {_PAST_THE_LONGEST:.0%} or more lies past the longest sequence, or under "
    f"{_MOSTLY_PADDING:.0%} is real. It needs [the inspection](savings.md#the-inspection)",
    leaves="The work up to the longest sequence; or, if batches end there already, "
    f"{assumptions.POSITIONS_WITH_BUCKETS} times the real positions",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    if budget.scope.kind == "decode":  # Its mask covers the cache, and its work only one position.
        return
    batches = budget.inspected.padding
    by_length = grouped(batches, lambda row: row["length"])
    fixed = {rows[0]["length"] for rows in by_length if len({row["step"] for row in rows}) > 1}

    def fixed_length(row: Row) -> int:
        return int(row["length"]) if row["length"] in fixed else 0

    for alike in grouped(sorted(batches, key=fixed_length, reverse=True), fixed_length):
        yield from _padded(budget, alike)


def _padded(budget: StepBudget, batches: list[Row]) -> Iterator[Candidate]:
    sequences = sum(row["sequences"] for row in batches)
    length, longest = (sum(row[key] * row["sequences"] for row in batches) / sequences for key in ("length", "longest"))
    real = sum(row["real"] for row in batches) / sequences
    is_overlong = longest <= (1 - _PAST_THE_LONGEST) * length
    if not (is_overlong or real < _MOSTLY_PADDING * length):
        return
    kept = (longest if is_overlong else min(assumptions.POSITIONS_WITH_BUCKETS * real, longest)) / length
    operations = [each for each in budget.operations("work") if each.phase != "optimizer"]
    axes: dict[Operation, int] = {}
    for step in grouped(operations, lambda each: each.step):
        axes |= _padded_axes([each for each in step if each.is_compiled or not each.node], batches)
    affected = with_backward((each for each in axes if axes[each]), operations)

    def saved(each: Operation) -> float:
        left = kept ** axes[each if axes.get(each) else each.forward or each]
        return assumptions.SHORTER_BATCHES.share * (1 - left) * budget.share_computing(each)

    unit = "tokens" if batches[0]["are_tokens"] else "positions"
    evidence = [
        f"Sequences are padded to {length:,.0f} {unit}, of which {real:,.0f} are real on average; a batch's "
        f"longest has {longest:,.0f}.",
        f"Work that grows with that length takes {work_each_step(budget, affected)}.",
    ]
    if any(each.is_compiled for each in affected):
        evidence.append("Compiled code is made again for new shapes, so round the lengths up to a few sizes.")
    yield Candidate(
        title=f"{1 - real / length:.0%} of each batch is padding",
        remedy=Switch.DYNAMIC_PADDING if is_overlong else _SORT_BY_LENGTH,
        evidence=evidence,
        cuts=cut(affected, saved),
        spread=assumptions.SHORTER_BATCHES.spread,
        side="work",
        clue=str(round(length)),
        is_exclusive=False,
    )


def _padded_axes(operations: list[Operation], batches: list[Row]) -> dict[Operation, int]:
    """Count along how many padded axes each of a step's operators works. That is two for attention's scores."""
    sizes = {(row["sequences"], _length_in(operations, row), row["are_tokens"]) for row in batches}

    def axes(operation: Operation) -> int:
        found = max((_axes_of(shape, *size) for shape in operation.shapes for size in sizes), default=0)
        return 2 if found and operation.family == "attention" else found

    return {each: axes(each) for each in operations}


def _length_in(operations: list[Operation], batch: Row) -> int:
    """Where lengths vary, a timed step has another than the inspected ones. The first input of that form shows it."""
    shape, axis = tuple(json.loads(batch["shape"])), batch["axis"]
    shapes = [own for each in operations for own in each.shapes if len(own) == len(shape)]
    alike = [own for own in shapes if (own[:axis], own[axis + 1 :]) == (shape[:axis], shape[axis + 1 :])]
    return next((own[axis] for own in alike if own[axis] > 1 and shape not in alike), int(batch["length"]))


def _axes_of(shape: Shape, sequences: int, length: int, are_tokens: bool) -> int:
    if sequences * length == shape[0] and sequences > 1:
        return 1
    if not any(size % sequences == 0 for size in shape[:2]) or len(shape) < 3:  # A weight has neither form.
        return 0
    if shape[-2:] == (length, length) and math.prod(shape[:-2]) > sequences:
        return 2
    strides = _STRIDES[:1] if are_tokens else _STRIDES
    slack = 0 if are_tokens else 1 + length / 100  # Convolutions without padding of their own trim the ends.
    return int(
        any(abs(size - length / stride) <= slack / stride + (stride > 1) for size in shape for stride in strides)
    )
