"""Runs every stage in order, from a recording to all the tables of the schema."""

from dataclasses import replace

import numpy as np

from stepscope.ingest.derive.attribution.autograd import GRAPH_USES, graph_use, link_backward, recomputed
from stepscope.ingest.derive.attribution.charging import charge, charge_by_lengths
from stepscope.ingest.derive.attribution.host_events import HostEvents
from stepscope.ingest.derive.attribution.modules_and_lines import attribute, placed_modules
from stepscope.ingest.derive.attribution.stacks import samples_from_stacks, stack_track
from stepscope.ingest.derive.compiled.attribution import explain_kernels
from stepscope.ingest.derive.compiled.regions import Regions
from stepscope.ingest.derive.compiled.replays import add_replayed_calls, is_added, with_replayed_calls
from stepscope.ingest.derive.compiled.samples import with_source_lines
from stepscope.ingest.derive.cuda_graphs.restoring import restore_operators
from stepscope.ingest.derive.device.activity import report_impossible_durations, report_unseen_device
from stepscope.ingest.derive.device.launches import link_launches, move_calls_to_their_operators
from stepscope.ingest.derive.device.syncs import sync_columns
from stepscope.ingest.derive.flow.tables import inspection_tables
from stepscope.ingest.derive.nesting import nest_measured, sort_outermost_first
from stepscope.ingest.derive.steps.concurrent_calls import with_concurrent_calls
from stepscope.ingest.derive.steps.folded import folded_tables
from stepscope.ingest.derive.steps.run import find_run_steps, run_timeline
from stepscope.ingest.derive.steps.stalls import stall_columns
from stepscope.ingest.derive.steps.table import TimedSteps
from stepscope.ingest.derive.steps.trace import trace_timeline
from stepscope.ingest.derive.steps.trace_calls import stepping_thread
from stepscope.ingest.derive.tables.columns import NamedTables, interval_columns, when_columns
from stepscope.ingest.derive.tables.compiled import compiled_tables
from stepscope.ingest.derive.tables.costs import CostColumns
from stepscope.ingest.derive.tables.events import EventColumns, kernel_context, kernel_labels
from stepscope.ingest.derive.tables.memory import memory_tables
from stepscope.ingest.derive.tables.program import process_tables, program_tables
from stepscope.ingest.derive.tables.ranks import rank_tables
from stepscope.ingest.derive.timeline import StepTimeline
from stepscope.ingest.recording import Recording, Samples
from stepscope.store.columns import Coded, Columns


def derive_tables(recording: Recording) -> NamedTables:
    """Yield the tables one at a time, so that the caller can write each and let go of it.

    The recording is used up: its columns are sorted, trimmed and dropped in place.
    """
    # A run's steps come first, because pauses and excerpts remove parts of the recording.
    watch = recording.watch
    run = find_run_steps(recording, watch) if watch else None

    # Nest the events, and follow the ids that link them.
    add_replayed_calls(recording)
    events, work = recording.events, recording.device_events
    move_calls_to_their_operators(events)
    tree = nest_measured(events, "kind", "external_id")
    work.reorder(np.lexsort((work.start, work.device)))
    sort_outermost_first(recording.lines)
    backward, launches = link_backward(recording, tree), with_replayed_calls(recording, link_launches(recording, tree))
    kernels, is_replayed = explain_kernels(recording, tree, backward), is_added(events)
    stacks, module_calls = stack_track(recording), nest_measured(recording.module_calls)
    report_impossible_durations(recording)
    report_unseen_device(recording)
    charges = charge(recording, tree, backward, launches, kernels.costs, kernels.explained)
    is_recomputed = recomputed(events, tree, backward)
    is_recomputed |= kernels.redo_forward(tree)
    context, uses = kernel_context(recording, tree, backward, launches, stacks), graph_use(recording, backward)
    yield "syncs", sync_columns(recording)

    # Cut the time into steps and phases.
    if watch and run:
        timeline, samples = run_timeline(recording, watch, run.steps), watch.samples
    else:
        thread = stepping_thread(recording, backward)
        timeline = trace_timeline(recording, tree, backward, launches, thread)
        # Stacks that are known only during marked calls would overstate those calls, so only frames give samples.
        samples = samples_from_stacks(stacks, thread, timeline) if recording.frames else Samples()

    # The ids have served their purpose, and are a third of the memory that a large trace holds.
    events.external_id = events.correlation = events.sequence = np.broadcast_to(-1, len(events))
    attribution = attribute(recording, tree, module_calls, backward, is_recomputed)
    modules = placed_modules(recording, module_calls)
    kernels.attribute(tree, attribution)
    host = HostEvents(recording, tree, backward, attribution, is_recomputed, charges, module_calls, modules)

    samples = with_source_lines(host, kernels.parts, samples)

    # The operators of CUDA graphs are added only now, because they are no sign of steps or phases.
    host, launches = restore_operators(host, launches)
    host = replace(host, charges=charge_by_lengths(recording, host.tree, host.charges))
    if restored := len(recording.events) - len(uses):
        context = {**context, "labels": kernel_labels(recording, host.tree, host.backward, launches)}
    is_replayed = np.pad(is_replayed, (0, restored), constant_values=True)
    graph = Coded(np.pad(uses, (0, restored), constant_values=-1), GRAPH_USES)

    columns, costs = EventColumns(host, launches, timeline), CostColumns(host, launches)
    marks: Columns = {"graph": graph, "replayed": is_replayed, "recomputed": np.pad(is_recomputed, (0, restored))}
    regions = Regions(host, launches)
    compiled = {"compiled": regions.is_inside, "left_eager": regions.crossings.is_left_eager}
    yield "events", {**columns.host(stacks), **costs.host(), **marks, **compiled}
    yield "device_events", {**columns.device(), **context, **costs.device()}
    yield "costs", {**costs.costs(), **columns.places(costs.rows)}
    yield "allocations", columns.allocations()
    yield from compiled_tables(host, kernels, regions, timeline)
    yield from memory_tables(host, timeline)
    yield from rank_tables(host, launches, timeline, samples)
    yield from _step_tables(host, timeline, samples, run.stalls if run else None)
    yield from program_tables(host, timeline, samples)
    yield from inspection_tables(recording, timeline)
    yield from process_tables(recording, timeline)


def _step_tables(host: HostEvents, timeline: StepTimeline, samples: Samples, stalls: Columns | None) -> NamedTables:
    timed, watch = TimedSteps(host.recording, timeline), host.recording.watch
    yield "stalls", stalls or stall_columns(host.recording, timed, samples, host)
    steps = timed.columns()
    phases: Columns = {
        **interval_columns(timeline.stretches),
        **when_columns(timeline, timeline.step_row, timeline.phase),
    }
    if watch and watch.concurrent and timeline.steps:
        steps, phases = with_concurrent_calls(watch, timed, phases)
    yield from folded_tables(host.recording, steps)
    yield "phases", phases
