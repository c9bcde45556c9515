"""Stand-ins for `torch.cuda.profiler` and `emit_nvtx`.

Under Nsight they drive it. Otherwise they record a run in place of Nsight's report, which holds the regions from
`start` to `stop`, or else a whole `emit_nvtx` block.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import torch

from stepscope.api.recording import SavedSession
from stepscope.capture import current
from stepscope.capture.api.session import warn
from stepscope.capture.process import nvtx_ranges
from stepscope.capture.windows.collectors import Operators
from stepscope.capture.windows.schedules import always
from stepscope.contract import layout
from stepscope.launch.folder import default_parent

__all__ = ["emit_nvtx", "profile", "start", "stop"]

_torch: Any = torch  # torch's profilers have no type stubs.
_open_nvtx_ranges: list[Any] = []


def start() -> None:
    """Begin a region of interest, unless one has begun."""
    if not nvtx_ranges.is_under_nsight():
        _begin_region()
    elif torch.cuda.is_available():
        _torch.cuda.profiler.start()
    elif nvtx_ranges.nvtx and not _open_nvtx_ranges:  # This serves `--capture-range=nvtx`, which needs no GPU.
        _open_nvtx_ranges.append(nvtx_ranges.nvtx.start_range("stepscope"))


def stop() -> None:
    """End the region of interest, if one has begun."""
    if not nvtx_ranges.is_under_nsight():
        _end_region()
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
            self._entered.enter_context(_recorded_block())
        elif torch.cuda.is_available():
            self._entered.enter_context(_torch.autograd.profiler.emit_nvtx(record_shapes=self.record_shapes))
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.close()


class _BlockSession(SavedSession):
    """Records an `emit_nvtx` block, unless a region begins in it and takes over its folder."""

    def __init__(self) -> None:
        super().__init__(always((Operators(),)))


class _RegionSession(SavedSession):
    """Records regions, and pauses between them. It ends only at exit, or when another profile starts."""

    def __init__(self, replaced: Path | None) -> None:
        super().__init__(always((Operators(),)))
        self.ended_regions = 0
        self._replaced = replaced
        self._parent = default_parent().resolve()

    @property
    def is_in_region(self) -> bool:
        return not self.gives_way

    @property
    def can_go_on(self) -> bool:
        return bool(self.folder and self.folder.is_dir()) and self._parent == default_parent().resolve()

    def begin_region(self) -> None:
        self.gives_way = False
        self.resume()

    def end_region(self) -> None:
        self.pause()
        self.flush()
        self.gives_way = True
        self.ended_regions += 1

    def _make_folder(self) -> Path:
        if self._replaced is None:
            return super()._make_folder()
        for process in (self._replaced / layout.PROCESSES).glob("*"):
            shutil.rmtree(process, ignore_errors=True)
        return self._replaced


def _begin_region() -> None:
    session = current.session
    if isinstance(session, _BlockSession):
        session.stop()
        _RegionSession(session.folder).start()
    elif regions := _regions_so_far():
        regions.begin_region()
    else:
        _RegionSession(None).start()


def _end_region() -> None:
    if isinstance(current.session, _RegionSession) and current.session.is_in_region:
        current.session.end_region()


@contextmanager
def _recorded_block() -> Iterator[None]:
    if isinstance(current.session, _BlockSession):
        yield
    elif regions := _regions_so_far():
        before = regions.ended_regions
        yield
        if not regions.is_in_region and regions.ended_regions == before:
            warn("An emit_nvtx block was not recorded: once profiler.start() has been called, only its regions are.")
    else:
        with _BlockSession():
            yield


def _regions_so_far() -> _RegionSession | None:
    session = current.session
    return session if isinstance(session, _RegionSession) and (session.is_in_region or session.can_go_on) else None
