"""Ties what a capture says of its syncs to the calls that made them."""

import re

import numpy as np

from stepscope.ingest.recording import EventKind, Events, Recording
from stepscope.store.arrays import Array, find, per_used_value, pick
from stepscope.store.columns import Coded, Columns, Nullable
from stepscope.store.schema import SYNC_KINDS

# The call's name gives the kind. A record's own type does not: queries, which never wait, share it with syncs, and
# Nsight's versions number it in several ways.
_CALLS = {
    "device": re.compile(r"(?:Device|Ctx|Thread)Synchronize"),
    "stream": re.compile(r"StreamSynchronize"),
    "event": re.compile(r"EventSynchronize"),
    "stream_wait": re.compile(r"StreamWaitEvent"),
}
_NO_STREAM = 0xFFFF_FFFF  # This is CUPTI's value, which some tools write as -1.


def sync_columns(recording: Recording) -> Columns:
    """Build the table `syncs`."""
    events = recording.events
    records = np.concatenate([np.empty((0, 6), np.int64), *recording.syncs])
    calls = np.flatnonzero((events.kind == EventKind.RUNTIME) & (events.correlation >= 0) & bool(len(records)))
    call = find(events.correlation, calls, records[:, 0])
    kind = per_used_value(recording.names, pick(events.code, call), _kind_code, missing=-1)
    rows = np.flatnonzero(kind >= 0)
    rows = rows[np.unique(call[rows], return_index=True)[1]]
    correlation, device, stream, recorded_by, event_device, event_stream = records[rows].T
    # Older Kinetos can name a later use of the same event.
    has_event = (recorded_by < correlation) & (event_stream >= 0) & (event_stream != _NO_STREAM)
    is_timed = has_event & (recorded_by >= 0)
    event_ns = np.full(len(rows), -1)
    event_ns[is_timed] = _times_of(events, calls, recorded_by[is_timed])
    # Kineto writes device 0 for a context whose work it has not met yet.
    used = recording.device_events.device
    return {
        "call": call[rows],
        "kind": Coded(kind[rows], SYNC_KINDS),
        "device": Nullable(np.where(np.isin(device, used), device, -1)),
        "stream": Nullable(np.where(stream == _NO_STREAM, -1, stream)),
        "event_device": Nullable(np.where(has_event & np.isin(event_device, used), event_device, -1)),
        "event_stream": Nullable(np.where(has_event, event_stream, -1)),
        "event_ns": Nullable(event_ns),
    }


def sync_kind(call: str) -> str | None:
    """Return the kind of sync that a runtime call of this name makes, if it makes one."""
    return next((kind for kind, pattern in _CALLS.items() if pattern.search(call)), None)


def _kind_code(call: str) -> int:
    kind = sync_kind(call)
    return SYNC_KINDS.index(kind) if kind else -1


def _times_of(events: Events, calls: Array, correlations: Array) -> Array:
    """Return when these calls began. Some traces omit calls that record events, so the next call stands in."""
    calls = calls[np.argsort(events.correlation[calls], kind="stable")]
    return events.start.take(calls[np.searchsorted(events.correlation[calls], correlations)])
