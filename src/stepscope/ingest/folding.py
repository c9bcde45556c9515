"""Bounds a long log, by folding its closed segments into totals and deleting most of them. The launcher runs `main`.

Every step after the log's first file is folded, whether or not its segment is kept. So a segment can be deleted at any
later time, and those that remain are a sample of the whole run.
"""

import contextlib
import gc
import os
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stepscope.contract import layout
from stepscope.contract.criteria import NEIGHBOURS
from stepscope.contract.machine import free_memory
from stepscope.ingest.derive.steps.part_of_log import LogSteps, periods, steps_in
from stepscope.ingest.derive.steps.stalls import MOST_STALLS
from stepscope.ingest.derive.tables.ranks import frames_of
from stepscope.ingest.folded_log import Anchor, FoldedLog, FoldedStall, Stretch, read_folded, write_folded
from stepscope.ingest.formats.run.log import LogFile, WatchLog
from stepscope.store.arrays import Array
from stepscope.store.schema import PHASES, STEP_KINDS

_NEW_SEGMENTS_AT_ONCE = 2
_CONTEXT = 4 * NEIGHBOURS  # Steps on each side that finding steps and stalls looks at.
_BESIDE_A_GAP = 4
_SAMPLED_SEGMENTS = 4
_MOST_STRETCHES = 1_000  # of each kind
_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000  # A log's rows are many, and none is garbage.
_DIGITS = 5  # of a step's time that the percentiles keep
_AROUND_A_WINDOW_NS = 10_000_000_000
_MEMORY_NEEDED = 1 << 30  # several times what it takes, since the job may grow meanwhile
_SUMS = Stretch._fields.index("steps")


def main(*processes: str) -> None:
    os.nice(19)
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    folded = 0
    for process in processes:
        with contextlib.suppress(Exception):  # Nothing is lost: the log stays as it is.
            folded += free_memory() > _MEMORY_NEEDED and fold(Path(process))
    sys.exit(folded < len(processes))


def fold(process: Path) -> bool:
    """Fold all but the segment that is being written. A damaged log is left whole, so that it can be repaired."""
    closed = layout.segments_in(process)[1:-1]
    folded, head = read_folded(process), LogFile(process / layout.LOG)
    through = folded.next.segment if folded else 0
    while later := [each for each in closed if each > through][:_NEW_SEGMENTS_AT_ONCE]:
        through = later[-1]
        first = folded.next.segment if folded else 0
        files = {each: LogFile(process / layout.log_file(each)) for each in closed if first <= each <= through}
        if any(file.unreadable_bytes for file in (head, *files.values())):
            return False
        log = WatchLog([head if not first else head.lasting(), *files.values()])
        folded = _Slice(steps_in(process, log, not first), {0: head} | files if not first else files).added_to(folded)
        if folded:
            spared = _segments_to_keep(folded, log, layout.segments_in(process)[-1])
            if not any(line.calls for line in head.lines):  # Start-up is measured up to the first step.
                spared |= {each.segment for each in folded.anchors[:1]}
            folded.anchors = [each for each in folded.anchors if each.segment in spared]
            write_folded(process, folded)
        # A step of many hours, or a job without steps, fills whole segments with nothing but samples.
        idle = [each for each, file in files.items() if not any(line.calls for line in file.lines)][1:-1]
        gone = {*idle, *(each for each in closed if folded and each < folded.next.segment and each not in spared)}
        for each in gone:
            (process / layout.log_file(each)).unlink(missing_ok=True)
        closed = [each for each in closed if each not in gone]
    return True


@dataclass
class _Slice:
    """Some files of a log in a row, with their steps."""

    found: LogSteps
    files: dict[int, LogFile]

    def added_to(self, folded: FoldedLog | None) -> FoldedLog | None:
        steps = self.found.steps
        start, is_followed = steps["start_ns"], ~steps["concurrent"]
        new = np.flatnonzero((start >= (folded.next.start_ns if folded else 0)) & is_followed)
        if not folded:  # A reader drops the steps beside a gap, so the first file's last ones are folded too.
            new = new[max(int(np.searchsorted(start[new], self.files[0].span[1])) - _BESIDE_A_GAP, 0) :]
        # The last steps wait for the next segment, which may change how they are found.
        if len(new) < 4:
            return folded
        first, stop = int(new[0]), int(new[-min(_CONTEXT, len(new) // 2)])
        shift = folded.next.step - int(steps["step"][first]) if folded else 0
        context_ns = start[max(stop - _CONTEXT, first)]
        needed = max(
            number for number, file in self.files.items() if file.span[0] < context_ns or number == min(self.files)
        )
        following = Anchor(needed, int(start[stop]), int(steps["step"][stop]) + shift)
        folded = folded or FoldedLog(int(start[first]), following)
        folded.next = following
        own = {name: column[first:stop] for name, column in steps.items()} | {"period_ns": periods(steps)[first:stop]}
        own["step"] = own["step"] + shift
        stalls = [
            each for each in self.found.stalls if each["has_ended"] and start[first] <= each["start_ns"] < start[stop]
        ]
        own["stalls"] = np.isin(own["start_ns"], [each["start_ns"] for each in stalls])
        _add_steps(folded, own)
        self._add_stalls(folded, [{**each, "step": each["step"] + shift} for each in stalls])
        self._add_anchors(folded, own)
        self._add_peaks(folded)
        return folded

    def _add_stalls(self, folded: FoldedLog, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            frames = frames_of(self.found.recording, row.pop("stack", -1))
            folded.stalls.append(FoldedStall({**row, "worker_stack": None}, list(frames)))
        folded.stalls.sort(key=lambda each: -each.cells["duration_ns"])
        folded.stalls_left_out += len(folded.stalls[MOST_STALLS:])
        del folded.stalls[MOST_STALLS:]

    def _add_anchors(self, folded: FoldedLog, steps: dict[str, Array]) -> None:
        for number, file in self.files.items():
            first_ns, last_ns = file.span
            rows = np.flatnonzero((steps["start_ns"] > first_ns) & (steps["end_ns"] < last_ns) & ~steps["concurrent"])
            if number and len(rows) > 2 and all(each.segment != number for each in folded.anchors):
                middle = rows[len(rows) // 2]
                folded.anchors.append(
                    Anchor(number, int(steps["start_ns"][middle]), int(steps["step"][middle]), *file.span)
                )

    def _add_peaks(self, folded: FoldedLog) -> None:
        watch = self.found.recording.watch
        assert watch

        def highest(rows: Array, before: tuple[int, ...] | None) -> Any:
            own = rows[(rows[:, 0] >= folded.start_ns) & (rows >= 0).all(axis=1)].tolist()
            return max([*map(tuple, own), *filter(None, [before])], key=lambda row: row[-1], default=None)

        folded.resident_peak = highest(watch.resident, folded.resident_peak)
        folded.device_peak = highest(watch.device_memory, folded.device_peak)


def _add_steps(folded: FoldedLog, steps: dict[str, Array]) -> None:
    steady, samples, period = steps["steady"], steps["samples"], steps["period_ns"]
    of_steady = ("clock", "duration_ns", *(f"{phase}_ns" for phase in PHASES), "gc_ns")
    rows = np.stack(
        [
            *(steps[name] for name in ("kind", "step", "step", "start_ns", "end_ns", "duration_ns")),
            np.ones(len(steady), np.int64),
            steps["stalls"],
            steady,
            *(steps[name].clip(min=0) * steady for name in of_steady),
            samples.clip(min=0) * (period >= 0),
            steady & (samples < 0),
            period.clip(min=0),
        ],
        axis=1,
        dtype=np.int64,
    )
    folded.stretches = _merged(np.concatenate([np.array(folded.stretches, np.int64).reshape(-1, rows.shape[1]), rows]))
    for kind in np.unique(steps["kind"][steady]).tolist():
        times = _rounded(steps["duration_ns"][steady & (steps["kind"] == kind)])
        folded.times[kind] = dict(Counter(folded.times.get(kind, {})) + Counter(times.tolist()))


def _merged(rows: Array) -> list[Stretch]:
    """Join the rows of each kind whose steps lie close together. Their width doubles as the run grows."""
    width = 1 << (int(rows[:, 2].max()) // _MOST_STRETCHES).bit_length()
    key = rows[:, 1] // width * len(STEP_KINDS) + rows[:, 0]
    order = np.argsort(key, kind="stable")
    rows, firsts = rows[order], np.flatnonzero(np.diff(key[order], prepend=-1))
    merged = np.add.reduceat(rows, firsts)
    merged[:, :_SUMS] = np.maximum.reduceat(rows[:, :_SUMS], firsts)
    for name in ("first_step", "start_ns"):
        column = Stretch._fields.index(name)
        merged[:, column] = np.minimum.reduceat(rows[:, column], firsts)
    return [Stretch(*row) for row in merged.tolist()]


def _rounded(times: Array) -> Array:
    unit = 10 ** (np.log10(times.clip(min=1)).astype(np.int64) + 1 - _DIGITS).clip(min=0)
    rounded: Array = (times.clip(min=0) + unit // 2) // unit * unit
    return rounded


def _segments_to_keep(folded: FoldedLog, log: WatchLog, latest: int) -> set[int]:
    """Keep some that are evenly spread, and those around a window or a saved ring, which need their steps."""
    stride = 1 << (latest // (_SAMPLED_SEGMENTS + 1)).bit_length()
    entries = (*log.windows.values(), *(each for each in log.rings.values() if not each.get("removed")))
    wanted = [(each["start_ns"], each.get("end_ns", each["start_ns"])) for each in entries if "start_ns" in each]
    return {
        each.segment
        for each in folded.anchors
        if each.segment % stride == 0
        or each.segment >= folded.next.segment
        or any(start - _AROUND_A_WINDOW_NS <= each.last_ns and each.first_ns <= end + 10**9 for start, end in wanted)
    }
