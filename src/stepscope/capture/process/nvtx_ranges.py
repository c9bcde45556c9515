"""NVTX ranges, for Nsight. They need the `nvtx` package, and a tool that listens."""

import os
from importlib import import_module, util
from typing import Any

_LISTENER = "NVTX_INJECTION64_PATH"  # how NVTX finds its tool, so without it every call is wasted
_GPU_TRACERS = ("CUDA_INJECTION64_PATH", "NV_NSIGHT_INJECTION_TRANSPORT_TYPE")  # nsys and nvprof; ncu

# This is the package, or None if it is missing or no tool listens.
nvtx: Any = import_module("nvtx") if os.environ.get(_LISTENER) and util.find_spec("nvtx") else None


def nsight_traces_the_gpu() -> bool:
    """Say whether Nsight is using CUPTI, which serves one tool at a time."""
    return any(map(os.environ.get, _GPU_TRACERS))


def is_under_nsight() -> bool:
    return any(map(os.environ.get, (_LISTENER, *_GPU_TRACERS, "NSYS_PROFILING_SESSION_ID")))
