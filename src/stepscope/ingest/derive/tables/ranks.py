"""Builds the small tables by which ranks are compared: their collectives, their waits, and where each was last."""

import numpy as np

from stepscope.contract.criteria import waits_for_ranks
from stepscope.ingest.derive.attribution.host_events import HostEvents
from stepscope.ingest.derive.attribution.stacks import innermost_sites, user_stacks
from stepscope.ingest.derive.device.collectives import CollectiveInfo, find_collectives
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.tables.columns import NamedTables, interval_columns, site_columns, when_columns
from stepscope.ingest.derive.timeline import BACKWARD, StepTimeline
from stepscope.ingest.recording import Recording, Samples, Site, WatchRecording
from stepscope.store.arrays import Array, distinct_rows, pick, sum_by, where_value
from stepscope.store.columns import Coded, Columns, Nullable, from_rows

_ENGINE = "_engine_run_backward"
_PHASE_BY_FILE = {
    "torch/utils/data/": "input",
    "torch/autograd/__init__": "backward",
    "torch/optim/": "optimizer",
    "torch/nn/modules/": "forward",
}


def rank_tables(host: HostEvents, launches: Launches, timeline: StepTimeline, samples: Samples) -> NamedTables:
    recording = host.recording
    yield "collectives", _collectives(host, launches, timeline)
    samples = samples.take((samples.worker < 0) & (samples.stack >= 0)) if recording.watch else Samples()
    is_waiting = _is_waiting(recording, samples)
    yield "step_samples", _step_samples(recording, samples, is_waiting, timeline)
    rows = [_last_place(recording, recording.watch, samples, is_waiting, timeline)] if recording.watch else []
    yield "collective_calls", from_rows("collective_calls", recording.collective_calls)
    yield "last_places", from_rows("last_places", rows)


def _collectives(host: HostEvents, launches: Launches, timeline: StepTimeline) -> Columns:
    found, infos = find_collectives(host.recording, host.tree, launches)
    step_row, phase = timeline.at(found.issued)
    # In backward, the line would be that of whichever gradient filled the bucket.
    site = np.where(phase == BACKWARD, -1, pick(host.attribution.site, found.issuer))
    return {
        **{name: Coded(found.info, [getattr(info, name) for info in infos]) for name in CollectiveInfo._fields},
        "device": Nullable(found.device),
        **interval_columns(found),
        "counted_ns": found.counted,
        "exposed_ns": found.exposed,
        "blocking_ns": found.blocking,
        **when_columns(timeline, step_row, phase),
        **site_columns(host.recording, site),
    }


def _waits(site: Site) -> bool:
    return waits_for_ranks(site.file, site.function)


def _is_waiting(recording: Recording, samples: Samples) -> Array:
    """Mark the samples that wait for other ranks, by their innermost frame or by a call such as `work.wait()`."""
    in_a_wait = where_value(recording.sites, innermost_sites(recording)[samples.stack], _waits)
    return in_a_wait | where_value(recording.names, samples.callee, lambda name: name.endswith(".wait"))


def _step_samples(recording: Recording, samples: Samples, is_waiting: Array, timeline: StepTimeline) -> Columns:
    step_row, phase = timeline.at(samples.end)
    in_hook = (phase == BACKWARD) & ~is_waiting & _is_called_by_autograd(recording)[samples.stack]
    rows = (is_waiting | in_hook) & ((recording.process.world_size or 0) > 1)
    cells, cell = distinct_rows([phase[rows], step_row[rows]])
    weight = samples.end - samples.start
    return {
        "waiting_ns": sum_by(cell, np.where(is_waiting, weight, 0)[rows], len(cells)),
        "hook_ns": sum_by(cell, np.where(in_hook, weight, 0)[rows], len(cells)),
        **when_columns(timeline, cells[:, 1], cells[:, 0]),
    }


def _is_called_by_autograd(recording: Recording) -> Array:
    """Mark the stacks that go on below the frame in which autograd's engine runs."""
    is_engine = where_value(recording.sites, innermost_sites(recording), lambda site: site.function == _ENGINE)
    has_engine = is_engine.copy()
    for stack, (caller, _) in enumerate(recording.stacks):  # Callers come before their callees.
        if caller >= 0 and has_engine[caller]:
            has_engine[stack] = True
    return has_engine & ~is_engine


def _last_place(
    recording: Recording, watch: WatchRecording, samples: Samples, is_waiting: Array, timeline: StepTimeline
) -> tuple[object, ...]:
    """Return the row that says where the process crashed, or else where it was last seen in the user's code."""
    steps = int(timeline.steps.number.max(initial=-1)) + 1 if watch.gaps else len(timeline.steps)
    steps, error = steps - int(np.count_nonzero(timeline.steps.cut_short)), watch.crash.error if watch.crash else None
    in_users_code = np.flatnonzero(pick(user_stacks(recording), samples.stack) >= 0)
    if (watch.crash and watch.crash.file) or not len(in_users_code):
        place = watch.crash[1:] if watch.crash else (None, None, None)
        return recording.process.end_ns, steps, None, *place, None, None, watch.is_finished, error
    last = int(in_users_code[-1])
    frames = frames_of(recording, int(samples.stack[last]))
    phases = (phase for each in frames for part, phase in _PHASE_BY_FILE.items() if part in (each.file or ""))
    waits_in = None
    if is_waiting[last]:
        waits_in = frames[-1].function if _waits(frames[-1]) else list(recording.names)[samples.callee[last]]
    changed = np.flatnonzero(samples.stack[:last] != samples.stack[last]).max(initial=-1)
    still_ns = int(samples.end[last] - samples.end[changed + 1])
    own = next(each for each in reversed(frames) if each.user)
    return int(samples.end[last]), steps, next(phases, "other"), *own[:3], waits_in, still_ns, watch.is_finished, error


def frames_of(recording: Recording, stack: int) -> list[Site]:
    """List a stack's frames, outermost first."""
    stacks, sites, frames = list(recording.stacks), list(recording.sites), []
    while stack >= 0:
        stack, site = stacks[stack]
        frames.append(sites[site])
    return frames[::-1]
