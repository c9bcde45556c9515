"""The compiled callback, as Python sees it. Times are those of the log."""

import contextlib
import ctypes
import mmap
import os
from collections import deque
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_int64, c_uint16, c_uint64, c_void_p
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from stepscope.capture.process.log import EPOCH_NS
from stepscope.capture.sampling.gil import SwitchInterval
from stepscope.contract.layout import RING_ENTRY

_CLOCK_SOURCE = Path("/sys/devices/system/clocksource/clocksource0/current_clocksource")
# The system's clock is steered, so one rate of ticks would not do.
_READINGS = 300
_READ_EVERY_NS = 250_000_000


class _Reading(ctypes.Structure):
    _fields_ = (("ticks", c_int64), ("time", c_int64))


class _Totals(ctypes.Structure):
    _fields_ = (
        ("entries", c_uint64),
        ("whole_since", c_int64),
        ("until", c_int64),
        ("begun", c_uint64),
        ("unrecorded", c_uint64),
        ("names", c_uint64),
    )


class RingCopy(NamedTuple):
    """The entries of all rings, with the header that a reader needs to make sense of them."""

    header: dict[str, Any]
    entries: memoryview


def _declared(function: Any, result: Any, *arguments: Any) -> Any:
    function.restype, function.argtypes = result, arguments
    return function


class NativeCallback:
    def __init__(self, path: str, ring_bytes: int) -> None:
        self._capacity = ring_bytes // RING_ENTRY.size
        # Brief calls keep the GIL, because the job might wait long to get it back.
        brief, lengthy = ctypes.PyDLL(path), ctypes.CDLL(path)
        self.stop = _declared(brief.stepscope_stop, None)
        self.begun = _declared(brief.stepscope_begun, c_uint64)  # counts the operators so far
        self.filled_bytes = _declared(brief.stepscope_filled_bytes, c_uint64)
        self._start = _declared(brief.stepscope_start, c_int, c_uint64)
        self._set_deadline = _declared(brief.stepscope_set_deadline, None, c_int64)
        self._name = _declared(brief.stepscope_name, c_char_p, c_uint16)
        self._wait = _declared(lengthy.stepscope_wait, c_bool, c_int64, c_int64, POINTER(ctypes.c_ulong))
        self._copy = _declared(lengthy.stepscope_copy, None, c_int64, c_void_p, c_uint64, POINTER(_Totals))
        self._read_clocks = _declared(brief.stepscope_read_clocks, _Reading)
        with contextlib.suppress(OSError):  # the kernel uses the cycle counter only if it is steady on all cores
            _declared(brief.stepscope_count_cycles, None, c_bool)(_CLOCK_SOURCE.read_text().strip() == "tsc")
        self._first_reading = self._reading()
        self._readings: deque[tuple[int, int]] = deque(maxlen=_READINGS)

    def start(self) -> None:
        if error := self._start(self._capacity):
            raise OSError(error, os.strerror(error))

    def set_deadline(self, moment: int | None) -> None:
        self._set_deadline(0 if moment is None else moment - EPOCH_NS)

    def sleep_until_late(self, earliest: int, latest: int, interval: SwitchInterval) -> bool:
        """Sleep until `latest`, or from `earliest` on until the deadline, and say whether the deadline has passed."""
        if not self._readings or latest - self._readings[-1][1] > _READ_EVERY_NS:
            self._readings.append(self._reading())
        has_passed: bool = self._wait(earliest - EPOCH_NS, latest - EPOCH_NS, interval.variable)
        return has_passed

    def copy(self, since: int) -> RingCopy:
        """Copy the entries from `since` on. All threads together get at most as much as one ring holds."""
        # Unlike the heap, a mapping goes back to the system, and only its used part was ever there.
        memory = mmap.mmap(-1, self._capacity * RING_ENTRY.size)
        totals = _Totals()
        first_ticks = _converted(since, [pair[::-1] for pair in self._clock()])
        self._copy(first_ticks, ctypes.addressof(c_char.from_buffer(memory)), self._capacity, totals)
        clock = self._clock()
        header = {
            "clock": clock,
            "since_ns": _converted(totals.whole_since, clock),
            "until_ns": _converted(totals.until, clock),
            **{name: getattr(totals, name) for name in ("entries", "begun", "unrecorded")},
            "names": [self._name(number).decode(errors="replace") for number in range(totals.names)],
        }
        return RingCopy(header, memoryview(memory)[: totals.entries * RING_ENTRY.size])

    def _reading(self) -> tuple[int, int]:
        reading = self._read_clocks()
        return reading.ticks, reading.time + EPOCH_NS

    def _clock(self) -> list[tuple[int, int]]:
        return [self._first_reading, *self._readings.copy(), self._reading()]


def _converted(value: int, pairs: list[tuple[int, int]]) -> int:
    """Interpolate from the first unit of each pair to the second. Nothing was recorded outside the pairs."""
    for (low, low_result), (high, high_result) in pairwise(pairs):
        if value < high:
            return low_result + max(value - low, 0) * (high_result - low_result) // max(high - low, 1)
    return pairs[-1][1]
