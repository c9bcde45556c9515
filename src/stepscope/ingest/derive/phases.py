"""Phases, from the calls that the watch saw or that a trace shows."""

import numpy as np

from stepscope.contract.layout import Call
from stepscope.contract.warnings import FORWARD_INFERRED
from stepscope.ingest.derive.timeline import BACKWARD, FORWARD, INPUT, OPTIMIZER, OTHER, PROFILER, Steps, phase_spans
from stepscope.ingest.recording import Recording, Spans
from stepscope.ingest.watch_recording import Calls
from stepscope.store.arrays import Array
from stepscope.store.intervals import Intervals, containing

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


def phases_of(recording: Recording, calls: Calls, steps: Steps) -> Spans:
    """Besides the calls themselves, some of the gaps between them are forward: not all of it is in modules."""
    phases = np.array([_PHASE_OF[call] for call in Call])[calls.call]
    work = calls.take(np.flatnonzero(~np.isin(calls.call, (Call.ZERO_GRAD, Call.PAUSE))))
    if not (work and recording.watch):  # a trace's calls hold all of its operators, in modules or not
        return phase_spans((calls, phases))
    work.reorder(np.argsort(work.start, kind="stable"))
    step = containing(steps, work.start)
    before, after = work.call[:-1], work.call[1:]
    opens_closure = (before == Call.OPTIMIZER) & (work.start[1:] < work.end[:-1]) & (after != Call.FETCH)
    gaps = Intervals(np.where(opens_closure, work.start[:-1], work.end[:-1]), work.start[1:])
    has_no_module = (after == Call.BACKWARD) & ~np.isin(step[1:], step[work.call == Call.FORWARD])
    recording.warn(
        FORWARD_INFERRED,
        int(np.count_nonzero(has_no_module & (step[1:] >= 0))),
        "In steps that call no nn.Module, forward is all the time before backward, hand-written updates included.",
    )
    is_forward = opens_closure | has_no_module | _within_a_forward_pass(work, step)
    return phase_spans((calls, phases), (gaps.take(is_forward & (gaps.end > gaps.start)), FORWARD))


def _within_a_forward_pass(work: Calls, step: Array) -> Array:
    """For each gap, whether it is between modules that lead to backward, or is the loss after the last of them.

    A gap before the first module runs again is the rest of a loop, such as an environment's step, and is not.
    """
    is_module = work.call == Call.FORWARD
    continues = np.append(False, is_module[:-1] & (step[1:] == step[:-1]))
    continues &= is_module | (work.call == Call.BACKWARD)
    firsts = np.flatnonzero(~continues)
    run = np.cumsum(~continues) - 1
    ends_in_backward = work.call[np.append(firsts[1:], len(work)) - 1] == Call.BACKWARD
    within: Array = continues & ends_in_backward[run] & (work.key != work.key[firsts][run])
    return within[1:]
