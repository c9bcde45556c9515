"""Generation that runs the whole text through the model again for each token."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import Operation, Shape
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule
from stepscope.diagnose.remedies import Switch
from stepscope.diagnose.wording import work_each_step


@rule(
    "kv_cache",
    finds="A loop that picks a token, and gives the model one more in each step",
    leaves="One token's share of each operator, and one read of the weights",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    if budget.scope.kind not in ("decode", "inference"):
        return
    operations = [each for each in budget.operations() if each.phase == "forward"]
    tokens, host = _growing_tokens(operations), budget.recorded.host_costs
    if not (tokens and any(each.picks_a_token for each in budget.all_operations)):
        return
    repeated = [each for each in operations if each.step in tokens and _spans_the_text(each, tokens[each.step])]

    def saved(each: Operation) -> float:
        left_ns = _one_token_ns(each, tokens[each.step])
        if budget.on_gpu:
            return 1 - left_ns / max(each.work_ns, 1)
        # The text is longer in the mean step than in the window, and one token's work is the same in both.
        return 1 - budget.per_step(left_ns + host.call_ns + host.small_operator_ns * each.events) / max(each.ns, 1)

    first, second, *_ = (shape[-1] for shape in tokens.values())
    yield Candidate(
        title="Each token recomputes the whole text",
        remedy=Switch.USE_CACHE,
        evidence=[
            f"The model gets {first:,} tokens in one step and {second:,} in the next.",
            f"Work on all of them takes {work_each_step(budget, repeated)}.",
        ],
        cuts=cut(repeated, saved),
        spread=assumptions.CACHED_KEYS_AND_VALUES,
        side="work",
    )


def _growing_tokens(operations: list[Operation]) -> dict[int, Shape]:
    """Return, by step, the shape of the tokens that are looked up, if each step has one more than the last."""
    by_table: dict[Shape, dict[int, Shape]] = defaultdict(dict)
    for each in operations:
        if each.short_name == "embedding" and len(each.shapes) > 1:
            by_table[each.shapes[0]][each.step] = each.shapes[1]  # The last one counts: an encoder may share the table.
    # The largest is the vocabulary. Tables of positions are looked up for the whole text even with a cache.
    by_step = by_table[max(by_table, key=math.prod, default=())]
    pairs = list(pairwise(by_step.values()))
    return by_step if pairs and all(later == (*earlier[:-1], earlier[-1] + 1) for earlier, later in pairs) else {}


def _spans_the_text(operation: Operation, tokens: Shape) -> bool:
    return any({tokens[-1], math.prod(tokens)} & set(shape) for shape in operation.shapes)


def _one_token_ns(operation: Operation, tokens: Shape) -> float:
    """For one token, a layer still reads all of its weights, and attention all of the keys and values."""
    share_ns = operation.work_ns / tokens[-1]
    if not operation.is_matrix_work:
        return share_ns
    without_a_peak = operation.work_ns * assumptions.ROWS_PER_READ_OF_WEIGHTS / math.prod(tokens)
    return min(max(share_ns, operation.usual_ns(faster=tokens[-1]) or without_a_peak), operation.work_ns)
