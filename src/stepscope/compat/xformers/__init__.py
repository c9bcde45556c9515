"""A drop-in for `xformers.profiler`. The package stands in for that module, and for `xformers` too.

`profiler` runs inside the job, and `find_slowest` is a command that reads its files.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepscope.compat.xformers import profiler
    from stepscope.compat.xformers.profiler import (
        DEFAULT_SCHEDULE,
        DetectSlowOpsProfiler,
        MemSnapshotsProfiler,
        NsightProfiler,
        PyTorchProfiler,
        PyTorchProfiler_CUDAOnly,
        api,
        profile,
        step,
    )

__all__ = [
    "DEFAULT_SCHEDULE", "DetectSlowOpsProfiler", "MemSnapshotsProfiler", "NsightProfiler", "PyTorchProfiler",
    "PyTorchProfiler_CUDAOnly", "api", "profile", "profiler", "step",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    """Import the profiler on first use, since it needs torch and `find_slowest` must work without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = import_module(f"{__name__}.profiler")
    found = globals()[name] = home if name == "profiler" else getattr(home, name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
