"""Many small operators, whose time goes into being called."""

import re
from collections import Counter
from collections.abc import Iterator
from statistics import median

from stepscope.analyses.common.stacks import NO_LINE
from stepscope.contract.warnings import STEPS_ARE_CYCLES
from stepscope.diagnose.budget.pieces import PICKS_A_TOKEN, Activity, Operation, is_matrix_work, usual_ns
from stepscope.diagnose.budget.step_budget import CALL_NS, StepBudget
from stepscope.diagnose.candidates import Candidate, by_line, cut, total, with_backward
from stepscope.diagnose.savings import SavingEstimator
from stepscope.diagnose.wording import main_operators, ms

_LOOP = 12  # calls of one operator from one line and module in a step
_LOOP_OVER_MODULES = 32
_LOOP_WITHOUT_SHAPES = 256
_TINY_NS = 150_000
_DISPATCH_NS = 1_500
_LEFT_BY_GRAPHS = 0.15
_SAVED_OF_A_SEQUENCE = 0.5  # its steps still run one after another
_NEARBY = 4
_RECURRENT = re.compile(r"^(lstm|gru|rnn_\w+?)(_cell)?$")
_SPLITS = {"unbind", "split", "chunk", "split_with_sizes"}
_TAKES = {"select", "slice", "index", "index_select", "narrow", "unsqueeze", "lift_fresh"}
_GATHERS = {"cat", "stack", "concat", "vstack", "hstack"}


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    operations = [each for each in ledger.operations() if not each.is_claimed and each.phase != "optimizer"]
    has_lines = ledger.process["watched"]  # a trace has at most functions, in which a model looks like a loop
    called = [each for each in operations if not each.is_compiled and (not each.node or _is_in_a_hook(each))]
    for loop in _loops(called, _turns(ledger, called), has_lines) if has_lines or not ledger.on_gpu else ():
        if not _feeds_on_itself(loop, called):
            yield from _in_a_loop(ledger, loop, with_backward(loop, operations))
    yield from _evaluation_in_small_batches(ledger)
    if ledger.stretch.has_device:
        yield from _bound_by_launches(ledger, operations)


def _is_in_a_hook(operation: Operation) -> bool:
    """Or in a custom backward: autograd's own work has the line of its forward."""
    if operation.forward is None:  # a custom Function is no operator, and its node's name has no number
        return (operation.node or "").endswith("Backward") and operation.place != NO_LINE
    return operation.place not in (operation.forward.place, NO_LINE)


def _turns(ledger: StepBudget, operations: list[Operation]) -> dict[Operation, int]:
    """Within which an operator must repeat. A cycle's actions and updates each need the one before, and are no loop."""
    if not ledger.rows(f"FROM warnings WHERE process = $1 AND code = '{STEPS_ARE_CYCLES}'"):
        return {each: each.step for each in operations}
    started = ledger.stretch.events["start"][[each.row for each in operations]]
    return dict(zip(operations, ledger.stretch.phases["start"].searchsorted(started, "right").tolist(), strict=True))


def _loops(operations: list[Operation], turn: dict[Operation, int], has_lines: bool) -> list[list[Operation]]:
    """Lines that repeat their operators. Those that take turns are one loop."""
    in_module = Counter((turn[each], each.place, each.module, each.name) for each in operations)
    on_line = Counter((turn[each], each.place, each.name, each.inputs) for each in operations)

    def repeats(each: Operation) -> bool:
        if has_lines and each.place != NO_LINE and in_module[turn[each], each.place, each.module, each.name] >= _LOOP:
            return True
        needed = _LOOP_OVER_MODULES if each.inputs[0] else _LOOP_WITHOUT_SHAPES
        return on_line[turn[each], each.place, each.name, each.inputs] >= needed

    lines = [own for own in by_line(operations).values() if 2 * sum(map(repeats, own)) > len(own)]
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


def _feeds_on_itself(loop: list[Operation], called: list[Operation]) -> bool:
    """Whether each pass needs the last one's result, so that no batching is possible. Traces record no data flow."""
    names = {each.short_name for each in loop}
    if "embedding" in names and names & PICKS_A_TOKEN:
        return True
    step, own = loop[0].step, set(loop)
    in_step = [each for each in called if each.step == step]
    positions = [position for position, each in enumerate(in_step) if each in own]
    first, stop = positions[0], positions[-1] + 1
    before, within = in_step[max(first - _NEARBY, 0) : first + _NEARBY], in_step[first:stop]
    if any(each.short_name in _SPLITS for each in before) or sum(each.short_name in _TAKES for each in within) >= _LOOP:
        return False
    if any(map(_RECURRENT.search, names)):
        return True
    # Layers applied to whole batches, with nothing new going in and no results gathered, are a chain.
    products = [each for each in loop if is_matrix_work(each) and each.shapes]
    is_gathered = any(each.short_name in _GATHERS for each in in_step[stop - 1 : stop + _NEARBY])
    return not is_gathered and any(len(each.shapes[0]) > 1 and each.shapes[0][0] > 1 for each in products)


def _evaluation_in_small_batches(ledger: StepBudget) -> Iterator[Candidate]:
    """No window records evaluation, but training's forward shows what a sample costs in a full batch."""
    kinds = ledger.rows(
        """
        SELECT kind, median(samples) AS batch, sum(forward_ns) / sum(samples) AS ns FROM steps
        WHERE process = $1 AND steady AND samples > 0 GROUP BY kind
        """
    )
    training, evaluation = (next((row for row in kinds if row["kind"] == kind), None) for kind in ("train", "eval"))
    if not (training and evaluation) or _LOOP * evaluation["batch"] > training["batch"]:
        return
    pieces = [each for each in ledger.sampled(Activity.TORCH) if each.kind == "eval"]
    if evaluation["ns"] > 2 * training["ns"]:
        yield Candidate(
            "tiny_ops",
            f"Evaluation runs in batches of {evaluation['batch']:,.0f}",
            "Evaluate in batches as large as those of training.",
            [f"A sample's forward takes {ms(evaluation['ns'])} there, and {ms(training['ns'])} in training."],
            cut(pieces, 1 - training["ns"] / evaluation["ns"]),
            (0.65, 1.12),
        )


def _in_a_loop(ledger: StepBudget, loop: list[Operation], affected: list[Operation]) -> Iterator[Candidate]:
    each_ns = sum(each.host_ns for each in loop) / len(loop)
    if each_ns > _TINY_NS:
        return
    spent = sum(each.host_ns + CALL_NS for each in affected)
    # Backward does about twice the forward's work. Slices' gradients, each as large as the whole, go with the loop.
    batched = sum(map(_batched_ns, loop)) * (3 if len(affected) > len(loop) else 1)
    share = 1 - _LEFT_BY_GRAPHS if ledger.on_gpu else min(1 - batched / spent, 0.97)
    fix = "Do it in one call for the whole batch, with indexing, masks, bmm or torch._foreach, or compile the loop."
    if any(_RECURRENT.search(each.short_name) for each in loop):
        fix, share = (
            "Give the whole sequence to nn.LSTM, nn.GRU or nn.RNN in one call.",
            min(share, _SAVED_OF_A_SEQUENCE),
        )
    if share >= 0.5:
        yield Candidate(
            "tiny_ops",
            "A Python loop of small operators",
            fix,
            [
                f"A step calls {len(loop) / ledger.recorded_steps:,.0f} operators here, in {ms(total(loop))}.",
                f"The main ones are {main_operators(loop)}.",
            ],
            cut(affected, share),
            (0.65, 1.12),
        )


def _batched_ns(operation: Operation) -> float:
    """Its part of one large call, which reads shared weights once."""
    own = max(operation.host_ns - _DISPATCH_NS * operation.events, 0)
    if operation.compute_ns is not None and is_matrix_work(operation):
        return min(own, operation.compute_ns / 0.5)
    usual = usual_ns(operation)
    return min(own, usual) if usual is not None else own / 2


def _bound_by_launches(ledger: StepBudget, operations: list[Operation]) -> Iterator[Candidate]:
    in_model = [each for each in operations if each.phase in ("forward", "backward")]
    kernels = [each.work_ns for each in in_model if each.work_ns]
    if len(kernels) < _LOOP_OVER_MODULES * ledger.recorded_steps:
        return
    # A call that takes long for a reason of its own, such as loading a kernel, is not dispatch.
    lengths = ledger.stretch.events["end"] - ledger.stretch.events["start"]
    quick = [each for each in in_model if lengths[each.row] < 10 * _TINY_NS]
    yield Candidate(
        "tiny_ops",
        "The GPU waits for the host to launch small kernels",
        'Use torch.compile(mode="reduce-overhead") or CUDA graphs, or a larger batch.',
        [
            f"A step has {len(kernels) / ledger.recorded_steps:,.0f} operators that launch work.",
            f"Half of them keep the GPU busy for {ms(median(kernels))} or less.",
            *(
                []
                if ledger.process["watched"]
                else ["The profiler's own cost is assumed; `stepscope run` measures it."]
            ),
        ],
        cut(quick, 1 - _LEFT_BY_GRAPHS),
        (0.5, 1.15),
        is_host_bound_verdict=True,
    )
