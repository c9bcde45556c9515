"""Builds the tables of a run's inspection."""

import json
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from stepscope.ingest.derive.flow.graph import Call, FlowGraph
from stepscope.ingest.derive.flow.unchanging import Likeness
from stepscope.ingest.derive.flow.unread import uses
from stepscope.ingest.derive.tables.columns import NamedTables
from stepscope.ingest.derive.timeline import StepTimeline
from stepscope.ingest.inspection import Inspection
from stepscope.ingest.recording import Recording
from stepscope.store.columns import from_rows

Rows = Iterator[tuple[Any, ...]]

_MOST_BYTES = 1 << 62  # A meta tensor's shape can be of any size.
_TABLES = ("inspections", "inspected_operators", "inspected_calls", "padding")


def inspection_tables(recording: Recording, timeline: StepTimeline) -> NamedTables:
    rows: tuple[list[tuple[Any, ...]], ...] = [], [], [], []
    if recording.inspection:
        graph = FlowGraph(*recording.inspection)
        inspection = graph.inspection
        likeness = Likeness(graph)
        whole = (
            inspection.window,
            len(inspection.step_ends),
            likeness.has_one_batch,
            inspection.inputs_overlap,
            *_memory(inspection),
        )
        rows = (
            [whole],
            list(_operators(recording, graph, likeness)),
            list(_calls(likeness)),
            _padding(inspection, timeline),
        )
    for name, own in zip(_TABLES, rows, strict=True):
        yield name, from_rows(name, own)


def _operators(recording: Recording, graph: FlowGraph, likeness: Likeness) -> Rows:
    """The second step shows what becomes of the first one's results, so only the first has rows."""
    sites, used, is_chained = list(recording.sites), uses(graph), graph.chained_layers()
    denormal, feeding = _denormal_shares(graph), graph.places_that_feed_themselves()
    fusible = graph.fusible_calls()
    for call, use in reversed(used.items()):
        if call.step == 0:
            cause = call.module if call.module >= 0 else None, *(sites[call.site][:3] if call.site >= 0 else [None] * 3)
            size = sum(read.bytes for read in call.reads) + sum(block.bytes or 0 for block in call.results)
            yield (
                call.name,
                *cause,
                min(size, _MOST_BYTES),
                call in likeness.unchanging,
                *use,
                is_chained.get(call),
                call.place in feeding,
                call in fusible,
                denormal[call],
            )


def _denormal_shares(graph: FlowGraph) -> dict[Call, float]:
    """A garbage collection can hide a tensor from one step's samples, so a call also has its twin's share."""
    twins: dict[tuple[object, ...], list[Call]] = {}
    earlier: Counter[tuple[object, ...]] = Counter()
    for call in graph.calls:
        place = call.name, call.site, call.module
        twins.setdefault((place, earlier[place, call.step]), []).append(call)
        earlier[place, call.step] += 1
    return {call: max(map(_denormal_share, calls)) for calls in twins.values() for call in calls}


def _denormal_share(call: Call) -> float:
    given = (read.writer.samples if read.writer else read.block.samples.get(0, []) for read in call.reads)
    return max((each.denormal for samples in (call.samples, *given) for each in samples), default=0)


def _calls(likeness: Likeness) -> Rows:
    for calls, is_unchanging in likeness.returns:
        yield calls[0].callee, *calls[0].site, len(calls), is_unchanging


def _padding(inspection: Inspection, timeline: StepTimeline) -> list[tuple[Any, ...]]:
    rows, _ = timeline.at(np.array([each.time_ns for each in inspection.padding], np.int64))
    # Parts of a model that are called one after another each see the same batch.
    found = {
        (row, sequences, shape[axis], *counts[:2]): (
            int(timeline.steps.number[row]),
            json.dumps(shape),
            axis,
            sequences,
            shape[axis],
            *counts,
        )
        for row, (_, shape, axis, sequences, *counts) in zip(rows.tolist(), inspection.padding, strict=True)
        if row >= 0
    }
    return list(found.values())


def _memory(inspection: Inspection) -> tuple[int | None, int]:
    """Return the bytes that were free at the peak, and those that checkpointing spared a backward pass.

    With several GPUs, both are of the worst.
    """
    devices = {each.device for each in inspection.allocations if (each.device >= 0) == inspection.on_gpu}
    starts, above_the_end, recomputed = sorted(each.start for each in inspection.operators), 0, 0
    for device in devices:
        changes = sorted(each for each in inspection.allocations if each.device == device)
        times, levels = [each.time for each in changes], [changes[0].total - changes[0].bytes]
        levels += (each.total for each in changes)
        # Activations last for one backward pass, and a step can have several. No operator runs during one.
        by_pass: Counter[int] = Counter()
        for time, (first, last) in ((node.time, node.recomputes) for node in inspection.nodes if node.recomputes):
            by_pass[bisect_left(starts, time)] += max(
                levels[bisect_right(times, last)] - levels[bisect_left(times, first)], 0
            )
        above_the_end, recomputed = max(above_the_end, max(levels) - levels[-1]), max(recomputed, *by_pass.values(), 0)
    return None if inspection.free_bytes is None else max(inspection.free_bytes - above_the_end, 0), recomputed
