"""Measures this process's memory, and the part that stepscope adds to it, so that readers can leave that part out.

The job stands still during each block that is measured here, so whatever changes meanwhile is ours.
"""

import contextlib
import ctypes
import mmap
import os
import re
import resource
from collections.abc import Callable, Iterator
from typing import NamedTuple

from stepscope.capture.process.forks import after_fork
from stepscope.capture.process.log import Log, now

_MAPPED, _IN_USE = 4, 7  # places in glibc's `struct mallinfo2`
_SIZES = re.compile(rb"\nVm(RSS|HWM):\s*(\d+)")
# Trimming returns the job's own free pages too, and it must fetch them again. For less, that is not worth it.
_LEAST_TRIMMED_BYTES = 8 << 20
_LEAST_TRIMMED_SHARE = 0.02


class _HeapStatistics(ctypes.Structure):
    _fields_ = (("figures", ctypes.c_size_t * 10),)


_mallinfo = getattr(ctypes.PyDLL(None), "mallinfo2", None)
if _mallinfo:
    _mallinfo.restype = _HeapStatistics
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def heap_bytes() -> int:
    """Return what malloc has handed out, or -1. Unlike resident memory, it falls as soon as a tensor is freed."""
    if not _mallinfo:
        return -1
    figures = _mallinfo().figures
    return int(figures[_MAPPED] + figures[_IN_USE])


def resident_bytes() -> int | None:
    pages = _pages()
    return int(pages[1]) * mmap.PAGESIZE if pages else None


def private_resident_bytes() -> int:
    """Return resident memory without the pages of files, which grow as a mapped dataset is read; -1 if unknown."""
    pages = _pages()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else -1


class RingMemory:
    """The flight recorder's memory. Its size is known exactly, so it is left out before a reading is logged."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.filled_bytes: Callable[[], int] = int
        self.is_copying = False
        self._peak_with_a_copy = self._peak_before_it = -1

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        """Keep a peak that the block reaches out of later readings, as a ring is copied in order to be saved."""
        _, self._peak_before_it = _resident_and_peak_bytes()
        self.is_copying = True
        try:
            yield
        finally:
            _, self._peak_with_a_copy = _kernels_sizes()
            self.is_copying = False

    def left_out_of(self, resident: int, peak: int) -> tuple[int, int]:
        filled, is_a_copys = self.filled_bytes(), self.is_copying or peak <= self._peak_with_a_copy
        return max(resident - filled, -1), self._peak_before_it if is_a_copys else max(peak - filled, -1)


ring_memory = RingMemory()
after_fork.append(ring_memory.forget)


def _resident_and_peak_bytes() -> tuple[int, int]:
    return ring_memory.left_out_of(*_kernels_sizes())


def _kernels_sizes() -> tuple[int, int]:
    """Return -1 for an unknown size. The kernel's peak misses nothing, and unlike `ru_maxrss` is not inherited."""
    kilobytes = dict(_SIZES.findall(_read("/proc/self/status")))
    resident, peak = (int(kilobytes[name]) << 10 if name in kilobytes else -1 for name in (b"RSS", b"HWM"))
    return resident, peak


def page_faults() -> int:
    """Count the page faults of all threads that needed no disk."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _pages() -> list[bytes]:
    return _read("/proc/self/statm").split()


def _read(path: str) -> bytes:
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 8192)
        finally:
            os.close(file)
    except OSError:
        return b""


class _Sizes(NamedTuple):
    resident: int
    peak: int
    heap: int
    time: int


def log_resident_memory(log: Log) -> None:
    was_copying = ring_memory.is_copying
    resident, peak = _resident_and_peak_bytes()
    moment = now()
    if resident >= 0 and not (was_copying or ring_memory.is_copying):
        log.add(("resident", (moment, resident)))
    if peak >= 0:
        log.add(("resident_peak", (moment, peak)))


@contextlib.contextmanager
def measuring_imports(log: Log) -> Iterator[None]:
    """Log the memory that the block adds as stepscope's own."""
    before, _ = _resident_and_peak_bytes()
    yield
    after, _ = _resident_and_peak_bytes()
    if 0 <= before <= after:
        log.add(("facts", {"own_memory": (now(), after - before)}))


class WindowFootprint:
    """Measures the process around a window's pauses, and logs the sizes through the window's `note`."""

    def __init__(self) -> None:
        self._preparing: tuple[_Sizes, _Sizes] | None = None

    @contextlib.contextmanager
    def preparing(self) -> Iterator[None]:
        before = _sizes()
        yield
        self._preparing = before, _sizes()  # a window that never opens is in no log

    @contextlib.contextmanager
    def opening(self, note: Callable[..., None]) -> Iterator[None]:
        ahead, before = self._preparing, _sizes()
        yield
        note(sizes_preparing=ahead, sizes_opening=(before, _sizes()))

    @contextlib.contextmanager
    def closing(self, note: Callable[..., None], may_trim: bool = True) -> Iterator[None]:
        """The block must drop every reference to torch's profiler, whose results are most of the memory."""
        before = _sizes()
        yield
        after = _sizes()
        left_free = after.resident - before.resident + before.heap - after.heap
        if is_trimmed := may_trim and left_free > max(_LEAST_TRIMMED_BYTES, _LEAST_TRIMMED_SHARE * before.resident):
            if _malloc_trim:  # unlike `mallopt`, it leaves malloc's thresholds to go on adapting
                _malloc_trim(ctypes.c_size_t(0))
            after = _sizes()
        note(sizes_closing=(before, after), trimmed=is_trimmed)


def _sizes() -> _Sizes:
    return _Sizes(*_resident_and_peak_bytes(), heap_bytes(), now())
