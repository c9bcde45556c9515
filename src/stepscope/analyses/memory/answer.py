"""The command `memory`, and its part of the summary."""

from stepscope.analyses.memory.doubts import later_rise, limits, no_memory
from stepscope.analyses.memory.ending import last_sample, out_of_memory
from stepscope.analyses.memory.history import histories, main_history, on_device, peak
from stepscope.analyses.memory.leaks import leaks
from stepscope.analyses.memory.views import VIEWS, timeline
from stepscope.analyses.scope import is_watched
from stepscope.analyses.table import Data
from stepscope.contract.errors import StepscopeError
from stepscope.store.database import Database, Row

_NO_HISTORY = {"process": -1, "history": -1}
_NO_PEAK = dict.fromkeys(
    (
        *("peak_bytes", "rank", "device", "source", "peak_ns", "reserved_bytes", "peak_reserved_bytes", "categories"),
        *("reached", "capacity_bytes", "fragmentation"),
    )
)
_OF_EACH_HISTORY = ("rank", "device", "source", "window", "step", "peak_bytes", "peak_reserved_bytes")


def memory(database: Database, by: str, device: int | str | None) -> Data:
    if by not in VIEWS:
        raise StepscopeError(f"memory cannot be shown by {by!r}; use one of {', '.join(VIEWS)}")
    everywhere = histories(database)
    found = on_device(everywhere, device)
    # The moment of a failure has no course of its own.
    courses = [each for each in found if each["source"] != "out_of_memory"]
    shown = next(iter(found if by in ("owner", "category", "block", "module") else courses or found), None)
    overview = _overview(database, shown)
    return {
        **overview,
        "by": by,
        **VIEWS[by](database, shown or _NO_HISTORY),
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
