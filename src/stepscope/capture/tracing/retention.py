"""Limits the tensors that a window keeps alive.

A recorded shape is a weak reference. That frees an ordinary tensor's memory, but not that of one which holds others, as
sparse CSR tensors and the wrappers of vmap and grad do.
"""

from typing import Any

from stepscope.capture.process.footprint import heap_bytes, private_resident_bytes
from stepscope.capture.process.log import now
from stepscope.capture.torch_internals import cuda, profiler
from stepscope.capture.tracing.ranges import TorchRanges

_MOST_BYTES = 32 << 20
MEMORY_BYTES_PER_EVENT = 3000  # at the moment that torch stops
_MOST_TIME_HIDDEN = 0.1
_LABEL = "torch.func transform"


def live_bytes() -> int:
    on_host = heap if (heap := heap_bytes()) >= 0 else private_resident_bytes()
    return on_host + sum(memory[0] for memory in map(cuda.device_memory, cuda.devices_in_use()) if memory)


class RetentionLimiter:
    """Limits one window that records shapes.

    Once transforms have added too much to memory, each call of one becomes one range, without the operators inside.
    """

    def __init__(self, ranges: TorchRanges) -> None:
        self.hidden_ns = self.first_ns = 0
        self.is_inside = False
        self._ranges = ranges
        self._at_start, self._added, self._at_entry = live_bytes(), 0, 0
        self._hidden: tuple[int, Any] | None = None  # since when, and the range's handle

    def is_too_much(self, events: int, moment: int, bytes_before_closing: int | None = None) -> bool:
        """Say whether shapes cost too much. Only what closing frees tells kept tensors from the job's own growth."""
        kept = live_bytes() - self._at_start if bytes_before_closing is None else bytes_before_closing - live_bytes()
        hides_much = self.hidden_ns > _MOST_TIME_HIDDEN * max(moment - self.first_ns, 0)
        return hides_much or kept - events * MEMORY_BYTES_PER_EVENT > 2 * _MOST_BYTES

    def enter(self) -> None:
        self.is_inside, self.first_ns = True, self.first_ns or now()
        if self._added > _MOST_BYTES:
            self._hidden = now(), self._ranges.begin(_LABEL)
            profiler.record_operators(False)
        else:
            self._at_entry = live_bytes()

    def check(self) -> None:
        """Hide the rest of the transform that is running, if this one call has already kept too much."""
        if self.is_inside and not self._hidden and self._added + live_bytes() - self._at_entry > _MOST_BYTES:
            self._added, self._hidden = _MOST_BYTES + 1, (now(), None)
            profiler.record_operators(False)

    def leave(self, *_: object) -> None:
        if self._hidden:
            (since, handle), self._hidden = self._hidden, None
            self.hidden_ns += now() - since
            profiler.record_operators(True)
            if handle is not None:
                profiler.end_range(handle)
        elif self.is_inside:
            self._added += max(live_bytes() - self._at_entry, 0)
        self.is_inside = False
