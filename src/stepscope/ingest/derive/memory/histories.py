"""Replays each of a recording's histories on each of its devices, and the moment of a failed allocation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from stepscope.contract.layout import Category
from stepscope.ingest.derive.memory.blocks import BEFORE, Blocks, blocks_of
from stepscope.ingest.derive.memory.origins import NEVER, Operators, Origins, origins_of
from stepscope.ingest.derive.memory.replay import Replay
from stepscope.ingest.derive.timeline import Timeline
from stepscope.ingest.memory_recording import Failure, History, Memory
from stepscope.ingest.recording import Recording
from stepscope.store.arrays import Array, distinct, pick

# torch's profiler starts a little before a window is said to, and stops a little after.
_MARGIN_NS = 1_000_000


@dataclass
class Replayed:
    history: History
    device: int
    replay: Replay
    phase: Array  # of each block
    operator: Array


def replay_histories(recording: Recording, operators: Operators, timeline: Timeline) -> list[Replayed]:
    memory = recording.memory or Memory()
    if not (operators.recording.allocations or memory.histories or memory.failure):
        return []
    changes = origins_of(operators, timeline)
    histories = memory.histories
    if changes and not (histories or recording.watch):
        histories = [History("trace", int(changes.start[0]), int(changes.start[-1]))]
    replayed = [each for history in histories for each in _on_each_device(recording, history, changes)]
    for each in replayed:
        _lend_lines(operators, each.replay.blocks)
    return [*replayed, *(_at_failure(recording, memory.failure, replayed) if memory.failure else ())]


def _on_each_device(recording: Recording, history: History, changes: Origins) -> Iterator[Replayed]:
    first, stop = np.searchsorted(changes.start, [history.start_ns - _MARGIN_NS, history.end_ns + _MARGIN_NS])
    changes = changes.take(slice(first, stop))
    if changes:
        history = replace(history, end_ns=max(history.end_ns, int(changes.start[-1])))
    reserving = np.array([segment.device for segment in history.segments], np.int32)
    for device in distinct(np.concatenate([changes.device, history.storages.device, reserving])).tolist():
        own = changes.take(changes.device == device)
        yield _replayed(history, device, own, blocks_of(recording, history, device, own))


def _replayed(history: History, device: int, changes: Origins, blocks: Blocks) -> Replayed:
    replay = Replay(history, device, changes, blocks)
    made = np.where(replay.blocks.start == BEFORE, -1, replay.blocks.allocation)
    return Replayed(history, device, replay, pick(changes.phase, made), pick(changes.operator, made))


def _lend_lines(operators: Operators, blocks: Blocks) -> None:
    """A module's parameters and their state were made long before, so they get the line that first uses the module."""
    module, site = operators.attribution.module, operators.attribution.site
    placed = np.flatnonzero((module >= 0) & (site >= 0))[::-1]
    first_site = np.full(len(operators.recording.modules) + 1, -1)
    first_site[module[placed]] = site[placed]
    lacking = (blocks.site < 0) & (blocks.category <= Category.OPTIMIZER)
    blocks.site[lacking] = first_site[blocks.module[lacking]]


def _at_failure(recording: Recording, failure: Failure, replayed: list[Replayed]) -> Iterator[Replayed]:
    """A history that covers the moment knows more than a count made there: every block, with its line."""
    state = failure.state or History("out_of_memory", failure.time_ns, failure.time_ns, is_whole=True)
    for each in replayed:
        lasts_until = each.history.end_ns if each.history.source == "window" else NEVER
        if each.device == failure.device and each.history.start_ns <= failure.time_ns <= lasts_until:
            moment = int(each.replay.moments_at(failure.time_ns))
            alive = np.flatnonzero(each.replay.alive_at(moment))
            blocks = each.replay.blocks.take(alive)
            blocks.start[:], blocks.end[:], blocks.allocation[:], blocks.free[:] = BEFORE, NEVER, -1, -1
            state = replace(state, totals=[], segments=state.segments or each.history.segments)
            replay = Replay(state, each.device, Origins(), blocks)
            replay.reserved[:] = each.replay.reserved[moment]
            yield Replayed(state, each.device, replay, each.phase[alive], each.operator[alive])
            return
    yield from _on_each_device(recording, state, Origins())
