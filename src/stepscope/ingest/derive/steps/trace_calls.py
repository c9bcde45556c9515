"""Rebuilds the calls that the watch would have seen from another tool's annotations and operators."""

import re

import numpy as np

from stepscope.contract.layout import Call, Mode
from stepscope.ingest.derive.attribution.autograd import BackwardLinks
from stepscope.ingest.derive.filters import name_starts_with, named, rows_by_start
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.derive.steps.inference_servers import is_served
from stepscope.ingest.derive.steps.repetition import MODEL_WORK
from stepscope.ingest.recording import Calls, EventKind, Recording, concatenated
from stepscope.store.arrays import Array, distinct, pick
from stepscope.store.intervals import Intervals, containing, times_of

# These are the names that programs commonly give to a step and its parts.
STEP_LABEL = re.compile(r"(?i)\W*(?:train(?:ing)?[ _-]?)?(?:step|iter|iteration|batch)[\W_]{0,3}\d{0,18}\W*")
FORWARD_LABEL = re.compile(r"(?i)\W*(?:forward(?:[ _-]?pass)?|fwd)\W*")
BACKWARD_LABEL = re.compile(r"(?i)\W*(?:(?:loss\.)?backward(?:[ _-]?pass)?|bwd)\W*")
_INPUT_LABEL = re.compile(r"(?i)\W*(?:data[ _-]?load(?:ing|er)?|load[ _-]?(?:data|batch)|(?:get|next)[ _-]?batch)\W*")
_OPTIMIZER_LABEL = re.compile(r"(?i)\W*(?:optimizer|opt(?:im|imizer)?[ ._-]?step)\W*")
_LIGHTNINGS_STEP = re.compile(r"\[pl\]\[profile\]\[Strategy\]\w+\.(?:training|validation|test|predict)_step")
_LEARNING = Mode.GRAD | Mode.TRAINING


def stepping_thread(recording: Recording, backward: BackwardLinks) -> int:
    """Return the thread that marks steps, or else the busiest one that is not autograd's."""
    events = recording.events
    for marked in (
        name_starts_with(recording, "ProfilerStep#"),
        name_starts_with(recording, "Optimizer.step#"),
        is_served(recording),
        (events.kind == EventKind.OPERATOR) & (backward.node < 0),
        labelled(recording, FORWARD_LABEL) | labelled(recording, BACKWARD_LABEL),
        events.kind == EventKind.ANNOTATION,
        events.kind >= 0,
    ):
        if marked.any():
            return int(np.bincount(events.thread[marked]).argmax())
    return int(np.bincount(recording.frames.thread, minlength=1).argmax())


def trace_calls(recording: Recording, tree: Tree, backward: BackwardLinks, thread: int, marked: Intervals) -> Calls:
    """Return the thread's calls. `marked` has the steps that the program marked, and may be empty."""
    events = recording.events
    on_thread = events.thread == thread
    if recording.process.tool == "mxnet":  # Its engine runs all phases at once, on threads of its own.
        return Calls()
    chosen = {
        Call.FETCH: name_starts_with(recording, "enumerate(DataLoader)#"),
        Call.OPTIMIZER: name_starts_with(recording, "Optimizer.step#"),
        Call.ZERO_GRAD: name_starts_with(recording, "Optimizer.zero_grad#"),
        Call.FORWARD: is_served(recording),  # A replayed graph has no operators to show its forward.
    }
    has_operators = (events.kind == EventKind.OPERATOR).any()
    if not has_operators:  # Nsight records none without `emit_nvtx`.
        chosen[Call.FETCH] |= labelled(recording, _INPUT_LABEL)
        chosen[Call.OPTIMIZER] |= labelled(recording, _OPTIMIZER_LABEL)
        chosen[Call.FORWARD] |= labelled(recording, FORWARD_LABEL)
        chosen[Call.BACKWARD] = labelled(recording, BACKWARD_LABEL)
    chosen = {call: rows & on_thread for call, rows in chosen.items()}
    parts = []
    for call, is_call in chosen.items():
        rows = np.flatnonzero(tree.outermost(is_call))
        parts.append(calls_of(times_of(events, rows), call, events.code[rows] if call is Call.OPTIMIZER else 0))
    if has_operators:
        return concatenated(parts + _passes(recording, tree, backward, on_thread, chosen, marked))
    calls = concatenated(parts)
    passes = rows_by_start(calls, np.isin(calls.call, (Call.FORWARD, Call.BACKWARD)))
    learning = passes[:-1][(calls.call[passes[:-1]] == Call.FORWARD) & (calls.call[passes[1:]] == Call.BACKWARD)]
    calls.key[learning], calls.mode[learning] = 1, _LEARNING
    return calls


def calls_of(intervals: Intervals, call: Call, key: Array | int = 0, mode: Array | int = 0) -> Calls:
    return Calls.of(intervals.start, intervals.end, call=call, key=key, mode=mode, batch=-1)


def labelled(recording: Recording, label: re.Pattern[str]) -> Array:
    return named(recording, label.fullmatch, EventKind.ANNOTATION)


def _passes(
    recording: Recording,
    tree: Tree,
    backward: BackwardLinks,
    on_thread: Array,
    chosen: dict[Call, Array],
    marked: Intervals,
) -> list[Calls]:
    """Find the forward and backward passes, each a run of neighbouring operators with the gaps between them."""
    events, loading, updating = recording.events, chosen[Call.FETCH], chosen[Call.OPTIMIZER]
    # A trace can lack autograd's thread. The program's own label is then the only sign of backward.
    labelled_backward = on_thread & named(recording, BACKWARD_LABEL.fullmatch)
    labelled_backward &= not (~on_thread & (backward.node >= 0)).any()
    labelled_forward = on_thread & labelled(recording, _LIGHTNINGS_STEP)
    if labelled_forward.any():  # Lightning's step is forward, unless the program optimizes by hand inside it.
        trains = np.sort(events.start[updating | (backward.node >= 0)])
        labelled_forward &= np.searchsorted(trains, events.start) == np.searchsorted(trains, events.end)

    is_work = labelled_backward | labelled_forward | (events.kind != EventKind.ANNOTATION)
    outermost = is_work & (pick(tree.nearest(is_work | loading | chosen[Call.ZERO_GRAD]), tree.parent) < 0)
    # What autograd's own threads run between nodes, such as DDP's last copies, is backward as well.
    in_backward = labelled_backward | (backward.node >= 0)
    in_backward |= ~on_thread & np.isin(events.thread, distinct(events.thread[in_backward]))
    is_operator = on_thread & (events.kind == EventKind.OPERATOR)
    rows = rows_by_start(events, outermost & (in_backward | labelled_forward | is_operator))
    breaks = [marked.start, marked.end, events.start[loading], events.start[updating], events.end[updating]]
    runs, is_backward = _runs(times_of(events, rows), in_backward[rows], np.sort(np.concatenate(breaks)))

    def hold(wanted: Array) -> Array:
        return np.searchsorted(events.start[wanted], runs.start) < np.searchsorted(events.start[wanted], runs.end)

    is_model = is_operator & named(recording, MODEL_WORK.search) & (tree.nearest(loading) < 0)
    step = containing(marked, runs.start)
    before_backward = np.append(is_backward[1:] & (step[1:] == step[:-1]), False)[: len(runs)]
    # Only with gradients on has an operator a sequence number, which tells a closure from the update around it.
    learns = before_backward | hold(is_model & (events.sequence >= 0)) | hold(labelled_forward)
    in_update = tree.nearest(updating)[rows[np.searchsorted(events.start[rows], runs.start)]] >= 0
    infers = ~in_update & (~np.isin(step, step[is_backward]) | (hold(is_model) & (step < 0)))
    is_forward = ~is_backward & (learns | infers)
    if not marked and is_backward.any() and is_model.any():  # The first run may begin by setting the program up.
        first = rows[np.searchsorted(events.start[rows], events.start[is_model][0], side="right") - 1]
        runs.start[(runs.start < events.start[first]) & (runs.end > events.start[first])] = events.start[first]
    return [
        calls_of(runs.take(is_backward), Call.BACKWARD),
        calls_of(runs.take(is_forward), Call.FORWARD, learns[is_forward], np.where(learns[is_forward], _LEARNING, 0)),
    ]


def _runs(work: Intervals, is_backward: Array, breaks: Array) -> tuple[Intervals, Array]:
    """Join neighbouring work that is all backward or all not, and that no break divides. Also say which is which."""
    if not work:
        return work, is_backward
    section = np.searchsorted(breaks, work.start, side="right")
    first = np.flatnonzero(np.append(True, (np.diff(section) != 0) | (is_backward[1:] != is_backward[:-1])))
    return Intervals(work.start[first], np.maximum.reduceat(work.end, first)), is_backward[first]
