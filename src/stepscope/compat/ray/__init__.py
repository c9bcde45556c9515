"""Profiles of Ray Train jobs.

`training` has `fit`, which records all workers into one run folder through `launch.ray`. `traces` has the drop-ins for
the two profiler classes of Ray 1.13.
"""

try:
    from ray.train import UserCallback  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"stepscope.compat.ray needs Ray Train V2; install stepscope with its `ray` extra ({error})", name="ray"
    ) from None

from stepscope.compat.ray.traces import PYTORCH_PROFILER_KEY, TorchTensorboardProfilerCallback, TorchWorkerProfiler
from stepscope.compat.ray.training import fit

__all__ = ["PYTORCH_PROFILER_KEY", "TorchTensorboardProfilerCallback", "TorchWorkerProfiler", "fit"]
