"""The result of `stepscope memory`, its part of the summary, and the warnings about both."""

from typing import Annotated, Any, TypedDict

from stepscope.analyses.common.provenance import (
    is_foreign_to_torch,
    is_from_nvtx,
    is_launched,
    is_watched,
    window_remedy,
)
from stepscope.analyses.memory.history import (
    TABLES_BY,
    Device,
    Fragmentation,
    History,
    HistoryRow,
    HistorySource,
    MemoryRow,
    PeakSite,
    TimelinePoint,
    category_sizes,
    fragmentation,
    histories,
    main_history,
    timeline,
)
from stepscope.analyses.memory.leaks import Leak, leaks
from stepscope.analyses.memory.out_of_memory import LastSample, OutOfMemory, last_sample, out_of_memory
from stepscope.contract import warnings as codes
from stepscope.contract.errors import StepscopeError
from stepscope.contract.results import RowType, TableResult, select_keys, table_of
from stepscope.contract.warnings import WarningRow, warning
from stepscope.store.database import Database

_NOTABLE_RISE = 16 << 20


class MemoryOverview(TypedDict):
    """The peak of tensors' memory on one rank and device, and any trouble. Without a history, the peak is null."""

    peak_bytes: Annotated[int | None, "The most that was alive at once"]
    rank: Annotated[int | None, "The rank that is shown"]
    device: Device
    source: Annotated[HistorySource | None, "What recorded it; `out_of_memory` is the moment of a failure"]
    peak_ns: Annotated[int | None, "When the peak was first reached"]
    reserved_bytes: Annotated[int | None, "What the allocator held at the peak"]
    peak_reserved_bytes: Annotated[int | None, "The most that the allocator held"]
    categories: Annotated[dict[str, int] | None, "The peak by [category](memory.md#categories)"]
    reached: Annotated[PeakSite | None, "Where the peak was reached"]
    capacity_bytes: Annotated[int | None, "The device's memory"]
    fragmentation: Annotated[Fragmentation | None, "How the allocator used what it held, if there is a snapshot"]
    is_whole: Annotated[bool | None, "Whether what was alive before the history began is counted"]
    growth: Annotated[list[Leak], "[Memory that keeps growing](memory.md#growth), the fastest first"]
    out_of_memory: Annotated[OutOfMemory | None, "[The allocation that failed](memory.md#running-out)"]
    last_sample: Annotated[LastSample | None, "The last sizes of a process that was killed"]


class MemoryResult(MemoryOverview, TableResult[RowType]):
    """The result of `stepscope memory`, whose rows depend on `--by`."""

    by: Annotated[str, "What the rows are of"]
    timeline: Annotated[list[TimelinePoint], "Live bytes over time; of many changes, the highest and lowest"]
    histories: Annotated[list[HistoryRow], "All that was followed, for `--rank` and `--device` to choose from"]


def memory_usage(database: Database, by: str, device: int | str | None) -> MemoryResult[Any]:
    """The rows have the type that `TABLES_BY` gives for `by`."""
    if by not in TABLES_BY:
        raise StepscopeError(f"memory cannot be shown by {by!r}; use one of {', '.join(TABLES_BY)}")
    everywhere = histories(database)
    candidates = everywhere if device is None else _on_device(everywhere, device)
    if by in ("operator", "annotation", "time"):
        # These tables need a course over time, which the moment of a failure lacks.
        candidates = [each for each in candidates if each["source"] != "out_of_memory"] or candidates
    shown = next(iter(candidates), None)
    overview = _overview(database, shown)
    row_type, query = TABLES_BY[by]
    rows: list[MemoryRow] = list(query(database, shown)) if shown else []
    warnings = _limits(database, shown, overview["capacity_bytes"]) if shown else [_no_memory(database)]
    return {
        **overview,
        "by": by,
        **table_of(row_type, rows, warnings),
        "timeline": timeline(database, shown) if shown else [],
        "histories": [select_keys(HistoryRow, each) for each in everywhere],
    }


def memory_overview(database: Database) -> tuple[MemoryOverview, list[WarningRow]]:
    """Return the summary's part on memory, and the warnings that belong in a summary."""
    history = main_history(database)
    warnings = _later_rise(database, history) if history and history["source"] == "window" else []
    return _overview(database, history), warnings


def _on_device(everywhere: list[History], device: int | str) -> list[History]:
    chosen = [each for each in everywhere if _device_name(each) == str(device).removeprefix("cuda:")]
    if everywhere and not chosen:
        names = ", ".join(sorted(set(map(_device_name, everywhere))))
        raise StepscopeError(f"no memory was recorded on device {str(device)!r}; there is some on: {names}")
    return chosen


def _device_name(history: History) -> str:
    return "cpu" if history["device"] is None else str(history["device"])


def _overview(database: Database, history: History | None) -> MemoryOverview:
    watched = is_watched(database)
    capacity = "SELECT memory_bytes FROM devices WHERE process = ? AND device = ?"
    return {
        "peak_bytes": history["peak_bytes"] if history else None,
        "rank": history["rank"] if history else None,
        "device": history["device"] if history else None,
        "source": history["source"] if history else None,
        "peak_ns": history["peak_ns"] if history else None,
        "reserved_bytes": history["reserved_bytes"] if history else None,
        "peak_reserved_bytes": history["peak_reserved_bytes"] if history else None,
        "categories": category_sizes(database, history) if history else None,
        "reached": select_keys(PeakSite, history) if history else None,
        "capacity_bytes": database.value(capacity, (history["process"], history["device"])) if history else None,
        "fragmentation": fragmentation(database, history) if history else None,
        "is_whole": history["is_whole"] if history else None,
        "growth": leaks(database) if watched else [],
        "out_of_memory": out_of_memory(database),
        "last_sample": last_sample(database) if watched else None,
    }


def _no_memory(database: Database) -> WarningRow:
    tool = database.value("SELECT min(tool) FROM processes")
    if tool == "allocator":
        remedy = "The allocator held nothing."
    elif tool == "mxnet":
        remedy = "MXNet records only totals, which are in the table `counters`."
    elif tool == "ring":
        remedy = "The flight recorder keeps none; the run's own memory window has them."
    elif is_from_nvtx(database):
        remedy = "Nsight and nvprof do not see torch's allocator; use `stepscope run`."
    elif is_foreign_to_torch(database):
        remedy = "This format has none."
    elif is_launched(database):
        remedy = f"No memory window was saved. {window_remedy(database)}"
    elif is_watched(database):
        remedy = "Add the collector Memory(), or profile_memory=True."
    else:
        remedy = "Record the trace with profile_memory=True, or use `stepscope run`."
    return warning(codes.NO_MEMORY, f"No allocations were recorded. {remedy}")


def _limits(database: Database, history: History, capacity_bytes: int | None) -> list[WarningRow]:
    """Warn of what a history may miss or overstate."""
    found = []
    is_inferred = not history["is_counted"] and history["source"] != "timeline"
    if is_inferred:
        message = "Categories are inferred from the phase that allocated each block, and from how long it lived."
        found.append(warning(codes.CATEGORIES_INFERRED, message))
    if not history["is_whole"] and history["reserved_bytes"] is None:
        message = "The history starts mid-run, and what was alive before it is not recorded. The true peak is higher."
        found.append(warning(codes.HISTORY_STARTS_MID_RUN, message))
    elif history["earlier_bytes"] and not history["is_counted"] and history["end_ns"] > history["start_ns"]:
        message = f"The history starts mid-run: {_size(history['earlier_bytes'])} were allocated before it."
        if is_inferred:
            message += " Their owners may be unknown."
        found.append(warning(codes.HISTORY_STARTS_MID_RUN, message))
    for bound, verb in ((capacity_bytes, "has"), (history["peak_reserved_bytes"], "had reserved")):
        if bound and history["peak_bytes"] > bound:
            message = (
                f"The peak is more than the {_size(bound)} that device {_device_name(history)} {verb}, so frees are "
                "missing from the history, and the peak is overstated."
            )
            found.append(warning(codes.PEAK_EXCEEDS_CAPACITY, message))
            break
    if history["source"] == "window":
        found += _window_limits(database, history) + _later_rise(database, history)
    return found


def _window_limits(database: Database, history: History) -> list[WarningRow]:
    found = []
    where = (history["process"], history["window"])
    if database.value("SELECT ended_by IN ('events', 'time') FROM windows WHERE process = ? AND \"window\" = ?", where):
        message = "The recording of memory stopped early, at a limit, and may miss the peak."
        found.append(warning(codes.WINDOW_SHORTENED, message))
    first_end = database.value("SELECT min(end_ns) FROM steps WHERE process = ?", where[:1])
    if is_launched(database) and first_end and history["start_ns"] < first_end:
        message = (
            "Memory is of start-up and the first step, before the optimizer has its state. Later steps may need more."
        )
        found.append(warning(codes.WINDOW_IN_WARMUP, message))
    return found


def _later_rise(database: Database, history: History) -> list[WarningRow]:
    """Warn if the run held much more after a window than in it."""
    # The host's readings hold more than tensors, so their rise is taken from the first one after the window.
    on_host = history["device"] is None
    rise = database.value(
        f"""
        SELECT max(bytes) - {"arg_min(bytes, time_ns)" if on_host else history["peak_bytes"]} FROM memory_readings
        WHERE process = ? AND measure = ? AND time_ns > ?
        """,
        (history["process"], "heap" if on_host else "device_allocated", history["end_ns"]),
    )
    if (rise or 0) < max(_NOTABLE_RISE, history["peak_bytes"] / 4):
        return []
    message = f"Later steps held {_size(rise)} more than the steps shown here, so the peak of the whole run is higher."
    return [warning(codes.MEMORY_ROSE_LATER, message)]


def _size(size: int) -> str:
    return f"{round(size / 2**20):,} MiB" if size >= 10 << 20 else f"{size:,} bytes"
