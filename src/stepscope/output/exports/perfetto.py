"""Writes the timeline as Chrome trace events, which ui.perfetto.dev opens. DuckDB itself makes each event's JSON."""

import contextlib
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from stepscope.store.database import Database
from stepscope.store.schema import CATEGORIES

# Each host process gets a block of pids: itself, then its devices. Tracks of our own follow its threads.
_PID = "process * 1000 + 1"
_DEVICE_PID = f"{_PID} + 1 + device"
_STEPS, _PHASES, _MODULES, _COLLECTIONS = range(1_000_001, 1_000_005)
_MODULE_TID = f"{_MODULES} + 10 * thread"
_THREAD_TID = "thread + 1 + 10_000_000 * lane"
_STREAM_TID = "coalesce(stream, -1) + 2 + 10_000_000 * lane"
_LANE_SUFFIX = "CASE WHEN lane > 0 THEN ', overlapping' END"
_TIME = "(start_ns - getvariable('origin')) / 1000"
_MOST_LANES = 64
_CAUSE = "'module', path, 'line', file || ':' || line, 'phase', phase"
_OWN_TRACKS = f"(VALUES ({_STEPS}, 'steps'), ({_PHASES}, 'phases'), ({_COLLECTIONS}, 'gc'))"
# Steps end during a pause and cut it into stretches, which are joined again here.
_PAUSES = """(
    SELECT process, min(start_ns) AS start_ns, sum(duration_ns) AS duration_ns FROM (
        SELECT *, count(*) FILTER (phase != 'paused') OVER (PARTITION BY process ORDER BY start_ns) AS stretches_before
        FROM phases
    ) WHERE phase = 'paused' GROUP BY process, stretches_before
)"""
_MEMORY_LEVELS = """(
    SELECT memory_timeline.*, coalesce('device ' || device, 'the host') AS place
    FROM memory_timeline JOIN memory_histories USING (process, history)
)"""
_LAUNCHED = "(SELECT process, launch AS id, id AS work FROM device_events)"


def write_perfetto(database: Database, file: BinaryIO) -> None:
    """Times count from the capture's start, so that a double holds them to the nanosecond."""
    origin = database.value("SELECT min(start_ns) FROM processes")
    database.connection.execute(f"SET VARIABLE origin = {origin:d}")
    file.write(b'{"displayTimeUnit": "ms", "baseTimeNanoseconds": %d, "traceEvents": [' % origin)
    separator = "\n"
    with (
        _with_lanes(database, "events", "process, thread", "process, thread, parent") as events,
        _with_lanes(database, "device_events", "process, device, stream", "process, device, stream") as device_events,
    ):
        for query in _queries(events, device_events):
            cursor = database.connection.execute(query)
            while rows := cursor.fetchmany(10_000):
                file.write((separator + ",\n".join(row[0] for row in rows)).encode())
                separator = ",\n"
    file.write(b"\n]}\n")


def _queries(events: str, device_events: str) -> list[str]:
    return [
        _names("process", "processes", "'rank ' || rank", _PID),
        _names("process", "device_events", "'rank ' || rank || ', device ' || device", _DEVICE_PID),
        _names(
            "thread",
            f"{events} JOIN threads USING (process, thread)",
            f"concat('thread ', tid, {_LANE_SUFFIX})",
            _PID,
            _THREAD_TID,
        ),
        _names("thread", device_events, f"concat('stream ', stream, {_LANE_SUFFIX})", _DEVICE_PID, _STREAM_TID),
        _names("thread", f"processes, {_OWN_TRACKS} AS tracks(tid, title)", "title", _PID, "tid"),
        _names("thread", "module_calls", "'modules'", _PID, _MODULE_TID),
        _slices(
            "(SELECT * REPLACE (end_ns - start_ns AS duration_ns) FROM steps)",
            "'step'",
            "kind || ' ' || step",
            _PID,
            _STEPS,
        ),
        _slices("phases WHERE phase NOT IN ('other', 'paused')", "'phase'", "phase", _PID, _PHASES),
        _slices(_PAUSES, "'phase'", "'paused'", _PID, _PHASES),
        _slices("collections", "'gc'", "'generation ' || generation", _PID, _COLLECTIONS),
        _slices(
            "module_calls JOIN modules USING (process, module) ORDER BY process, start_ns, duration_ns DESC",
            "'module'",
            "coalesce(nullif(path, ''), model)",
            _PID,
            _MODULE_TID,
            "'type', type",
        ),
        _slices(
            f"(FROM {events} WHERE NOT replayed ORDER BY process, id)",
            "CASE kind WHEN 'operator' THEN 'cpu_op' WHEN 'runtime' THEN 'cuda_runtime' ELSE 'user_annotation' END",
            "name",
            _PID,
            _THREAD_TID,
            f"{_CAUSE}, 'Input Dims', shapes::JSON, 'Input type', types::JSON, "
            "'correlation', CASE kind WHEN 'runtime' THEN process * 4294967296 + id END",
        ),
        _slices(
            f"(FROM {device_events} ORDER BY process, id)",
            "CASE kind WHEN 'copy' THEN 'gpu_memcpy' WHEN 'memset' THEN 'gpu_memset' ELSE kind END",
            "name",
            _DEVICE_PID,
            _STREAM_TID,
            f"{_CAUSE}, 'grid', grid::JSON, 'block', block::JSON, 'bytes', bytes, 'device', device, "
            "'stream', stream, 'correlation', process * 4294967296 + launch",
        ),
        _flows("s", f"{events} JOIN {_LAUNCHED} USING (process, id)", _PID, _THREAD_TID),
        _flows("f", f"(SELECT *, id AS work FROM {device_events} WHERE launch IS NOT NULL)", _DEVICE_PID, _STREAM_TID),
        *_own_annotations(),
        _counter("memory_readings", "measure || ' memory'", "bytes", "bytes"),
        _counter("allocations", "coalesce('tensors on device ' || device, 'host tensors')", "bytes", "allocated_bytes"),
        *(_counter(_MEMORY_LEVELS, f"'{name} on ' || place", "bytes", f"{name}_bytes") for name in CATEGORIES),
        _counter("counters", "concat(domain || ': ', name)", "value", "value"),
    ]


def _slices(table: str, category: str, name: str, pid: str, tid: object, args: str = "") -> str:
    # Merging into an empty object drops the nulls.
    return f"""
        SELECT json_object('ph', 'X', 'cat', {category}, 'name', {name}, 'pid', {pid}, 'tid', {tid}, 'ts', {_TIME},
                           'dur', duration_ns / 1000, 'args', json_merge_patch('{{}}', json_object({args})))
        FROM {table}
    """


def _names(kind: str, table: str, name: str, pid: str, tid: object = 0) -> str:
    return f"""
        SELECT DISTINCT json_object('ph', 'M', 'name', '{kind}_name', 'pid', {pid}, 'tid', {tid},
                                    'args', json_object('name', {name}))
        FROM {table}
    """


def _flows(end: str, table: str, pid: str, tid: str) -> str:
    # A flow ends once, so each kernel of a graph needs one of its own.
    return f"""
        SELECT json_object('ph', '{end}', 'cat', 'ac2g', 'name', 'launch', 'bp', 'e', 'pid', {pid}, 'tid', {tid},
                           'ts', {_TIME}, 'id', process * 4294967296 + work)
        FROM {table}
    """


def _own_annotations() -> list[str]:
    """Annotations become async events, which may overlap. One that a window holds is on its thread's track too."""
    table = "(SELECT *, row_number() OVER (ORDER BY process, start_ns, duration_ns DESC) AS id FROM annotations)"
    common = f"'cat', coalesce(domain, kind), 'name', name, 'pid', {_PID}, 'tid', thread + 1"
    args = "'args', json_merge_patch('{}', json_object('values', arguments::JSON, 'shapes', shapes::JSON))"
    return [
        f"SELECT json_object('ph', 'i', 's', 'p', {common}, 'ts', {_TIME}, {args}) FROM {table} WHERE kind = 'mark'",
        f"""
        SELECT unnest([
            json_object('ph', 'b', {common}, 'id', id, 'ts', {_TIME}, {args}),
            json_object('ph', 'e', {common}, 'id', id, 'ts', {_TIME} + duration_ns / 1000)
        ]) FROM {table} WHERE kind != 'mark'
        """,
    ]


def _counter(table: str, name: str, unit: str, value: str) -> str:
    return f"""
        SELECT json_object('ph', 'C', 'name', {name}, 'pid', {_PID}, 'ts', {_TIME},
                           'args', json_object('{unit}', {value}))
        FROM (SELECT *, time_ns AS start_ns FROM {table} ORDER BY process, time_ns) WHERE {value} IS NOT NULL
    """


@contextlib.contextmanager
def _with_lanes(database: Database, table: str, track: str, siblings: str) -> Iterator[str]:
    """Yield SQL for `table` with a column `lane`, which parts slices that overlap, since Perfetto drops those.

    `track` names the columns that the slices of one track share, and `siblings` those of slices side by side.
    """
    # Where no two siblings overlap, everything nests. That leaves few tracks, or none, to walk through.
    crowded = database.rows(
        f"""
        SELECT DISTINCT hash({track}) AS track FROM {table}
        QUALIFY start_ns < lag(start_ns + duration_ns) OVER (PARTITION BY {siblings} ORDER BY id)
        """
    )
    moved: dict[str, list[int]] = {"process": [], "id": [], "lane": []}
    for each in crowded:
        slices = database.arrays(
            f"""
            SELECT process, id, start_ns, start_ns + duration_ns AS end_ns FROM {table}
            WHERE hash({track}) = {each["track"]} ORDER BY start_ns, end_ns DESC, id
            """
        )
        for position, lane in enumerate(_lanes(slices["start_ns"].tolist(), slices["end_ns"].tolist())):
            if lane:
                moved["process"].append(slices["process"][position])
                moved["id"].append(slices["id"][position])
                moved["lane"].append(lane)
    database.connection.register(f"{table}_lanes", pa.table(moved, pa.schema(dict.fromkeys(moved, pa.int64()))))
    try:
        yield f"(SELECT {table}.*, coalesce(lane, 0) AS lane FROM {table} LEFT JOIN {table}_lanes USING (process, id))"
    finally:
        database.connection.unregister(f"{table}_lanes")


def _lanes(starts: list[int], ends: list[int]) -> Iterator[int]:
    """A slice goes under the last to start that holds it, or else on the first lane that is free."""
    open_slices: list[list[int]] = [[]]
    for position, (start, end) in enumerate(zip(starts, ends, strict=True)):
        holders = {}
        for lane, stack in enumerate(open_slices):
            while stack and ends[stack[-1]] <= start:
                stack.pop()
            if not stack or end <= ends[stack[-1]]:
                holders[lane] = stack[-1] if stack else -1
        lane = max(holders, key=holders.__getitem__, default=min(len(open_slices), _MOST_LANES - 1))
        if lane == len(open_slices):
            open_slices.append([])
        open_slices[lane].append(position)
        yield lane
