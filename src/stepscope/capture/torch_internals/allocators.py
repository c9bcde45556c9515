"""Reads torch's allocators: the GPU's history and snapshot, the CPU's complaints, and the errors of both."""

import contextlib
import pickle
import re
from collections.abc import Iterator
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


@contextlib.contextmanager
def without_native_warnings() -> Iterator[None]:
    """Silence the CPU's allocator, which under the profiler complains of each block that it did not see made."""
    level = native.integer("FLAGS_caffe2_log_level")  # a build that logs through glog lacks it
    before = level.value
    level.value = max(before, _ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = before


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
