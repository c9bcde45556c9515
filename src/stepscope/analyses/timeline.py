"""What ran on each thread and stream during a stretch of one process's time?"""

from bisect import bisect_left, bisect_right
from collections import Counter
from operator import itemgetter
from typing import NamedTuple

from stepscope.analyses.call_tree import boxes
from stepscope.analyses.common.stacks import StackFrame, StackTable
from stepscope.store.database import Database, Row

BINS = 500
_MOSTLY = 0.8
_MOST_SAMPLES = 2_000


class TimeRange(NamedTuple):
    process: int
    start_ns: int
    end_ns: int

    @property
    def where(self) -> str:
        return (
            f"process = {self.process:d} AND start_ns < {self.end_ns:d} AND start_ns + duration_ns > {self.start_ns:d}"
        )


def longest_slices(database: Database, span: TimeRange, most: int) -> list[Row]:
    """Longest first. An event is no longer than the one around it, so what is kept still nests."""
    return database.rows(f"FROM {_slices(span)} ORDER BY duration_ns DESC, start_ns LIMIT {most:d}")


def settle_phases(slices: list[Row]) -> None:
    """Tables give a range the phase of its start. Here it gets the one that fills most of it, or else none."""
    stretches = sorted((row for row in slices if row["track"] == "phases"), key=itemgetter("start_ns"))
    starts = [row["start_ns"] for row in stretches]
    for row in (row for row in slices if row["track"] not in ("phases", "stream")):
        start, end = row["start_ns"], row["start_ns"] + row["duration_ns"]
        crossed = stretches[max(bisect_right(starts, start) - 1, 0) : bisect_left(starts, end)]
        if len(crossed) > 1:
            times: Counter[str] = Counter()
            for each in crossed:
                times[each["phase"]] += min(end, each["start_ns"] + each["duration_ns"]) - max(start, each["start_ns"])
            ((phase, time),) = times.most_common(1)
            row["phase"] = phase if time >= _MOSTLY * times.total() else None


def shorter_slices(database: Database, span: TimeRange, last_kept: Row) -> list[Row]:
    """The others, by track and by which of `BINS` equal stretches they start in: their `count`, and their time."""
    return database.rows(
        f"""
        SELECT track, number, stream, count(*) AS count, sum(coalesce(self_ns, duration_ns))::BIGINT AS ns,
               floor((greatest(start_ns, $3) - $3) / ($4 - $3) * {BINS})::INT AS bin
        FROM {_slices(span)} WHERE duration_ns < $1 OR (duration_ns = $1 AND start_ns > $2) GROUP BY ALL
        """,
        [last_kept["duration_ns"], last_kept["start_ns"], span.start_ns, span.end_ns],
    )


def sampled_slices(database: Database, span: TimeRange, stacks: StackTable) -> list[Row]:
    """The user's frames, each for as long as samples in a row showed it. A long span uses every Nth sample."""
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
    slices: list[Row] = []
    running: list[tuple[StackFrame, Row]] = []
    for sample in samples:
        frames = boxes(stacks[sample["stack"]], sample["callee"], only_users=True)
        if sample["phase_start_ns"] > since:  # which is known exactly, so no slice reaches back over it
            since, running = sample["phase_start_ns"], []
        for depth, frame in enumerate(frames):
            if depth == len(running) or running[depth][0] != frame:
                begun = {"track": "python", "name": frame.function, "file": frame.file, "line": frame.line}
                slices.append(begun | {"id": len(slices), "phase": sample["phase"], "start_ns": since})
                running[depth:] = [(frame, slices[-1])]
            running[depth][1]["duration_ns"] = sample["time_ns"] - running[depth][1]["start_ns"]
        del running[len(frames) :]
        since = sample["time_ns"]
    return slices


def _slices(span: TimeRange) -> str:
    """A track is a `track`, a thread's or device's `number`, and a device's `stream`."""
    times, cause = "start_ns, duration_ns, phase", "file, line, path"
    return f"""(
        SELECT 'phases' AS track, phase AS name, {times} FROM phases WHERE {span.where}
        UNION ALL BY NAME
        SELECT 'collections' AS track, 'generation ' || generation AS name, {times} FROM collections WHERE {span.where}
        UNION ALL BY NAME
        SELECT 'annotations' AS track, name, {times} FROM annotations WHERE {span.where}
        UNION ALL BY NAME
        SELECT 'modules' AS track, coalesce(nullif(regexp_extract(path, '[^.]+([.][0-9]+)*$'), ''), model) AS name,
               path, type AS detail, self_ns, {times}
        FROM (FROM module_calls WHERE {span.where}) JOIN modules USING (process, module)
        UNION ALL BY NAME
        SELECT 'thread' AS track, thread AS number, id, name, shapes, self_ns, {times}, {cause}
        FROM events WHERE {span.where} AND NOT replayed
        UNION ALL BY NAME
        SELECT 'stream' AS track, device AS number, stream, id, name, launch, operator, {times}, {cause}
        FROM device_events WHERE {span.where}
    )"""
