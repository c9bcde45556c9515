"""The two functions that a training loop calls."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from stepscope.capture import current
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.compat.xformers.profiler.profiler import (
    MemSnapshotsProfiler,
    NsightProfiler,
    PyTorchProfiler,
    PyTorchProfiler_CUDAOnly,
)
from stepscope.compat.xformers.profiler.session import _Profiler

DEFAULT_SCHEDULE = (
    (MemSnapshotsProfiler, 0, 2),
    (NsightProfiler, 4, 6),
    (PyTorchProfiler, 6, 7),
    (PyTorchProfiler_CUDAOnly, 7, 8),
)


def profile(
    output_dir: str | os.PathLike[str],
    module: torch.nn.Module | None = None,
    schedule: Iterable[tuple[Any, int, int]] = DEFAULT_SCHEDULE,
) -> _Profiler:
    """Make a profiler for a `with` block, or for `start()` and `stop()`. Call `step()` as each step ends.

    An entry `(cls, begin, end)` of the schedule is on while `begin <= completed steps < end`. Its files go to
    `output_dir`, and the run folder to `stepscope-runs`.
    """
    return _Profiler(output_dir, schedule, module)


def step() -> None:
    """End a step of the running profiler, if there is one."""
    if not torch.compiler.is_compiling() and isinstance(current.session, _Profiler):
        current.session.step()


hide_from_compiler(step, callees_too=True)
