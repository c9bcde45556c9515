"""Builds the tables of a run's inspection."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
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
                _denormal_share(call),
            )


def _denormal_share(call: Call) -> float:
    given = (read.writer.samples if read.writer else read.block.samples.get(0, []) for read in call.reads)
    return max((each.denormal for samples in (call.samples, *given) for each in samples), default=0)


def _calls(likeness: Likeness) -> Rows:
    for calls, is_unchanging in likeness.returns:
        yield calls[0].callee, *calls[0].site, len(calls), is_unchanging


def _padding(inspection: Inspection, timeline: StepTimeline) -> list[tuple[Any, ...]]:
    rows, _ = timeline.at(np.array([each.time for each in inspection.padding], np.int64))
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
    """Return the bytes that were free at the peak, and those that checkpointing spared a backward pass."""
    changes = sorted(each for each in inspection.allocations if each.on_device == inspection.on_gpu)
    times, levels = [each.time for each in changes], [0, *accumulate(each.bytes for each in changes)]
    spare = None if inspection.free_bytes is None else max(inspection.free_bytes - (max(levels) - levels[-1]), 0)
    # Activations last for one backward pass, and a step can have several. No operator runs during one.
    starts, by_pass = sorted(each.start for each in inspection.operators), dict[int, list[int]]()
    for node in inspection.nodes:
        if node.recomputes:
            kept = levels[bisect_right(times, node.recomputes[1])] - levels[bisect_left(times, node.recomputes[0])]
            by_pass.setdefault(bisect_left(starts, node.time), []).append(max(kept, 0))
    return spare, max(map(sum, by_pass.values()), default=0)
