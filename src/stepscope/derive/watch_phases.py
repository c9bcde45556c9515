"""Phases of a run, from the calls that the watch saw."""

import numpy as np

from stepscope.derive.timeline import BACKWARD, FORWARD, INPUT, OPTIMIZER, OTHER, PROFILER, phase_spans
from stepscope.store.layout import Call
from stepscope.store.recording import Calls, Intervals, Recording, Spans

_PHASE_OF = {
    Call.FETCH: INPUT,
    Call.LOADER: INPUT,
    Call.FORWARD: FORWARD,
    Call.BACKWARD: BACKWARD,
    Call.OPTIMIZER: OPTIMIZER,
    Call.ZERO_GRAD: OPTIMIZER,
    Call.STEP: OTHER,
    Call.PAUSE: PROFILER,
}


def watch_phases(recording: Recording, calls: Calls) -> Spans:
    phases = np.array([_PHASE_OF[call] for call in Call])[calls.call]
    work = calls.take(np.flatnonzero(~np.isin(calls.call, (Call.ZERO_GRAD, Call.PAUSE))))
    work.reorder(np.argsort(work.start, kind="stable"))
    gaps = Intervals(work.end[:-1], work.start[1:])
    # The loss is usually computed outside any module, between the last forward call and backward.
    is_forward = (work.call[1:] == Call.BACKWARD) & (gaps.end > gaps.start)
    if Call.FORWARD in work.call:
        is_forward &= work.call[:-1] == Call.FORWARD
    else:
        recording.warn(
            "forward_inferred",
            int(np.count_nonzero(is_forward)),
            "No nn.Module ran, so forward is all the time leading up to backward, hand-written updates included.",
        )
    return phase_spans((calls, phases), (gaps.take(is_forward), FORWARD))
