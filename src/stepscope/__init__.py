"""A PyTorch profiler that says where your step's time goes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepscope.api.reading import Profile, diff, load
    from stepscope.api.recording import profile
    from stepscope.api.result import Result
    from stepscope.benchmarking.runner import benchmark
    from stepscope.capture.api.annotations import annotate, counter, mark, task
    from stepscope.capture.api.wrapping import wrap
    from stepscope.capture.windows.collectors import DeviceOnly, ExecutionGraph, Memory, Nsight, Operators, Stacks
    from stepscope.capture.windows.schedules import cycle
    from stepscope.capture.windows.window import Collector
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

# Each name is imported on first use. Reading needs DuckDB and Arrow, recording needs torch, and neither loads both.
_READING = {
    "api.reading": ("load", "Profile", "diff"),
    "api.result": ("Result",),
    "contract.protocols": ("Window",),
    "costs.user": ("formula", "Cost"),
}
_RECORDING = {
    "api.recording": ("profile",),
    "benchmarking.runner": ("benchmark",),
    "capture.api.annotations": ("annotate", "counter", "mark", "task"),
    "capture.api.wrapping": ("wrap",),
    "capture.windows.collectors": ("DeviceOnly", "ExecutionGraph", "Memory", "Nsight", "Operators", "Stacks"),
    "capture.windows.schedules": ("cycle",),
    "capture.windows.window": ("Collector",),
}


def __getattr__(name: str) -> Any:
    from importlib import import_module

    module = next((module for module, names in (_READING | _RECORDING).items() if name in names), None)
    if module is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if module in _RECORDING:
        # Under `run`, importing torch loads most of capture, so it must come before any of that is half loaded.
        import_module("stepscope.capture.torch_internals")
    found = globals()[name] = getattr(import_module(f"stepscope.{module}"), name)
    return found


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
