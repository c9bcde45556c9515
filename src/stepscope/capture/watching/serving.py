"""Follows a model that is called from many threads, as in a server.

One call at a time is followed as a step, with samples and windows. Those that run beside it are only timed.
"""

import time
from _thread import get_native_id
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from stepscope.capture.process.log import now
from stepscope.capture.process.patches import End
from stepscope.capture.process.signals import allocate_lock, get_ident
from stepscope.capture.sampling.recorder import Recorder
from stepscope.capture.torch_internals import batches, program
from stepscope.capture.watching.device_clock import DeviceClock
from stepscope.capture.windows.controller import WindowController
from stepscope.capture.windows.step_detector import StepBoundary, StepSource
from stepscope.contract.layout import Call

if TYPE_CHECKING:  # it is loaded only on request
    from stepscope.capture.flight.recorder import FlightRecorder

_CHANGES_OF_THREAD = 2  # one is only a loop that moves, as after a warm-up on the main thread
_MODULES_REMEMBERED = 64
_CALL_SECONDS = 1
_WINDOW_SECONDS = 10


class _Watch(Protocol):
    """The part of the watch that a server's calls are reported to."""

    recorder: Recorder
    device: DeviceClock
    windows: WindowController
    flight: "FlightRecorder | None"

    @property
    def is_between_calls(self) -> bool: ...
    @property
    def is_open_to_calls(self) -> bool: ...
    def begin(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None: ...
    def advance(self, source: StepSource | None, moment: int) -> None: ...
    def follow_this_thread(self) -> None: ...
    def undisturbed_from(self, moment: int) -> int | None: ...


class Serving:
    def __init__(self, watch: _Watch) -> None:
        self.is_on = self._is_over = False
        self._watch = watch
        self._callers: dict[int, tuple[int, int]] = {}  # by module: its last thread, and how often that has changed
        self._inside: set[int] = set()  # the threads that are in a call
        self._turn = allocate_lock()
        self._spent: Counter[int] = Counter()

    def module_called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """Begin an outermost call of a module, in a program that has not trained."""
        watch, thread = self._watch, get_ident()
        if not (self.is_on or self._has_many_callers(id(args[0]))):
            return watch.begin(Call.FORWARD, args, kwargs)
        if thread in self._inside or not watch.is_open_to_calls:
            return None
        args = (program.compiled_region_of(args[0]), *args[1:])  # a call that begins meanwhile shows only that
        self._inside.add(thread)
        key, start = id(args[0]), now()
        if not self._turn.acquire(blocking=False):
            watch.device.mark(start)
            return partial(self._ended_beside, key, start, batches.batch_size((args, kwargs)))
        # Where a request calls several modules, the steps are the calls of the slowest.
        is_a_step = self._spent[key] >= max(self._spent.values(), default=0)
        watch.follow_this_thread()
        if is_a_step:
            watch.windows.call_begins()
        if watch.flight:
            watch.flight.start()
            watch.flight.restart(watch.undisturbed_from(now()))
        return partial(self._ended, watch.begin(Call.FORWARD, args, kwargs), key, now(), is_a_step)

    def end(self) -> bool:
        """Stop for good, since the program trains, and say whether it was serving."""
        was_on, self.is_on, self._is_over = self.is_on, False, True
        return was_on

    def wait_for_calls(self) -> None:
        """Wait at exit for calls that a window delays, since a thread that is inside torch as Python ends aborts it."""
        windows, start = self._watch.windows, time.monotonic()
        while self._inside - {get_ident()}:
            patience = _WINDOW_SECONDS if windows.window or windows.is_switching else _CALL_SECONDS
            if time.monotonic() - start > patience:
                return
            time.sleep(0.005)

    def _has_many_callers(self, key: int) -> bool:
        """Say whether this is a server. Threads go by the system's ids, since Python's are reused at once."""
        thread = get_native_id()
        previous, changes = self._callers.get(key, (thread, 0))
        if self._watch.is_open_to_calls and (key in self._callers or len(self._callers) < _MODULES_REMEMBERED):
            self._callers[key] = thread, (changes := changes + (thread != previous))
        if changes >= _CHANGES_OF_THREAD and self._watch.is_between_calls and not self._is_over:
            self.is_on = True
            self._watch.recorder.log.add(("facts", {"serves": True}))
        return self.is_on

    def _ended(
        self, end: End | None, key: int, start: int, is_a_step: bool, result: object, error: BaseException | None
    ) -> None:
        watch = self._watch
        try:
            if key in self._spent or len(self._spent) < _MODULES_REMEMBERED:
                self._spent[key] += now() - start
            if end:
                end(result, error)
            if is_a_step and error is None and self.is_on:
                watch.advance((StepBoundary.CALL, 0), now())
            watch.windows.call_ends(are_more_to_come=self.is_on)
            if watch.flight:
                watch.flight.restart(None)  # the wait for the next is no stall
        finally:
            self._inside.discard(get_ident())
            self._turn.release()

    def _ended_beside(self, key: int, start: int, batch: int, _: object, error: BaseException | None) -> None:
        self._inside.discard(get_ident())
        self._watch.device.mark(end := now())
        if error is None:
            self._watch.recorder.log.add(("concurrent_calls", (start, end, key, batch)))
