"""Reads torch's allocators: the GPU's history and snapshot, the CPU's complaints, and the errors of both."""

import ctypes
import pickle
import re
from pathlib import Path
from typing import Any

import torch as _torch

from stepscope.capture.process.log import Log
from stepscope.capture.process.patch_table import PatchScope
from stepscope.capture.process.patches import Patches
from stepscope.capture.torch_internals import native

torch: Any = _torch  # much of what follows has no type stubs

_HISTORY_ENTRIES = 200_000
_VIEWERS_PROTOCOL = 4  # torch's viewer shows a blank page for 5
_ERRORS_ONLY = 2
_MEMORY_REPORTER = "_ZN3c1025profiledCPUMemoryReporterEv"
_REPORT_FREE = "_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv"
_REPORTER_WORDS = 15  # a mutex, a hash table and two counts, on x86-64 or ARM
_PROBES = 3
_OUT_OF_MEMORY = re.compile(
    r"DefaultCPUAllocator: |std::bad_alloc|(?:CUDA|HIP)(?: error:)? out of memory|_ALLOC_FAILED"
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def failure_message(error: BaseException) -> str:
    """Put the error on one line. TorchScript and DataLoader workers put a traceback before the allocator's words."""
    first, *rest = f"{type(error).__name__}: {error}".splitlines()
    allocators_own = [] if _OUT_OF_MEMORY.search(first) else [line for line in rest if "llocat" in line][-1:]
    return " ".join([first, *allocators_own])


class QuietAllocator:
    """Keeps the CPU's allocator from complaining, under the profiler, of blocks that it did not see made.

    It counts those, and complains of the first in each thousand. Until that count is found, only silencing all of
    torch's native warnings helps, which would also lose those that a job gets once, in its first step.
    """

    def __init__(self) -> None:
        self._level = native.integer("FLAGS_caffe2_log_level")  # a build that logs through glog lacks it
        self._count: ctypes.c_size_t | None = None
        self._programs_level: int | None = self._level.value
        self._level.value = max(self._level.value, _ERRORS_ONLY)

    def profiler_started(self) -> None:
        self._count = _count_of_unknown_blocks()
        if self._count is not None:
            self.renew()
            self.end()

    def renew(self) -> None:
        if self._count is not None:
            self._count.value = 1

    def end(self) -> None:
        if self._programs_level is not None:
            self._level.value, self._programs_level = self._programs_level, None


def _count_of_unknown_blocks() -> ctypes.c_size_t | None:
    """Find the count as the one word of the allocator's reporter that follows reports of a block that never was."""
    find, report_free = native.function(_MEMORY_REPORTER), native.function(_REPORT_FREE)
    if not (find and report_free):
        return None
    find.restype = ctypes.c_void_p
    words = (ctypes.c_size_t * _REPORTER_WORDS).from_address(reporter := find())
    before = list(words)
    for _ in range(_PROBES):
        report_free(ctypes.c_void_p(reporter), ctypes.c_void_p(reporter))
    found = [at for at, word in enumerate(words) if word == before[at] + _PROBES]
    return ctypes.c_size_t.from_buffer(words, found[0] * ctypes.sizeof(ctypes.c_size_t)) if len(found) == 1 else None


class AllocatorHistory:
    """The GPU allocator's history. One that the program has asked for, before or meanwhile, is left alone."""

    def __init__(self, log: Log) -> None:
        self._patches = Patches(lambda error: log.failure("history of the GPU's allocator", error))
        try:
            self.is_ours = not torch._C._cuda_isHistoryEnabled()
        except RuntimeError:  # only the default allocator has one
            self.is_ours = False
        if self.is_ours:
            torch.cuda.memory._record_memory_history("all", stacks="python", max_entries=_HISTORY_ENTRIES)
            self._patches.apply(PatchScope.HISTORY, {"history_set": lambda *_: self.stop()})

    def stop(self) -> None:
        self._patches.undo()
        if self.is_ours:
            self.is_ours = False
            torch.cuda.memory._record_memory_history(None)


def save_snapshot(log: Log, name: str) -> None:
    try:
        snapshot = torch.cuda.memory._snapshot()
    except RuntimeError:  # another allocator is in use, or the device has failed
        return
    settings = snapshot.get("allocator_settings", {})
    for variable in [each for each in settings if each.isupper()]:  # its value is text from the environment
        del settings[variable]
    if log.has_room_for(len(pickled := pickle.dumps(snapshot, _VIEWERS_PROTOCOL)), "A snapshot of the GPU's memory"):
        Path(log.folder, name).write_bytes(pickled)
