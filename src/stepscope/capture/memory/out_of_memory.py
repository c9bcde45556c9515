"""Saves what was alive when an allocation failed. The error itself is only read."""

import json
import mmap
import sys
import traceback
from pathlib import Path
from typing import Any

from stepscope.capture.memory.census import take_census
from stepscope.capture.memory.storages import StorageTracker
from stepscope.capture.process.footprint import resident_bytes
from stepscope.capture.process.log import Log, now
from stepscope.capture.process.user_code import innermost_user_frame, is_users, site_of
from stepscope.capture.torch_internals import allocators, cuda, entry_points, features, tensors
from stepscope.capture.torch_internals.live_objects import tensors_in
from stepscope.capture.tracing.module_paths import describe_owners
from stepscope.contract import layout

_MESSAGE_LENGTH = 1000
_LONGEST_CHAIN = 16


def _reserve_address_space() -> mmap.mmap | None:
    """Reserve address space, but no RAM, to give up at a failure, so that under a limit there is room to record it."""
    try:
        return mmap.mmap(-1, 64 << 20, flags=mmap.MAP_PRIVATE, prot=0)
    except OSError:
        return None


_reserve = _reserve_address_space()


def cause_of(error: BaseException | None) -> BaseException | None:
    """Return the failed allocation behind an error, if there is one."""
    for _ in range(_LONGEST_CHAIN):
        if error is None or allocators.is_out_of_memory(error):
            return error
        error = error.__cause__  # not its context, which may be a failure that was handled long before
    return None


class OutOfMemoryRecorder:
    """Records failed allocations. If a program recovers and fails again, the last failure is kept."""

    def __init__(self) -> None:
        self._count = 0
        self._last: tuple[int, str] | None = None  # not the error, whose traceback would keep the tensors

    def note(self, error: BaseException, logs: list[Log], is_fatal: bool) -> None:
        if _reserve is not None:
            _reserve.close()
        message = allocators.failure_message(error)[:_MESSAGE_LENGTH]
        is_new = not is_fatal or self._last != (id(error), message)
        self._last, self._count = (id(error), message), self._count + is_new
        facts: dict[str, Any] = {"is_fatal": is_fatal}
        if is_new:
            facts |= {"time_ns": now(), "count": self._count, "message": message, "resident_bytes": resident_bytes()}
            facts["site"] = _site_of(error)
            facts["device"] = cuda.device_in_use()
        for log in logs:  # this comes first, since all that follows needs memory
            log.add(("out_of_memory", facts))
            log.flush()
        if is_new and features.TENSORS.is_usable(logs[0]):
            for log in logs:
                Path(log.folder, layout.LAST_STATE).unlink(missing_ok=True)
            state = json.dumps(_state_at(error), ensure_ascii=False)
            for log in logs:
                if log.has_room_for(len(state), "The census of tensors"):
                    Path(log.folder, layout.LAST_STATE).write_text(state, "utf-8", "replace")
                if cuda.is_in_use() and features.GPU_HISTORY.is_usable(log):
                    allocators.save_snapshot(log, layout.LAST_SNAPSHOT)


def _site_of(error: BaseException) -> tuple[str, int, str] | None:
    users_lines = [
        (frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame.f_code.co_filename)
    ]
    if not users_lines and (frame := innermost_user_frame(sys._getframe())):
        users_lines = [(frame, frame.f_lineno)]
    return next((site_of(frame.f_code, line) for frame, line in reversed(users_lines)), None)


def _state_at(error: BaseException) -> dict[str, Any]:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    calls = [frame.f_locals for frame in frames if frame.f_code is entry_points.MODULE_CALL_CODE]
    modules = [call["self"] for call in calls]
    storages = StorageTracker()
    with tensors.unobserved():
        for tensor in tensors_in(*(call.get(name) for call in calls[:1] for name in ("args", "kwargs"))):
            if tensors.node_of(tensor) is None:
                storages.note(tensor, layout.Category.INPUTS)
        live, _ = take_census(storages, is_last=True, ended=frames)
    devices = {each.device for each in storages.all} - {tensors.HOST}
    return storages.result(modules, live) | {
        "module": describe_owners(modules, live).get(id(modules[-1])) if modules else None,
        "devices": [(device, *memory) for device in sorted(devices) if (memory := cuda.device_memory(device))],
    }
