"""Turns a trace's Python frames into stacks, and those into the weighted samples that a run has already."""

import numpy as np

from stepscope.ingest.derive.nesting import Track, Tree, nest, nest_measured
from stepscope.ingest.derive.timeline import StepTimeline
from stepscope.ingest.recording import Recording, Samples
from stepscope.store.arrays import Array, pick, sum_by
from stepscope.store.intervals import containing

_FRAMES_AT_A_TIME = 1 << 19


def stack_track(recording: Recording) -> Track:
    """Return each thread's stack over time. This leaves the frames sorted outermost first."""
    if recording.whole_stacks:
        track = nest(recording.whole_stacks).innermost()
        return Track(track.thread, track.time, pick(recording.whole_stacks.code, track.value))
    tree = nest_measured(recording.frames)
    track = tree.innermost()
    track.value = pick(_intern_stacks(recording, tree), track.value)
    return track


def samples_from_stacks(stacks: Track, thread: int, timeline: StepTimeline) -> Samples:
    """Make a sample of each stack in each stretch of the timeline, weighted by the time that it was innermost."""
    rows = slice(*np.searchsorted(stacks.thread, [thread, thread + 1]))
    track, stretches = Track(stacks.thread[rows], stacks.time[rows], stacks.value[rows]), timeline.stretches
    keys, weights = [], []
    for first in range(0, len(track.time) - 1, _FRAMES_AT_A_TIME):
        changes = track.time[first : first + _FRAMES_AT_A_TIME + 1]
        between = stretches.start[slice(*np.searchsorted(stretches.start, changes[[0, -1]]))]
        cuts = np.sort(np.concatenate([changes, between]), kind="stable")
        latest = np.searchsorted(track.time, cuts[:-1], side="right") - 1
        stack = track.value[latest]
        stretch = containing(stretches, cuts[:-1]).astype(np.int64)
        known = (stack >= 0) & (stretch >= 0)
        key, group = np.unique((stretch << 32 | stack)[known], return_inverse=True)
        keys.append(key)
        weights.append(sum_by(group, np.diff(cuts)[known], len(key)))
    if not keys:
        return Samples()
    key, weight = np.concatenate(keys), np.concatenate(weights)
    seen_at = stretches.start[key >> 32]
    return Samples.of(seen_at - weight, seen_at, stack=key & 0xFFFF_FFFF)


def user_stacks(recording: Recording) -> Array:
    """Return for each stack the part of it that ends at its innermost frame of the user's code, or -1."""
    sites = list(recording.sites)
    nearest: list[int] = []
    for stack, (caller, site) in enumerate(recording.stacks):  # Callers come before their callees.
        nearest.append(stack if sites[site].user else nearest[caller] if caller >= 0 else -1)
    return np.array(nearest, np.int64)


def innermost_sites(recording: Recording) -> Array:
    """Return the site of each stack's innermost frame."""
    return np.array([site for _, site in recording.stacks], np.int64)


def _intern_stacks(recording: Recording, tree: Tree) -> Array:
    stack = np.full(len(tree.parent), -1, np.int32)
    for level in filter(len, tree.levels):
        callers = pick(stack, tree.parent[level]).astype(np.int64)
        distinct, group = np.unique(callers << 32 | tree.spans.code[level], return_inverse=True)
        stack[level] = np.array([recording.stacks[key >> 32, key & 0xFFFF_FFFF] for key in distinct.tolist()])[group]
    return stack
