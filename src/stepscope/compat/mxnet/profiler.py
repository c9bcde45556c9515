"""The interface of `mxnet.profiler`."""

import warnings

from stepscope.capture.api.session import warn
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.compat.mxnet.aggregates import SORT_KEYS, as_json, as_table
from stepscope.compat.mxnet.base import MXNetError
from stepscope.compat.mxnet.config import config_of, number_in_environment
from stepscope.compat.mxnet.objects import Counter, Domain, Event, Frame, Marker, Task
from stepscope.compat.mxnet.scopes import scope
from stepscope.compat.mxnet.session import the_profiler
from stepscope.contract.errors import ProfilerBusy

__all__ = [
    "Counter", "Domain", "Event", "Frame", "MXNetError", "Marker", "Task", "dump", "dump_profile", "dumps", "pause",
    "profiler_set_config", "profiler_set_state", "resume", "scope", "set_config", "set_state",
]  # fmt: skip

_FORMATS = {"table": as_table, "json": as_json}


def set_config(**kwargs: object) -> None:
    """Replace the settings; any that is left out goes back to its default. The file `filename` is deleted."""
    config = config_of(kwargs)
    if _is_this_process(config.profile_process):
        the_profiler.configure(config)


def set_state(state: str = "stop", profile_process: str = "worker") -> None:
    """Start or stop recording operators. `'run'` also ends a pause, and `'stop'` also begins one."""
    change = {"run": the_profiler.run, "stop": the_profiler.stop}[state]
    if _is_this_process(profile_process):
        change()


def pause(profile_process: str = "worker") -> None:
    """Record nothing until `resume()` or `set_state('run')`. Calls do not nest."""
    if _is_this_process(profile_process):
        the_profiler.set_paused(True)


def resume(profile_process: str = "worker") -> None:
    """End a pause. After `set_state('stop')`, this brings back user objects but not operators."""
    if _is_this_process(profile_process):
        the_profiler.set_paused(False)


def dump(finished: bool = True, profile_process: str = "worker") -> None:
    """Bring the file up to date. If `finished`, end the profile too, which frees torch's profiler."""
    if _is_this_process(profile_process):
        the_profiler.dump(bool(finished))


def dumps(reset: bool = False, format: str = "table", sort_by: str = "total", ascending: bool = False) -> str:
    """Return the statistics so far, or "" without `aggregate_stats=True`, and bring the file up to date."""
    _assert_among("reset", reset, (False, True))
    _assert_among("format", format, tuple(_FORMATS))
    _assert_among("sort_by", sort_by, SORT_KEYS)
    _assert_among("ascending", ascending, (False, True))
    with the_profiler.lock:
        aggregates = the_profiler.aggregates()
        report = _FORMATS[format](aggregates, sort_by, ascending) if the_profiler.config.aggregate_stats else ""
        if reset:
            aggregates.clear()
        return report


def profiler_set_config(mode: str = "symbolic", filename: str = "profile.json") -> None:
    """Deprecated: use `set_config`."""
    _deprecated("profiler_set_config", "set_config")
    set_config(**{f"profile_{mode}": True, "filename": filename})


def profiler_set_state(state: str = "stop") -> None:
    """Deprecated: use `set_state`."""
    _deprecated("profiler_set_state", "set_state")
    set_state(state)


def dump_profile() -> None:
    """Deprecated: use `dump`."""
    _deprecated("dump_profile", "dump")
    dump()


def _is_this_process(profile_process: str) -> bool:
    if is_server := {"worker": False, "server": True}[profile_process]:
        the_profiler.warn_once("There are no parameter servers, so calls with profile_process='server' do nothing.")
    return not is_server


def _assert_among(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise AssertionError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}")


def _deprecated(old: str, new: str) -> None:
    warnings.warn(f"{old}() is deprecated; call {new}()", stacklevel=3)


for _entry in (set_config, set_state, pause, resume, dump, dumps):
    hide_from_compiler(_entry, callees_too=True)
if number_in_environment("MXNET_PROFILER_AUTOSTART"):
    try:
        set_state("run")
    except ProfilerBusy as error:
        warn(f"MXNET_PROFILER_AUTOSTART is ignored: {error}")
