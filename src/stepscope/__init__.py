"""A PyTorch profiler that says where your step's time goes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepscope.api.comparing import diff
    from stepscope.api.loading import Profile, load
    from stepscope.api.profiling import profile
    from stepscope.api.result import Result
    from stepscope.benchmarking.running import benchmark
    from stepscope.capture.annotations import annotate, counter, mark, task
    from stepscope.capture.collectors import Collector, DeviceOnly, ExecutionGraph, Memory, Nsight, Operators, Stacks
    from stepscope.capture.schedules import cycle
    from stepscope.capture.wrapping import wrap
    from stepscope.contract.protocols import Window
    from stepscope.costs.user import Cost, formula

from stepscope.capture.current import pause, resume, step
from stepscope.contract import __version__ as __version__
from stepscope.contract.errors import (
    CollectorUnavailable,
    ProfilerBusy,
    ScheduleError,
    StepscopeError,
    StepscopeWarning,
)

__all__ = [
    "Collector", "CollectorUnavailable", "Cost", "DeviceOnly", "ExecutionGraph", "Memory", "Nsight", "Operators",
    "Profile", "ProfilerBusy", "Result", "ScheduleError", "Stacks", "StepscopeError", "StepscopeWarning", "Window",
    "annotate", "benchmark", "counter", "cycle", "diff", "formula", "load", "mark", "pause", "profile", "resume",
    "step", "task", "wrap",
]  # fmt: skip

# Analysis needs DuckDB and Arrow, and recording needs torch. Neither should have to load the other.
_READING = {"load": "api.loading", "Profile": "api.loading", "Result": "api.result"}
_READING |= {"diff": "api.comparing", "formula": "costs.user", "Cost": "costs.user", "Window": "protocols"}
_RECORDING = {
    "benchmark": "api.benchmarking.running",
    "profile": "api.profiling",
    "cycle": "capture.schedules",
    "wrap": "capture.wrapping",
    **dict.fromkeys(("annotate", "counter", "mark", "task"), "capture.annotations"),
    **dict.fromkeys(
        ("Collector", "DeviceOnly", "ExecutionGraph", "Memory", "Nsight", "Operators", "Stacks"), "capture.collectors"
    ),
}


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name in _RECORDING:
        import_module("stepscope.capture.torch_internals")
    elif name not in _READING:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(import_module(f"stepscope.{(_READING | _RECORDING)[name]}"), name)
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
