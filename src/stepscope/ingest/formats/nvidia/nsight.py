"""Reads the tables of `nsys export --type sqlite`. Each exists only if it has rows, and its columns vary by version."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from stepscope.contract.layout import AnnotationKind
from stepscope.contract.warnings import GRAPHS_NOT_EXPANDED, PROCESSES_WITHOUT_DEVICE
from stepscope.ingest.formats.nvidia import activity
from stepscope.ingest.formats.nvidia.activity import EVENT_RECORDS, SYNCS, add_syncs
from stepscope.ingest.formats.nvidia.nvtx import NEVER, RangeOrigin, add_ranges
from stepscope.ingest.formats.nvidia.sqlite import Rows, SqliteFile, text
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
_IS_RANGE = f"eventType IN {tuple(_EVENT_TYPES)}"
_DOMAIN_CREATED = 75
_API_VERSION = re.compile(r"_v\d{4,}$")


def wrote(database: SqliteFile) -> bool:
    """Whether the database is Nsight's."""
    return database.has("StringIds", "id", "value")


def recordings(database: SqliteFile, origin: str) -> Iterator[Recording]:
    """Read each process that used a GPU, in order of GPU. If none did, read each that has any event."""
    devices: dict[int, set[int]] = defaultdict(set)
    for table in filter(database.has, _WORK):
        for process, device in database.all(f"SELECT DISTINCT {_process_of('globalPid')}, deviceId FROM {table}"):
            devices[process].add(device)
    on_host = {
        process
        for table, wanted in ((_CALLS, "1"), (_RANGES, _IS_RANGE))
        if database.has(table)
        for (process,) in database.all(f"SELECT DISTINCT {_process_of('globalTid')} FROM {table} WHERE {wanted}")
    }

    def by_gpu(process: int) -> tuple[int, int]:
        gpus = _gpu_ids(database, process)
        return min(gpus.get(device, device) for device in devices[process]), process

    processes = sorted(devices, key=by_gpu) or sorted(on_host) or [0]
    for process in processes:
        others_left_out = len(on_host - set(processes)) if process == processes[0] else 0  # reported once
        yield _read(database, origin, process, others_left_out)


def _process_of(global_id: str) -> str:
    return f"ifnull({global_id}, 0) >> {_ID_BITS}"


def _read(database: SqliteFile, origin: str, process: int, others_left_out: int) -> Recording:
    recording = Recording(Process(origin, tool="nsight", pid=process & _ID_MASK or None))
    recording.process.start_ns = _session_start(database)
    if database.has("MPI_RANKS", "globalTid", "rank"):
        query = f"SELECT min(rank) FROM MPI_RANKS WHERE {_process_of('globalTid')} = ? AND rank BETWEEN 0 AND 1e9"
        ((recording.process.rank,),) = database.all(query, process)
    recording.devices = _devices(database, process)
    _add_cuda(recording, database, process)
    add_syncs(recording, database, _WORK, own=f"{_process_of('globalPid')} = {process}")
    if database.has(_RANGES):
        _add_nvtx(recording, database, process)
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


def _add_cuda(recording: Recording, database: SqliteFile, process: int) -> None:
    string = cache(partial(database.string, "StringIds", "id"))
    timed = "start, [end], ifnull(correlationId, -1)"

    def work(table: str, numbers: tuple[str, ...], *keys: str) -> Rows:
        columns = ", ".join((timed, *numbers, "deviceId, ifnull(streamId, -1)", *keys))
        query = f"SELECT {columns} FROM {table} WHERE {_process_of('globalPid')} = {process}"
        return database.rows(query, 3 + len(numbers))

    if database.has(_CALLS):
        query = f"SELECT {timed}, {process & _ID_MASK}, globalTid & {_ID_MASK}, nameId FROM {_CALLS}"
        rows = database.rows(f"{query} WHERE {_process_of('globalTid')} = {process}", 3)
        activity.add_calls(recording, rows, lambda name: _API_VERSION.sub("", string(name) or activity.UNNAMED))
    if database.has(_KERNELS):
        name = database.optional(_KERNELS, "demangledName", database.optional(_KERNELS, "shortName"))
        activity.add_kernels(recording, work(_KERNELS, (), name, activity.GEOMETRY), string)
    if database.has(_COPIES):
        kinds = (database.optional(_COPIES, column, -1) for column in ("copyKind", "srcKind", "dstKind"))
        activity.add_work(recording, work(_COPIES, ("bytes",), *kinds), DeviceKind.COPY, activity.copy_name)
    if database.has(_MEMSETS):
        rows = work(_MEMSETS, ("bytes",), database.optional(_MEMSETS, "memKind", -1))
        activity.add_work(recording, rows, DeviceKind.MEMSET, activity.memset_name)
    if database.has(_GRAPHS):
        activity.add_work(recording, work(_GRAPHS, ("-1",), "graphId"), DeviceKind.GRAPH, "CUDA graph {}".format)


def _add_nvtx(recording: Recording, database: SqliteFile, process: int) -> None:
    registered = f"(SELECT value FROM StringIds WHERE id = {database.optional(_RANGES, 'textId')})"
    label = f"CAST(coalesce(text, {registered}, '') AS TEXT)"
    domain = database.optional(_RANGES, "domainId", 0)
    own = f"FROM {_RANGES} WHERE {_process_of('globalTid')} = {process}"
    domains: dict[int, bytes] = dict(database.all(f"SELECT {domain}, {label} {own} AND eventType = {_DOMAIN_CREATED}"))

    def origin(event_type: int, tid: int, domain: int) -> RangeOrigin:
        name = text(domains.get(domain, f"domain {domain}")) if domain else None
        return RangeOrigin(_EVENT_TYPES[event_type], process & _ID_MASK, tid, name)

    columns = f"start, ifnull([end], {NEVER}), {label}, eventType, ifnull(globalTid, 0) & {_ID_MASK}, {domain}"
    add_ranges(recording, database.blocks(f"SELECT {columns} {own} AND {_IS_RANGE}"), origin)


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
