"""What ran on each thread and stream during a stretch of one process's time?"""

from bisect import bisect_left, bisect_right
from collections import Counter
from typing import NamedTuple, TypedDict

from stepscope.analyses.call_tree import flame_frames
from stepscope.analyses.common.scope import COUNTED
from stepscope.analyses.common.stacks import StackFrame, StackTable
from stepscope.contract.results import all_null
from stepscope.store.database import Database

BINS = 500
_MOSTLY = 0.8
_MOST_SAMPLES = 2_000


class TimeRange(NamedTuple):
    process: int
    start_ns: int
    end_ns: int


class OnTrack(TypedDict):
    """Names a track by its kind, the number of its thread or device, and a device's stream."""

    track: str
    number: int | None
    stream: int | None


class TimelineSlice(OnTrack):
    """One bar of a timeline."""

    id: int | None
    name: str
    start_ns: int
    duration_ns: int
    self_ns: int | None
    phase: str | None
    file: str | None
    line: int | None
    module: int | None
    shapes: str | None  # JSON
    detail: str | None
    launch: int | None
    operator: int | None
    operator_name: str | None


class SliceBin(OnTrack):
    """The slices of one track that start in one of a range's `BINS` equal parts."""

    bin: int
    count: int
    ns: int


class Gap(TypedDict):
    """A time in which a device ran nothing, divided among the causes that `stepscope device` tells apart."""

    device: int
    start_ns: int
    duration_ns: int
    host_ns: int
    sync_ns: int
    launch_ns: int
    unknown_ns: int
    next: int  # the id of the work that ends it
    step: int | None  # that of this work


def longest_gaps(database: Database, span: TimeRange, most: int) -> list[Gap]:
    """Gaps that stepscope or the program caused by a pause are left out."""
    return database.rows_as(
        Gap,
        f"""
        SELECT gap.* FROM (
            SELECT device, start_ns - idle_ns AS start_ns, idle_ns AS duration_ns, idle_host_ns AS host_ns,
                   idle_sync_ns AS sync_ns, idle_launch_ns AS launch_ns,
                   idle_ns - idle_host_ns - idle_sync_ns - idle_launch_ns AS unknown_ns, id AS next, step
            FROM device_events work
            WHERE process = $1 AND idle_ns > 0 AND work.start_ns - idle_ns < $3 AND work.start_ns > $2
        ) gap ANTI JOIN (FROM phases WHERE process = $1 AND NOT {COUNTED}) pause
        ON pause.start_ns <= gap.start_ns + gap.duration_ns // 2
           AND gap.start_ns + gap.duration_ns // 2 < pause.start_ns + pause.duration_ns
        ORDER BY gap.duration_ns DESC, gap.start_ns LIMIT {most:d}
        """,
        span,
    )


def longest_slices(database: Database, span: TimeRange, most: int) -> list[TimelineSlice]:
    """The longest come first. An event is no longer than the one around it, so what is kept still nests."""
    slices = database.rows_as(TimelineSlice, f"FROM {_slices(span)} ORDER BY duration_ns DESC, start_ns LIMIT {most:d}")
    settle_phases(slices)
    return slices


def shorter_slices(database: Database, span: TimeRange, last_kept: TimelineSlice) -> list[SliceBin]:
    """Count the slices that `longest_slices` left out."""
    return database.rows_as(
        SliceBin,
        f"""
        SELECT track, number, stream, count(*) AS count, sum(coalesce(self_ns, duration_ns))::BIGINT AS ns,
               floor((greatest(start_ns, $3) - $3) / ($4 - $3) * {BINS})::INT AS bin
        FROM {_slices(span)} WHERE duration_ns < $1 OR (duration_ns = $1 AND start_ns > $2) GROUP BY ALL
        """,
        [last_kept["duration_ns"], last_kept["start_ns"], span.start_ns, span.end_ns],
    )


def sampled_slices(database: Database, span: TimeRange, stacks: StackTable) -> list[TimelineSlice]:
    """Each of the user's frames lasts for as long as samples in a row showed it. A long range uses every Nth sample."""
    samples = database.rows(
        f"""
        SELECT time_ns, stack, callee, phase, start_ns AS phase_start_ns
        FROM (FROM samples WHERE process = $1 AND worker IS NULL AND time_ns BETWEEN $2 AND $3)
        ASOF JOIN (SELECT start_ns FROM phases WHERE process = $1) ON time_ns >= start_ns
        QUALIFY row_number() OVER (ORDER BY time_ns) % ceil(count(*) OVER () / {_MOST_SAMPLES}) = 0 ORDER BY time_ns
        """,
        span,
    )
    since = span.start_ns
    slices: list[TimelineSlice] = []
    running: list[tuple[StackFrame, TimelineSlice]] = []
    for sample in samples:
        frames = flame_frames(stacks[sample["stack"]], sample["callee"], only_users=True)
        if sample["phase_start_ns"] > since:  # A phase's start is known exactly, so no slice reaches back over it.
            since, running = sample["phase_start_ns"], []
        for depth, frame in enumerate(frames):
            if depth == len(running) or running[depth][0] != frame:
                slices.append(_sampled_slice(len(slices), frame, sample["phase"], since))
                running[depth:] = [(frame, slices[-1])]
            _, current = running[depth]
            current["duration_ns"] = sample["time_ns"] - current["start_ns"]
        del running[len(frames) :]
        since = sample["time_ns"]
    return slices


def _sampled_slice(number: int, frame: StackFrame, phase: str, start_ns: int) -> TimelineSlice:
    return {
        **all_null(TimelineSlice),
        "track": "python",
        "id": number,
        "name": frame.function,
        "start_ns": start_ns,
        "duration_ns": 0,
        "phase": phase,
        "file": frame.file,
        "line": frame.line,
    }


def settle_phases(slices: list[TimelineSlice]) -> None:
    """Give a slice that crosses phases the one that fills most of it, or none. Tables give it that of its start."""
    phases = sorted((row for row in slices if row["track"] == "phases"), key=lambda row: row["start_ns"])
    starts = [row["start_ns"] for row in phases]
    for row in slices:
        start, end = row["start_ns"], row["start_ns"] + row["duration_ns"]
        crossed = phases[max(bisect_right(starts, start) - 1, 0) : bisect_left(starts, end)]
        if len(crossed) > (row["track"] != "idle") and row["track"] not in ("phases", "stream"):
            times: Counter[str | None] = Counter()
            for each in crossed:
                times[each["phase"]] += min(end, each["start_ns"] + each["duration_ns"]) - max(start, each["start_ns"])
            ((phase, time),) = times.most_common(1)
            row["phase"] = phase if time >= _MOSTLY * times.total() else None


def _slices(span: TimeRange) -> str:
    """SQL for every slice that overlaps the range."""
    within = f"process = {span.process:d} AND start_ns < {span.end_ns:d} AND start_ns + duration_ns > {span.start_ns:d}"
    times, cause = "start_ns, duration_ns, phase", "file, line, module"
    return f"""(
        SELECT 'phases' AS track, phase AS name, {times} FROM phases WHERE {within}
        UNION ALL BY NAME
        SELECT 'collections' AS track, 'generation ' || generation AS name, {times} FROM collections WHERE {within}
        UNION ALL BY NAME
        SELECT 'annotations' AS track, name, {times} FROM annotations WHERE {within}
        UNION ALL BY NAME
        SELECT 'modules' AS track, coalesce(nullif(regexp_extract(path, '[^.]+([.][0-9]+)*$'), ''), model) AS name,
               type AS detail, self_ns, {times}, {cause}
        FROM (FROM module_calls WHERE {within}) JOIN modules USING (process, module)
        UNION ALL BY NAME
        SELECT 'thread' AS track, thread AS number, id, name, shapes, self_ns, {times}, {cause}
        FROM events WHERE {within} AND NOT replayed
        UNION ALL BY NAME
        SELECT 'stream' AS track, device AS number, stream, id, name, launch, operator, operator_name,
               {times}, {cause}
        FROM (FROM device_events WHERE {within})
        LEFT JOIN (SELECT id AS caller, name AS operator_name FROM events WHERE process = {span.process:d})
        ON caller = coalesce(operator, launch)
    )"""
