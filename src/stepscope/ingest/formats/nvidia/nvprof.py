"""Reads the tables of `nvprof -o FILE`. A file holds one process, and its times count from the Unix epoch."""

from collections.abc import Iterator
from functools import cache, partial

from stepscope.contract.layout import AnnotationKind
from stepscope.contract.warnings import RANGES_WITHOUT_START
from stepscope.ingest.formats.nvidia import activity
from stepscope.ingest.formats.nvidia.activity import EVENT_RECORDS, SYNCS, add_syncs
from stepscope.ingest.formats.nvidia.call_names import driver_call, runtime_call
from stepscope.ingest.formats.nvidia.nvtx import NEVER, RangeOrigin, add_ranges
from stepscope.ingest.formats.nvidia.sqlite import Rows, SqliteFile
from stepscope.ingest.recording import DeviceKind, Process, Recording

_PREFIX = "CUPTI_ACTIVITY_KIND_"
_CALLS = {f"{_PREFIX}RUNTIME": runtime_call, f"{_PREFIX}DRIVER": driver_call}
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
    add_syncs(recording, database, (*_KERNELS, *_COPIES, _MEMSETS))
    if database.has(_MARKERS):
        _add_nvtx(recording, database)
    recording.process.pid = next((int(pid) for pid, _ in recording.threads if pid.isdecimal()), None)
    activity.settle_times(recording, origin_ns=0, earliest=1)  # CUPTI gives 0 for a time that it could not take
    yield recording


def _string(database: SqliteFile, string_id: int) -> str | None:
    return database.string("StringTable", "_id_", string_id) if string_id else None  # 0 is "-- null --"


def _add_cuda(recording: Recording, database: SqliteFile) -> None:
    def work(table: str, numbers: tuple[str, ...], *keys: str) -> Rows:
        # A copy has one correlation for the driver's call and another for the runtime's.
        call = f"ifnull(nullif({database.optional(table, 'runtimeCorrelationId')}, 0), correlationId)"
        columns = ", ".join((f"start, [end], {call} & {_UNSIGNED}", *numbers, "deviceId, streamId", *keys))
        return database.rows(f"SELECT {columns} FROM {table}", 3 + len(numbers))

    def memory(table: str, column: str) -> str:
        return f"{database.optional(table, column, 0)} - 1"

    for table in filter(database.has, _CALLS):
        columns = f"start, [end], correlationId & {_UNSIGNED}, processId, threadId & {_UNSIGNED}, cbid"
        activity.add_calls(recording, database.rows(f"SELECT {columns} FROM {table}", 3), _CALLS[table])
    for table in filter(database.has, _KERNELS):
        activity.add_kernels(recording, work(table, (), "name", activity.GEOMETRY), partial(_string, database))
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
    add_ranges(recording, database.blocks(query), cache(origin))
    opened = f"SELECT id FROM {_MARKERS} WHERE flags & {_OPENS}"
    ((unopened,),) = database.all(f"SELECT count(*) FROM {_MARKERS} WHERE flags & {_CLOSES} AND id NOT IN ({opened})")
    recording.warn(
        RANGES_WITHOUT_START, unopened, "NVTX ranges began before the capture, have no name, and were left out."
    )
