"""An operator far from its roofline, or work that moves far more data than its result needs.

Traces record no data flow, so a tensor is followed from one operator to the next by its size.
"""

import math
import re
from collections.abc import Iterator
from itertools import pairwise, zip_longest
from operator import attrgetter
from typing import NamedTuple

from stepscope.analyses.common.stacks import Line
from stepscope.analyses.contention import MUCH_OF_THE_TIME
from stepscope.diagnose import assumptions
from stepscope.diagnose.assumptions import Gain
from stepscope.diagnose.budget.pieces import SAME_IN_LIKE_CALLS, Operation
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, by_line, cut, grouped, rule, with_backward
from stepscope.diagnose.remedies import Advice, Remedy
from stepscope.diagnose.wording import main_operators, sized, work_each_step

# An operator is far from its roofline if it takes this many times as long as a healthy one, and is not too short to
# judge. Other families vary too much: random numbers, sorting, pooling.
_FAR = {"matmul": 4, "convolution": 6, "copy": 8, "pointwise": 12, "reduction": 12}
_FAR_ON_A_GPU = 4
_SHORTEST_NS = 100_000
_SHORTEST_ON_A_GPU_NS = 20_000
_PLAIN = re.compile(r"add|sub|mul|sum|mean|copy|clone|contiguous|reshape|flatten|to|cat|stack")
_SHAPES_NAMED = 3
_DIMENSIONS_OF_IMAGES = 4

_FAR_MORE = 8  # A wasteful tensor has this many times the elements of what it was made from, or of what is kept.
_SMALL_TENSOR = 1024  # elements
_NEARBY = 12  # A tensor is followed for this many operators.
_FIRST_USE = 4  # The operator that shows the size of a result comes within this many.
_BROADCASTS = {
    "add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "minimum", "maximum", "cosine_similarity",
}  # fmt: skip
_SPREADS = {
    "repeat", "repeat_interleave", "tile", "one_hot", "diag", "diag_embed", "eye", "to_dense", "expand", "expand_as",
    "broadcast_to", "kron", "outer",
}  # fmt: skip
# After anything else, such as an activation, the large tensor is needed as it is.
_SIMPLE = _BROADCASTS | _SPREADS | {
    "pow", "square", "abs", "neg", "sqrt", "to", "type_as", "contiguous", "clone", "reshape", "flatten", "view",
    "unsqueeze", "squeeze", "permute", "transpose", "t", "numpy_T", "detach", "where", "masked_fill",
}  # fmt: skip
_SHRINKS = {"sum", "mean", "norm", "linalg_norm", "linalg_vector_norm", "any", "all", "cosine_similarity", "gather"}
_NARROWS = {"select", "slice", "narrow", "diag", "diagonal", "trace", "index"}
_JOINS = {"cat", "concat", "vstack", "hstack"}
_INSTEAD_OF_SPREADING = {
    "one_hot": "Index the table, with nn.Embedding or gather, in place of multiplying by one-hot rows.",
    "diag": "Multiply by the vector, with broadcasting, in place of its diagonal matrix.",
    "to_dense": "Keep it sparse, with torch.sparse.mm or index_add.",
}

# A join appends if one input is this share of all. A tensor grows if slow appends see it at several rising sizes.
_APPENDS = 0.75
_SLOW_APPEND_NS = 20_000
_SEVERAL_SIZES = 3


class Waste(NamedTuple):
    title: str
    remedy: Remedy
    evidence: str
    operations: list[Operation]
    gain: Gain = assumptions.NO_WASTED_DATA


@rule(
    "slow_op",
    finds="Products, convolutions and copies 4 to 12 times slower than is usual, in every call; a large intermediate "
    "that is only reduced, a result that is mostly thrown away, a tensor grown by `cat`",
    leaves=f"{assumptions.MENDED_OPERATOR_SLOWDOWN} times the usual time; about {assumptions.NO_WASTED_DATA.left:.0%}",
    seen_in=("operators", "roofline"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    operations = budget.operations("work")
    for waste in wasted_data(operations):
        affected = with_backward(waste.operations, operations)
        yield Candidate(
            title=waste.title,
            remedy=waste.remedy,
            evidence=[waste.evidence, f"That takes {work_each_step(budget, affected)}, in {main_operators(affected)}."],
            cuts=cut(affected, waste.gain.share),
            spread=waste.gain.spread,
            side="work",
        )
    if budget.share_off_the_cpu() < MUCH_OF_THE_TIME:  # Without its cores, any operator is far from the roofline.
        yield from _far_from_the_roofline(budget, operations)


def wasted_data(operations: list[Operation]) -> Iterator[Waste]:
    forward = [each for each in operations if not each.node and each.phase != "optimizer"]
    by_line_and_kind: dict[tuple[str, Line], Waste] = {}
    for waste in (*_blown_up(forward), *_thrown_away(forward)):
        key = waste.title, waste.operations[0].place
        earlier = by_line_and_kind[key].operations if key in by_line_and_kind else []
        by_line_and_kind[key] = waste._replace(operations=earlier + waste.operations)
    yield from by_line_and_kind.values()
    yield from _grown_by_copying(forward)


def _far_from_the_roofline(budget: StepBudget, operations: list[Operation]) -> Iterator[Candidate]:
    # An operator that is slow by its nature is so in every call, and one that was interrupted only in some.
    slow = [
        each
        for calls in grouped(operations, attrgetter(*SAME_IN_LIKE_CALLS))
        if _is_far(min(calls, key=lambda each: each.work_ns), budget.on_gpu)
        for each in calls
    ]
    for own in grouped(slow, lambda each: ((each.forward or each).name, each.place)):
        worst = max(own, key=lambda each: each.work_ns)
        ideal_ns = sum(max(each.compute_ns or 0, each.memory_ns or 0) for each in own)
        efficiency = ideal_ns / sum(each.work_ns for each in own)
        yield Candidate(
            title=f"{(worst.forward or worst).name} runs far slower than the device allows",
            remedy=_remedy_for(worst, budget.on_gpu),
            evidence=[
                f"It takes {work_each_step(budget, own)}, at {efficiency:.1%} of what the device can do.",
                f"The slowest call is {worst.name} on {sized(*worst.shapes[:_SHAPES_NAMED])}.",
            ],
            cuts=cut(
                own, lambda each: 1 - assumptions.MENDED_OPERATOR_SLOWDOWN * (each.usual_ns() or 0) / each.work_ns
            ),
            spread=assumptions.MENDED_OPERATOR,
            side="work",
        )


def _is_far(operation: Operation, on_gpu: bool) -> bool:
    usual_ns, times = operation.usual_ns(), _FAR.get(operation.family or "")
    if not (usual_ns and times) or not (operation.is_matrix_work or _PLAIN.fullmatch(operation.short_name)):
        return False
    shortest_ns, times = (_SHORTEST_ON_A_GPU_NS, _FAR_ON_A_GPU) if on_gpu else (_SHORTEST_NS, times)
    return operation.work_ns > max(shortest_ns, times * usual_ns)


def _remedy_for(operation: Operation, on_gpu: bool) -> Remedy:
    autotune = " If shapes never change, set torch.backends.cudnn.benchmark = True." if on_gpu else ""
    if operation.family == "convolution":
        shapes = (operation.forward or operation).shapes
        if not shapes or len(shapes[0]) == _DIMENSIONS_OF_IMAGES:  # channels_last refuses any other tensor.
            return Advice(f"Try model.to(memory_format=torch.channels_last), or a smaller, undilated kernel.{autotune}")
        layout = "torch.channels_last_3d, or " if len(shapes[0]) > _DIMENSIONS_OF_IMAGES else ""
        return Advice(f"Try {layout}a smaller, undilated kernel.{autotune}")
    if operation.is_matrix_work:
        return Advice("Join small matrix products into one, and keep inputs contiguous.")
    if any(strides and strides[-1] > 1 for strides in operation.strides):
        return Advice(
            "It reads memory out of order. Keep the tensor in the layout that is used, so that it need not be permuted."
        )
    return Advice("Write into a tensor that exists already, or fuse it with its neighbours by torch.compile.")


def _blown_up(forward: list[Operation]) -> Iterator[Waste]:
    """Find tensors far larger than what they were made from, which are then only summed or multiplied down again."""
    taken: set[Operation] = set()
    for position, first in enumerate(forward):
        name = first.short_name
        if first in taken or not (name in _SPREADS or name in _BROADCASTS):
            continue
        following = forward[position + 1 : position + _NEARBY]
        size = _size_of_result(first, following)
        if size < _FAR_MORE * max(first.largest_input, _SMALL_TENSOR):
            continue
        chain = [first]
        for each in following if name not in _SHRINKS else ():
            if size in map(math.prod, each.shapes):
                chain.append(each)
                if each.short_name not in _SIMPLE:
                    break
        last = chain[-1]
        # A layer's input can be a broadcast sum and still hold that much information for its weights.
        multiplies = last.family == "matmul" and (name in _SPREADS or last.short_name != "linear")
        if last.short_name in _SHRINKS or (multiplies and not name.startswith("expand")):
            taken.update(chain)
            in_general = "Compute the result directly, with matmul, einsum or torch.cdist."
            yield Waste(
                "A large intermediate tensor is made only to be reduced",
                Advice(_INSTEAD_OF_SPREADING.get(name.removesuffix("_embed"), in_general)),
                f"{first.name} turns {first.largest_input:,} elements into {size:,}, for {last.name} to shrink.",
                chain,
            )


def _size_of_result(operation: Operation, following: list[Operation]) -> int:
    """Results are not recorded, so this works out a broadcast's, and takes any other from the next larger input."""
    if operation.short_name in _BROADCASTS:
        operands = map(reversed, operation.shapes[:2])
        return math.prod(max(sizes) for sizes in zip_longest(*operands, fillvalue=1))
    sizes = (each.largest_input for each in following[:_FIRST_USE])
    return next((size for size in sizes if size > operation.largest_input), 0)


def _thrown_away(forward: list[Operation]) -> Iterator[Waste]:
    """Find products and sorts of which only a slice is ever used."""
    for position, (first, second) in enumerate(pairwise(forward)):
        is_sort = first.short_name in ("sort", "argsort")
        if not (is_sort or first.family == "matmul") or second.short_name not in _NARROWS or not second.shapes:
            continue
        whole, (_, _, *following) = second.shapes[0], forward[position : position + _NEARBY]
        given = first.shapes[0] if first.shapes else ()
        if whole[:-1] != given[:-1] or (is_sort and whole != given):
            continue
        users = [each for each in following if whole in each.shapes and each.step == first.step]
        kept = next((each.largest_input for each in following if each.short_name not in _NARROWS and each.shapes), None)
        # Several selections share a result out, as among query, key and value.
        is_shared_out = sum(each.short_name in _NARROWS - {"slice"} for each in (second, *users)) > 1
        is_used_whole = not is_sort and any(each.short_name not in _NARROWS for each in users)
        if kept is not None and not (is_shared_out or is_used_whole) and _FAR_MORE * kept <= math.prod(whole):
            yield Waste(
                "Most of a result is thrown away",
                Advice(
                    "Use torch.topk." if is_sort else "Take the rows that are needed first, and multiply only those."
                ),
                f"{first.name} gives {sized(whole)}, and {second.name} keeps a small part.",
                [first],
            )


def _grown_by_copying(forward: list[Operation]) -> Iterator[Waste]:
    for joins in by_line(each for each in forward if each.short_name in _JOINS and each.place[0]):
        appends = [each for each in joins if each.largest_input >= _APPENDS * sum(map(math.prod, each.shapes)) > 0]
        is_slow = sum(each.work_ns for each in appends) > _SLOW_APPEND_NS * len(appends)
        rising_sizes = 1 + sum(later.largest_input > earlier.largest_input for earlier, later in pairwise(appends))
        sizes_by_module = (len({each.largest_input for each in own}) for own in grouped(appends, attrgetter("module")))
        if is_slow and min(rising_sizes, max(sizes_by_module)) >= _SEVERAL_SIZES:
            largest = max(each.largest_input for each in appends)
            yield Waste(
                "A tensor grows by being copied whole",
                Advice("Collect the parts in a list and join them once, or write them into a tensor made beforehand."),
                f"Each torch.cat copies all that came before, up to {largest:,} elements.",
                joins,
                assumptions.JOINED_ONCE,
            )
