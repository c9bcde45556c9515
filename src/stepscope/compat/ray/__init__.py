"""Profiles of Ray Train jobs: Ray's own former profiler classes, and `fit` for a whole run folder."""

try:
    from ray.train import UserCallback  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"stepscope.compat.ray needs Ray Train V2; install stepscope with its `ray` extra ({error})", name="ray"
    ) from None

from stepscope.compat.ray.traces import PYTORCH_PROFILER_KEY, TorchTensorboardProfilerCallback, TorchWorkerProfiler
from stepscope.compat.ray.training import fit

__all__ = ["PYTORCH_PROFILER_KEY", "TorchTensorboardProfilerCallback", "TorchWorkerProfiler", "fit"]
