"""The tables that say how a run was set up, what it compiled, and which lines ran in its windows."""

from collections.abc import Iterator

import numpy as np

from stepscope.ingest.derive.tables.events import site_columns, when_columns
from stepscope.ingest.derive.timeline import StepTimeline
from stepscope.ingest.recording import Recording
from stepscope.store.arrays import sum_by
from stepscope.store.columns import Columns, from_rows


def setting_tables(recording: Recording) -> Iterator[tuple[str, Columns]]:
    for name in ("settings", "compilations", "graph_breaks"):
        yield name, from_rows(name, recording.watch.described.get(name, []) if recording.watch else [])


def traced_line_columns(recording: Recording, timeline: StepTimeline) -> Columns:
    lines = recording.lines
    # Cut where phases change: one line can hold a whole forward pass, or a whole loop in a library.
    cuts = np.sort(np.concatenate([lines.start, lines.end, timeline.stretches.start]), kind="stable")
    order = np.argsort(lines.start, kind="stable")
    latest = np.searchsorted(lines.start[order], cuts[:-1], side="right") - 1
    inside = np.flatnonzero(latest >= 0)
    inside = inside[cuts[inside] < lines.end[order[latest[inside]]]]
    step_row, phase = timeline.at(cuts[inside])
    keys = (step_row.astype(np.int64) + 1) << 32 | lines.code[order[latest[inside]]].astype(np.int64) << 4 | phase
    key, group = np.unique(keys, return_inverse=True)
    return {
        **site_columns(list(recording.sites), key >> 4 & 0xFFF_FFFF),
        "time_ns": sum_by(group, np.diff(cuts)[inside], len(key)),
        **when_columns(timeline, (key >> 32) - 1, key & 15),
    }
