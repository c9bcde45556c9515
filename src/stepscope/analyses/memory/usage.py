"""The command `memory`, and its part of the summary."""

from stepscope.analyses.common.provenance import is_from_nvtx, is_launched, is_watched, window_remedy
from stepscope.analyses.memory.history import TABLES_BY, device_name, histories, main_history, on_device, peak, timeline
from stepscope.analyses.memory.leaks import leaks
from stepscope.analyses.memory.out_of_memory import last_sample, out_of_memory
from stepscope.analyses.table import Data
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import (
    CATEGORIES_INFERRED,
    HISTORY_STARTS_MID_RUN,
    MEMORY_ROSE_LATER,
    NO_MEMORY,
    PEAK_EXCEEDS_CAPACITY,
    WINDOW_IN_WARMUP,
    WINDOW_SHORTENED,
    warning,
)
from stepscope.store.database import Database, Row

_NO_HISTORY = {"process": -1, "history": -1}
_NO_PEAK = dict.fromkeys(
    (
        *("peak_bytes", "rank", "device", "source", "peak_ns", "reserved_bytes", "peak_reserved_bytes", "categories"),
        *("reached", "capacity_bytes", "fragmentation"),
    )
)
_OF_EACH_HISTORY = ("rank", "device", "source", "window", "step", "peak_bytes", "peak_reserved_bytes")


def memory_usage(database: Database, by: str, device: int | str | None) -> Data:
    if by not in TABLES_BY:
        raise StepscopeError(f"memory cannot be shown by {by!r}; use one of {', '.join(TABLES_BY)}")
    everywhere = histories(database)
    found = on_device(everywhere, device)
    # The moment of a failure has no course of its own.
    courses = [each for each in found if each["source"] != "out_of_memory"]
    shown = next(iter(found if by in ("owner", "category", "block", "module") else courses or found), None)
    overview = _overview(database, shown)
    return {
        **overview,
        "by": by,
        **TABLES_BY[by](database, shown or _NO_HISTORY),
        "timeline": timeline(database, shown or _NO_HISTORY)["rows"],
        "histories": [{key: each[key] for key in _OF_EACH_HISTORY} for each in everywhere],
        "warnings": limits(database, shown, overview) if shown else [no_memory(database)],
    }


def memory_summary(database: Database) -> Row:
    history = main_history(database)
    warnings = later_rise(database, history) if history and history["source"] == "window" else []
    return _overview(database, history) | {"warnings": warnings}


def _overview(database: Database, history: Row | None) -> Row:
    watched = is_watched(database)
    return {
        **(peak(database, history) if history else _NO_PEAK),
        "is_whole": history and history["is_whole"],
        "growth": leaks(database) if watched else [],
        "out_of_memory": out_of_memory(database),
        "last_sample": last_sample(database) if watched else None,
    }


# MERGED What a reader should know about a history of memory, or about why there is none.

_NOTABLE_RISE = 16 << 20


def no_memory(database: Database) -> Row:
    tool = database.value("SELECT min(tool) FROM processes")
    if tool == "allocator":
        remedy = "The allocator held nothing."
    elif tool == "mxnet":
        remedy = "MXNet records only totals, which are in the table `counters`."
    elif tool == "ring":
        remedy = "The flight recorder keeps none; the run's own memory window has them."
    elif is_from_nvtx(database):
        remedy = "Nsight and nvprof do not see torch's allocator; use `stepscope run`."
    elif is_launched(database):
        remedy = f"No memory window was saved. {window_remedy(database)}"
    elif is_watched(database):
        remedy = "Add the collector Memory(), or profile_memory=True."
    else:
        remedy = "Record the trace with profile_memory=True, or use `stepscope run`."
    return warning(NO_MEMORY, f"No allocations were recorded. {remedy}")


def limits(database: Database, history: Row, overview: Row) -> list[Row]:
    found, source, is_counted = [], history["source"], history["is_counted"]
    if not is_counted and source != "timeline":
        message = "Categories are inferred from the phase that allocated each block, and from how long it lived."
        found.append(warning(CATEGORIES_INFERRED, message))
    has_total = history["is_whole"] or history["reserved_bytes"] is not None
    if not has_total:
        message = "The history starts mid-run, and what was alive before it is not recorded. The true peak is higher."
        found.append(warning(HISTORY_STARTS_MID_RUN, message))
    elif history["earlier_bytes"] and not is_counted and history["end_ns"] > history["start_ns"]:
        message = f"The history starts mid-run: {_size(history['earlier_bytes'])} were allocated before it."
        found.append(
            warning(HISTORY_STARTS_MID_RUN, message + (" Their owners may be unknown." * (source != "timeline")))
        )
    for bound, name in (("capacity_bytes", "has"), ("peak_reserved_bytes", "had reserved")):
        if overview[bound] and overview["peak_bytes"] > overview[bound]:
            message = (
                f"The peak is more than the {_size(overview[bound])} that device {device_name(history)} {name}, so "
                "frees are missing from the history, and the peak is overstated."
            )
            found.append(warning(PEAK_EXCEEDS_CAPACITY, message))
            break
    return found + (_window_limits(database, history) + later_rise(database, history) if source == "window" else [])


def _window_limits(database: Database, history: Row) -> list[Row]:
    found = []
    where = (history["process"], history["window"])
    if database.value("SELECT ended_by IN ('events', 'time') FROM windows WHERE process = ? AND \"window\" = ?", where):
        found.append(warning(WINDOW_SHORTENED, "The memory window closed early, at a limit, and may miss the peak."))
    first_end = database.value("SELECT min(end_ns) FROM steps WHERE process = ?", where[:1])
    if is_launched(database) and first_end and history["start_ns"] < first_end:
        message = (
            "Memory is of start-up and the first step, before the optimizer has its state. Later steps may need more."
        )
        found.append(warning(WINDOW_IN_WARMUP, message))
    return found


def later_rise(database: Database, history: Row) -> list[Row]:
    """The host's readings hold more than tensors, so they count only from the first after the window."""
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
    message = f"Later steps held {_size(rise)} more than this window, so the peak of the whole run is higher."
    return [warning(MEMORY_ROSE_LATER, message)]


def _size(size: int) -> str:
    return f"{round(size / 2**20):,} MiB" if size >= 10 << 20 else f"{size:,} bytes"
