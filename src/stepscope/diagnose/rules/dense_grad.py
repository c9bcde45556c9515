"""A large embedding whose gradient is as large as the table, so that every step goes through all of it."""

import math
from collections import Counter
from collections.abc import Iterator

from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import Operation, Shape
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule
from stepscope.diagnose.remedies import SparseGradients
from stepscope.diagnose.wording import a_step, main_operators, work_each_step

_ROWS_PER_LOOKUP = 8  # With fewer rows for each that a step looks up, a sparse update is no quicker.


@rule(
    "dense_grad",
    finds=f"An embedding with {_ROWS_PER_LOOKUP} times as many rows as a step looks up, whose gradient is dense",
    leaves=f"{assumptions.SPARSE_GRADIENTS.left:.0%}, and {assumptions.SPARSE_ROW_SLOWDOWN} times the rows that are "
    "looked up",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    operations = budget.operations("both")
    tables = _large_tables(budget, operations)
    lookups = [each for each in operations if _is_a_lookup(each) and each.shapes[0] in tables]
    if not lookups:
        return
    of_lookups, (gain, spread) = set(lookups), assumptions.SPARSE_GRADIENTS
    unused = {table: max(1 - assumptions.SPARSE_ROW_SLOWDOWN * share, 0) for table, share in tables.items()}
    weights = {shape for each in operations if _is_a_lookup(each) for shape in each.shapes[:1]}
    weights |= {
        each.shapes[1] for each in operations if each.forward is None and each.is_matrix_work and each.shapes[1:]
    }

    def on_unused_rows(operation: Operation) -> float:
        if operation.forward in of_lookups and operation.forward:
            return unused[operation.forward.shapes[0]]
        # torch records no shapes for a long list, which then stands for all the weights.
        is_list = operation.phase == "optimizer" and operation.short_name.startswith(("_foreach", "_fused"))
        shapes = operation.shapes if operation.largest_input > 1 or not is_list else weights
        in_all = sum(map(math.prod, shapes))
        return sum(math.prod(shape) * unused.get(shape, 0) for shape in shapes) / max(in_all, 1)

    affected = [each for each in operations if each not in of_lookups and on_unused_rows(each)]
    first = max(lookups, key=lambda each: math.prod(each.shapes[0]))
    rows = first.shapes[0][0]
    yield Candidate(
        title="An embedding's gradient is dense, though few rows are used",
        remedy=SparseGradients(first.shapes[0]),
        evidence=[
            f"{a_step(budget)} looks up {tables[first.shapes[0]] * rows:,.0f} of {rows:,} rows, and fills and updates "
            "them all.",
            f"That takes {work_each_step(budget, affected)}, in {main_operators(affected)}.",
        ],
        cuts=cut(affected, lambda each: gain * on_unused_rows(each)),
        spread=spread,
        side="work",
        place=first.place,
        clue=str(rows),
    )


def _is_a_lookup(operation: Operation) -> bool:
    return operation.short_name in ("embedding", "embedding_bag") and len(operation.shapes) > 1


def _large_tables(budget: StepBudget, operations: list[Operation]) -> dict[Shape, float]:
    """Return the share of each table's rows that a step looks up. One that is also multiplied needs every row."""
    multiplied = {shape for each in operations if each.is_matrix_work for shape in each.shapes}
    sparse = budget.recorded.named(budget.recorded.events, lambda name: "sparse_backward" in name)
    is_sparse = set(budget.outermost[sparse].tolist())
    trained = {each.forward for each in operations if each.forward}
    trained -= {each.forward for each in operations if each.row in is_sparse}
    looked_up: Counter[tuple[Shape, int]] = Counter()
    for each in filter(_is_a_lookup, trained):
        looked_up[each.shapes[0], each.module] += math.prod(each.shapes[1])
    shares = {table: budget.per_step(count) / table[0] for (table, _), count in looked_up.items()}
    return {
        table: share for table, share in shares.items() if share * _ROWS_PER_LOOKUP <= 1 and table not in multiplied
    }
