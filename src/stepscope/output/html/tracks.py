"""Lays a stretch of time out as tracks of rows, in which slices never overlap."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stepscope.analyses.timeline import (
    BINS,
    Gap,
    OnTrack,
    TimelineSlice,
    TimeRange,
    longest_gaps,
    longest_slices,
    sampled_slices,
    settle_phases,
    shorter_slices,
)
from stepscope.contract.results import all_null
from stepscope.output.columns import shapes_text
from stepscope.output.html.names import module_label, place
from stepscope.output.html.view import Subject
from stepscope.store.arrays import Pool
from stepscope.store.database import Row
from stepscope.store.intervals import Intervals
from stepscope.store.schema import PHASES

# Tracks are shown in this order. Streams come early, since threads have many rows and would push them off the screen.
_TITLES = {
    "phases": "Phases",
    "host_path": "Critical path, on the host",
    "device_path": "Critical path, on the GPU",
    "idle": "GPU {number}, idle",
    "stream": "GPU {number}, stream {stream}",
    "collections": "Garbage collection",
    "annotations": "Your annotations",
    "modules": "Modules",
    "thread": "Thread {tid}",
    "python": "Python, sampled",
}
_ON_DEVICE = ("stream", "device_path")
_MOST_ROWS = 40
_SLICES_TO_A_GAP = 10

_TrackKey = tuple[str, int | None, int | None]


class CriticalPathMask(NamedTuple):
    """Tells which slices lie on a step's critical path."""

    threads: list[int]
    on_host: Intervals
    on_device: set[int]

    def holds(self, row: TimelineSlice) -> bool:
        if row["track"] in _ON_DEVICE:
            return row["id"] in self.on_device
        if row["track"] == "idle" or (row["track"] == "thread" and row["number"] not in self.threads):
            return False
        after = int(np.searchsorted(self.on_host.end, row["start_ns"], side="right"))
        return after < len(self.on_host) and self.on_host.start[after] < row["start_ns"] + row["duration_ns"]


class _Look(NamedTuple):
    """What the page shows of a slice, apart from its time. Many slices share one."""

    name: str
    track: str
    phase: str | None
    file: str | None
    line: int | None
    module: int | None
    operator_name: str | None
    shapes: str | None
    detail: str | None


class Looks:
    """Encodes looks as `Look` in web/src/timeline/data.ts, with the `texts` that all of a page's timelines share."""

    def __init__(self, subject: Subject) -> None:
        self.texts, self._kernels = Pool[str]({"": 0}), subject.kernel_labels
        rows = subject.database.rows("FROM modules WHERE process = ?", [subject.process["process"]])
        self._modules = {row["module"]: module_label(row["model"], row["path"]) for row in rows}

    def encoded(self, look: _Look) -> tuple[int, ...]:
        kernel = self._kernels[look.name] if look.track in _ON_DEVICE else None
        operator = (look.name if look.track == "thread" else look.operator_name) or ""
        operator = "ProfilerStep*" if operator.startswith("ProfilerStep#") else operator
        full_name = look.name if kernel and kernel != look.name else None
        detail = look.detail or full_name or shapes_text(json.loads(look.shapes or "null"))
        texts = (
            kernel or look.name,
            detail,
            place(look.file, look.line),
            self._modules.get(look.module),
            operator,
            kernel,
        )
        return PHASES.index(look.phase) if look.phase in PHASES else -1, *(self.texts[each or ""] for each in texts)


def tracks(subject: Subject, span: TimeRange, path: CriticalPathMask | None, most: int, looks: Looks) -> Row:
    """Lay out the `most` longest slices, as `web/src/timeline/data.ts` declares.

    Each property of the slices is one array, in order of track, row and start, so a row is a range of positions.
    """
    database = subject.database
    kept = longest_slices(database, span, most)
    shorter = shorter_slices(database, span, kept[-1]) if len(kept) == most else []
    sampled = sampled_slices(database, span, subject.stacks) if subject.process["watched"] else []
    gaps = longest_gaps(database, span, most // _SLICES_TO_A_GAP) if subject.summary["devices"] else []
    by_track: dict[_TrackKey, list[TimelineSlice]] = defaultdict(list)
    for row in (*kept, *sampled, *_on_the_path(path, kept), *_idle_slices(gaps, kept)):
        by_track[_track_of(row)].append(row)
    densities: dict[_TrackKey, list[float]] = defaultdict(lambda: [0.0] * BINS)
    for part in shorter:
        densities[_track_of(part)][min(part["bin"], BINS - 1)] += part["ns"] * BINS / (span.end_ns - span.start_ns)

    query = "SELECT thread, tid FROM threads WHERE process = ?"
    tids = {row["thread"]: row["tid"] for row in database.rows(query, [span.process])}
    laid: list[TimelineSlice] = []
    described, too_deep = [], 0
    for track in sorted({*by_track, *densities}, key=lambda each: _order(each, path)):
        rows, left_over = _packed(by_track[track])
        too_deep += left_over
        bounds = np.cumsum([len(laid), *map(len, rows)]).tolist()
        laid += [each for row in rows for each in row]
        kind, number, stream = track
        title = _TITLES[kind].format(tid=tids.get(number), number=number, stream=stream)
        density = np.clip(densities[track], 0, 1).round(2) if track in densities else None
        described.append({"title": title, "kind": kind, "number": number, "bounds": bounds, "density": density})

    distinct = Pool[_Look]()
    look_of_slice = [distinct[_look_of(row)] for row in laid]
    at = {(row["track"], row["id"]): position for position, row in enumerate(laid)}
    return {
        "span_ns": span.end_ns - span.start_ns,
        "tracks": described,
        "start_after": np.diff([span.start_ns, *(row["start_ns"] for row in laid)]),
        "length": np.array([row["duration_ns"] for row in laid]),
        "look": np.array(look_of_slice),
        "looks": np.array([looks.encoded(look) for look in distinct]),
        "launch": np.array(
            [at.get(("thread", row["launch"]), at.get(("thread", row["operator"]), -1)) for row in laid]
        ),
        "critical": np.array([path.holds(row) for row in laid], np.int8) if path else None,
        "copies": np.array(
            [(copy, at.get(("stream", id), copy)) for (track, id), copy in at.items() if track == "device_path"]
        ),
        "gaps": np.array(
            [(at["idle", gap["next"]], at.get(("stream", gap["next"]), -1), *_parts_of(gap)) for gap in gaps]
        ),
        "left_out": sum(part["count"] for part in shorter) + too_deep,
        "left_out_below_ns": kept[-1]["duration_ns"] if shorter else None,
    }


def _parts_of(gap: Gap) -> tuple[int, ...]:
    return gap["host_ns"], gap["sync_ns"], gap["launch_ns"], gap["unknown_ns"]


def _idle_slices(gaps: list[Gap], kept: list[TimelineSlice]) -> list[TimelineSlice]:
    """Each gap has the phase that the host was in meanwhile."""
    slices: list[TimelineSlice] = [
        {
            **all_null(TimelineSlice),
            "track": "idle",
            "number": gap["device"],
            "id": gap["next"],
            "name": "idle",
            "start_ns": gap["start_ns"],
            "duration_ns": gap["duration_ns"],
        }
        for gap in gaps
    ]
    settle_phases([*slices, *(row for row in kept if row["track"] == "phases")])
    return slices


def _on_the_path(path: CriticalPathMask | None, kept: list[TimelineSlice]) -> Iterator[TimelineSlice]:
    """Make the slices of the critical path's own tracks. On the host they are cut where the phase changes."""
    if not path or not any(row["track"] == "stream" for row in kept):  # With no device, it would repeat the phases.
        return
    for phase in (row for row in kept if row["track"] == "phases"):
        starts = path.on_host.start.clip(min=phase["start_ns"])
        lengths = path.on_host.end.clip(max=phase["start_ns"] + phase["duration_ns"]) - starts
        for start, length in zip(starts[lengths > 0].tolist(), lengths[lengths > 0].tolist(), strict=True):
            yield {**phase, "track": "host_path", "start_ns": start, "duration_ns": length}
    for row in kept:
        if row["track"] == "stream" and path.holds(row):
            yield {**row, "track": "device_path", "number": None, "stream": None, "launch": None, "operator": None}


def _look_of(row: TimelineSlice) -> _Look:
    track = "stream" if row["track"] in _ON_DEVICE else row["track"]
    cause = row["phase"], row["file"], row["line"], row["module"], row["operator_name"]
    return _Look(row["name"], track, *cause, row["shapes"], row["detail"])


def _track_of(row: OnTrack) -> _TrackKey:
    return row["track"], row["number"], row["stream"]


def _order(track: _TrackKey, path: CriticalPathMask | None) -> tuple[int, ...]:
    kind, number, stream = track
    is_stepping = path is not None and path.threads[:1] == [number]
    return list(_TITLES).index(kind), kind == "thread" and not is_stepping, number or 0, stream or 0


def _packed(slices: list[TimelineSlice]) -> tuple[list[list[TimelineSlice]], int]:
    """Put each slice on the first free row, which for nested ones is their depth, and count those left over."""
    rows: list[list[TimelineSlice]] = []
    ends: list[int] = []
    left_over = 0
    for each in sorted(slices, key=lambda row: (row["start_ns"], -row["duration_ns"], row["id"] or 0)):
        depth = next((depth for depth, end in enumerate(ends) if end <= each["start_ns"]), len(ends))
        if depth == _MOST_ROWS:
            left_over += 1
            continue
        if depth == len(rows):
            rows.append([])
            ends.append(0)
        rows[depth].append(each)
        ends[depth] = each["start_ns"] + each["duration_ns"]
    return rows, left_over
