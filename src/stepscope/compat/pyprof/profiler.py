"""In place of `torch.cuda.profiler` and `emit_nvtx`. They drive Nsight if it is there, and save a run if not."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch

from stepscope.capture.process import nvtx_ranges
from stepscope.compat.pyprof import recording

__all__ = ["emit_nvtx", "profile", "start", "stop"]

_torch: Any = torch  # its profilers have no type stubs
_open_nvtx_ranges: list[Any] = []


def start() -> None:
    """Begin a region of interest, unless one has begun."""
    if not nvtx_ranges.is_under_nsight():
        recording.begin_region()
    elif torch.cuda.is_available():
        _torch.cuda.profiler.start()
    elif nvtx_ranges.nvtx and not _open_nvtx_ranges:  # for `--capture-range=nvtx`, which needs no GPU
        _open_nvtx_ranges.append(nvtx_ranges.nvtx.start_range("stepscope"))


def stop() -> None:
    """End the region of interest, if one has begun."""
    if not nvtx_ranges.is_under_nsight():
        recording.end_region()
    elif torch.cuda.is_available():
        _torch.cuda.profiler.stop()
    elif _open_nvtx_ranges:
        nvtx_ranges.nvtx.end_range(_open_nvtx_ranges.pop())


@contextmanager
def profile() -> Iterator[None]:
    """A block that is one region of interest."""
    start()
    try:
        yield
    finally:
        stop()


class emit_nvtx:
    """A block whose operators are named: to Nsight by torch's NVTX ranges, or else in a run, always with shapes."""

    def __init__(self, enabled: bool = True, record_shapes: bool = False) -> None:
        self.enabled = enabled
        self.record_shapes = record_shapes
        self._entered = ExitStack()

    def __enter__(self) -> Self | None:
        if not self.enabled:
            return None
        if not nvtx_ranges.is_under_nsight():
            self._entered.enter_context(recording.block())
        elif torch.cuda.is_available():
            self._entered.enter_context(_torch.autograd.profiler.emit_nvtx(record_shapes=self.record_shapes))
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.close()
