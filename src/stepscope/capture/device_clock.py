"""Times the GPU with events that are read only once they have passed, so that nothing waits for it."""

import ctypes
from collections import deque
from typing import Any

from stepscope.capture.log import Log
from stepscope.capture.torch_internals import cuda

_READ_EVERY_NS = 250_000_000


class DeviceClock:
    def __init__(self, log: Log, device: int) -> None:
        self.device = device
        self._log = log
        self._stream = cuda.stream_getter(device)
        self._pending: deque[tuple[int, Any]] = deque()
        self._spare: list[Any] = []
        self._last_read: Any = None
        self._elapsed_ns = 0
        self._next_read = 0
        self._working = True

    def mark(self, moment: int) -> None:
        """Note when the device reaches the point that the host reached at `moment`."""
        try:
            if self._working and not cuda.is_capturing_a_graph():
                event = self._spare.pop() if self._spare else cuda.new_timing_event()
                event.record(self._stream())
                self._pending.append((moment, event))
                if moment >= self._next_read:
                    self.read(moment)
        except Exception as error:
            self._fail(error)

    def read(self, moment: int) -> None:
        try:
            if self._working and not cuda.is_capturing_a_graph():
                self._read(moment)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._working = False
        if cuda.is_device_failure(error):  # which the program will meet and report itself
            # Never freed, because torch prints a warning for each event that it destroys on a failed device.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        else:
            self._log.failure("GPU timer", error)

    def _read(self, moment: int) -> None:
        self._next_read = moment + _READ_EVERY_NS
        while self._pending and self._pending[0][1].query():
            marked, event = self._pending.popleft()
            if self._last_read is not None:
                # From neighbour to neighbour, because CUDA answers in a 32-bit float.
                self._elapsed_ns += round(self._last_read.elapsed_time(event) * 1e6)
                self._spare.append(self._last_read)
            self._last_read = event
            self._log.add(("device_clock", (marked, self._elapsed_ns)))
        if memory := cuda.device_memory(self.device):
            self._log.add(("device_memory", (moment, *memory)))
