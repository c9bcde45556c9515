"""Builds the tables `events`, `device_events` and `allocations`, except for their costs."""

import numpy as np

from stepscope.ingest.derive.attribution.autograd import BackwardLinks
from stepscope.ingest.derive.attribution.host_events import HostEvents
from stepscope.ingest.derive.attribution.modules_and_lines import allocating_events, labels_around
from stepscope.ingest.derive.device.activity import COMMUNICATES, ROLES, exposed_times, idle_columns, roles
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.nesting import Track, Tree, repeats
from stepscope.ingest.derive.tables.columns import cause_columns, input_columns, interval_columns, when_columns
from stepscope.ingest.derive.timeline import BACKWARD, PAUSED, StepIntervals, StepTimeline
from stepscope.ingest.recording import DeviceKind, EventKind, Events, Recording
from stepscope.store.arrays import Array, pick, sum_by
from stepscope.store.columns import Coded, Columns, Nullable
from stepscope.store.schema import STEP_KINDS


class EventColumns:
    def __init__(self, host: HostEvents, launches: Launches, timeline: StepTimeline) -> None:
        self._host, self._recording, self._launches, self._timeline = host, host.recording, launches, timeline
        self._step_row, self._phase = timeline.at(host.recording.events.start)
        self._step_row[_made_beside(host.recording.events, timeline.steps, self._step_row)] = -1
        self._phase[(host.backward.node >= 0) & (self._phase != PAUSED)] = BACKWARD

    def host(self, stacks: Track) -> Columns:
        recording, events, work = self._recording, self._recording.events, self._recording.device_events
        own_device_time = total_device_time = np.broadcast_to(-1, len(events))
        self_time = self._host.tree.self_time()
        if work:
            own_device_time = sum_by(self._launches.charged, work.end - work.start, len(events))
            total_device_time = self._host.tree.totals(own_device_time)
        return {
            "id": np.arange(len(events), dtype=np.int32),
            "parent": Nullable(self._host.tree.parent),
            "repeats": Nullable(repeats(self._host.tree)),
            "thread": events.thread,
            "kind": Coded(events.kind, [kind.name.lower() for kind in EventKind]),
            "name": Coded(events.code, list(recording.names)),
            **interval_columns(events),
            "self_ns": self_time,
            "self_device_ns": Nullable(own_device_time),
            "device_ns": Nullable(total_device_time),
            **when_columns(self._timeline, self._step_row, self._phase),
            **cause_columns(recording, self._host.modules, self._host.attribution.module, self._host.attribution.site),
            "forward": Nullable(self._host.backward.forward),
            "stack": Nullable(stacks.at(events.thread, events.start)),
            **input_columns(recording, events.inputs),
        }

    def device(self) -> Columns:
        recording, work, origin = self._recording, self._recording.device_events, self._launches.origin
        role, phase = roles(recording), pick(self._phase, origin)
        # A bucket of gradients is reduced when its last is ready, but it is not that one module's work.
        cause = np.where((role == COMMUNICATES) & (phase == BACKWARD), -1, origin)
        module, site = pick(self._host.attribution.module, cause), pick(self._host.attribution.site, cause)
        step_row = pick(self._step_row, origin)
        if (origin < 0).any():  # Work without a host event needs a step too, or shares of a step would omit it.
            step_row[origin < 0] = self._timeline.at(self._launches.issued[origin < 0])[0]
        return {
            "id": np.arange(len(work), dtype=np.int32),
            "device": work.device,
            "stream": Nullable(work.stream),
            "kind": Coded(work.kind, [kind.name.lower() for kind in DeviceKind]),
            "role": Coded(role, ROLES),
            "name": Coded(work.code, list(recording.names)),
            **interval_columns(work),
            "launch": Nullable(self._launches.call),
            "operator": Nullable(self._launches.operator),
            **when_columns(self._timeline, step_row, phase),
            **cause_columns(recording, self._host.modules, module, site),
            "exposed_ns": exposed_times(work, role),
            **idle_columns(recording, self._launches.call),
            "grid": Coded(work.geometry, [grid for grid, _ in recording.geometries]),
            "block": Coded(work.geometry, [block for _, block in recording.geometries]),
            "bytes": Nullable(work.bytes),
        }

    def allocations(self) -> Columns:
        allocations = self._recording.allocations
        event = allocating_events(self._recording, self._host.tree)
        step_row, phase = self._timeline.at(allocations.start)
        return {
            "time_ns": allocations.start,
            "thread": allocations.thread,
            "event": Nullable(event),
            "device": Nullable(allocations.device),
            "bytes": allocations.bytes,
            "address": Nullable(allocations.address),
            "allocated_bytes": Nullable(allocations.allocated),
            "reserved_bytes": Nullable(allocations.reserved),
            **when_columns(self._timeline, step_row, np.where(event >= 0, pick(self._phase, event), phase)),
        }

    def places(self, rows: Array) -> Columns:
        """Return the step, phase and module of these events."""
        when = when_columns(self._timeline, self._step_row[rows], self._phase[rows])
        return {**when, "module": Nullable(self._host.attribution.module[rows])}


def _made_beside(events: Events, steps: StepIntervals, step_row: Array) -> Array:
    """Return the calls of the GPU's runtime that a server's other threads made during a recorded call.

    CUPTI hears every thread, whereas operators are recorded only on the followed one.
    """
    if STEP_KINDS.index("call") not in steps.kind:
        return np.empty(0, np.intp)
    is_runtime, place = events.kind == EventKind.RUNTIME, step_row.astype(np.int64) << 32 | events.thread
    has_operators = np.isin(step_row, step_row[~is_runtime])
    return np.flatnonzero(has_operators & ~np.isin(place, place[~is_runtime]))


def kernel_context(
    recording: Recording, tree: Tree, backward: BackwardLinks, launches: Launches, stacks: Track
) -> Columns:
    """Build the columns that say where device work was issued. They need the events' sequence numbers."""
    events, origin = recording.events, launches.origin
    if not len(origin):
        return {"sequence": origin, "outer_sequence": origin, "labels": Coded(origin, []), "stack": origin}
    origin = np.where(launches.operator >= 0, launches.operator, origin)
    node, cause = pick(backward.node, origin), _causes(backward, launches)
    around = tree.nearest(events.sequence >= 0)
    numbered = np.where(node >= 0, node, pick(around, origin))
    is_outermost = (events.sequence >= 0) & (pick(around, tree.parent) < 0)
    sequence, outer = pick(events.sequence, numbered), pick(events.sequence, pick(tree.nearest(is_outermost), origin))
    return {
        "sequence": Nullable(sequence),
        "outer_sequence": Nullable(np.where(outer == sequence, -1, outer)),
        "labels": kernel_labels(recording, tree, backward, launches),
        "stack": Nullable(pick(stacks.at(events.thread, events.start), cause)),
    }


def kernel_labels(recording: Recording, tree: Tree, backward: BackwardLinks, launches: Launches) -> Coded:
    return labels_around(recording, tree, _causes(backward, launches), recording.events.kind == EventKind.ANNOTATION)


def _causes(backward: BackwardLinks, launches: Launches) -> Array:
    """Return the event that issued each piece of work, or for work in backward that event's forward operator."""
    origin = np.where(launches.operator >= 0, launches.operator, launches.origin)
    forward = pick(backward.forward, origin)
    return np.where(forward >= 0, forward, origin)
