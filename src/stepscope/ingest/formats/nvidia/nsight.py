"""Reads the tables of `nsys export --type sqlite`. Each exists only if it has rows, and its columns vary by version."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

from stepscope.contract.layout import AnnotationKind
from stepscope.contract.warnings import GRAPHS_NOT_EXPANDED, PROCESSES_WITHOUT_DEVICE
from stepscope.ingest.formats.nvidia import activity
from stepscope.ingest.formats.nvidia.activity import EVENT_RECORDS, NO_SYNCS, SYNCS, add_syncs, read_syncs
from stepscope.ingest.formats.nvidia.nvtx import NEVER, RangeOrigin, add_ranges, ranges_of
from stepscope.ingest.formats.nvidia.sqlite import Rows, SqliteFile
from stepscope.ingest.recording import Device, DeviceKind, Process, Recording

_CALLS, _KERNELS, _COPIES, _MEMSETS, _GRAPHS = (
    f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("RUNTIME", "KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE")
)
_RANGES = "NVTX_EVENTS"
_WORK = (_KERNELS, _COPIES, _MEMSETS, _GRAPHS)
TABLES = (_CALLS, *_WORK, _RANGES, SYNCS, EVENT_RECORDS)

# A global id is a machine, a pid and a tid. The last two have 24 bits each.
_ID_BITS = 24
_ID_MASK = (1 << _ID_BITS) - 1
# The second of each pair comes from an imported NVTXT file.
_EVENT_TYPES = {
    **dict.fromkeys((59, 70), AnnotationKind.RANGE),
    **dict.fromkeys((60, 71), AnnotationKind.TASK),
    **dict.fromkeys((34, 65), AnnotationKind.MARK),
}
_DOMAIN_CREATED = 75
_API_VERSION = re.compile(r"_v\d{4,}$")
_OTHER_WORK: dict[str, tuple[DeviceKind, Callable[..., str]]] = {
    _COPIES: (DeviceKind.COPY, activity.copy_name),
    _MEMSETS: (DeviceKind.MEMSET, activity.memset_name),
    _GRAPHS: (DeviceKind.GRAPH, "CUDA graph {}".format),
}

_Tables = dict[str, Rows]  # one process's rows, by table


def wrote(database: SqliteFile) -> bool:
    """Whether the database is Nsight's."""
    return database.has("StringIds", "id", "value")


def recordings(database: SqliteFile, origin: str) -> Iterator[Recording]:
    """Read each process that used a GPU, in order of GPU. If none did, read each that has any event."""
    tables: dict[int, _Tables] = defaultdict(dict)
    for table in filter(database.has, TABLES):
        for process, rows in _rows(database, table).by_first_key().items():
            tables[process][table] = rows
    used = {process: {key[1] for it in _WORK if it in own for key in own[it].keys} for process, own in tables.items()}
    devices = {process: numbers for process, numbers in used.items() if numbers}
    on_host = {process for process, own in tables.items() if _CALLS in own or _has_ranges(own)}

    def by_gpu(process: int) -> tuple[int, int]:
        gpus = _gpu_ids(database, process)
        return min(gpus.get(device, device) for device in devices[process]), process

    processes = sorted(devices, key=by_gpu) or sorted(on_host) or [0]
    for process in processes:
        others_left_out = len(on_host - set(processes)) if process == processes[0] else 0  # reported once
        yield _read(database, origin, process, tables.pop(process, {}), others_left_out)


def _process_of(global_id: str) -> str:
    return f"ifnull({global_id}, 0) >> {_ID_BITS}"


def _rows(database: SqliteFile, table: str) -> Rows:
    """Read a table for all processes at once. A key begins with the process, and for device work then the context."""
    timed = ["start", "[end]", "ifnull(correlationId, -1)"]
    if table in (SYNCS, EVENT_RECORDS):
        return read_syncs(database, table, _process_of("globalPid"))
    if table == _CALLS:
        return _with_process_and_thread(database.rows(table, timed, ["globalTid", "nameId"]))
    if table == _RANGES:
        registered = f"(SELECT value FROM StringIds WHERE id = {database.optional(table, 'textId')})"
        keys = ["globalTid", "eventType", database.optional(table, "domainId", 0)]
        label, wanted = f"coalesce(text, {registered}, '')", f"eventType IN {(*_EVENT_TYPES, _DOMAIN_CREATED)}"
        blocks = database.blocks(table, ["start", f"ifnull([end], {NEVER})"], keys, label, wanted)
        return _with_process_and_thread(ranges_of(blocks))
    keys = [_process_of("globalPid"), database.optional(table, "contextId"), "deviceId", "ifnull(streamId, -1)"]
    if table == _KERNELS:
        name = database.optional(table, "demangledName", database.optional(table, "shortName"))
        return database.rows(table, timed, [*keys, name, *activity.GEOMETRY])
    if table == _GRAPHS:
        return database.rows(table, [*timed, "-1"], [*keys, "graphId"])
    kinds = ("copyKind", "srcKind", "dstKind") if table == _COPIES else ("memKind",)
    return database.rows(table, [*timed, "bytes"], [*keys, *(database.optional(table, kind, -1) for kind in kinds)])


def _with_process_and_thread(rows: Rows) -> Rows:
    """Split the global id with which each key begins."""
    return rows._replace(keys=[(*divmod(whole or 0, 1 << _ID_BITS), *rest) for whole, *rest in rows.keys])


def _has_ranges(tables: _Tables) -> bool:
    return _RANGES in tables and any(key[1] != _DOMAIN_CREATED for key in tables[_RANGES].keys)


def _read(database: SqliteFile, origin: str, process: int, tables: _Tables, others_left_out: int) -> Recording:
    recording = Recording(Process(origin, tool="nsight", pid=process & _ID_MASK or None))
    recording.process.start_ns = _session_start(database)
    if database.has("MPI_RANKS", "globalTid", "rank"):
        query = f"SELECT min(rank) FROM MPI_RANKS WHERE {_process_of('globalTid')} = ? AND rank BETWEEN 0 AND 1e9"
        ((recording.process.rank,),) = database.all(query, process)
    recording.devices = _devices(database, process)
    _add_cuda(recording, database, process & _ID_MASK, tables)
    if _has_ranges(tables):
        _add_nvtx(recording, process & _ID_MASK, tables.pop(_RANGES))
    activity.settle_times(recording, origin_ns=recording.process.start_ns or 0)
    recording.warn(
        GRAPHS_NOT_EXPANDED,
        int(np.count_nonzero(recording.device_events.kind == DeviceKind.GRAPH)),
        "CUDA graph replays were recorded whole, so they count as busy time but not as kernels. "
        "For their kernels, record with `nsys profile --cuda-graph-trace=node`.",
    )
    recording.warn(
        PROCESSES_WITHOUT_DEVICE,
        others_left_out,
        "Processes that ran nothing on a GPU, such as launchers and loader workers, were left out.",
    )
    return recording


def _session_start(database: SqliteFile) -> int | None:
    if not database.has("TARGET_INFO_SESSION_START_TIME", "utcEpochNs"):
        return None
    ((start,),) = database.all("SELECT min(utcEpochNs) FROM TARGET_INFO_SESSION_START_TIME")
    return start if isinstance(start, int) and 0 <= start < 1 << 62 else None


def _add_cuda(recording: Recording, database: SqliteFile, pid: int, tables: _Tables) -> None:
    string = cache(partial(database.string, "StringIds", "id"))
    if calls := tables.pop(_CALLS, None):
        calls = calls._replace(keys=[(pid, *key) for key in calls.keys])
        activity.add_calls(recording, calls, lambda name: _API_VERSION.sub("", string(name) or activity.UNNAMED))
    devices: dict[int, int] = {}
    for table in filter(tables.__contains__, _WORK):
        rows = tables.pop(table)
        devices |= {context: device for context, device, *_ in rows.keys if context is not None}
        rows = rows._replace(keys=[key[1:] for key in rows.keys])
        if table == _KERNELS:
            activity.add_kernels(recording, rows, string)
        else:
            activity.add_work(recording, rows, *_OTHER_WORK[table])
    if database.has(SYNCS):
        add_syncs(recording, tables.pop(SYNCS, NO_SYNCS), tables.pop(EVENT_RECORDS, NO_SYNCS), devices)


def _add_nvtx(recording: Recording, pid: int, rows: Rows) -> None:
    domains = {domain: marker.whole_text(0) for _, kind, domain, marker in rows.keys if kind == _DOMAIN_CREATED}

    def origin(tid: int, event_type: int, domain: int) -> RangeOrigin:
        name = domains.get(domain, f"domain {domain}") if domain else None
        return RangeOrigin(_EVENT_TYPES[event_type], pid, tid, name)

    if domains:
        rows = rows._replace(keys=[(key[1] in _EVENT_TYPES, *key) for key in rows.keys]).by_first_key()[True]
    add_ranges(recording, rows, origin)


def _gpu_ids(database: SqliteFile, process: int) -> dict[int, int]:
    """Map a process's device numbers to the machine's ids. Each process numbers only the GPUs that it can see."""
    if not database.has("TARGET_INFO_CUDA_DEVICE", "gpuId", "cudaId", "pid"):
        return {}
    query = "SELECT cudaId, gpuId FROM TARGET_INFO_CUDA_DEVICE WHERE pid = ? AND gpuId IS NOT NULL"
    return dict(database.all(query, process & _ID_MASK))


def _devices(database: SqliteFile, process: int) -> list[Device]:
    if database.has(table := "TARGET_INFO_GPU", "id", "name"):
        gpu, memory, multiprocessors = "id", "totalMemory", "smCount"
    elif database.has(table := "TARGET_INFO_CUDA_GPU", "deviceId", "name"):  # until 2021
        gpu, memory, multiprocessors = "deviceId", "globalMemorySize", "numMultiprocessors"
    else:
        return []
    facts = f"name, {database.optional(table, memory)}, {database.optional(table, multiprocessors)}"
    if gpus := _gpu_ids(database, process):
        listed = {row[0]: row[1:] for row in database.all(f"SELECT {gpu}, {facts} FROM {table}")}
        return activity.devices((number, *listed[each]) for number, each in gpus.items() if each in listed)
    # Display adapters are listed too, and have no multiprocessors.
    is_cuda = f"{multiprocessors} > 0" if database.has(table, multiprocessors) else "1"
    number = database.optional(table, "cuDevice", gpu)
    return activity.devices(database.all(f"SELECT {number}, {facts} FROM {table} WHERE {is_cuda}"))
