"""Finds a rank's collectives, with their sizes and the part of each that no computation hides."""

import json
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepscope.costs import dtypes
from stepscope.ingest.derive.device.activity import COMMUNICATES, COMPUTES, roles
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.filters import group_slices, named, rows_by_start, sorted_by_start
from stepscope.ingest.derive.nesting import Tree
from stepscope.ingest.recording import EventKind, Inputs, Recording, Spans, joined
from stepscope.store.arrays import Array, column_of, distinct_rows, find, pick
from stepscope.store.intervals import Intervals, covered, holding, reached_before, times_of, union

_LABEL = re.compile(r"([a-z]ccl|gloo|mpi|ucc):\w|symm_mem::")
RUNS_ON_THE_HOST = re.compile(r"(gloo|mpi):\w")
# The label of a scatter on a device has one rank's share as its input, whereas gloo's has the root's whole list.
_SCATTERS_ON_A_DEVICE = re.compile(r"[a-z]ccl:scatter")
_ISSUES = re.compile(r"c10d::")
_DOES_COMPUTATION = re.compile(r"(?!c10d::|_c10d_functional|autograd::|torch::(autograd|distributed))\w+::")
_LONG_GAP_NS = 1_000_000
_CLOCK_SLACK_NS = 10_000  # A kernel may seem to start this long before the one that it waited for has ended.
# Names are looked for without underscores or case. Where one contains another, the longer comes first.
_COMPOUND_NAMES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send_recv")
_SIMPLE_NAMES = ("broadcast", "barrier", "dispatch", "combine", "reduce", "gather", "scatter", "send", "recv")
_SPELLINGS = {"crossdevicereduce": "all_reduce"} | {
    name.replace("_", ""): name for name in _COMPOUND_NAMES + _SIMPLE_NAMES
}


class CollectiveInfo(NamedTuple):
    name: str
    process_group: str | None
    group_size: int | None
    bytes: int | None


@dataclass
class Collectives(Intervals):
    """A rank's collectives. The last three columns are lengths of time, each a part of the one before."""

    info: Array = column_of(np.int32)  # a position in the list of `CollectiveInfo` that comes with them
    device: Array = column_of(np.int32)
    issuer: Array = column_of(np.int32)  # a row of the host events
    issued: Array = column_of(np.int64)
    counted: Array = column_of(np.int64)  # not overlapped by an earlier collective
    exposed: Array = column_of(np.int64)  # not hidden by computation
    blocking: Array = column_of(np.int64)  # in a gap that lasts until a collective ends


def find_collectives(recording: Recording, tree: Tree, launches: Launches) -> tuple[Collectives, list[CollectiveInfo]]:
    infos: list[CollectiveInfo] = []
    found = joined(_on_the_host(recording, infos), _on_devices(recording, tree, launches, infos))
    return sorted_by_start(found), infos


def _on_devices(recording: Recording, tree: Tree, launches: Launches, infos: list[CollectiveInfo]) -> Collectives:
    events, work, role = recording.events, recording.device_events, roles(recording)
    rows = np.flatnonzero(role == COMMUNICATES)
    if not len(rows):
        return Collectives()
    own, operator, origin = work.take(rows), launches.operator[rows], launches.origin[rows]
    label = pick(tree.nearest(named(recording, _LABEL.match)), origin)
    described = recording.message_events
    of_kernel, of_operator = (
        pick(described.code, find(described.start, np.flatnonzero(side), start))
        for side, start in ((described.thread < 0, own.start), (described.thread >= 0, pick(events.start, operator)))
    )
    info = _describe(recording, infos, own.code, label, np.where(of_kernel >= 0, of_kernel, of_operator))
    counted, exposed, blocking = np.zeros((3, len(rows)), np.int64)
    for device, same in group_slices(own.device):
        gaps = _gaps(work.take((work.device == device) & (role == COMPUTES)))
        parts = _counted_parts(own.take(same))
        counted[same] = parts.end - parts.start
        exposed[same] = covered(gaps, parts)
        blocking[same] = covered(gaps.take(_holds_an_end(gaps, parts)), parts)
    return Collectives(own.start, own.end, info, own.device, origin, launches.issued[rows], counted, exposed, blocking)


def _on_the_host(recording: Recording, infos: list[CollectiveInfo]) -> Collectives:
    events = recording.events
    rows = rows_by_start(events, named(recording, RUNS_ON_THE_HOST.match))
    if not len(rows):
        return Collectives()
    own, none = events.take(rows), np.full(len(rows), -1, np.int32)
    calls = rows_by_start(events, named(recording, _ISSUES.match))
    issuer = pick(calls, np.searchsorted(events.start[calls], own.start, side="right") - 1).astype(np.int32)
    issued = np.where(issuer >= 0, pick(events.start, issuer), own.start)
    parts = _counted_parts(own)
    exposed = covered(_host_waits(recording, own, events.thread[calls]), parts)
    info = _describe(recording, infos, own.code, rows, none)
    return Collectives(own.start, own.end, info, none, issuer, issued, parts.end - parts.start, exposed, exposed)


def _counted_parts(collectives: Intervals) -> Intervals:
    return Intervals(reached_before(collectives).clip(collectives.start, collectives.end), collectives.end)


def _host_waits(recording: Recording, collectives: Spans, calling_threads: Array) -> Intervals:
    """A wait for gloo leaves no event. It shows as a gap between operators: a long one, or one in which gloo ends."""
    events = recording.events
    computes = named(recording, _DOES_COMPUTATION.match, EventKind.OPERATOR)
    # gloo's threads copy its buffers. Point-to-point calls run on the caller's thread, which does compute.
    computes &= ~np.isin(events.thread, np.setdiff1d(collectives.thread, calling_threads))
    gaps = _gaps(times_of(events, rows_by_start(events, computes)))
    # On a busy host the waiter takes the core of gloo's thread, which then notes the end long after the gap.
    return gaps.take((gaps.end - gaps.start >= _LONG_GAP_NS) | _holds_an_end(gaps, collectives))


def _gaps(work: Intervals) -> Intervals:
    busy = union(work)
    return Intervals(np.append(0, busy.end), np.append(busy.start, np.iinfo(np.int64).max // 2))


def _holds_an_end(gaps: Intervals, collectives: Intervals) -> Array:
    return holding(gaps, np.append(collectives.end - 1, collectives.end - _CLOCK_SLACK_NS))


def _describe(recording: Recording, infos: list[CollectiveInfo], code: Array, label: Array, message: Array) -> Array:
    """Add the distinct descriptions of these collectives to `infos`, and return each one's position there.

    The trace's own description is trusted most, then torch's label, then the kernel's name.
    """
    names, inputs, messages = list(recording.names), list(recording.inputs), list(recording.messages)
    sources = code, pick(recording.events.code, label), pick(recording.events.inputs, label), message
    distinct, positions = distinct_rows(sources)
    first, default_size = len(infos), None if recording.has_subgroups else recording.process.world_size
    for own, labelled, given, described in distinct.tolist():
        stated = messages[described] if described >= 0 else None
        label_text = names[labelled] if labelled >= 0 else ""
        name = _name(stated.name if stated else "", label_text, names[own])
        is_one_share = name.endswith("gather") or _SCATTERS_ON_A_DEVICE.match(label_text)
        group_size = stated.group_size if stated and stated.group_size > 0 else default_size
        size = _bytes(stated.elements, stated.dtype) if stated and stated.elements >= 0 else None
        if size is None and given >= 0 and (size := _input_bytes(inputs[given])) and is_one_share:
            size = size * group_size if group_size else None
        group = stated.group if stated and stated.group else None
        infos.append(CollectiveInfo(name, group, group_size, size if (size or 0) < 1 << 62 else None))
    return (first + positions).astype(np.int32)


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
