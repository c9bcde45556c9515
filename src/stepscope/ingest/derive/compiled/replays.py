"""Gives the kernels that a compiled graph replays as a CUDA graph the calls that its wrapper would have made.

Generated kernels have their calls' names. Those between two of them belong to the library calls between those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from stepscope.contract.compiled import KernelCall
from stepscope.costs.kernel_names import multiplies_matrices
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.filters import named
from stepscope.ingest.recording import DeviceKind, EventKind, Events, Recording, joined
from stepscope.store.arrays import Array, find

_FIRST_ID = 1 << 60  # No trace has such external ids, so they tell the added events from the recorded ones.


def add_replayed_calls(recording: Recording) -> None:
    """Add an event of no length inside the replay for each call, and give its kernels that event's id."""
    if not (recording.compiled and recording.device_events):
        return
    events, work, names = recording.events, recording.device_events, list(recording.names)
    replays = np.flatnonzero(named(recording, lambda name: "GraphLaunch" in name, EventKind.RUNTIME))
    replay_of = find(events.correlation, replays, work.correlation)
    replayed = np.flatnonzero((replay_of >= 0) & (work.kind == DeviceKind.KERNEL))
    replayed = replayed[np.lexsort((work.start[replayed], events.start[replay_of[replayed]]))]
    launched_at = events.start[replay_of[replayed]]
    added: list[tuple[int, int]] = []
    for window in recording.compiled:
        for call in window.work.graph_calls:
            rows = replayed[slice(*np.searchsorted(launched_at, (call.start_ns, call.end_ns)))]
            calls = window.work.graphs[call.graph].wrapper.calls
            for position, kernels in _aligned([names[code] for code in work.code[rows]], calls):
                work.external_id[rows[kernels]] = _FIRST_ID + len(added)
                added.append((replay_of[rows[kernels[0]]], recording.names[calls[position].name]))
    if added:
        replay, code = np.array(added, np.int64).T
        start, ids = events.start[replay], _FIRST_ID + np.arange(len(added))
        calls_made = Events.of(
            start, start, thread=events.thread[replay], code=code, kind=EventKind.OPERATOR, external_id=ids
        )
        recording.events = joined(events, calls_made)


def is_added(events: Events) -> Array:
    is_ours: Array = events.external_id >= _FIRST_ID
    return is_ours


def with_replayed_calls(recording: Recording, launches: Launches) -> Launches:
    if not (recording.compiled and len(rows := np.flatnonzero(is_added(recording.events)))):
        return launches
    call = find(recording.events.external_id, rows, recording.device_events.external_id)
    return replace(launches, operator=np.where(call >= 0, call, launches.operator), captured=call)


def _aligned(kernels: Sequence[str], calls: Sequence[KernelCall]) -> Iterator[tuple[int, list[int]]]:
    """Yield positions of calls with those of their kernels. Kernels that could be several calls' are left out."""
    generated, names = {each.name for each in calls if each.is_generated}, [each.name for each in calls]
    position, between = 0, []
    for at, name in enumerate([*kernels, None]):
        if name is not None and name not in generated:
            between.append(at)
            continue
        try:
            following = len(calls) if name is None else names.index(name, position)
        except ValueError:
            return
        waiting = [each for each in range(position, following) if not calls[each].is_generated]
        yield from _shared_out(between, [multiplies_matrices(kernels[each]) for each in between], waiting)
        if name is not None:
            yield following, [at]
        position, between = following + 1, []


def _shared_out(kernels: list[int], is_main: list[bool], calls: list[int]) -> Iterator[tuple[int, list[int]]]:
    """Several calls can be told apart only if each has one main kernel. Its helpers are taken to follow it."""
    if kernels and len(calls) == 1:
        yield calls[0], kernels
    elif calls and sum(is_main) == len(calls):
        owners = (np.cumsum(is_main) - 1).clip(min=0).tolist()
        for owner, own in groupby(zip(owners, kernels, strict=True), lambda each: each[0]):
            yield calls[owner], [kernel for _, kernel in own]
