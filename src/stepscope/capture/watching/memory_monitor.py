"""Reads the memory in use as steps end, and notices when it keeps growing, or is given back and fetched again."""

import mmap
from collections import deque
from time import thread_time_ns

from stepscope.capture.process.footprint import heap_bytes, page_faults, private_resident_bytes
from stepscope.capture.process.log import Log, now
from stepscope.capture.torch_internals import cuda, profiler, program
from stepscope.capture.watching.device_clock import DeviceClock
from stepscope.capture.windows.step_detector import Progress
from stepscope.contract import growth

_REMEMBERED = 48
_LEAST_BYTES_PER_STEP = 2048  # a list of a number a step grows more slowly
_PERIOD_NS = 250_000_000
# A reading walks the heap's free lists, which can be long. It may take this much of the time, early on and later.
_EARLY_SHARE = 1 / 20
_LATER_SHARE = 1 / 1000
_CHEAP_NS = 500_000
# Fetching a page again takes up to about this long. Readers ask for more before they speak of a change.
_NS_PER_PAGE = 2_000
_SHARE_OF_A_STEP = 0.03
_FEWEST_PAGES = 128


def _pages_gone() -> int:
    """Count the pages that were fetched and are no longer resident. A heap that is only growing adds none."""
    return page_faults() - private_resident_bytes() // mmap.PAGESIZE


def _is_alone() -> bool:
    """Say whether there are no other ranks, which would wait while this one opened a window for what it found."""
    return program.place_among_ranks().get("world_size", 1) == 1


class MemoryMonitor:
    """Logs the memory in use as steps end, and puts what it concludes into `progress`."""

    def __init__(self, log: Log, progress: Progress, device: DeviceClock) -> None:
        self.follows_window = False
        self._log, self._progress, self._device = log, progress, device
        self._steps = 0  # fewer than the job's, if it is not told of each token
        self._next_step = self._earliest_ns = self._latest_ns = self._cost_ns = 0  # of the next reading
        self._recent: deque[tuple[int, tuple[int, ...], bool]] = deque(maxlen=_REMEMBERED)
        self._first_step_end = (0, 0)  # the thread's CPU time, and the pages gone

    def step_ended(self, moment: int) -> None:
        self._log.add(("page_faults", (moment, page_faults())))
        self._steps = steps = 1 if self._progress.steps == 1 else self._steps + 1
        if steps <= 2:
            self._look_at_pages()
        if steps == 1:
            self._next_step, self.follows_window, self._progress.growing_bytes = 0, True, 0
            self._recent.clear()
        if moment >= (self._earliest_ns if steps >= self._next_step else self._latest_ns):
            self.read()

    def window_closed(self) -> None:
        """Take a reading after a window has closed at the end of a step."""
        if self._steps == 1:
            self._look_at_pages()
        self.read()

    def read(self) -> None:
        if profiler.is_recording():  # the profiler's own buffers grow
            self.follows_window = True
            return
        moment, steps, device = now(), self._steps, self._device
        device.read(moment)  # this frees its events for reuse; making ever more would look like a leak
        on_device = None if device.index is None else cuda.device_memory(device.index)
        start = now()
        sizes = heap_bytes(), private_resident_bytes(), on_device[0] if on_device else -1
        self._log.add(("step_memory", (moment, *sizes, int(self.follows_window))))
        self._recent.append((steps, sizes, self.follows_window))
        self._cost_ns = cost = min(now() - start, 2 * self._cost_ns + 10_000)  # one slow reading is the machine's doing
        growing = max(map(self._growth_of, range(len(growth.MEASURES))))
        self._progress.growing_bytes = growing if growing and _is_alone() else 0
        self.follows_window, self._next_step = False, steps + 1 + steps // 32
        self._earliest_ns = now() + round(cost / _EARLY_SHARE) if cost > _CHEAP_NS else 0
        self._latest_ns = now() + max(_PERIOD_NS, round(cost / _LATER_SHARE))

    def _look_at_pages(self) -> None:
        """Note whether the second step fetches many pages again, which a window's holes in the heap can end."""
        if self._steps == 1:
            self._first_step_end, self._progress.gives_pages_back = (thread_time_ns(), _pages_gone()), False
        elif self._device.index is None and private_resident_bytes() >= 0 and _is_alone():
            worked_ns, gone = thread_time_ns() - self._first_step_end[0], _pages_gone() - self._first_step_end[1]
            self._progress.gives_pages_back = gone >= max(_FEWEST_PAGES, _SHARE_OF_A_STEP * worked_ns / _NS_PER_PAGE)

    def _growth_of(self, measure: int) -> float:
        least = growth.LEAST_RISE[growth.MEASURES[measure]]
        recent = self._recent
        if (
            len(recent) < growth.FEWEST_READINGS
            or recent[-1][1][measure] - recent[-growth.FEWEST_READINGS][1][measure] < least
        ):
            return 0
        found = growth.growth(growth.undisturbed((step, sizes[measure], cut) for step, sizes, cut in recent), least)
        return found.bytes_per_step if found and found.bytes_per_step >= _LEAST_BYTES_PER_STEP else 0
