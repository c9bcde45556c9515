"""The stepping thread and the phases of a trace that another tool recorded, from its annotations and operators."""

import numpy as np

from stepscope.derive.arrays import distinct, pick, where_value
from stepscope.derive.backward import Backward
from stepscope.derive.intervals import containing
from stepscope.derive.labels import BACKWARD_LABEL, FORWARD_LABEL, INPUT_LABEL, OPTIMIZER_LABEL, labelled, named
from stepscope.derive.nesting import Tree
from stepscope.derive.serving_steps import is_served
from stepscope.derive.timeline import BACKWARD, FORWARD, INPUT, OPTIMIZER, Steps, phase_spans
from stepscope.store.recording import Array, EventKind, Intervals, Recording, Spans


def stepping_thread(recording: Recording, backward: Backward) -> int:
    """The thread that marks steps, or else the busiest one that is not autograd's."""
    events = recording.events
    for marked in (
        named(recording, "ProfilerStep#"),
        named(recording, "Optimizer.step#"),
        is_served(recording),
        (events.kind == EventKind.OPERATOR) & (backward.node < 0),
        labelled(recording, FORWARD_LABEL) | labelled(recording, BACKWARD_LABEL),
        events.kind == EventKind.ANNOTATION,
        events.kind >= 0,
    ):
        if marked.any():
            return int(np.bincount(events.thread[marked]).argmax())
    return int(np.bincount(recording.frames.thread, minlength=1).argmax())


def trace_phases(recording: Recording, tree: Tree, backward: Backward, thread: int, steps: Steps) -> Spans:
    events = recording.events
    on_thread = events.thread == thread
    loading = on_thread & named(recording, "enumerate(DataLoader)#")
    updating = on_thread & named(recording, "Optimizer.step#")
    clearing = on_thread & named(recording, "Optimizer.zero_grad#")
    serving = on_thread & is_served(recording)

    def intervals(chosen: Array) -> Intervals:
        return Intervals(events.start[chosen], events.end[chosen])

    if recording.process.tool == "mxnet":  # its engine runs all phases at once, on threads of its own
        return phase_spans((Intervals(), FORWARD))
    if not (events.kind == EventKind.OPERATOR).any():  # as from Nsight without `emit_nvtx`
        return phase_spans(
            (intervals(loading | (on_thread & labelled(recording, INPUT_LABEL))), INPUT),
            (intervals(updating | clearing | (on_thread & labelled(recording, OPTIMIZER_LABEL))), OPTIMIZER),
            (intervals(on_thread & labelled(recording, BACKWARD_LABEL)), BACKWARD),
            (intervals(serving | (on_thread & labelled(recording, FORWARD_LABEL))), FORWARD),
        )
    # A trace can lack autograd's thread. The program's own label is then the only sign of backward.
    said_backward = on_thread & where_value(recording.names, events.code, BACKWARD_LABEL.fullmatch)
    said_backward &= not (~on_thread & (backward.node >= 0)).any()

    is_work = said_backward | (events.kind != EventKind.ANNOTATION)
    outermost = is_work & (pick(tree.nearest(is_work | loading | clearing), tree.parent) < 0)
    # What autograd's own threads run between nodes, such as DDP's last copies, is backward as well.
    in_backward = said_backward | (backward.node >= 0)
    in_backward |= ~on_thread & np.isin(events.thread, distinct(events.thread[in_backward]))
    rows = np.flatnonzero(outermost & (in_backward | (on_thread & (events.kind == EventKind.OPERATOR))))
    rows = rows[np.argsort(events.start[rows], kind="stable")]

    breaks = [steps.start, steps.end, events.start[loading], events.start[updating], events.end[updating]]
    runs, is_backward = _runs(intervals(rows), in_backward[rows], np.sort(np.concatenate(breaks)))
    step = containing(steps, runs.start)
    before_backward = np.append(is_backward[1:] & (step[1:] == step[:-1]), False)[: len(runs)]
    in_update = tree.nearest(updating)[rows[np.searchsorted(events.start[rows], runs.start)]] >= 0
    is_forward = ~is_backward & (before_backward | (~np.isin(step, step[is_backward]) & ~in_update))
    return phase_spans(
        (intervals(loading), INPUT),
        (intervals(updating | clearing), OPTIMIZER),
        (runs.take(is_backward), BACKWARD),
        (runs.take(is_forward), FORWARD),
        (intervals(serving), FORWARD),  # a replayed graph has no operators to show it
    )


def _runs(work: Intervals, is_backward: Array, breaks: Array) -> tuple[Intervals, Array]:
    """Join neighbouring operators of one direction, with the gaps between them, unless a break intervenes."""
    if not work:
        return work, is_backward
    section = np.searchsorted(breaks, work.start, side="right")
    first = np.flatnonzero(np.append(True, (np.diff(section) != 0) | (is_backward[1:] != is_backward[:-1])))
    return Intervals(work.start[first], np.maximum.reduceat(work.end, first)), is_backward[first]
