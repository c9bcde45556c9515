"""From a recording to every table of the schema."""

from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from stepscope.ingest.derive.attribution.autograd import GRAPH_USES, BackwardLinks, graph_use, link_backward
from stepscope.ingest.derive.attribution.charging import charge, recomputed
from stepscope.ingest.derive.attribution.host_events import HostEvents
from stepscope.ingest.derive.attribution.kernel_context import kernel_context, kernel_labels
from stepscope.ingest.derive.attribution.modules_and_lines import attribute, placed_modules
from stepscope.ingest.derive.attribution.stacks import samples_from_stacks, stack_track, user_stacks
from stepscope.ingest.derive.cuda_graphs.restoring import restore_operators
from stepscope.ingest.derive.device.activity import (
    report_impossible_durations,
    report_unseen_device,
    sort_device_events,
)
from stepscope.ingest.derive.device.clock import device_clock, unfinished
from stepscope.ingest.derive.device.launches import Launches, link_launches, move_calls_to_their_operators
from stepscope.ingest.derive.device.syncs import sync_columns
from stepscope.ingest.derive.memory.origins import AllocatingEvents, placed_operators
from stepscope.ingest.derive.nesting import Track, Tree, nest_measured, sort_outermost_first
from stepscope.ingest.derive.steps.concurrent_calls import with_concurrent_calls
from stepscope.ingest.derive.steps.run import Watched, watch_timeline, watched_steps
from stepscope.ingest.derive.steps.stall_causes import OperatorTimes
from stepscope.ingest.derive.steps.stalls import stall_columns
from stepscope.ingest.derive.steps.table import step_table
from stepscope.ingest.derive.steps.trace import steps_and_phases
from stepscope.ingest.derive.steps.trace_calls import stepping_thread
from stepscope.ingest.derive.tables.costs import CostTables
from stepscope.ingest.derive.tables.events import EventTables, interval_columns, site_columns, when_columns
from stepscope.ingest.derive.tables.memory import memory_tables
from stepscope.ingest.derive.tables.process import setting_tables, traced_line_columns
from stepscope.ingest.derive.tables.program import annotation_columns, counter_columns
from stepscope.ingest.derive.tables.ranks import rank_tables
from stepscope.ingest.derive.timeline import StepTimeline
from stepscope.ingest.recording import Recording, Samples, TracedAllocations
from stepscope.store.columns import Coded, Columns, Nullable, from_rows
from stepscope.store.intervals import Intervals

NamedTables = Iterator[tuple[str, Columns]]


def derive_tables(recording: Recording) -> NamedTables:
    """Yield the tables one at a time, so that the caller can write each and let go of it."""
    watched = watched_steps(recording, recording.watch) if recording.watch else None
    events = recording.events
    move_calls_to_their_operators(events)
    tree = nest_measured(events, "kind", "external_id")
    sort_device_events(recording)
    sort_outermost_first(recording.lines)
    stacks = stack_track(recording)
    module_calls = nest_measured(recording.module_calls)
    backward = link_backward(recording, tree)
    launches = link_launches(recording, tree)
    report_impossible_durations(recording)
    report_unseen_device(recording)
    charges = charge(recording, tree, backward, launches)
    is_recomputed = recomputed(events, tree, backward)
    context = kernel_context(recording, tree, backward, launches, stacks)
    uses = graph_use(recording, backward)
    yield "syncs", sync_columns(recording)
    timeline, samples = _timeline_and_samples(recording, watched, tree, backward, launches, stacks)
    _drop_links(recording)
    modules = placed_modules(recording, module_calls)

    attribution = attribute(recording, tree, module_calls, backward)

    # Only now, because operators of a graph's capture are no sign of steps or phases.
    recorded = HostEvents(recording, tree, backward, charges, is_recomputed, attribution, module_calls, modules)
    host, launches = restore_operators(recorded, launches)
    _, tree, backward, charges, is_recomputed, attribution, module_calls, modules = host
    is_replayed = np.repeat([False, True], [len(uses), len(recording.events) - len(uses)])
    if host is not recorded:
        context = {**context, "labels": kernel_labels(recording, tree, backward, launches)}
        uses = np.pad(uses, (0, len(is_replayed) - len(uses)), constant_values=-1)

    def operator_times() -> OperatorTimes:
        return OperatorTimes(recording, tree, stepping_thread(recording, backward))

    costs = CostTables(recording, charges, launches, is_recomputed)
    event_tables = EventTables(recording, tree, backward, launches, attribution, modules, timeline, stacks)
    yield "events", {**event_tables.host(), **costs.host(), "graph": Coded(uses, GRAPH_USES), "replayed": is_replayed}
    yield "device_events", {**event_tables.device(), **context, **costs.device()}
    yield "costs", {**costs.costs(), **event_tables.places(costs.rows)}
    yield "allocations", event_tables.allocations()
    apart = recording.memory and recording.memory.apart
    operators = (
        placed_operators(apart) if apart else AllocatingEvents(recording, tree, backward, attribution, is_recomputed)
    )
    yield from memory_tables(recording, operators, timeline, modules)
    yield from rank_tables(recording, tree, launches, attribution, timeline, samples)
    yield "annotations", annotation_columns(recording, timeline)
    yield "counters", counter_columns(recording, timeline)
    steps = step_table(recording, timeline)
    yield "stalls", (watched and watched.stalls) or stall_columns(recording, timeline, steps, samples, operator_times)
    phases: Columns = {
        **interval_columns(timeline.stretches),
        **when_columns(timeline, timeline.step_row, timeline.phase),
    }
    if recording.watch and recording.watch.concurrent and timeline.steps:
        steps, phases = with_concurrent_calls(recording.watch, timeline, steps, phases)
    yield "steps", steps
    yield "phases", phases
    yield "modules", from_rows("modules", [(code, *module) for code, module in enumerate(modules)])
    yield "module_calls", _module_calls(module_calls, timeline)
    yield from _python_tables(recording, samples, timeline)
    yield "traced_lines", traced_line_columns(recording, timeline)
    yield from setting_tables(recording)
    yield from _watch_tables(recording, timeline)
    yield from _description_tables(recording)


def _drop_links(recording: Recording) -> None:
    """Once resolved, these ids are a third of the memory that a large trace holds."""
    events = recording.events
    events.external_id = events.correlation = events.sequence = np.broadcast_to(-1, len(events))


def _timeline_and_samples(
    recording: Recording,
    watched: Watched | None,
    tree: Tree,
    backward: BackwardLinks,
    launches: Launches,
    stacks: Track,
) -> tuple[StepTimeline, Samples]:
    process, watch = recording.process, recording.watch
    if watch and watched:
        return watch_timeline(recording, watch, watched.steps), watch.samples
    timed: tuple[Intervals, ...]
    timed = recording.events, recording.device_events, recording.frames, recording.annotations, recording.counters
    if isinstance(recording.allocations, TracedAllocations):  # which are all that such a source has
        timed += (recording.allocations,)
    everything = [each for each in timed if each]
    process.start_ns = min((int(each.start.min()) for each in everything), default=process.start_ns or 0)
    process.end_ns = max((int(each.end.max()) for each in everything), default=process.start_ns)
    thread = stepping_thread(recording, backward)
    steps, phases = steps_and_phases(recording, tree, backward, launches, thread)
    timeline = StepTimeline(phases, steps, process.start_ns, process.end_ns, Intervals())
    if steps:
        timeline.device_clock = device_clock(recording, launches, timeline)
        timeline.is_unfinished = unfinished(recording, launches, steps)
    # Stacks that are known only during marked calls would overstate those calls.
    return timeline, samples_from_stacks(stacks, thread, timeline) if recording.frames else Samples()


def _module_calls(tree: Tree, timeline: StepTimeline) -> Columns:
    calls = tree.spans
    return {
        "module": calls.code,
        "thread": calls.thread,
        **interval_columns(calls),
        "self_ns": tree.self_time(),
        **when_columns(timeline, *timeline.at(calls.start)),
    }


def _python_tables(recording: Recording, samples: Samples, timeline: StepTimeline) -> NamedTables:
    caller, site = np.array(list(recording.stacks), np.int64).reshape(-1, 2).T
    yield (
        "stacks",
        {
            "stack": np.arange(len(site)),
            "parent": Nullable(caller),
            **site_columns(list(recording.sites), site),
            "user_stack": Nullable(user_stacks(recording)),
        },
    )
    yield (
        "samples",
        {
            "time_ns": samples.end,
            "weight_ns": samples.end - samples.start,
            "stack": samples.stack,
            "worker": Nullable(samples.worker),
            "callee": Coded(samples.callee, list(recording.names)),
            **when_columns(timeline, *timeline.at(samples.end)),
        },
    )


def _watch_tables(recording: Recording, timeline: StepTimeline) -> NamedTables:
    watch = recording.watch
    if not watch:
        yield from ((table, from_rows(table, [])) for table in ("windows", "collections", "memory_readings"))
        return
    yield "windows", from_rows("windows", [list(asdict(window).values()) for window in watch.windows])
    start, end, generation = watch.collections.T
    when = when_columns(timeline, *timeline.at(start))
    yield "collections", {**interval_columns(Intervals(start, end)), "generation": generation, **when}
    measures = {
        "resident": watch.resident,
        "heap": watch.step_memory[watch.step_memory[:, 1] >= 0, :2],
        "device_allocated": watch.device_memory[:, [0, 1]],
        "device_reserved": watch.device_memory[:, [0, 2]],
    }
    time, size = np.concatenate(list(measures.values())).T
    measure = np.repeat(np.arange(len(measures)), [len(readings) for readings in measures.values()])
    yield "memory_readings", {"time_ns": time, "measure": Coded(measure, list(measures)), "bytes": size}


def _description_tables(recording: Recording) -> NamedTables:
    process = recording.process
    names = {device.device: device.name for device in recording.devices}
    if recording.device_events and not process.device_name:
        # Some traces number a device in a way that matches no entry of their own list.
        process.device_name = names.get(int(recording.device_events.device[0]), next(iter(names.values()), None))
    facts = asdict(process) | {"watched": recording.watch is not None}
    del facts["rank"]
    yield "processes", {name: [value] for name, value in facts.items()}
    yield "devices", from_rows("devices", recording.devices)
    yield "threads", from_rows("threads", [(code, *ids) for code, ids in enumerate(recording.threads)])
    yield "warnings", from_rows("warnings", recording.notices)
