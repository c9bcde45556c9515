"""A PyTorch profiler that says where your step's time goes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stepscope.api.loading import Profile, load
    from stepscope.api.result import Result

from stepscope.capture.current import step
from stepscope.errors import StepscopeError

__version__ = "0.1.0"
__all__ = ["Profile", "Result", "StepscopeError", "load", "step"]

_LATE = {
    "load": "stepscope.api.loading",
    "Profile": "stepscope.api.loading",
    "Result": "stepscope.api.result",
}


def __getattr__(name: str) -> Any:
    # Analysis needs DuckDB and Arrow, which a job that only calls step() should not have to load.
    if name in _LATE:
        from importlib import import_module

        return getattr(import_module(_LATE[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
