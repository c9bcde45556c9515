"""The drop-in for `xformers.profiler`.

`api`, `profiler` and `slow_ops_profiler` have xformers' names, since programs import from them. `session` follows the
schedule, `summary` collects what each window's analysis says, and `analysis` computes that.
"""

import stepscope.capture.torch_internals  # noqa: F401  (torch must load before the rest of capture.)
from stepscope.compat.xformers.profiler.api import DEFAULT_SCHEDULE, profile, step
from stepscope.compat.xformers.profiler.profiler import (
    MemSnapshotsProfiler,
    NsightProfiler,
    PyTorchProfiler,
    PyTorchProfiler_CUDAOnly,
)
from stepscope.compat.xformers.profiler.slow_ops_profiler import DetectSlowOpsProfiler

__all__ = [
    "DEFAULT_SCHEDULE", "DetectSlowOpsProfiler", "MemSnapshotsProfiler", "NsightProfiler", "PyTorchProfiler",
    "PyTorchProfiler_CUDAOnly", "profile", "step",
]  # fmt: skip
