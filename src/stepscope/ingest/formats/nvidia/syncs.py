"""What each sync named, from the two tables that Nsight and nvprof both take from CUPTI."""

from collections.abc import Iterable
from operator import index

import numpy as np

from stepscope.ingest.formats.nvidia.database import Database
from stepscope.ingest.recording import Recording
from stepscope.store.arrays import Array

SYNCS, EVENT_RECORDS = "CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", "CUPTI_ACTIVITY_KIND_CUDA_EVENT"


def add_syncs(recording: Recording, database: Database, work_tables: Iterable[str], own: str = "1") -> None:
    """`own` is a condition for the rows of this process."""
    if not database.has(SYNCS):
        return
    # nvprof gives a sync no device, and Nsight can give it the wrong one. The work of its context has the right one.
    devices: dict[int, int] = {}
    for table in work_tables:
        if database.has(table, "contextId"):
            devices |= database.all(f"SELECT DISTINCT contextId, deviceId FROM {table} WHERE {own}")
    waits, records = (_rows(database, table, own, devices) for table in (SYNCS, EVENT_RECORDS))
    both = np.concatenate([records, waits])
    # Events are used again and again, and a sync means the latest record before it.
    order = np.lexsort((both[:, 0], both[:, 3]))
    latest = np.empty_like(order)
    latest[order] = order[np.maximum.accumulate(np.arange(len(order)) * (order < len(records)))]
    latest = latest[len(records) :]
    is_recorded = (latest < len(records)) & (both[latest, 3] == waits[:, 3])
    recording.syncs.append(np.hstack([waits[:, :3], np.where(is_recorded[:, None], both[latest, :3], -1)]))


def _rows(database: Database, table: str, own: str, devices: dict[int, int]) -> Array:
    """Of correlation, device, stream and event."""
    ids = "correlationId", "streamId", "cudaEventId" if database.has(table, "cudaEventId") else "eventId"
    if not database.has(table, *ids, "contextId"):
        return np.empty((0, 4), np.int64)
    unsigned = ", ".join(f"ifnull({name}, -1) & {0xFFFF_FFFF}" for name in ids)
    rows = database.rows(f"SELECT {unsigned}, contextId FROM {table} WHERE {own}", len(ids))
    correlation, stream, event = rows.numbers
    device = rows.described(lambda context: index(devices.get(context, -1)))
    return np.stack([correlation, device, stream, event], axis=1)
