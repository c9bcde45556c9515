"""Finds the blocks of one device's history: those that the allocator reported, and storages that the job counted."""

from dataclasses import dataclass

import numpy as np

from stepscope.contract.layout import Category
from stepscope.contract.warnings import FREES_MISSING, FREES_REPEATED
from stepscope.ingest.derive.memory.origins import NEVER, Origins, categories, earlier_categories
from stepscope.ingest.recording import HOST, MemoryHistory, Recording, Storages, joined
from stepscope.store.arrays import Array, column_of, grouped, pick

BEFORE = -1  # the start of a block that is older than the history
_GPU_BLOCK_BYTES = 512


@dataclass
class Blocks(Storages):
    """Each block is alive from `start` to `end`. `allocation` and `free` are rows of the changes."""

    allocation: Array = column_of(np.int64)
    free: Array = column_of(np.int64)


def blocks_of(recording: Recording, history: MemoryHistory, device: int, changes: Origins) -> Blocks:
    blocks = _reported(recording, history, changes)
    seen = history.storages.take(np.flatnonzero(history.storages.device == device))
    if history.is_counted and device == HOST:
        # The host's allocator knows an earlier block only from another window, and then by a size that may be stale.
        blocks = blocks.take(blocks.allocation >= 0)
    latest, following = _neighbours(blocks, seen)
    is_reported = (latest >= 0) & (pick(blocks.end, latest) > seen.start)
    _label(blocks, latest[is_reported], seen.take(is_reported))

    rest = seen.take(~is_reported)
    rest.end = np.minimum(np.where(rest.end < 0, NEVER, rest.end), pick(blocks.start, following[~is_reported], NEVER))
    rest.end[rest.end > history.end_ns] = NEVER
    rest.start[rest.start < history.start_ns] = BEFORE
    if history.is_counted and device != HOST:
        rest.bytes += -rest.bytes % _GPU_BLOCK_BYTES
    if history.is_counted:
        _count_overlaps_once(rest)
    return joined(blocks, Blocks.of(**vars(rest.take((rest.start <= history.end_ns) & (rest.bytes > 0)))))


def _reported(recording: Recording, history: MemoryHistory, changes: Origins) -> Blocks:
    kind = changes.category if history.source == "timeline" else np.zeros(len(changes), np.int8)
    allocation, free, lost, stray = _pair(changes.bytes, changes.address, kind)
    if history.source != "window":  # A window is expected to lack other threads' frees.
        message = "Allocations that have no free before their address is used again were taken to end there."
        recording.warn(FREES_MISSING, lost, message)
        recording.warn(FREES_REPEATED, stray, "Frees of blocks that were already free were left out.")
    is_new, either = allocation >= 0, np.where(allocation >= 0, allocation, free)
    made, end = changes.take(either), pick(changes.start, free, NEVER)
    freed_phase = pick(changes.phase, free) if history.source == "snapshot" else np.full(len(free), -1)
    guessed = categories(made, end, freed_phase, history.is_counted)
    earlier = Category.UNKNOWN if history.is_counted else earlier_categories(made)
    return Blocks(
        start=np.where(is_new & (made.start >= history.start_ns), made.start, BEFORE),
        end=end,
        device=made.device,
        address=made.address,
        bytes=np.abs(made.bytes),
        category=np.where(is_new, guessed, earlier).astype(np.int8),
        module=np.where(is_new, made.module, -1),
        site=np.where(is_new, made.site, -1),
        name=np.full(len(made), -1),
        allocation=allocation,
        free=free,
    )


def _pair(size: Array, address: Array, kind: Array) -> tuple[Array, Array, int, int]:
    """Pair one device's allocations with its frees. Without addresses, a free takes the newest block like it.

    The result is each block's allocation and free, as rows or -1, then how often an address was allocated again
    without a free, and how often one was freed twice.
    """
    rows = np.flatnonzero(size)
    if (address[rows] >= 0).all():
        keys = [address[rows]]
    else:
        keys = [np.abs(size[rows]), kind[rows]]
        keys.append(_depths(np.sign(size[rows]), keys))
    order, is_first = grouped(keys)
    rows = rows[order]
    allocates, has_next = size[rows] > 0, np.append(~is_first[1:], False)[: len(rows)]
    after_allocation = np.append(False, allocates[:-1])[: len(rows)] & ~is_first
    starts = allocates | is_first
    allocation = np.where(allocates, rows, -1)[starts]
    free = np.where(allocates, np.where(has_next, np.roll(rows, -1), -1), rows)[starts]
    return allocation, free, int((allocates & after_allocation).sum()), int((~starts & ~after_allocation).sum())


def _depths(sign: Array, keys: list[Array]) -> Array:
    """Return each block's place in the stack of those like it. Its allocation and free share that, as an address."""
    order, is_first = grouped(keys)
    height = np.cumsum(sign[order])
    height -= (height - sign[order])[is_first][np.cumsum(is_first) - 1]
    depth = np.empty(len(order), np.int64)
    depth[order] = height + (sign[order] < 0)
    return depth


def _neighbours(blocks: Blocks, seen: Storages) -> tuple[Array, Array]:
    """Return for each counted storage the last block to start at its address by then, and the first to do so later."""
    candidates = np.flatnonzero(np.isin(blocks.address, seen.address))
    addresses = np.concatenate([blocks.address[candidates], seen.address])
    order = np.lexsort([np.concatenate([blocks.start[candidates], seen.start]), addresses])
    is_block = order < len(candidates)
    blocks_before = np.empty(len(seen), np.int64)
    blocks_before[order[~is_block] - len(candidates)] = np.cumsum(is_block)[~is_block]
    in_order = np.concatenate([[-1], candidates[order[is_block]], [-1]])
    latest, following = in_order[blocks_before], in_order[blocks_before + 1]
    for rows in (latest, following):
        rows[pick(blocks.address, rows) != seen.address] = -1
    return latest, following


def _label(blocks: Blocks, rows: Array, seen: Storages) -> None:
    """Give blocks what the job knew of their storages.

    A model's parameters, gradients and state were looked up, and are certain. Other claims are weaker than a block's
    origin.
    """
    strongest_last = np.argsort(-seen.category, kind="stable")
    rows, seen = rows[strongest_last], seen.take(strongest_last)
    is_certain = seen.category <= Category.OPTIMIZER
    counts = is_certain | ((blocks.category[rows] >= Category.TEMPORARY) & (seen.category != Category.UNKNOWN))
    blocks.category[rows[counts]] = seen.category[counts]
    for own, claimed, wins in (
        (blocks.module, seen.module, is_certain | (blocks.module[rows] < 0)),
        (blocks.site, seen.site, blocks.site[rows] < 0),
        (blocks.name, seen.name, blocks.category[rows] != Category.ACTIVATIONS),
    ):
        own[rows[wins & (claimed >= 0)]] = claimed[wins & (claimed >= 0)]
    # The profiler does not hear of a free on another thread.
    died_unheard = (seen.end >= 0) & (blocks.end[rows] == NEVER)
    blocks.end[rows[died_unheard]] = seen.end[died_unheard]


def _count_overlaps_once(storages: Storages) -> None:
    """Several storages can wrap parts of one NumPy array."""
    rows = np.flatnonzero(storages.start == BEFORE)
    rows = rows[np.lexsort([-storages.bytes[rows], storages.address[rows]])]
    ends = storages.address[rows] + storages.bytes[rows]
    reached = np.append(0, np.maximum.accumulate(ends)[:-1])
    storages.bytes[rows] = (ends - np.maximum(storages.address[rows], reached)).clip(min=0)
