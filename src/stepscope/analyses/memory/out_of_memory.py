"""Did the job run out of memory, and what was alive then?"""

from typing import Annotated, TypedDict

from stepscope.analyses.memory import history
from stepscope.analyses.memory.history import Device, Fragmentation, InModule, OwnerRow, Step
from stepscope.contract.results import Located, Rank, select_keys
from stepscope.contract.warnings import UNFINISHED
from stepscope.store.database import Database

_LARGEST_OWNERS = 10


class OutOfMemory(InModule, Located):
    """An allocation that failed, with the module and line that asked for it."""

    rank: Rank
    time_ns: Annotated[int, "When it failed"]
    count: Annotated[int, "How many times the process ran out of memory"]
    is_fatal: Annotated[bool | None, "Whether the program, or its profile, ended with it; null for other tools' files"]
    device: Device
    requested_bytes: Annotated[int | None, "What was asked for; rounded on a GPU, as torch's message is"]
    resident_bytes: Annotated[int | None, "The whole process's memory then"]
    message: Annotated[str | None, "The error's first line"]
    step: Step
    alive_bytes: Annotated[int | None, "The tensors that were alive then"]
    reserved_bytes: Annotated[int | None, "What the allocator then held"]
    categories: Annotated[dict[str, int] | None, "`alive_bytes` by category"]
    fragmentation: Annotated[Fragmentation | None, "How the allocator used what it held"]
    largest: Annotated[list[OwnerRow], "The ten largest history.owners of what was alive"]


class LastSample(TypedDict):
    """The last sizes that were read of a process before it was ended."""

    rank: Rank
    ending: Annotated[str, "How the job ended, such as `killed by SIGKILL`"]
    time_ns: Annotated[int, "When they were read"]
    elapsed_ns: Annotated[int, "How long the process had run by then"]
    resident_bytes: Annotated[int | None, "Its resident memory"]
    device_allocated_bytes: Annotated[int | None, "Allocated on its GPU"]
    device_reserved_bytes: Annotated[int | None, "Held by its GPU's allocator"]


def out_of_memory(database: Database) -> OutOfMemory | None:
    """Return the earliest failure that ended a rank, or else the earliest of any kind."""
    failed = history.with_module_paths("failed_allocations")
    failures = database.rows(f"FROM {failed} ORDER BY is_fatal DESC, time_ns, process LIMIT 1")
    if not failures:
        return None
    (row,) = failures
    unknown = dict.fromkeys(("alive_bytes", "reserved_bytes", "categories", "fragmentation"))
    failure = select_keys(OutOfMemory, {**row, **unknown, "largest": []})
    if row["history"] is None:
        return failure
    at_failure = history.history_by_id(database, row["process"], row["history"])
    return {
        **failure,
        "alive_bytes": at_failure["peak_bytes"],
        "reserved_bytes": at_failure["reserved_bytes"],
        "categories": history.category_sizes(database, at_failure),
        "fragmentation": history.fragmentation(database, at_failure),
        "largest": history.owners(database, at_failure)[:_LARGEST_OWNERS],
    }


def last_sample(database: Database) -> LastSample | None:
    """Return the last sample of the largest process that was ended before it could close its log."""
    sizes = ", ".join(
        f"arg_max(bytes, time_ns) FILTER (measure = '{measure}') AS {measure}_bytes"
        for measure in ("resident", "device_allocated", "device_reserved")
    )
    samples = database.rows_as(
        LastSample,
        f"""
        SELECT rank, ending, max(time_ns) AS time_ns, max(time_ns) - start_ns AS elapsed_ns, {sizes}
        FROM memory_readings JOIN processes USING (process, rank)
        WHERE ending IS NOT NULL AND process IN (SELECT process FROM warnings WHERE code = '{UNFINISHED}')
        GROUP BY process, rank, ending, start_ns ORDER BY resident_bytes DESC LIMIT 1
        """,
    )
    return samples[0] if samples else None
