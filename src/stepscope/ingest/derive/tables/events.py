"""The columns of `events`, `device_events` and `allocations`."""

from dataclasses import dataclass

import numpy as np

from stepscope.ingest.derive.attribution.autograd import BackwardLinks
from stepscope.ingest.derive.attribution.modules_and_lines import Attribution, allocating_events
from stepscope.ingest.derive.device.activity import ROLES, exposed_times, idle_causes, roles
from stepscope.ingest.derive.device.clock import issue_times
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.derive.nesting import Track, Tree, repeats
from stepscope.ingest.derive.timeline import BACKWARD, PAUSED, PHASE_NAMES, StepTimeline
from stepscope.ingest.recording import DeviceKind, EventKind, Module, Recording, Site
from stepscope.store.arrays import Array, pick, sum_by
from stepscope.store.columns import Coded, Columns, Nullable
from stepscope.store.intervals import Intervals


def interval_columns(intervals: Intervals) -> Columns:
    return {"start_ns": intervals.start, "duration_ns": intervals.end - intervals.start}


def when_columns(timeline: StepTimeline, step_row: Array, phase: Array) -> Columns:
    return {"step": Coded(step_row, timeline.steps.number.tolist()), "phase": Coded(phase, PHASE_NAMES)}


def site_columns(sites: list[Site], codes: Array) -> Columns:
    return {name: Coded(codes, [getattr(site, name) for site in sites]) for name in ("file", "line", "function")}


def cause_columns(recording: Recording, modules: list[Module], module: Array, site: Array) -> Columns:
    path = Coded(module, [each.path for each in modules])
    return {"module": Nullable(module), "path": path, **site_columns(list(recording.sites), site)}


def input_columns(recording: Recording, codes: Array) -> Columns:
    names = ("shapes", "types", "strides", "arguments")
    return {name: Coded(codes, [each[at] for each in recording.inputs]) for at, name in enumerate(names)}


@dataclass
class EventTables:
    recording: Recording
    tree: Tree
    backward: BackwardLinks
    launches: Launches
    attribution: Attribution
    modules: list[Module]
    timeline: StepTimeline
    stacks: Track

    def __post_init__(self) -> None:
        self._step_row, self._phase = self.timeline.at(self.recording.events.start)
        self._phase[(self.backward.node >= 0) & (self._phase != PAUSED)] = BACKWARD

    def host(self) -> Columns:
        recording, events, work = self.recording, self.recording.events, self.recording.device_events
        own_device_time = total_device_time = np.broadcast_to(-1, len(events))
        self_time = self.tree.self_time()
        if work:
            own_device_time = sum_by(self.launches.charged, work.end - work.start, len(events))
            total_device_time = self.tree.totals(own_device_time)
        return {
            "id": np.arange(len(events), dtype=np.int32),
            "parent": Nullable(self.tree.parent),
            "repeats": Nullable(repeats(self.tree)),
            "thread": events.thread,
            "kind": Coded(events.kind, [kind.name.lower() for kind in EventKind]),
            "name": Coded(events.code, list(recording.names)),
            **interval_columns(events),
            "self_ns": self_time,
            "self_device_ns": Nullable(own_device_time),
            "device_ns": Nullable(total_device_time),
            **when_columns(self.timeline, self._step_row, self._phase),
            **self._cause_columns(self.attribution.module, self.attribution.site),
            "forward": Nullable(self.backward.forward),
            "stack": Nullable(self.stacks.at(events.thread, events.start)),
            **input_columns(recording, events.inputs),
        }

    def device(self) -> Columns:
        recording, work, origin = self.recording, self.recording.device_events, self.launches.origin
        idle, role, phase = idle_causes(recording, self.launches.call), roles(recording), pick(self._phase, origin)
        # A bucket of gradients is reduced when its last is ready, but it is not that one module's work.
        cause = np.where((role == ROLES.index("communication")) & (phase == BACKWARD), -1, origin)
        step_row = pick(self._step_row, origin)
        if (origin < 0).any():  # or shares of a step would leave such work out
            step_row[origin < 0] = self.timeline.at(issue_times(recording, self.launches)[origin < 0])[0]
        return {
            "id": np.arange(len(work), dtype=np.int32),
            "device": work.device,
            "stream": Nullable(work.stream),
            "kind": Coded(work.kind, [kind.name.lower() for kind in DeviceKind]),
            "role": Coded(role, ROLES),
            "name": Coded(work.code, list(recording.names)),
            **interval_columns(work),
            "launch": Nullable(self.launches.call),
            "operator": Nullable(self.launches.operator),
            **when_columns(self.timeline, step_row, phase),
            **self._cause_columns(pick(self.attribution.module, cause), pick(self.attribution.site, cause)),
            "exposed_ns": exposed_times(recording.device_events, role),
            "idle_ns": idle.total,
            "idle_host_ns": idle.host,
            "idle_sync_ns": idle.sync,
            "idle_launch_ns": idle.launch,
            "grid": Coded(work.geometry, [grid for grid, _ in recording.geometries]),
            "block": Coded(work.geometry, [block for _, block in recording.geometries]),
            "bytes": Nullable(work.bytes),
        }

    def allocations(self) -> Columns:
        allocations = self.recording.allocations
        event = allocating_events(self.recording, self.tree)
        step_row, phase = self.timeline.at(allocations.start)
        return {
            "time_ns": allocations.start,
            "thread": allocations.thread,
            "event": Nullable(event),
            "device": Nullable(allocations.device),
            "bytes": allocations.bytes,
            "address": Nullable(allocations.address),
            "allocated_bytes": Nullable(allocations.allocated),
            "reserved_bytes": Nullable(allocations.reserved),
            **when_columns(self.timeline, step_row, np.where(event >= 0, pick(self._phase, event), phase)),
        }

    def places(self, rows: Array) -> Columns:
        """The step, phase and module of these events."""
        when = when_columns(self.timeline, self._step_row[rows], self._phase[rows])
        return {**when, "module": Nullable(self.attribution.module[rows])}

    def _cause_columns(self, module: Array, site: Array) -> Columns:
        return cause_columns(self.recording, self.modules, module, site)
