"""`xformers.profiler`. `api`, `profiler` and `slow_ops_profiler` keep their names, since programs import from them."""

import stepscope.capture.torch_internals  # noqa: F401  (torch is to be loaded before the rest of capture)
from stepscope.compat.xformers.profiler.api import DEFAULT_SCHEDULE, profile, step
from stepscope.compat.xformers.profiler.memory_profiler import MemSnapshotsProfiler
from stepscope.compat.xformers.profiler.slow_ops_profiler import DetectSlowOpsProfiler
from stepscope.compat.xformers.profiler.sub_profilers import NsightProfiler, PyTorchProfiler, PyTorchProfiler_CUDAOnly

__all__ = [
    "DEFAULT_SCHEDULE", "DetectSlowOpsProfiler", "MemSnapshotsProfiler", "NsightProfiler", "PyTorchProfiler",
    "PyTorchProfiler_CUDAOnly", "profile", "step",
]  # fmt: skip
