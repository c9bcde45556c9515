"""A drop-in for PyProf, and for the two parts of torch that its scripts use beside it.

`nvtx` and `profiler` run inside the job. The commands `parse` and `prof` read a capture without torch, and
`kernel_lines` is the format that passes between them.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepscope.compat.pyprof import nvtx, profiler
    from stepscope.compat.pyprof.nvtx import init, wrap
    from stepscope.compat.pyprof.profiler import emit_nvtx

__all__ = ["emit_nvtx", "init", "nvtx", "profiler", "wrap"]

# These need torch, which the commands `parse` and `prof` must work without.
_HOMES = {"emit_nvtx": "profiler", "init": "nvtx", "nvtx": "nvtx", "profiler": "profiler", "wrap": "nvtx"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = import_module(f"{__name__}.{_HOMES[name]}")
    found = globals()[name] = home if name == _HOMES[name] else getattr(home, name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
