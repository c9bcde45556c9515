"""Generation that runs the whole text through the model again for each token."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from stepscope.diagnose.budget.pieces import PICKS_A_TOKEN, Operation, Shape, is_matrix_work, usual_ns
from stepscope.diagnose.budget.step_budget import CALL_NS, StepBudget
from stepscope.diagnose.candidates import Candidate, cut
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import ms

_DISPATCH_NS = 3_000  # for each event of a call, however little it computes
_ROWS_LIKE_ONE_READING = 16  # where no peak is known: a product of fewer rows takes as long as reading the weights


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    operations = [each for each in ledger.operations() if each.phase == "forward"]
    tokens = _growing_tokens(operations) if ledger.scope.kind in ("decode", "inference") else {}
    if not (tokens and any(each.short_name in PICKS_A_TOKEN for each in ledger.operations(claimed_too=True))):
        return
    repeated = [each for each in operations if each.step in tokens and _spans_the_text(each, tokens[each.step])]

    def saved(each: Operation) -> float:
        left = _for_one_token(each, tokens[each.step])
        if ledger.on_gpu:
            return 1 - left / max(each.work_ns, 1)
        # The text is longer in the mean step than in the window, and one token's work is the same in both.
        return 1 - (left + CALL_NS + _DISPATCH_NS * each.events) / ledger.recorded_steps / max(each.ns, 1)

    lengths = [shape[-1] for shape in tokens.values()]
    yield Candidate(
        "kv_cache",
        "Each token recomputes the whole text",
        "Pass the model only the new token and its cache of keys and values, or call generate() with use_cache=True.",
        [
            f"The model gets {lengths[0]:,} tokens in one step and {lengths[1]:,} in the next.",
            f"Work on all of them takes {ms(ledger.work_per_step(repeated))} a step.",
        ],
        cut(repeated, saved),
        (0.75, 1.15),
        of="work",
    )


def _growing_tokens(operations: list[Operation]) -> dict[int, Shape]:
    """By step, the indices of a lookup that gets one more each time."""
    by_table: dict[Shape, dict[int, Shape]] = defaultdict(dict)
    for each in operations:
        if each.short_name == "embedding" and len(each.shapes) > 1:
            by_table[each.shapes[0]][each.step] = each.shapes[1]  # the last, since an encoder may share the table
    # The largest is the vocabulary. Tables of positions are looked up for the whole text even with a cache.
    by_step = by_table[max(by_table, key=math.prod, default=())]
    pairs = list(pairwise(by_step.values()))
    return by_step if pairs and all(later == (*earlier[:-1], earlier[-1] + 1) for earlier, later in pairs) else {}


def _spans_the_text(operation: Operation, tokens: Shape) -> bool:
    return any({tokens[-1], math.prod(tokens)} & set(shape) for shape in operation.shapes)


def _for_one_token(operation: Operation, tokens: Shape) -> float:
    """A layer still reads all of its weights, and attention all of the keys and values."""
    share = operation.work_ns / tokens[-1]
    if not is_matrix_work(operation):
        return share
    reading = operation.work_ns * _ROWS_LIKE_ONE_READING / math.prod(tokens)
    return min(max(share, usual_ns(operation, faster=tokens[-1]) or reading), operation.work_ns)
