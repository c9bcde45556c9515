"""Logs each outermost loader, forward, backward and optimizer call of the thread that steps."""

from _thread import get_ident
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from stepscope.capture import torch_internals
from stepscope.capture.device_clock import DeviceClock
from stepscope.capture.log import EPOCH_NS, now
from stepscope.capture.pacer import Pace, Pacer
from stepscope.capture.recorder import Recorder
from stepscope.capture.schedule import Limits, Schedule
from stepscope.capture.torch_internals import ANNOUNCED_MODULE_CALL_CODE, MODULE_CALL, MODULE_CALL_CODE
from stepscope.store.layout import Call, Mode

FETCH, LOADER, FORWARD, BACKWARD, OPTIMIZER, ZERO_GRAD, STEP, PAUSE = Call
_GRAD, _TRAINING = int(Mode.GRAD), int(Mode.TRAINING)
# An optimizer runs its closure, and a compiled function can hold a whole step. Anything else inside a call, such
# as a transform in a loader or recomputation in backward, is part of that call.
_SEEN_INSIDE = {OPTIMIZER: {FETCH, FORWARD, BACKWARD, ZERO_GRAD}, FORWARD: {FETCH, BACKWARD, OPTIMIZER, ZERO_GRAD}}
_ANONYMOUS = (BACKWARD, ZERO_GRAD)
_ABANDONED_NS = 5_000_000_000

Begun = tuple[Call, int, int, int, int, Any]  # call, key, start, mode, batch size, the object called


class Watch:
    """No method raises: on a failure the watch switches itself off."""

    def __init__(self, recorder: Recorder, limits: Limits) -> None:
        self.recorder = recorder
        self.pacer = Pacer()
        self.schedule = Schedule(recorder.log, limits, self._paused)
        self.working = True
        self._add = recorder.log.add
        self._thread = get_ident()
        self._open: list[Begun] = []
        self._compiled_depth = 0
        self._device_clock: DeviceClock | None = None
        self._seeking_device = torch_internals.HAS_CUDA
        self._batch_seen = False
        self._batch_first: set[int] = set()
        self._pending_pace: Pace | None = None
        self._most_telling_call = -1
        self._last_end = 0
        self._listen()

    # `begin` and `end` run with caches that the model has just emptied, so they touch as little as they can.

    def begin(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Begun | None:
        """Returns what `end` needs, or None if this call is not watched."""
        try:
            if self._open and call is OPTIMIZER and self._open[-1][0] is BACKWARD:
                self.pacer.optimizers.clear()  # they step from hooks, so backward is what ends a step
            if not self.working or (get_ident() != self._thread and not self._take_over(call)):
                return None
            if self._open and call not in _SEEN_INSIDE.get(self._open[-1][0], ()):
                return None
            if self._compiled_depth and torch_internals.is_tracing_a_graph():
                return None
            if self._seeking_device and call in (FORWARD, BACKWARD):
                self._seek_device((args, kwargs))
            if self._most_telling_call < call <= OPTIMIZER:
                self._on_first(call)
            key, mode, batch = (0, 0, -1) if call in _ANONYMOUS else self._identify(call, args, kwargs)
            start = perf_counter_ns() + EPOCH_NS
            if not (self._open or self.pacer.trains) and (pace := self.pacer.before(call, key, mode)):
                self._mark_device(start)
                start = self.schedule.step_ended(pace, start)
            if self._device_clock:
                self._device_clock.mark(start)
            self._open.append(begun := (call, key, start, mode, batch, args[0] if call is FETCH else None))
            if call < OPTIMIZER:  # an optimizer changes nothing: its closure's modules are still to be heard
                MODULE_CALL.__code__ = MODULE_CALL_CODE
            return begun
        except Exception as error:
            self._fail(error)
            return None

    def end(self, begun: Begun, result: Any, raised: bool = False) -> None:
        try:
            if not self.working:
                return
            self._last_end = end = perf_counter_ns() + EPOCH_NS
            call, key, start, mode, batch, iterator = begun
            while self._open and self._open.pop() is not begun:
                pass
            if call < OPTIMIZER:
                self._listen()
            if call is FETCH:
                call = LOADER if raised else FETCH
                batch = -1 if raised else torch_internals.fetched_batch_size(iterator, result, self._batch_first)
                self._batch_seen = batch >= 0
            elif call is FORWARD and self._seeking_device:
                self._seek_device(result)
            if self._device_clock:
                self._device_clock.mark(end)
            if not raised or call is LOADER:  # or a step that crashed would look complete
                self._add(("calls", (call, key, start, end, mode, batch)))
                if not self.schedule.is_done:
                    self._advance(self.pacer.after(call, key), end)
        except Exception as error:
            self._fail(error)

    def mark_step(self) -> None:
        if torch_internals.is_compiling() or not self.working:
            return
        try:
            if get_ident() == self._thread or self._take_over(STEP):
                if self._most_telling_call < 0:
                    self._on_first(FETCH)
                if self._seeking_device:
                    self._follow_device(torch_internals.device_in_use())
                self._last_end = moment = now()
                self._mark_device(moment)
                self._add(("calls", (STEP, 0, moment, moment, 0, -1)))
                self._advance(self.pacer.after(STEP, 0), moment)
        except Exception as error:
            self._fail(error)

    def enter_compiled(self, region: object) -> Callable[[], None]:
        """Compiled code counts as forward, and is neither traced nor announced: Dynamo would see that."""
        if not self.working or (get_ident() != self._thread and not self._take_over(FORWARD)):
            return lambda: None
        begun = None
        with self.recorder.log.guarding("watch"):
            # Inside an optimizer it is a closure's forward only with gradients on; otherwise it is the update.
            if not self._open or (self._open[-1][0] is OPTIMIZER and torch_internals.is_grad_enabled()):
                begun = self.begin(FORWARD, (region, torch_internals.compiled_call_arguments()), {})
            if not self._compiled_depth:
                self.schedule.end_opening()  # compiling floods the profiler with operators that never ran
        self._compiled_depth += 1
        self._listen()
        if self.schedule.window:
            self.schedule.window.tracer.pause()

        def leave() -> None:
            self._compiled_depth -= 1
            self._listen()
            if self.schedule.window and not self._compiled_depth:
                self.schedule.window.tracer.resume()
            if begun:
                self.end(begun, None)

        return leave

    def switch(self, on: bool) -> None:
        self.working = on
        self._listen()

    def finish(self, may_wait: bool) -> None:
        """The process is exiting."""
        if not self.working or not self.recorder.started:
            return
        self.switch(False)
        with self.recorder.log.guarding("watch"):
            if torch_internals.device_comes_to_rest(self.schedule.device, 10 if may_wait else 0):
                self.schedule.close(now(), "exit")
                if self._device_clock:
                    self._device_clock.mark(now())
                    self._device_clock.read(now())
            self._add(("facts", torch_internals.facts(self.schedule.device)))

    def _identify(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int, int]:
        if call is FORWARD:
            mode = _GRAD if torch_internals.is_grad_enabled() else 0
            mode |= _TRAINING if getattr(args[0], "training", mode) else 0
            seen, self._batch_seen = self._batch_seen, False
            return id(args[0]), mode, -1 if seen else torch_internals.batch_size((args, kwargs))
        if call is OPTIMIZER:
            return id(torch_internals.optimizer_among(args, kwargs)), 0, -1
        return id(torch_internals.dataset_of(args[0])), 0, -1

    def _on_first(self, call: Call) -> None:
        self._most_telling_call = call
        self.recorder.start()
        self.recorder.sampler.fresh_since = now()
        facts = torch_internals.facts(self.schedule.device)
        self._add(("facts", facts | {"trains": True} if call >= BACKWARD else facts))
        if call is FORWARD and not (self._open or self.recorder.sampler.others_run_user_code):
            self.schedule.open_at_start()

    def _advance(self, pace: Pace | None, moment: int) -> None:
        """Windows open and close only outside every call, where none of torch's own ranges is open."""
        if pace and (self._pending_pace is None or pace > self._pending_pace):
            self._pending_pace = pace
        if self._open:
            return
        if self.schedule.window and self.recorder.sampler.others_run_user_code:
            self.schedule.report_other_threads()
        pace, self._pending_pace = self._pending_pace, None
        if pace:
            self.schedule.step_ended(pace, moment)
        elif self.schedule.window:
            self.schedule.check_limits()

    def _listen(self) -> None:
        announced = self.working and (not self._open or (self._open[-1][0] == OPTIMIZER and not self._compiled_depth))
        MODULE_CALL.__code__ = ANNOUNCED_MODULE_CALL_CODE if announced else MODULE_CALL_CODE

    def _take_over(self, call: Call) -> bool:
        """Another thread becomes the stepping thread if it does more than that one has, or that one has quit."""
        if self._open or call in (FETCH, LOADER, ZERO_GRAD):
            return False
        does_more = self._most_telling_call < min(call, BACKWARD) or not self.recorder.sampler.thread_is_alive()
        if not does_more and now() - self._last_end < _ABANDONED_NS:
            return False
        self._thread = self.recorder.sampler.thread = get_ident()
        self._most_telling_call = -1
        return True

    def _seek_device(self, tensors: object) -> None:
        if torch_internals.cuda_is_in_use():
            self._follow_device(torch_internals.device_of(tensors))

    def _follow_device(self, device: int | None) -> None:
        if device is not None:
            self.schedule.device, self._seeking_device = device, False
            self._device_clock = DeviceClock(self.recorder.log, device)

    def _mark_device(self, moment: int) -> None:
        if self._device_clock:
            self._device_clock.mark(moment)

    def _paused(self, start: int) -> int:
        end = now()
        self._mark_device(end)
        self._add(("calls", (PAUSE, 0, start, end, 0, -1)))
        return end

    def _fail(self, error: Exception) -> None:
        if isinstance(error, RecursionError):  # the program is about to meet its own
            return
        self.schedule.close(now(), "exit")
        self.switch(False)
        self.recorder.log.failure("watch", error)
