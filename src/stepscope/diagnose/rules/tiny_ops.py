"""Many small operators, whose time goes into being called."""

import re
from collections import Counter
from collections.abc import Iterator
from statistics import fmean, median

from stepscope.analyses.common.stacks import NO_LINE
from stepscope.contract.units import duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.budget.pieces import Operation, total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, by_line, cut, is_most_of, rule, with_backward
from stepscope.diagnose.remedies import Advice, Compile
from stepscope.diagnose.wording import a_step, main_operators

# A line is in a loop if, in one step, it calls one operator this many times: in one module; on equal shapes in any
# modules; or at all, where shapes were not recorded.
_LOOP = 12
_LOOP_OVER_MODULES = 32
_LOOP_WITHOUT_SHAPES = 256
_TINY_NS = 150_000  # The mean operator of a loop must be shorter than this.
_WORTH_BATCHING = 0.5  # of the loop's time
_NEARBY = 4  # The operators that split a loop's input or gather its results lie within this many of it.
_MANY_KERNELS = 32  # in a step
_LONGEST_DISPATCH_NS = 1_500_000  # A longer call has a reason of its own, such as loading a kernel.

_RECURRENT = re.compile(r"^(lstm|gru|rnn_\w+?)(_cell)?$")
_SPLITS = {"unbind", "split", "chunk", "split_with_sizes"}
_TAKES = {"select", "slice", "index", "index_select", "narrow", "unsqueeze", "lift_fresh"}
_GATHERS = {"cat", "stack", "concat", "vstack", "hstack"}


@rule(
    "tiny_ops",
    finds="A Python loop of small operators, unless each pass needs the last one's result; "
    "a GPU that waits for launches",
    leaves=f"The same work in one call, or {1 - assumptions.SAVED_OF_A_RECURRENT_LOOP:.0%} of a loop over a recurrent "
    f"cell; {assumptions.FEWER_LAUNCHES.left:.0%} of the host's time",
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    operations = [each for each in budget.operations("host") if each.phase != "optimizer"]
    has_lines = budget.process["watched"]  # A trace has at most functions, in which a model looks like a loop.
    if has_lines or not budget.on_gpu:
        called = [each for each in operations if not each.is_compiled and (not each.node or _is_in_a_hook(each))]
        for loop in _loops(called, _turns(budget, called), has_lines):
            if not _feeds_on_itself(budget, loop, called):
                yield from _batchable_loop(budget, loop, with_backward(loop, operations))
    if budget.recorded.has_device:
        yield from _bound_by_launches(budget, operations)


def _is_in_a_hook(operation: Operation) -> bool:
    """Whether backward work is the user's own, in a hook or a custom backward. Autograd's has its forward's line."""
    if operation.forward is None:  # A custom Function is no operator, and its node's name has no number.
        return (operation.node or "").endswith("Backward") and operation.place != NO_LINE
    return operation.place not in (operation.forward.place, NO_LINE)


def _turns(budget: StepBudget, operations: list[Operation]) -> dict[Operation, int]:
    """Number the spans within which an operator must repeat to be in a loop.

    They are the steps, or the phases if steps are cycles, whose actions and updates each need the one before.
    """
    if not budget.steps_are_cycles:
        return {each: each.step for each in operations}
    started = budget.recorded.events["start"][[each.row for each in operations]]
    return dict(zip(operations, budget.recorded.phases["start"].searchsorted(started, "right").tolist(), strict=True))


def _loops(operations: list[Operation], turn: dict[Operation, int], has_lines: bool) -> list[list[Operation]]:
    """Find the lines that repeat their operators. Lines that alternate are one loop."""
    in_module = Counter((turn[each], each.place, each.module, each.name) for each in operations)
    on_line = Counter((turn[each], each.place, each.name, each.inputs) for each in operations)

    def repeats(each: Operation) -> bool:
        if has_lines and each.place != NO_LINE and in_module[turn[each], each.place, each.module, each.name] >= _LOOP:
            return True
        needed = _LOOP_OVER_MODULES if each.inputs[0] else _LOOP_WITHOUT_SHAPES
        return on_line[turn[each], each.place, each.name, each.inputs] >= needed

    lines = [own for own in by_line(operations) if is_most_of(sum(map(repeats, own)), len(own))]
    if not has_lines:
        lines = [list(filter(repeats, own)) for own in lines]
    loops: list[list[Operation]] = []
    reached = (-1, -1)
    for own in sorted(lines, key=lambda own: (own[0].step, own[0].row)):
        if (own[0].step, own[0].row) > reached:
            loops.append([])
        loops[-1] += own
        reached = max(reached, max((each.step, each.row) for each in own if each.step == own[0].step))
    return loops


def _feeds_on_itself(budget: StepBudget, loop: list[Operation], called: list[Operation]) -> bool:
    """Say whether each pass needs the last one's result, so that it cannot be batched.

    Where the inspection's data flow does not show that, it is guessed, since a chain can pass through Python's numbers.
    """
    names = {each.short_name for each in loop}
    has_a_cell = any(map(_RECURRENT.search, names))  # torch has one call for a whole sequence of those.
    if not has_a_cell and any(row["feeds_its_loop"] for each in loop for row in budget.inspected.calls_like(each)[:1]):
        return True
    if "embedding" in names and any(each.picks_a_token for each in loop):
        return True
    step, own = loop[0].step, set(loop)
    in_step = [each for each in called if each.step == step]
    positions = [position for position, each in enumerate(in_step) if each in own]
    first, stop = positions[0], positions[-1] + 1
    before, within = in_step[max(first - _NEARBY, 0) : first + _NEARBY], in_step[first:stop]
    if any(each.short_name in _SPLITS for each in before) or sum(each.short_name in _TAKES for each in within) >= _LOOP:
        return False
    if has_a_cell:
        return True
    # Layers applied to whole batches, with nothing new going in and no results gathered, are a chain.
    products = [each for each in loop if each.is_matrix_work and each.shapes]
    is_gathered = any(each.short_name in _GATHERS for each in in_step[stop - 1 : stop + _NEARBY])
    return not is_gathered and any(len(each.shapes[0]) > 1 and each.shapes[0][0] > 1 for each in products)


def _batchable_loop(budget: StepBudget, loop: list[Operation], affected: list[Operation]) -> Iterator[Candidate]:
    if fmean(each.host_ns for each in loop) > _TINY_NS:
        return
    host, (most, spread) = budget.recorded.host_costs, assumptions.BATCHED_LOOP
    spent_ns = sum(each.host_ns + host.call_ns for each in affected)
    batched_ns = sum(each.batched_ns(host, assumptions.FIXED_PRODUCT_SHARE_OF_PEAK) for each in loop)
    if len(affected) > len(loop):  # The gradients of slices, each as large as the whole, go with the loop.
        batched_ns *= 1 + assumptions.BACKWARD_PER_FORWARD
    share = assumptions.FEWER_LAUNCHES.share if budget.on_gpu else min(1 - batched_ns / spent_ns, most)
    advice = "Do it in one call for the whole batch, by indexing, masks, bmm or torch._foreach_*, or compile the loop."
    if any(_RECURRENT.search(each.short_name) for each in loop):
        advice = "Give the whole sequence to nn.LSTM, nn.GRU or nn.RNN in one call."
        share = min(share, assumptions.SAVED_OF_A_RECURRENT_LOOP)
    if share >= _WORTH_BATCHING:
        yield Candidate(
            title="A Python loop of small operators",
            remedy=Advice(advice),
            evidence=[
                f"{a_step(budget)} calls {budget.per_step(len(loop)):,.0f} operators here, in {duration(total(loop))}.",
                f"The main ones are {main_operators(loop)}.",
            ],
            cuts=cut(affected, share),
            spread=spread,
        )


def _bound_by_launches(budget: StepBudget, operations: list[Operation]) -> Iterator[Candidate]:
    in_model = [each for each in operations if each.phase in ("forward", "backward")]
    kernels = [each.work_ns for each in in_model if each.work_ns]
    if budget.per_step(len(kernels)) < _MANY_KERNELS:
        return
    lengths = budget.recorded.events["end"] - budget.recorded.events["start"]
    evidence = [
        f"{a_step(budget)} has {budget.per_step(len(kernels)):,.0f} operators that launch work.",
        f"Half of them keep the GPU busy for only {duration(median(kernels))} or less.",
    ]
    if not budget.process["watched"]:
        evidence.append("The profiler's own cost is estimated; `stepscope run` measures it.")
    share, spread = assumptions.FEWER_LAUNCHES
    yield Candidate(
        title="The GPU waits for the host to launch small kernels",
        remedy=Compile(mode="reduce-overhead"),
        evidence=evidence,
        cuts=cut((each for each in in_model if lengths[each.row] < _LONGEST_DISPATCH_NS), share),
        spread=spread,
        is_host_bound_verdict=True,
    )
