"""The small tables by which ranks are compared."""

import re
from collections.abc import Iterator

import numpy as np

from stepscope.ingest.derive.attribution.modules_and_lines import Attribution
from stepscope.ingest.derive.attribution.stacks import user_stacks
from stepscope.ingest.derive.device.collectives import CollectiveInfo, find_collectives
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.derive.tables.events import interval_columns, site_columns, when_columns
from stepscope.ingest.derive.timeline import BACKWARD, PHASE_NAMES, StepTimeline
from stepscope.ingest.recording import Recording, Samples, Site
from stepscope.store.arrays import Array, pick, sum_by, where_value
from stepscope.store.columns import Coded, Columns, Nullable, from_rows

_WAITING_FILE = re.compile(r"torch/distributed/(distributed_c10d|_functional_collectives|fsdp/.*_fsdp_collectives)\.py")
_WAITING_IN_DDP = re.compile(r"_distributed_broadcast_coalesced|_pre_forward|_verify_param_shape|_sync_params")
_PHASE_BY_FILE = {
    "torch/utils/data/": "input",
    "torch/autograd/__init__": "backward",
    "torch/optim/": "optimizer",
    "torch/nn/modules/": "forward",
}


def rank_tables(
    recording: Recording,
    tree: Tree,
    launches: Launches,
    attribution: Attribution,
    timeline: StepTimeline,
    samples: Samples,
) -> Iterator[tuple[str, Columns]]:
    yield "collectives", _collectives(recording, tree, launches, attribution, timeline)
    samples = samples.take((samples.worker < 0) & (samples.stack >= 0)) if recording.watch else Samples()
    is_waiting = _is_waiting(recording, samples)
    yield "step_samples", _step_samples(recording, samples, is_waiting, timeline)
    yield "last_places", from_rows("last_places", list(_last_place(recording, samples, is_waiting, timeline)))


def _collectives(
    recording: Recording, tree: Tree, launches: Launches, attribution: Attribution, timeline: StepTimeline
) -> Columns:
    found, kinds = find_collectives(recording, tree, launches)
    step_row, phase = timeline.at(found.issued)
    # In backward, the line would be that of whichever gradient filled the bucket.
    site = np.where(phase == BACKWARD, -1, pick(attribution.site, found.issuer))
    return {
        **{name: Coded(found.kind, [getattr(kind, name) for kind in kinds]) for name in CollectiveInfo._fields},
        "device": Nullable(found.device),
        **interval_columns(found),
        "counted_ns": found.counted,
        "exposed_ns": found.exposed,
        "blocking_ns": found.blocking,
        **when_columns(timeline, step_row, phase),
        **site_columns(list(recording.sites), site),
    }


def _waits(site: Site) -> bool:
    return waits_for_ranks(site.file, site.function)


def waits_for_ranks(file: str | None, function: str | None) -> bool:
    """Of a stack's innermost frame."""
    file = file or ""
    is_of_ddp = file.endswith(("torch/nn/parallel/distributed.py", "torch/distributed/utils.py"))
    return bool(_WAITING_FILE.search(file) or (is_of_ddp and _WAITING_IN_DDP.search(function or "")))


def _is_waiting(recording: Recording, samples: Samples) -> Array:
    """By the innermost frame, or by a call such as `work.wait()`, which has none."""
    site = np.array([site for _, site in recording.stacks], np.int64)
    on_a_handle = where_value(recording.names, samples.callee, lambda name: name.endswith(".wait"))
    is_waiting: Array = where_value(recording.sites, site, _waits)[samples.stack] | on_a_handle
    return is_waiting


def _step_samples(recording: Recording, samples: Samples, is_waiting: Array, timeline: StepTimeline) -> Columns:
    step_row, phase = timeline.at(samples.end)
    in_hook = (phase == BACKWARD) & ~is_waiting & _is_called_by_autograd(recording)[samples.stack]
    rows = (is_waiting | in_hook) & ((recording.process.world_size or 0) > 1)
    cells, cell = np.unique((step_row.astype(np.int64) * len(PHASE_NAMES) + phase)[rows], return_inverse=True)
    weight = samples.end - samples.start
    return {
        "waiting_ns": sum_by(cell, (weight * is_waiting)[rows], len(cells)),
        "hook_ns": sum_by(cell, (weight * in_hook)[rows], len(cells)),
        **when_columns(timeline, *np.divmod(cells, len(PHASE_NAMES))),
    }


def _is_called_by_autograd(recording: Recording) -> Array:
    """For each stack, whether it goes on below the frame in which autograd's engine runs."""
    is_engine = [(site.function or "") == "_engine_run_backward" for site in recording.sites]
    has_engine: list[bool] = []
    for caller, site in recording.stacks:  # callers come first
        has_engine.append(is_engine[site] or (caller >= 0 and has_engine[caller]))
    return np.array(
        [has and not is_engine[site] for has, (_, site) in zip(has_engine, recording.stacks, strict=True)], bool
    )


def _last_place(
    recording: Recording, samples: Samples, is_waiting: Array, timeline: StepTimeline
) -> Iterator[tuple[object, ...]]:
    if not (watch := recording.watch):
        return
    steps, error = int(np.count_nonzero(~timeline.steps.cut_short)), watch.crash and watch.crash.error
    in_users_code = np.flatnonzero(pick(user_stacks(recording), samples.stack) >= 0)
    if (watch.crash and watch.crash.file) or not len(in_users_code):
        place = watch.crash[1:] if watch.crash else (None, None, None)
        yield recording.process.end_ns, steps, None, *place, None, None, watch.is_finished, error
        return
    last = int(in_users_code[-1])
    frames = _frames(recording, int(samples.stack[last]))
    phase = next(
        (phase for each in frames for part, phase in _PHASE_BY_FILE.items() if part in (each.file or "")), None
    )
    waits_in = None
    if is_waiting[last]:
        waits_in = frames[-1].function if _waits(frames[-1]) else list(recording.names)[samples.callee[last]]
    changed = np.flatnonzero(samples.stack[:last] != samples.stack[last]).max(initial=-1)
    still_ns = int(samples.end[last] - samples.end[changed + 1])
    own = next(each for each in reversed(frames) if each.user)
    yield int(samples.end[last]), steps, phase or "other", *own[:3], waits_in, still_ns, watch.is_finished, error


def _frames(recording: Recording, stack: int) -> list[Site]:
    """Outermost first."""
    stacks, sites, frames = list(recording.stacks), list(recording.sites), []
    while stack >= 0:
        stack, site = stacks[stack]
        frames.append(sites[site])
    return frames[::-1]
