"""An operator far from its roofline, or work that moves far more data than its result needs."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise, zip_longest
from typing import NamedTuple

from stepscope.analyses.common.stacks import Line
from stepscope.diagnose.budget.pieces import Operation, is_matrix_work, repeated_calls, usual_ns
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, by_line, cut, with_backward
from stepscope.diagnose.contention import MUCH_OF_THE_TIME, share_off_the_cpu
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import main_operators, ms, sized

# So many times what a healthy one takes. Other families vary too much to judge: random numbers, sorting, pooling.
_FAR = {"matmul": 4, "convolution": 6, "copy": 8, "pointwise": 12, "reduction": 12}
_FAR_ON_A_GPU = 4
_SHORTEST_NS = 100_000
_SHORTEST_ON_A_GPU_NS = 20_000
_PLAIN = re.compile(r"add|sub|mul|sum|mean|copy|clone|contiguous|reshape|flatten|to|cat|stack")


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    operations = [each for each in ledger.operations() if not each.is_work_claimed]
    for waste in wasted_data(operations):
        affected = with_backward(waste.operations, operations)
        evidence = [
            waste.evidence,
            f"That takes {ms(ledger.work_per_step(affected))} a step, in {main_operators(affected)}.",
        ]
        yield Candidate(
            "slow_op", waste.title, waste.fix, evidence, cut(affected, waste.share), (0.65, 1.15), "work", waste.place
        )

    if share_off_the_cpu(ledger) >= MUCH_OF_THE_TIME:  # without its cores any operator is far from the roofline
        return
    # An operator that is slow by its nature is so in every call, and one that was interrupted only in some.
    slow = [
        each
        for calls in repeated_calls(operations)
        if _is_far_from_its_roofline(min(calls, key=lambda each: each.work_ns), ledger.on_gpu)
        for each in calls
    ]
    groups = defaultdict(list)
    for each in slow:
        groups[(each.forward or each).name, each.place].append(each)
    for (name, _place), own in groups.items():
        worst = max(own, key=lambda each: each.work_ns)
        ideal = sum(max(each.compute_ns or 0, each.memory_ns or 0) for each in own)
        yield Candidate(
            "slow_op",
            f"{name} is far from its roofline",
            _fix(worst),
            [
                f"It takes {ms(ledger.work_per_step(own))} a step, at {ideal / sum(each.work_ns for each in own):.1%}"
                " of what the device can do.",
                f"The slowest call is {worst.name} on {' and '.join(map(sized, worst.shapes[:3]))}.",
            ],
            cut(own, lambda each: 1 - 2 * (usual_ns(each) or 0) / each.work_ns),
            (0.4, 1.2),
            of="work",
        )


def _is_far_from_its_roofline(operation: Operation, on_gpu: bool) -> bool:
    usual, times = usual_ns(operation), _FAR.get(operation.family or "")
    if not (usual and times) or not (is_matrix_work(operation) or _PLAIN.fullmatch(operation.short_name)):
        return False
    shortest, times = (_SHORTEST_ON_A_GPU_NS, _FAR_ON_A_GPU) if on_gpu else (_SHORTEST_NS, times)
    return operation.work_ns > max(shortest, times * usual)


def _fix(operation: Operation) -> str:
    if any(strides and strides[-1] > 1 for strides in operation.strides) and not is_matrix_work(operation):
        return (
            "It reads memory out of order. Keep the tensor in the layout that is used, so that it need not be permuted."
        )
    if operation.family == "convolution":
        return "Try channels_last, or a smaller, undilated kernel. On a CPU, try torch.set_flush_denormal(True)."
    if is_matrix_work(operation):
        return "Join small products into one, and keep inputs contiguous. On a CPU, try torch.set_flush_denormal(True)."
    return "Write into a tensor that exists already, or fuse it with its neighbours by torch.compile."


# MERGED Finds work that moves far more data than its result needs. Traces have no data flow, so tensors go by their sizes.

_FAR_MORE = 8
_NEARBY = 12  # operators
_BROADCASTS = {
    "add",
    "sub",
    "mul",
    "div",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "minimum",
    "maximum",
    "cosine_similarity",
}
_SPREADS = {"repeat", "repeat_interleave", "tile", "one_hot", "diag", "diag_embed", "eye", "to_dense", "expand"}
_SPREADS |= {"expand_as", "broadcast_to", "kron", "outer"}
# After anything else, such as an activation, the large tensor is needed as it is.
_SIMPLE = _BROADCASTS | _SPREADS | {
    *("pow", "square", "abs", "neg", "sqrt", "to", "type_as", "contiguous", "clone", "reshape", "flatten", "view"),
    *("unsqueeze", "squeeze", "permute", "transpose", "t", "numpy_T", "detach", "where", "masked_fill"),
}  # fmt: skip
_SHRINKS = {"sum", "mean", "norm", "linalg_norm", "linalg_vector_norm", "any", "all", "cosine_similarity", "gather"}
_NARROWS = {"select", "slice", "narrow", "diag", "diagonal", "trace", "index"}
_DENSE_GRADIENT = 32


class Waste(NamedTuple):
    title: str
    fix: str
    evidence: str
    operations: list[Operation]
    share: float
    place: Line | None = None  # if not the slowest line


def wasted_data(operations: list[Operation]) -> Iterator[Waste]:
    forward = [each for each in operations if not each.node and each.phase != "optimizer"]
    alike: dict[tuple[str, object], Waste] = {}
    for waste in (*_blown_up(forward), *_thrown_away(forward)):
        key = waste.title, waste.operations[0].place
        alike[key] = waste._replace(operations=[*(alike[key].operations if key in alike else ()), *waste.operations])
    yield from alike.values()
    yield from _grown_by_copying(forward)
    yield from _dense_gradients(operations)


def _broadcast_size(operation: Operation) -> int:
    return math.prod(max(sizes) for sizes in zip_longest(*map(reversed, operation.shapes[:2]), fillvalue=1))


def _blown_up(forward: list[Operation]) -> Iterator[Waste]:
    """A tensor far larger than what it was made from, which is then only summed or multiplied down again."""
    taken: set[Operation] = set()
    for position, first in enumerate(forward):
        name = first.short_name
        if first in taken or not (name in _SPREADS or name in _BROADCASTS):
            continue
        following = forward[position + 1 : position + _NEARBY]
        size = _broadcast_size(first) if name in _BROADCASTS else 0
        if name in _SPREADS:
            size = next((each.largest_input for each in following[:4] if each.largest_input > first.largest_input), 0)
        if size < _FAR_MORE * max(first.largest_input, 1024):
            continue
        chain = [first]
        for each in following if name not in _SHRINKS else ():
            if size in map(math.prod, each.shapes):
                chain.append(each)
                if each.short_name not in _SIMPLE:
                    break
        last = chain[-1]
        # A layer's input can be a broadcast sum and still hold that much information for its weights.
        multiplies = is_matrix_work(last) and (name in _SPREADS or last.short_name != "linear")
        if last.short_name in _SHRINKS or (multiplies and last.family == "matmul" and not name.startswith("expand")):
            taken.update(chain)
            fix = {
                "one_hot": "Index the table, with nn.Embedding or gather, in place of multiplying by one-hot rows.",
                "diag": "Multiply by the vector, with broadcasting, in place of its diagonal matrix.",
                "to_dense": "Keep it sparse, with torch.sparse.mm or index_add.",
            }.get(name.removesuffix("_embed"), "Compute the result directly, with matmul, einsum or torch.cdist.")
            evidence = f"{first.name} turns {first.largest_input:,} elements into {size:,}, for {last.name} to shrink."
            yield Waste("A large intermediate tensor is made only to be reduced", fix, evidence, chain, 0.9)


def _thrown_away(forward: list[Operation]) -> Iterator[Waste]:
    """A product or a sort of which only a slice is ever used."""
    for position, (first, second) in enumerate(pairwise(forward)):
        is_sort = first.short_name in ("sort", "argsort")
        if not (is_sort or first.family == "matmul") or second.short_name not in _NARROWS or not second.shapes:
            continue
        whole, following = second.shapes[0], forward[position + 2 : position + _NEARBY]
        if whole[:-1] != (first.shapes or [()])[0][:-1] or (is_sort and whole != first.shapes[0]):
            continue
        users = [each for each in following if whole in each.shapes and each.step == first.step]
        kept = next((each.largest_input for each in following if each.short_name not in _NARROWS and each.shapes), None)
        narrowings = sum(each.short_name in _NARROWS - {"slice"} for each in (second, *users))
        # Several selections share a result out, as among query, key and value.
        if kept is None or narrowings > 1 or (not is_sort and any(each.short_name not in _NARROWS for each in users)):
            continue
        if _FAR_MORE * kept <= math.prod(whole):
            fix = "Use torch.topk." if is_sort else "Take the rows that are needed first, and multiply only those."
            evidence = f"{first.name} gives {sized(whole)}, and {second.name} keeps a small part."
            yield Waste("Most of a result is thrown away", fix, evidence, [first], 0.9)


def _grown_by_copying(forward: list[Operation]) -> Iterator[Waste]:
    for own in by_line(each for each in forward if each.short_name in ("cat", "concat", "vstack", "hstack")).values():
        appends = [each for each in own if each.largest_input >= 0.75 * sum(map(math.prod, each.shapes)) > 0]
        grows = sum(later.largest_input > earlier.largest_input for earlier, later in pairwise(appends))
        is_large = sum(each.work_ns for each in appends) > 20_000 * len(appends)
        if len({each.largest_input for each in appends}) >= 3 and is_large and own[0].place[0]:
            by_module = defaultdict(set)
            for each in appends:
                by_module[each.module].add(each.largest_input)
            if grows >= 2 and max(map(len, by_module.values())) >= 3:
                fix = "Collect the parts in a list and join them once, or write them into a tensor made beforehand."
                largest = max(each.largest_input for each in appends)
                evidence = f"Each torch.cat copies all that came before, up to {largest:,} elements."
                yield Waste("A tensor grows by being copied whole", fix, evidence, own, 0.93)


def _dense_gradients(operations: list[Operation]) -> Iterator[Waste]:
    """A table's gradient is as large as the table, and the optimizer goes through all of it."""
    lookups = [each for each in operations if each.short_name in ("embedding", "embedding_bag") and each.shapes[1:]]
    multiplied = {shape for each in operations if is_matrix_work(each) for shape in each.shapes}
    sparse = {
        each: each.shapes[0]
        for each in lookups
        if each.shapes[0][0] >= _DENSE_GRADIENT * math.prod(each.shapes[1]) and each.shapes[0] not in multiplied
    }
    backward = [each for each in operations if each.forward in sparse]
    tables = set(sparse.values())
    updates = [each for each in operations if each.phase == "optimizer" and tables.intersection(each.shapes)]
    if backward:
        first, table = next(iter(sparse.items()))
        yield Waste(
            "An embedding's gradient is dense, though few rows are used",
            "Pass sparse=True to the embedding, and train it with SparseAdam or SGD.",
            f"A step looks up {math.prod(first.shapes[1]):,} of {table[0]:,} rows, and fills and updates them all.",
            [*sparse, *updates],
            0.92,
            first.place,
        )
