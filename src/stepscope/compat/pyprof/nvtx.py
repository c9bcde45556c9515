"""`init` and `wrap`, where PyProf has them."""

from typing import Any

import stepscope.capture.torch_internals  # noqa: F401  (torch is to be loaded before the rest of capture)
from stepscope.capture.api import wrapping
from stepscope.compat.pyprof import apex, markers

__all__ = ["init", "wrap"]


def init(*args: object, **kwargs: object) -> None:
    """Wrap apex, if it is installed. torch is left alone, since its profiler names every operator."""
    print("Initializing NVTX monkey patches")
    for owner, name in apex.targets():
        wrap(owner, name)
    print("Done with NVTX monkey patching")


def wrap(mod: Any, fn_name: str) -> None:
    """Put a range around each call of `mod.fn_name`, or PyProf's markers under Nsight."""
    if ranges := markers.nvtx_in_use():
        markers.wrap(mod, fn_name, ranges)
    else:
        wrapping.wrap(mod, fn_name)
