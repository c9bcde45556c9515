"""The timeline as Chrome trace events, which ui.perfetto.dev opens."""

from typing import BinaryIO

from stepscope.store.database import Database

# Each host process gets a block of pids: itself, then its devices. Tracks of our own follow its threads.
_PID = "process * 1000 + 1"
_DEVICE_PID = f"{_PID} + 1 + device"
_STEPS, _PHASES, _MODULES, _COLLECTIONS = range(1_000_001, 1_000_005)
_TIME = "(start_ns - getvariable('origin')) / 1000"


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


def _flows(end: str, table: str, pid: str, tid: str, launch: str) -> str:
    return f"""
        SELECT json_object('ph', '{end}', 'cat', 'ac2g', 'name', 'launch', 'bp', 'e', 'pid', {pid}, 'tid', {tid},
                           'ts', {_TIME}, 'id', process * 4294967296 + {launch})
        FROM {table}
    """


_CAUSE = "'module', path, 'line', file || ':' || line, 'phase', phase"
_OWN_TRACKS = f"(VALUES ({_STEPS}, 'steps'), ({_PHASES}, 'phases'), ({_MODULES}, 'modules'), ({_COLLECTIONS}, 'gc'))"
_QUERIES = (
    _names("process", "processes", "'rank ' || rank", _PID),
    _names("process", "device_events", "'rank ' || rank || ', device ' || device", _DEVICE_PID),
    _names("thread", "threads", "'thread ' || tid", _PID, "thread + 1"),
    _names("thread", "device_events", "concat('stream ', stream)", _DEVICE_PID, "coalesce(stream, -1) + 1"),
    _names("thread", f"processes, {_OWN_TRACKS} AS tracks(tid, title)", "title", _PID, "tid"),
    _slices(
        "(SELECT * REPLACE (end_ns - start_ns AS duration_ns) FROM steps)",
        "'step'",
        "kind || ' ' || step",
        _PID,
        _STEPS,
    ),
    _slices("phases WHERE phase != 'other'", "'phase'", "phase", _PID, _PHASES),
    _slices("collections", "'gc'", "'generation ' || generation", _PID, _COLLECTIONS),
    _slices(
        "module_calls JOIN modules USING (process, module) ORDER BY process, start_ns",
        "'module'",
        "coalesce(nullif(path, ''), model)",
        _PID,
        f"{_MODULES} + 10 * thread",
        "'type', type",
    ),
    _slices(
        "events",
        "CASE kind WHEN 'operator' THEN 'cpu_op' WHEN 'runtime' THEN 'cuda_runtime' ELSE 'user_annotation' END",
        "name",
        _PID,
        "thread + 1",
        f"{_CAUSE}, 'Input Dims', shapes::JSON, 'Input type', types::JSON, "
        "'correlation', CASE kind WHEN 'runtime' THEN process * 4294967296 + id END",
    ),
    _slices(
        "device_events",
        "CASE kind WHEN 'copy' THEN 'gpu_memcpy' WHEN 'memset' THEN 'gpu_memset' ELSE kind END",
        "name",
        _DEVICE_PID,
        "coalesce(stream, -1) + 1",
        f"{_CAUSE}, 'grid', grid::JSON, 'block', block::JSON, 'bytes', bytes, 'stream', stream, "
        "'correlation', process * 4294967296 + launch",
    ),
    _flows(
        "s",
        "events SEMI JOIN (SELECT process, launch AS id FROM device_events) USING (process, id)",
        _PID,
        "thread + 1",
        "id",
    ),
    _flows("f", "device_events WHERE launch IS NOT NULL", _DEVICE_PID, "coalesce(stream, -1) + 1", "launch"),
    f"""
    SELECT json_object('ph', 'C', 'name', measure || ' memory', 'pid', {_PID}, 'ts', {_TIME},
                       'args', json_object('bytes', bytes))
    FROM (SELECT *, time_ns AS start_ns FROM memory_readings)
    """,
)


def write_perfetto(database: Database, file: BinaryIO) -> None:
    """Times count from the capture's start, so that a double holds them to the nanosecond."""
    origin = database.value("SELECT min(start_ns) FROM processes")
    database.connection.execute(f"SET VARIABLE origin = {origin:d}")
    file.write(b'{"displayTimeUnit": "ms", "baseTimeNanoseconds": %d, "traceEvents": [' % origin)
    separator = "\n"
    for query in _QUERIES:
        cursor = database.connection.execute(query)
        while rows := cursor.fetchmany(10_000):
            file.write((separator + ",\n".join(row[0] for row in rows)).encode())
            separator = ",\n"
    file.write(b"\n]}\n")
