"""Times the GPU with events that are read only once they have passed, so that nothing waits for it."""

import contextlib
from collections import defaultdict, deque
from typing import Any

from stepscope.capture.process.log import Log, now
from stepscope.capture.process.signals import allocate_lock
from stepscope.capture.torch_internals import cuda, features, graph_captures

_READ_EVERY_NS = 250_000_000
_spare_by_device: defaultdict[int, list[Any]] = defaultdict(list)  # events are never destroyed, so clocks pass them on


class DeviceClock:
    """Times the first GPU that the model is seen to use."""

    def __init__(self, log: Log) -> None:
        self.index: int | None = None
        self.is_sought, self.is_running = cuda.IS_BUILT, False
        self._log = log
        self._pending: deque[tuple[int, Any]] = deque()
        self._spare: list[Any] = []
        self._last_read: Any = None
        self._reading = allocate_lock()  # a server's threads all mark it
        self._elapsed_ns = self._next_read = 0

    def follow(self, index: int | None) -> None:
        if self.is_sought and index is not None:
            self.index, self.is_sought, self._spare = index, False, _spare_by_device[index]
            if features.GPU_TIMER.is_usable(self._log):
                self._stream, self.is_running = cuda.stream_getter(index), True

    def close(self) -> None:
        self.catch_up()
        self.is_running = False
        self._spare.extend(event for _, event in self._pending)
        if self._last_read is not None:
            self._spare.append(self._last_read)
        self._pending.clear()
        self._last_read = None

    def catch_up(self) -> None:
        self.mark(now())
        self.read(now())

    def mark(self, moment: int) -> None:
        """Note when the device reaches the point that the host reached at `moment`."""
        try:
            if self.is_running and not graph_captures.is_on_this_stream():
                event = self._spare.pop() if self._spare else cuda.new_timing_event()
                event.record(self._stream())
                self._pending.append((moment, event))
                if moment >= self._next_read:
                    self.read(moment)
        except Exception as error:
            self._fail(error)

    def read(self, moment: int) -> None:
        try:
            if self.is_running and not graph_captures.is_any_under_way() and self._reading.acquire(blocking=False):
                try:
                    with graph_captures.left_unspoiled():
                        self._read(moment)
                finally:
                    self._reading.release()
        except Exception as error:
            self._fail(error)

    def is_behind(self) -> bool:
        """Say whether the device has yet to reach the last mark. Any thread may ask."""
        with contextlib.suppress(IndexError, RuntimeError), graph_captures.left_unspoiled():
            return self.is_running and not graph_captures.is_any_under_way() and not self._pending[-1][1].query()
        return False

    def _fail(self, error: Exception) -> None:
        self.is_running = False
        if not cuda.is_device_failure(error):  # the program will meet and report that itself
            self._log.failure("GPU timer", error)

    def _read(self, moment: int) -> None:
        self._next_read = moment + _READ_EVERY_NS
        while self._pending and self._pending[0][1].query():
            marked, event = self._pending.popleft()
            if self._last_read is not None:
                # Times are summed from neighbour to neighbour, because CUDA answers in a 32-bit float.
                self._elapsed_ns += round(self._last_read.elapsed_time(event) * 1e6)
                self._spare.append(self._last_read)
            self._last_read = event
            self._log.add(("device_clock", (marked, self._elapsed_ns)))
        if self.index is not None and (memory := cuda.device_memory(self.index)):
            self._log.add(("device_memory", (moment, *memory)))
