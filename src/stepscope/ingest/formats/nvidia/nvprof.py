"""Reads the tables of `nvprof -o FILE`. A file holds one process, and its times count from the Unix epoch."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import index
from typing import Any

import numpy as np

from stepscope.contract.layout import AnnotationKind
from stepscope.contract.warnings import RANGES_WITHOUT_START
from stepscope.ingest.formats.nvidia import activity
from stepscope.ingest.formats.nvidia.activity import EVENT_RECORDS, SYNCS, add_syncs, read_syncs
from stepscope.ingest.formats.nvidia.nvtx import NEVER, RangeOrigin, add_ranges, ranges_of
from stepscope.ingest.formats.nvidia.sqlite import SEPARATOR, Block, Key, Rows, SqliteFile
from stepscope.ingest.recording import DeviceKind, Process, Recording
from stepscope.store.arrays import Pool

# nvprof keeps only CUPTI's callback id of a call. These are the ids of the calls that frameworks make.
_RUNTIME_CALLS = {
    1: "DriverGetVersion", 2: "RuntimeGetVersion", 3: "GetDeviceCount", 4: "GetDeviceProperties", 8: "ConfigureCall",
    9: "SetupArgument", 10: "GetLastError", 11: "PeekAtLastError", 12: "GetErrorString", 13: "Launch",
    14: "FuncSetCacheConfig", 15: "FuncGetAttributes", 16: "SetDevice", 17: "GetDevice", 19: "SetDeviceFlags",
    20: "Malloc", 21: "MallocPitch", 22: "Free", 25: "MallocHost", 26: "FreeHost", 27: "HostAlloc",
    28: "HostGetDevicePointer", 30: "MemGetInfo", 31: "Memcpy", 32: "Memcpy2D", 39: "MemcpyToSymbol",
    40: "MemcpyFromSymbol", 41: "MemcpyAsync", 44: "Memcpy2DAsync", 47: "MemcpyToSymbolAsync",
    48: "MemcpyFromSymbolAsync", 49: "Memset", 50: "Memset2D", 51: "MemsetAsync", 52: "Memset2DAsync",
    53: "GetSymbolAddress", 55: "BindTexture", 58: "UnbindTexture", 126: "ThreadSynchronize", 129: "StreamCreate",
    130: "StreamDestroy", 131: "StreamSynchronize", 132: "StreamQuery", 133: "EventCreate", 134: "EventCreateWithFlags",
    135: "EventRecord", 136: "EventDestroy", 137: "EventSynchronize", 138: "EventQuery", 139: "EventElapsedTime",
    144: "Memcpy3D", 145: "Memcpy3DAsync", 147: "StreamWaitEvent", 151: "PointerGetAttributes", 152: "HostRegister",
    153: "HostUnregister", 154: "DeviceCanAccessPeer", 155: "DeviceEnablePeerAccess", 156: "DeviceDisablePeerAccess",
    160: "MemcpyPeer", 161: "MemcpyPeerAsync", 164: "DeviceReset", 165: "DeviceSynchronize", 166: "DeviceGetLimit",
    167: "DeviceSetLimit", 171: "ProfilerStart", 172: "ProfilerStop", 174: "DeviceGetPCIBusId",
    176: "IpcGetEventHandle", 177: "IpcOpenEventHandle", 178: "IpcGetMemHandle", 179: "IpcOpenMemHandle",
    180: "IpcCloseMemHandle", 197: "StreamAddCallback", 198: "StreamCreateWithFlags", 200: "DeviceGetAttribute",
    201: "StreamDestroy", 202: "StreamCreateWithPriority", 203: "StreamGetPriority", 204: "StreamGetFlags",
    205: "DeviceGetStreamPriorityRange", 206: "MallocManaged", 207: "OccupancyMaxActiveBlocksPerMultiprocessor",
    210: "OccupancyMaxActiveBlocksPerMultiprocessor", 211: "LaunchKernel", 213: "Launch_ptsz", 214: "LaunchKernel_ptsz",
    215: "Memcpy_ptds", 225: "MemcpyAsync_ptsz", 233: "Memset_ptds", 235: "MemsetAsync_ptsz",
    239: "StreamSynchronize_ptsz", 240: "StreamQuery_ptsz", 242: "EventRecord_ptsz", 247: "StreamWaitEvent_ptsz",
    251: "OccupancyMaxActiveBlocksPerMultiprocessorWithFlags", 252: "MemPrefetchAsync", 254: "MemAdvise",
    269: "LaunchCooperativeKernel", 270: "LaunchCooperativeKernel_ptsz", 272: "LaunchCooperativeKernelMultiDevice",
    273: "FuncSetAttribute", 284: "LaunchHostFunc", 310: "GraphInstantiate", 311: "GraphLaunch",
    312: "GraphLaunch_ptsz", 315: "StreamBeginCapture", 316: "StreamBeginCapture_ptsz", 317: "StreamIsCapturing",
    318: "StreamIsCapturing_ptsz", 319: "StreamEndCapture", 320: "StreamEndCapture_ptsz", 324: "StreamGetCaptureInfo",
    327: "ThreadExchangeStreamCaptureMode", 336: "GetFuncBySymbol", 370: "EventRecordWithFlags", 373: "MallocAsync",
    375: "FreeAsync", 406: "GetDriverEntryPoint", 409: "StreamGetCaptureInfo_v2", 430: "LaunchKernelExC",
    431: "LaunchKernelExC_ptsz", 440: "GetDeviceProperties",
}  # fmt: skip
_DRIVER_CALLS = {
    1: "Init", 2: "DriverGetVersion", 3: "DeviceGet", 4: "DeviceGetCount", 5: "DeviceGetName",
    6: "DeviceComputeCapability", 8: "DeviceGetProperties", 9: "DeviceGetAttribute", 17: "CtxSynchronize",
    18: "ModuleLoad", 19: "ModuleLoadData", 20: "ModuleLoadDataEx", 21: "ModuleLoadFatBinary", 22: "ModuleUnload",
    23: "ModuleGetFunction", 118: "EventCreate", 119: "EventRecord", 120: "EventQuery", 121: "EventSynchronize",
    123: "EventElapsedTime", 124: "StreamCreate", 125: "StreamQuery", 126: "StreamSynchronize", 216: "MemsetD8Async",
    220: "MemsetD32Async", 243: "MemAlloc_v2", 245: "MemFree_v2", 249: "MemsetD8_v2", 251: "MemsetD32_v2",
    259: "DeviceTotalMem_v2", 276: "MemcpyHtoD_v2", 277: "MemcpyHtoDAsync_v2", 278: "MemcpyDtoH_v2",
    279: "MemcpyDtoHAsync_v2", 280: "MemcpyDtoD_v2", 281: "MemcpyDtoDAsync_v2", 295: "StreamWaitEvent",
    303: "CtxSetCurrent", 304: "CtxGetCurrent", 305: "Memcpy", 306: "MemcpyAsync", 307: "LaunchKernel",
    319: "MemcpyPeerAsync", 325: "EventDestroy_v2", 386: "DevicePrimaryCtxRetain", 387: "DevicePrimaryCtxRelease",
    392: "DevicePrimaryCtxGetState", 440: "StreamSynchronize_ptsz", 442: "LaunchKernel_ptsz",
    477: "LaunchCooperativeKernel", 514: "GraphLaunch", 515: "GraphLaunch_ptsz", 652: "LaunchKernelEx",
    653: "LaunchKernelEx_ptsz",
}  # fmt: skip

_PREFIX = "CUPTI_ACTIVITY_KIND_"
_CALLS = {f"{_PREFIX}RUNTIME": ("runtime", "cuda", _RUNTIME_CALLS), f"{_PREFIX}DRIVER": ("driver", "cu", _DRIVER_CALLS)}
_KERNELS = (f"{_PREFIX}CONCURRENT_KERNEL", f"{_PREFIX}KERNEL")
_COPIES = (f"{_PREFIX}MEMCPY", f"{_PREFIX}MEMCPY2")
_MEMSETS, _MARKERS, _DEVICES = (f"{_PREFIX}{kind}" for kind in ("MEMSET", "MARKER", "DEVICE"))
TABLES = (*_CALLS, *_KERNELS, *_COPIES, _MEMSETS, _MARKERS, SYNCS, EVENT_RECORDS)

_UNSIGNED = 0xFFFF_FFFF  # 32-bit ids were stored as if they had a sign
_INSTANT, _OPENS, _CLOSES = 1, 2, 4


def wrote(database: SqliteFile) -> bool:
    """Whether the database is nvprof's."""
    return database.has("StringTable", "_id_", "value") and any(map(database.has, (*TABLES, _DEVICES)))


def recordings(database: SqliteFile, origin: str) -> Iterator[Recording]:
    recording = Recording(Process(origin, tool="nvprof"))
    if database.has(_DEVICES, "id", "name"):
        name = "(SELECT value FROM StringTable WHERE _id_ = name AND name > 0)"
        sizes = ", ".join(database.optional(_DEVICES, column) for column in ("globalMemorySize", "numMultiprocessors"))
        recording.devices = activity.devices(database.all(f"SELECT id, {name}, {sizes} FROM {_DEVICES}"))
    _add_cuda(recording, database)
    if database.has(SYNCS):
        tables = (table for table in (*_KERNELS, *_COPIES, _MEMSETS) if database.has(table, "contextId"))
        contexts = (row for each in tables for row in database.all(f"SELECT DISTINCT contextId, deviceId FROM {each}"))
        devices: dict[int, int] = dict(contexts)
        add_syncs(recording, read_syncs(database, SYNCS), read_syncs(database, EVENT_RECORDS), devices)
    if database.has(_MARKERS):
        _add_nvtx(recording, database)
    recording.process.pid = next((int(pid) for pid, _ in recording.threads if pid.isdecimal()), None)
    activity.settle_times(recording, origin_ns=0, earliest=1)  # CUPTI gives 0 for a time that it could not take
    yield recording


def _string(database: SqliteFile, string_id: int) -> str | None:
    return database.string("StringTable", "_id_", string_id) if string_id else None  # 0 is "-- null --"


def _call_name(table: str, callback_id: int) -> str:
    api, prefix, names = _CALLS[table]
    return prefix + names[callback_id] if callback_id in names else f"CUDA {api} call {callback_id}"


def _add_cuda(recording: Recording, database: SqliteFile) -> None:
    def work(table: str, numbers: tuple[str, ...], *keys: str) -> Rows:
        # A copy has one correlation for the driver's call and another for the runtime's.
        call = f"ifnull(nullif({database.optional(table, 'runtimeCorrelationId')}, 0), correlationId)"
        timed = "start", "[end]", f"{call} & {_UNSIGNED}"
        return database.rows(table, (*timed, *numbers), ("deviceId", "streamId", *keys))

    def memory(table: str, column: str) -> str:
        return f"{database.optional(table, column, 0)} - 1"

    for table in filter(database.has, _CALLS):
        timed = "start", "[end]", f"correlationId & {_UNSIGNED}"
        keys = "processId", f"threadId & {_UNSIGNED}", "cbid"
        activity.add_calls(recording, database.rows(table, timed, keys), partial(_call_name, table))
    for table in filter(database.has, _KERNELS):
        activity.add_kernels(recording, work(table, (), "name", *activity.GEOMETRY), partial(_string, database))
    for table in filter(database.has, _COPIES):
        rows = work(table, ("bytes",), "copyKind", memory(table, "srcKind"), memory(table, "dstKind"))
        activity.add_work(recording, rows, DeviceKind.COPY, activity.copy_name)
    if database.has(_MEMSETS):
        rows = work(_MEMSETS, ("bytes",), memory(_MEMSETS, "memoryKind"))
        activity.add_work(recording, rows, DeviceKind.MEMSET, activity.memset_name)


def _add_nvtx(recording: Recording, database: SqliteFile) -> None:
    """Add ranges, each of which is two rows with one id. Only a change of thread tells a task from a nested range."""

    def origin(is_instant: int, owner: bytes, changes_thread: int, domain: int) -> RangeOrigin:
        kind = AnnotationKind.MARK if is_instant else AnnotationKind.TASK if changes_thread else AnnotationKind.RANGE
        pid, tid = (int.from_bytes(owner[at : at + 4], "little") for at in (0, 4))
        return RangeOrigin(kind, pid, tid, _string(database, domain))

    query = f"""
        SELECT opening.timestamp, ifnull(closing.timestamp, {NEVER}),
               ifnull((SELECT CAST(value AS TEXT) FROM StringTable WHERE _id_ = opening.name AND _id_ > 0), ''),
               opening.flags & {_INSTANT}, opening.objectId, opening.objectId != closing.objectId,
               {"opening.domain" if database.has(_MARKERS, "domain") else 0}
        FROM {_MARKERS} opening LEFT JOIN {_MARKERS} closing ON closing.id = opening.id AND closing.flags & {_CLOSES}
        WHERE opening.flags & {_INSTANT | _OPENS}
    """
    origins: Pool[Key] = Pool()

    def block(columns: list[Sequence[Any]]) -> Block:
        start, end, texts, *parts = columns
        times = [np.fromiter(map(index, each), np.int64) for each in (start, end)]
        codes = np.fromiter(map(origins.__getitem__, zip(*parts, strict=True)), np.int64)
        return Block(times, [codes], SEPARATOR.join(texts))

    rows = ranges_of(map(block, database.fetched(query)))
    add_ranges(recording, rows, [origin(*each) for each in origins].__getitem__)
    opened = f"SELECT id FROM {_MARKERS} WHERE flags & {_OPENS}"
    ((unopened,),) = database.all(f"SELECT count(*) FROM {_MARKERS} WHERE flags & {_CLOSES} AND id NOT IN ({opened})")
    recording.warn(
        RANGES_WITHOUT_START, unopened, "NVTX ranges began before the capture, have no name, and were left out."
    )
