"""The compiled callback, as Python sees it. Times are those of the log."""

import ctypes
import mmap
import os
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_int64, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

from stepscope.capture.log import EPOCH_NS
from stepscope.store.layout import RING_ENTRY


class _Totals(ctypes.Structure):
    _fields_ = (
        *(("entries", c_uint64), ("whole_since", c_int64), ("until", c_int64)),
        *(("begun", c_uint64), ("unrecorded", c_uint64), ("names", c_uint64)),
    )


class Copy(NamedTuple):
    header: dict[str, Any]
    entries: memoryview


def _declared(function: Any, result: Any, *arguments: Any) -> Any:
    function.restype, function.argtypes = result, arguments
    return function


class Native:
    def __init__(self, path: str, ring_bytes: int) -> None:
        self._capacity = ring_bytes // RING_ENTRY.size
        # Brief calls keep the GIL, because the job might wait long to get it back.
        brief, lengthy = ctypes.PyDLL(path), ctypes.CDLL(path)
        self.stop = _declared(brief.stepscope_stop, None)
        self.begun = _declared(brief.stepscope_begun, c_uint64)  # operators, so far
        self._start = _declared(brief.stepscope_start, c_int, c_uint64)
        self._set_deadline = _declared(brief.stepscope_set_deadline, None, c_int64)
        self._name = _declared(brief.stepscope_name, c_char_p, c_uint16)
        self._wait = _declared(lengthy.stepscope_wait, c_bool, c_int64, c_int64)
        self._copy = _declared(lengthy.stepscope_copy, None, c_int64, c_void_p, c_uint64, POINTER(_Totals))

    def start(self) -> None:
        if error := self._start(self._capacity):
            raise OSError(error, os.strerror(error))

    def set_deadline(self, moment: int | None) -> None:
        self._set_deadline(0 if moment is None else moment - EPOCH_NS)

    def sleep_until_late(self, earliest: int, latest: int) -> bool:
        """Says whether it was the deadline that ended the sleep."""
        has_passed: bool = self._wait(earliest - EPOCH_NS, latest - EPOCH_NS)
        return has_passed

    def copy(self, since: int) -> Copy:
        """Of all threads together, at most as much as one ring holds."""
        # Unlike the heap, a mapping goes back to the system, and only its used part was ever there.
        memory = mmap.mmap(-1, self._capacity * RING_ENTRY.size)
        totals = _Totals()
        self._copy(max(since - EPOCH_NS, 0), ctypes.addressof(c_char.from_buffer(memory)), self._capacity, totals)
        header = {
            "shift_ns": EPOCH_NS,
            "since_ns": totals.whole_since + EPOCH_NS,
            "until_ns": totals.until + EPOCH_NS,
            **{name: getattr(totals, name) for name in ("entries", "begun", "unrecorded")},
            "names": [self._name(number).decode(errors="replace") for number in range(totals.names)],
        }
        return Copy(header, memoryview(memory)[: totals.entries * RING_ENTRY.size])
