"""Lays a stretch of time out as tracks of rows, in which slices never overlap."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stepscope.analyses.table import Data
from stepscope.analyses.timeline import BINS, TimeRange, longest_slices, sampled_slices, settle_phases, shorter_slices
from stepscope.costs.kernel_names import short_name
from stepscope.output.html.tables import place
from stepscope.output.html.view import Subject
from stepscope.output.text.tables import shapes_text
from stepscope.store.arrays import Pool
from stepscope.store.database import Row
from stepscope.store.intervals import Intervals
from stepscope.store.schema import PHASES

# In the order shown. Streams come early, since threads have many rows and would push them off the screen.
_TITLES = {
    "phases": "Phases",
    "host_path": "Critical path, on the host",
    "device_path": "Critical path, on the GPU",
    "stream": "GPU {number}, stream {stream}",
    "collections": "Garbage collection",
    "annotations": "Your annotations",
    "modules": "Modules",
    "thread": "Thread {tid}",
    "python": "Python, sampled",
}
_OF_A_LOOK = ("phase", "file", "line", "path", "shapes", "detail")
_MOST_ROWS = 40
Track = tuple[str, int | None, int | None]


class CriticalPathMask(NamedTuple):
    threads: list[int]
    on_host: Intervals
    on_device: set[int]

    def holds(self, row: Row) -> bool:
        if row["track"] in ("stream", "device_path"):
            return row["id"] in self.on_device
        if row["track"] == "thread" and row["number"] not in self.threads:
            return False
        after = int(np.searchsorted(self.on_host.end, row["start_ns"], side="right"))
        return after < len(self.on_host) and self.on_host.start[after] < row["start_ns"] + row["duration_ns"]


def tracks(subject: Subject, span: TimeRange, path: CriticalPathMask | None, most: int, texts: Pool[str]) -> Data:
    """Slices are columns, in order of track, row and start. A row is a range of them, and a look what they share."""
    kept = longest_slices(subject.database, span, most)
    shorter = shorter_slices(subject.database, span, kept[-1]) if len(kept) == most else []
    settle_phases(kept)
    by_track: dict[Track, list[Row]] = defaultdict(list)
    sampled = sampled_slices(subject.database, span, subject.stacks) if subject.process["watched"] else []
    for row in (*kept, *sampled, *_on_the_path(path, kept)):
        by_track[_track_of(row)].append(row)
    densities: dict[Track, list[float]] = defaultdict(lambda: [0.0] * BINS)
    for row in shorter:
        densities[_track_of(row)][min(row["bin"], BINS - 1)] += row["ns"] * BINS / (span.end_ns - span.start_ns)

    query = "SELECT thread, tid FROM threads WHERE process = ?"
    tids = {row["thread"]: row["tid"] for row in subject.database.rows(query, [span.process])}
    laid: list[Row] = []
    described, too_deep = [], 0
    for track in sorted({*by_track, *densities}, key=lambda each: _order(each, path)):
        rows, left_over = _packed(by_track[track])
        too_deep += left_over
        bounds = np.cumsum([len(laid), *map(len, rows)]).tolist()
        laid += [each for row in rows for each in row]
        title = _TITLES[track[0]].format(tid=tids.get(track[1]), number=track[1], stream=track[2])
        density = np.clip(densities[track], 0, 1).round(2) if track in densities else None
        described.append({"title": title, "bounds": bounds, "density": density})
    alike = Pool[tuple[Any, ...]]()
    look = [alike[row["name"], row["track"] in ("stream", "device_path"), *map(row.get, _OF_A_LOOK)] for row in laid]
    looks = [_look(texts, *each) for each in alike]
    listed = list(texts)
    on_host = {row["id"]: number for number, row in enumerate(laid) if row["track"] == "thread"}
    return {
        "span_ns": span.end_ns - span.start_ns,
        "tracks": described,
        "start": np.array([row["start_ns"] - span.start_ns for row in laid]),
        "length": np.array([row["duration_ns"] for row in laid]),
        "look": np.array(look),
        "looks": np.array(looks),
        "launch": np.array([on_host.get(row.get("launch"), on_host.get(row.get("operator"), -1)) for row in laid]),
        "critical": path and np.array([*map(path.holds, laid)], np.int8),
        "places": sorted({listed[each[2]] for each in looks} - {""}),
        "left_out": sum(row["count"] for row in shorter) + too_deep,
        "left_out_below_ns": kept[-1]["duration_ns"] if shorter else None,
    }


def _on_the_path(path: CriticalPathMask | None, kept: list[Row]) -> Iterator[Row]:
    """The host's stretches, cut where the phase changes, and the device's work."""
    if not path or not any(row["track"] == "stream" for row in kept):  # with no device, it would repeat the phases
        return
    for phase in (row for row in kept if row["track"] == "phases"):
        starts = path.on_host.start.clip(min=phase["start_ns"])
        lengths = path.on_host.end.clip(max=phase["start_ns"] + phase["duration_ns"]) - starts
        for start, length in zip(starts[lengths > 0].tolist(), lengths[lengths > 0].tolist(), strict=True):
            yield phase | {"track": "host_path", "start_ns": start, "duration_ns": length}
    for row in kept:
        if row["track"] == "stream" and path.holds(row):
            yield row | {"track": "device_path", "number": None, "stream": None, "launch": None, "operator": None}


def _look(texts: Pool[str], name: str, is_kernel: bool, phase: str | None, *cause: Any) -> tuple[int, ...]:
    """A phase's position or -1, and then the codes of its name, line, module and detail."""
    file, line, module, shapes, detail = cause
    short = short_name(name) if is_kernel else name
    detail = detail or (name if short != name else shapes_text(json.loads(shapes or "null")))
    codes = (texts[text or ""] for text in (short, place(file, line), module, detail))
    return PHASES.index(phase) if phase in PHASES else -1, *codes


def _track_of(row: Row) -> Track:
    return row["track"], row.get("number"), row.get("stream")


def _order(track: Track, path: CriticalPathMask | None) -> tuple[int, ...]:
    kind, number, stream = track
    is_stepping = path is not None and path.threads[:1] == [number]
    return list(_TITLES).index(kind), kind == "thread" and not is_stepping, number or 0, stream or 0


def _packed(slices: list[Row]) -> tuple[list[list[Row]], int]:
    """Each goes on the first row that is free, which for nested slices is their depth. Also counts those left over."""
    rows: list[list[Row]] = []
    ends: list[int] = []
    left_over = 0
    for each in sorted(slices, key=lambda row: (row["start_ns"], -row["duration_ns"], row.get("id") or 0)):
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
