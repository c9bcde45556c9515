"""Finds a rank's collectives, with their sizes and the part of each that no computation hides."""

import json
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepscope.costs import dtypes
from stepscope.ingest.derive.device.activity import ROLES, roles
from stepscope.ingest.derive.device.clock import issue_times
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.nesting import Tree, thread_slices
from stepscope.ingest.recording import EventKind, Inputs, Recording, Spans, joined
from stepscope.store.arrays import Array, column_of, find, pick, where_value
from stepscope.store.intervals import Intervals, containing, covered, reached_before, union

_LABEL = re.compile(r"([a-z]ccl|gloo|mpi|ucc):\w|symm_mem::")
RUNS_ON_THE_HOST = re.compile(r"(gloo|mpi):\w")
# Its label has the output as its input. gloo's has the root's whole list.
_SCATTERS_ON_A_DEVICE = re.compile(r"[a-z]ccl:scatter")
_ISSUES = re.compile(r"c10d::")
_COMPUTES = re.compile(r"(?!c10d::|_c10d_functional|autograd::|torch::(autograd|distributed))\w+::")
_LONG_GAP_NS = 1_000_000
_CLOCK_SLACK_NS = 10_000  # by which a kernel may seem to start before the one that it waited for has ended
# As they are spelled once underscores and case are gone. Where one contains another, the longer comes first.
_NAMES = (
    *("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send_recv", "broadcast", "barrier"),
    *("dispatch", "combine", "reduce", "gather", "scatter", "send", "recv"),
)
_SPELLINGS = {"crossdevicereduce": "all_reduce"} | {name.replace("_", ""): name for name in _NAMES}


class CollectiveInfo(NamedTuple):
    name: str
    process_group: str | None
    group_size: int | None
    bytes: int | None


@dataclass
class Collectives(Intervals):
    """`issuer` is a row of the host events, and `kind` a position in the list that comes with them."""

    kind: Array = column_of(np.int32)
    device: Array = column_of(np.int32)
    issuer: Array = column_of(np.int32)
    issued: Array = column_of(np.int64)
    counted: Array = column_of(np.int64)
    exposed: Array = column_of(np.int64)
    blocking: Array = column_of(np.int64)


def find_collectives(recording: Recording, tree: Tree, launches: Launches) -> tuple[Collectives, list[CollectiveInfo]]:
    kinds: list[CollectiveInfo] = []
    found = joined(_on_the_host(recording, kinds), _on_devices(recording, tree, launches, kinds))
    return found.take(np.argsort(found.start, kind="stable")), kinds


def _on_devices(recording: Recording, tree: Tree, launches: Launches, kinds: list[CollectiveInfo]) -> Collectives:
    events, work, role = recording.events, recording.device_events, roles(recording)
    rows = np.flatnonzero(role == ROLES.index("communication"))
    if not len(rows):
        return Collectives()
    own, operator, origin = work.take(rows), launches.operator[rows], launches.origin[rows]
    label = pick(tree.nearest(where_value(recording.names, events.code, _LABEL.match)), origin)
    described = recording.message_events
    of_kernel, of_operator = (
        pick(described.code, find(described.start, np.flatnonzero(side), start))
        for side, start in ((described.thread < 0, own.start), (described.thread >= 0, pick(events.start, operator)))
    )
    kind = _describe(recording, kinds, own.code, label, np.where(of_kernel >= 0, of_kernel, of_operator))
    counted, exposed, blocking = np.zeros((3, len(rows)), np.int64)
    for device, same in thread_slices(own.device):
        gaps = _gaps(work.take((work.device == device) & (role == ROLES.index("compute"))))
        parts = _counted_parts(own.take(same))
        counted[same] = parts.end - parts.start
        exposed[same] = covered(gaps, parts)
        blocking[same] = covered(gaps.take(_holds_an_end(gaps, parts)), parts)
    return Collectives(
        own.start, own.end, kind, own.device, origin, issue_times(recording, launches)[rows], counted, exposed, blocking
    )


def _on_the_host(recording: Recording, kinds: list[CollectiveInfo]) -> Collectives:
    events = recording.events
    rows = _in_order(events, where_value(recording.names, events.code, RUNS_ON_THE_HOST.match))
    if not len(rows):
        return Collectives()
    own, none = events.take(rows), np.full(len(rows), -1, np.int32)
    calls = _in_order(events, where_value(recording.names, events.code, _ISSUES.match))
    issuer = pick(calls, np.searchsorted(events.start[calls], own.start, side="right") - 1).astype(np.int32)
    parts = _counted_parts(own)
    exposed = covered(_stalls(recording, own), parts)
    kind = _describe(recording, kinds, own.code, rows, none)
    return Collectives(
        own.start,
        own.end,
        kind,
        none,
        issuer,
        np.where(issuer >= 0, pick(events.start, issuer), own.start),
        parts.end - parts.start,
        exposed,
        exposed,
    )


def _in_order(events: Spans, chosen: Array) -> Array:
    rows = np.flatnonzero(chosen)
    ordered: Array = rows[np.argsort(events.start[rows], kind="stable")]
    return ordered


def _counted_parts(collectives: Intervals) -> Intervals:
    return Intervals(reached_before(collectives).clip(collectives.start, collectives.end), collectives.end)


def _stalls(recording: Recording, collectives: Spans) -> Intervals:
    """A wait for gloo leaves no event. It shows as a gap between operators: a long one, or one in which it ends."""
    events = recording.events
    computes = where_value(recording.names, events.code, _COMPUTES.match) & (events.kind == EventKind.OPERATOR)
    # gloo's threads copy its buffers. Point-to-point calls run on the caller's thread, which does compute.
    callers = events.thread[where_value(recording.names, events.code, _ISSUES.match)]
    rows = _in_order(events, computes & ~np.isin(events.thread, np.setdiff1d(collectives.thread, callers)))
    gaps = _gaps(Intervals(events.start[rows], events.end[rows]))
    # On a busy host the waiter takes the core of gloo's thread, which then notes the end long after the gap.
    return gaps.take((gaps.end - gaps.start >= _LONG_GAP_NS) | _holds_an_end(gaps, collectives))


def _gaps(work: Intervals) -> Intervals:
    busy = union(work)
    return Intervals(np.append(0, busy.end), np.append(busy.start, np.iinfo(np.int64).max // 2))


def _holds_an_end(gaps: Intervals, collectives: Intervals) -> Array:
    ends = np.append(collectives.end - 1, collectives.end - _CLOCK_SLACK_NS)
    holds: Array = np.isin(np.arange(len(gaps)), containing(gaps, ends))
    return holds


def _describe(recording: Recording, kinds: list[CollectiveInfo], code: Array, label: Array, message: Array) -> Array:
    """Adds to `kinds`. The trace's own description is trusted most, then torch's label, then the kernel's name."""
    names, inputs, messages = list(recording.names), list(recording.inputs), list(recording.messages)
    sources = np.stack([code, pick(recording.events.code, label), pick(recording.events.inputs, label), message], 1)
    distinct, positions = np.unique(sources, axis=0, return_inverse=True)
    first, usual_size = len(kinds), None if recording.has_subgroups else recording.process.world_size
    for own, labelled, given, described in distinct.tolist():
        said = messages[described] if described >= 0 else None
        label_text = names[labelled] if labelled >= 0 else ""
        name = _name(said.name if said else "", label_text, names[own])
        is_one_share = name.endswith("gather") or _SCATTERS_ON_A_DEVICE.match(label_text)
        group_size = said.group_size if said and said.group_size > 0 else usual_size
        size = _bytes(said.elements, said.dtype) if said and said.elements >= 0 else None
        if size is None and given >= 0 and (size := _input_bytes(inputs[given])) and is_one_share:
            size = size * group_size if group_size else None
        kinds.append(
            CollectiveInfo(name, (said and said.group) or None, group_size, size if (size or 0) < 1 << 62 else None)
        )
    return (first + positions.ravel()).astype(np.int32)


def _name(*spellings: str) -> str:
    plain = [spelling.replace("_", "").lower() for spelling in spellings]
    return next((name for text in plain for spelling, name in _SPELLINGS.items() if spelling in text), "unknown")


def _bytes(elements: int, recorded_type: str) -> int | None:
    dtype = dtypes.named(recorded_type) or {"byte": "uint8", "char": "int8"}.get(recorded_type.lower())
    return elements * dtypes.ITEM_SIZES[dtype] if dtype else None


def _input_bytes(inputs: Inputs) -> int | None:
    try:
        tensors = zip(json.loads(inputs.shapes or ""), json.loads(inputs.types or ""), strict=False)
        sizes = [size for shape, dtype in tensors if (size := _bytes(math.prod(map(int, shape)), str(dtype)))]
    except (ValueError, TypeError):
        return None
    return sum(sizes) or None
