"""Logs each outermost loader, forward, backward and optimizer call of the thread that steps."""

import sys
from _tracemalloc import is_tracing
from collections.abc import Callable
from functools import partial
from time import perf_counter_ns
from types import MethodType
from typing import TYPE_CHECKING, Any, Protocol

from stepscope.capture.memory import out_of_memory
from stepscope.capture.memory.ownership import OwnershipTracker
from stepscope.capture.process.log import EPOCH_NS, Log, now
from stepscope.capture.process.patches import End
from stepscope.capture.process.signals import PendingCall, get_ident, is_main_thread, shielded
from stepscope.capture.process.user_code import crash_of
from stepscope.capture.sampling.recorder import Recorder
from stepscope.capture.torch_internals import allocators, batches, cuda, entry_points, features, graph_captures, program
from stepscope.capture.torch_internals.entry_points import ANNOUNCED_MODULE_CALL_CODE, MODULE_CALL, MODULE_CALL_CODE
from stepscope.capture.tracing.tracer import Tracer
from stepscope.capture.watching.annotation_log import AnnotationLog
from stepscope.capture.watching.compiled_calls import CompiledCalls
from stepscope.capture.watching.device_clock import DeviceClock
from stepscope.capture.watching.generation import Generation
from stepscope.capture.watching.heartbeat import Heartbeat
from stepscope.capture.watching.memory_monitor import MemoryMonitor
from stepscope.capture.watching.serving import Serving
from stepscope.capture.windows import gpu_tracing
from stepscope.capture.windows.controller import SWITCHED_OFF, YIELDED, WindowController
from stepscope.capture.windows.step_detector import Progress, StepBoundary, StepDetector, StepSource
from stepscope.capture.windows.window import ProfilerWindow, is_mid_flight
from stepscope.contract.criteria import StallRule
from stepscope.contract.layout import JOURNAL_WORD, Call, Marker, Mode, WindowLimits

if TYPE_CHECKING:  # it is loaded only on request
    from stepscope.capture.flight.recorder import FlightRecorder

FETCH, LOADER, FORWARD, BACKWARD, OPTIMIZER, ZERO_GRAD, STEP, PAUSE = Call
_GRAD, _TRAINING = int(Mode.GRAD), int(Mode.TRAINING)
# An optimizer runs its closure, and a compiled function can hold a whole step. Anything else inside a call, such
# as a transform in a loader or recomputation in backward, is part of that call.
_SEEN_INSIDE = {OPTIMIZER: {FETCH, FORWARD, BACKWARD, ZERO_GRAD}, FORWARD: {FETCH, BACKWARD, OPTIMIZER, ZERO_GRAD}}
_ANONYMOUS = (BACKWARD, ZERO_GRAD)
_ABANDONED_NS = 5_000_000_000
_STEPS = JOURNAL_WORD.steps

Begun = tuple[Call, int, int, int, int, Any]  # call, key, start, mode, batch size, the object called


class Observer(Protocol):
    """Hears of each watched call and each step's end. Only the trials of `stepscope tune` have one."""

    def call_begins(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...

    def call_ended(self, call: Call, result: object) -> None: ...

    def step_ended(self, source: StepSource, held_up_ns: int) -> None: ...

    def finish(self) -> None: ...


class Watch:
    """Logs the job's calls, and tells windows, clocks and the flight recorder of its steps.

    No method raises: on a failure the watch switches itself off.
    """

    def __init__(self, recorder: Recorder, manifest: dict[str, Any] | None) -> None:
        """`manifest` is the job's. Without one, only a profile opens windows."""
        self.recorder = recorder
        self.detector, self.progress = StepDetector(), Progress()
        self.annotations = AnnotationLog(recorder.log, lambda: self.windows.window)
        self.device = DeviceClock(recorder.log)
        limits = WindowLimits(**manifest["window"]) if manifest else None
        self.windows = WindowController(recorder.log, self, self.progress, limits, recorder.run)
        self.serving, self.compiled = Serving(self), CompiledCalls(self)
        self.flight: FlightRecorder | None = None
        self.observer: Observer | None = None
        self.working = True
        self.paused = False
        self._memory = MemoryMonitor(recorder.log, self.progress, self.device)
        self._generation = Generation(recorder.log)
        self._heartbeat = Heartbeat(recorder, self.progress, self.detector, self.device)
        self._out_of_memory = out_of_memory.OutOfMemoryRecorder()
        self._add, self._add_call = recorder.log.add, recorder.log.add_call
        self._thread, self._is_on_main_thread = get_ident(), is_main_thread()
        self._open: list[Begun] = []
        self._compiled = self.compiled.open
        self._learner: int | None = None  # the thread that last began to train
        self._batch_seen = False
        self._batch_first: set[int] = set()
        self._pending_source: StepSource | None = None
        self._highest_call = -1  # the greatest `Call` that this thread has made, which shows whether it trains
        self._has_crashed = False
        self._last_end = 0
        self._follows_modules = features.COMPILER.is_usable(recorder.log)
        self._giving_up_cupti = PendingCall(self._give_up_idle_cupti)
        recorder.sampler.after_sample = self.windows.look_from_sampler
        recorder.sampler.before_flush.append(self._look_for_idle_cupti)
        if self.windows.triggers:
            recorder.sampler.before_flush.append(self.windows.triggers.look)
        recorder.sampler.before_flush.append(self._beat)
        if manifest and (options := manifest.get("flight_recorder")):
            from stepscope.capture.flight import recorder as flight

            rule = StallRule(**manifest["stall"])
            self.flight = flight.FlightRecorder(recorder, flight.FlightOptions(**options), rule)
        self.listen()

    is_being_compiled = staticmethod(program.is_compiling)

    def inherit(self, parent: "Watch") -> None:
        """Take over from the parent's watch in a forked child, which has any profiler that the program was running."""
        if parent.windows.why_off == YIELDED:
            self.windows.why_off = YIELDED
            if self.flight:
                self.flight.obstacle = "this process was forked while a profiler ran; start it by `spawn`"

    def prepare(self, runs_a_model: bool) -> None:
        """Get ready in the job's main process, once torch has been imported."""
        if self.flight:
            start = now()
            self.flight.prepare()
            self.held_up_since(start)
        if runs_a_model:
            self.windows.open_at_start(is_importing=True)
            if cuda.IS_BUILT and not cuda.is_in_use():
                cuda.on_first_use(self._on_first_use_of_cuda)

    # `begin` and `_end` run with caches that the model has just emptied, so they touch as little as they can.

    def begin(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> End | None:
        """Note that a call begins. If it is watched, return what to call as it ends."""
        try:
            if self._compiled:
                self.compiled.leave_interrupted()
            if self._open and call is OPTIMIZER and self._open[-1][0] is BACKWARD:
                self.detector.optimizers.clear()  # they step from hooks, so backward is what ends a step
            if self.paused or not self.working or (get_ident() != self._thread and not self._take_over(call)):
                return None
            if self._open and call not in _SEEN_INSIDE.get(self._open[-1][0], ()):
                return None
            if self._compiled and program.is_tracing_a_graph():
                return None
            if self.device.is_sought and call in (FORWARD, BACKWARD):
                self.device.follow(batches.device_of((args, kwargs)))
            if self._highest_call < call <= OPTIMIZER:
                self._on_first_call(call)
            key, mode, batch = (0, 0, -1) if call in _ANONYMOUS else self._identify(call, args, kwargs)
            start = perf_counter_ns() + EPOCH_NS
            if not (self._open or self.detector.is_settled) and (
                source := self.detector.before(call, key, mode, batch, start)
            ):
                self.device.mark(start)
                start = self._step_ended(source, start)
            if self.observer:
                self.observer.call_begins(call, args, kwargs)
            if window := self.windows.window:
                window.reinstall_tracer()
                window.tell_ownership(OwnershipTracker.call_begins, call, args, kwargs)
                if call is BACKWARD:
                    window.backward_begins(args, kwargs, self.detector.optimizers.living())
            if self.device.is_running:
                self.device.mark(start)
            self._open.append(begun := (call, key, start, mode, batch, args[0] if call is FETCH else None))
            if call < OPTIMIZER and not self.serving.is_on:  # a closure's or other threads' modules must be heard
                MODULE_CALL.__code__ = MODULE_CALL_CODE
            return MethodType(self._end, begun)  # this is quicker to make and call than a partial
        except Exception as error:
            self._fail(error)
            return None

    def _end(self, begun: Begun, result: Any, raised: BaseException | None) -> None:
        try:
            if not self.working:
                return
            self._last_end = end = perf_counter_ns() + EPOCH_NS
            call, key, start, mode, batch, iterator = begun
            if self._open and (self._open[-1] is begun or id(begun) in map(id, self._open)):
                while self._open.pop() is not begun:
                    pass
            elif call is FORWARD:  # another thread has taken over meanwhile
                return
            if call < OPTIMIZER:
                self.listen()
            if call is FETCH:
                call = FETCH if raised is None else LOADER
                batch = -1 if call is LOADER else batches.fetched_batch_size(iterator, result, self._batch_first)
                self._batch_seen = batch >= 0
            elif call is FORWARD:
                if self.device.is_sought:
                    self.device.follow(batches.device_of(result))
                if mode & _GRAD and not (mode & _TRAINING and self.detector.trains) and batches.has_graph(result):
                    self._add(("graphs", (start, end)))
                elif self.flight and self.detector.trains and not mode & _GRAD:
                    self.flight.evaluated(end)
            elif call is BACKWARD and self.flight:
                self.flight.is_mid_step = True
            if self.device.is_running:
                self.device.mark(end)
            if self.observer:
                self.observer.call_ended(call, result)
            if raised is None and (window := self.windows.window):
                window.tell_ownership(OwnershipTracker.call_ended, call, result)
            elif raised is not None and not self._open and allocators.is_out_of_memory(raised):
                self.note_error(raised, is_fatal=False)
            if raised is None or call is LOADER:  # a step that crashed must not look complete
                self._add_call((call, key, start, end, mode, batch))
                source = self.detector.after(call, key) if call is BACKWARD or call is OPTIMIZER else None
                if source or self.windows.window or self._pending_source:
                    self.advance(source, end)
        except Exception as error:
            self._fail(error)

    @shielded
    def mark_step(self, marker: Marker, moment: int) -> None:
        if not self.working:
            return
        try:
            if get_ident() == self._thread or self._take_over(STEP):
                if self._highest_call < 0:
                    self._on_first_call(FETCH)
                if self.device.is_sought:  # a program that marks its steps may call no module
                    self.device.follow(cuda.device_in_use())
                self._last_end = moment
                self.device.mark(moment)
                self._add_call((STEP, marker, moment, moment, 0, -1))
                if marker is Marker.PROGRAM and not self.paused:
                    self.advance((StepBoundary.MARKED, 0), moment)
        except Exception as error:
            self._fail(error)

    @property
    def is_between_calls(self) -> bool:
        return not (self._open or self._compiled)

    @property
    def is_open_to_calls(self) -> bool:
        generates = self._generation.depth or get_ident() in self._generation.passed_over
        return self.working and not (self.paused or generates)

    @property
    def follows_this_thread(self) -> bool:
        return self.working and (self.serving.is_on or get_ident() == self._thread)

    def begin_generation(self, inputs: object, texts_per_prompt: int) -> Callable[..., None] | None:
        """Note that `generate()` begins, and return what to call as it ends, if anything."""
        with self.recorder.log.guarding("record of generation"):
            if self.paused or not self.working:
                return None
            if get_ident() != self._thread and not self._take_over(FORWARD):
                return self._generation.pass_over(get_ident())
            if self._open:
                return None
            if not self._generation.depth:
                self.windows.end_opening()  # that window would slow the first token
                if self.flight:
                    self.flight.restart(None)  # a long prompt is no stall
                self.device.follow(batches.device_of(inputs))
                self.device.mark(moment := now())
                self._generation.begin(inputs, texts_per_prompt, moment)
            self._generation.depth += 1
            return self._generation.end
        return None

    def mark_token(self, text_so_far: object) -> None:
        generation = self._generation
        if generation.depth != 1 or not (generation.has_run_model and self.working) or get_ident() != self._thread:
            return
        try:
            self.device.mark(moment := now())
            generation.add_token(text_so_far, moment)
            self.advance((StepBoundary.TOKEN, 0), moment)
        except Exception as error:
            self._fail(error)

    @shielded
    def pause(self) -> None:
        if not self.paused:
            self.annotations.paused_since = self.note_pause_boundary(self.recorder.log)
            self.paused = self.recorder.sampler.paused = True
            self.listen()
            self.windows.hold("pause")
            if self.flight:
                self.flight.restart(None)

    @shielded
    def resume(self) -> None:
        if self.paused:
            self.annotations.paused_since = None
            self.paused = self.recorder.sampler.paused = False
            self.listen()
            self.note_pause_boundary(self.recorder.log)
            self.windows.release("pause")

    @shielded
    def note_pause_boundary(self, log: Log) -> int:
        moment = now()
        self.device.mark(moment)
        log.add(("pauses", (moment,)))
        return moment

    @shielded
    def held_up_since(self, start: int) -> int:
        """Log that stepscope has kept the job waiting, and return the time."""
        end = now()
        self.device.mark(end)
        self._add_call((PAUSE, 0, start, end, 0, -1))
        if self.flight:
            self.flight.held_up_until(end, self.undisturbed_from(end))
        return end

    def window_opened(self, window: ProfilerWindow) -> None:
        self._memory.follows_window = True
        self.annotations.continue_in(window)

    @shielded
    def note_error(self, error: BaseException | None, is_fatal: bool) -> None:
        """Save the state of memory, if the error comes from a failed allocation."""
        log = self.recorder.log
        with log.guarding("record of the failed allocation"):
            if cause := out_of_memory.cause_of(error):
                self.recorder.start()
                start, logs = now(), [log, log.follower] if log.follower else [log]
                if window := self.windows.window:
                    window.ran_out_of_memory = True
                note = partial(self._out_of_memory.note, cause, logs, is_fatal)
                if tracer := self.tracer():
                    tracer.run_untraced(note)
                else:
                    note()
                self.held_up_since(start)

    def note_crash(self, error: BaseException | None) -> None:
        """Record the error that ends the program, if one does."""
        self.note_error(error, is_fatal=True)
        if error is not None:
            self._has_crashed = True
            with self.recorder.log.guarding("record of the error"):
                self._add(("facts", {"crash": crash_of(error)}))

    def begin_compiled(self, args: tuple[Any, ...]) -> End | None:
        if not self.detector.trains and (self.serving.is_on or not self._open):
            return self.serving.module_called(args, {})
        # Inside an optimizer it is a closure's forward only with gradients on; otherwise it is the update.
        is_forward = not self._open or (self._open[-1][0] is OPTIMIZER and program.is_grad_enabled())
        return self.begin(FORWARD, args, {}) if is_forward else None

    def stop_following_modules(self) -> None:
        self._follows_modules = False
        self.listen()
        if tracer := self.tracer():
            tracer.switch_off()

    def switch(self, on: bool) -> None:
        self.working = on
        self.listen()

    def finish(self, is_exiting: bool) -> None:
        if self.flight:
            self.flight.finish(self._has_crashed)
        if not self.working or not self.recorder.started:
            return
        self.switch(False)
        with self.recorder.log.guarding("watch"):
            self.serving.wait_for_calls()
            if self.device.is_running and not self.windows.window:
                with graph_captures.held_off():
                    cuda.comes_to_rest()
            self.windows.finish()
            self.device.close()
            self._add(("facts", program.facts(self.device.index)))
            self.annotations.end_all()
            self._beat()
            if not is_exiting:
                gpu_tracing.detach(self.recorder.log, is_last_chance=True)

    @shielded
    def _on_first_use_of_cuda(self) -> None:
        with self.recorder.log.guarding("watch"):
            if self.working and get_ident() == self._thread and self.is_between_calls:
                self.windows.open_at_start()

    def _beat(self) -> None:
        self._heartbeat.beat(self.working and not self.paused, has_made_calls=self._highest_call >= 0)

    def _look_for_idle_cupti(self) -> None:
        """Ask the main thread to detach an idle CUPTI, since doing so on the sampler's could deadlock the job."""
        if self._has_idle_cupti() and self._is_on_main_thread:
            self._giving_up_cupti.post()

    @shielded
    def _give_up_idle_cupti(self) -> None:
        with self.recorder.log.guarding("watch"):
            if self._has_idle_cupti() and not is_mid_flight():
                self.windows.give_up_idle_cupti()

    def _has_idle_cupti(self) -> bool:
        return (
            self.working and self.is_between_calls and not graph_captures.is_held_off() and self.windows.has_idle_cupti
        )

    def _identify(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[int, int, int]:
        """Return a call's key, mode and batch size."""
        if call is FORWARD:
            mode = _GRAD if program.is_grad_enabled() else 0
            mode |= _TRAINING if getattr(args[0], "training", mode) else 0
            if not (mode & _GRAD and self.detector.trains):
                self._generation.model_called(args, kwargs)
            seen, self._batch_seen = self._batch_seen, False
            # A compiled module has one key, whether its call is heard through the module or through Dynamo.
            return id(program.compiled_region_of(args[0])), mode, batches.given_batch_size(args, kwargs, seen)
        if call is OPTIMIZER:
            return id(entry_points.optimizer_among(args, kwargs)), 0, -1
        return id(batches.dataset_of(args[0])), 0, -1

    def _on_first_call(self, call: Call) -> None:
        """Act on the first call of a kind that says more about the program than any before it."""
        self._highest_call = call
        if call >= BACKWARD:  # any other threads were only acting for it
            self._learner = get_ident()
            if self.serving.end():
                self.windows.release("call")
        self.recorder.start()
        if self.flight:
            self.flight.start()
        self.recorder.sampler.fresh_since = now()
        facts = program.facts(self.device.index)
        self._add(("facts", facts | {"trains": True} if call >= BACKWARD else facts))
        self.recorder.log.sharers = facts.get("world_size", 1)
        self._heartbeat.place = facts.get("rank", -1), facts.get("world_size", 1)
        self._beat()  # The sampler may not get the GIL again before the job hangs.
        self.recorder.log.flush()
        if call is FORWARD and not (self._open or self._generation.depth or self.recorder.sampler.others_run_user_code):
            self.windows.open_at_start()

    def advance(self, source: StepSource | None, moment: int) -> None:
        """End a step once no call is open. Windows switch only then, when none of torch's own ranges is open."""
        if source and (self._pending_source is None or source > self._pending_source):
            self._pending_source = source
        if self._open:
            return
        if self.windows.window and self.recorder.sampler.others_run_user_code and not self.serving.is_on:
            self.windows.window.note(other_threads=True)
        source, self._pending_source = self._pending_source, None
        if source:
            self._step_ended(source, moment)
        elif self.windows.window and not self.windows.profile:
            self.windows.check()

    def _step_ended(self, source: StepSource, moment: int) -> int:
        """Act on a step's end, and return the time, which is later than `moment` if the job was kept waiting."""
        windows, progress, was_open = self.windows, self.progress, self.windows.window
        if not progress.count(source, moment):
            windows.check()
            if self.observer:
                self.observer.step_ended(source, 0)
            return moment
        if (journal := self.recorder.log.journal) is not None:
            journal[_STEPS] = progress.steps
        if self.flight:
            self.flight.step_ended(progress.steps == 1, moment, self.undisturbed_from(moment))
        # A decoder's cache grows, and is no leak.
        if progress.steps == 1 or not (self._generation.depth and self._generation.is_decoding):
            self._memory.step_ended(moment)
        if progress.steps.bit_count() == 1:  # ever more rarely, as these seldom change
            self._look_at_settings()
        resumed = windows.step_ended(moment)
        if was_open and not windows.window:
            self._memory.window_closed()
            if self.flight and program.place_among_ranks():
                self.flight.restart(None)  # the next step waits for ranks that take longer to save theirs
        if self.observer:
            self.observer.step_ended(source, resumed - moment)
        return resumed

    def _look_at_settings(self) -> None:
        if is_tracing():
            self.recorder.note_setting("tracemalloc")
        if sys.getprofile() is not None or sys.gettrace() is not None:  # the patched `gettrace` hides ours
            self.recorder.note_setting("tracer")

    def undisturbed_from(self, moment: int) -> int | None:
        return None if self.windows.window or self.paused else moment

    def listen(self) -> None:
        """Have modules announce their calls exactly while the next one would be an outermost call."""
        is_outermost = not self._open or self._open[-1][0] is OPTIMIZER or self.serving.is_on
        announced = self.working and self._follows_modules and is_outermost and not (self.paused or self._compiled)
        MODULE_CALL.__code__ = ANNOUNCED_MODULE_CALL_CODE if announced else MODULE_CALL_CODE

    def _take_over(self, call: Call) -> bool:
        """Try to make this the stepping thread. It must do more than the present one, or that one must have quit."""
        # Threads that act for a learner may never all be between calls.
        learns = call is BACKWARD and self._learner in (None, get_ident())
        if (
            (self._open and not learns)
            or call in (FETCH, LOADER, ZERO_GRAD)
            or get_ident() in self._generation.passed_over
        ):
            return False
        if self._generation.depth and call is FORWARD:
            return False
        does_more = learns or self._highest_call < min(call, BACKWARD) or not self.recorder.sampler.thread_is_alive()
        if not does_more and now() - self._last_end < _ABANDONED_NS:
            return False
        self.follow_this_thread()
        self._highest_call, self._open = -1, []
        return True

    def follow_this_thread(self) -> None:
        self._thread, self._is_on_main_thread = get_ident(), is_main_thread()
        self.recorder.sampler.follow_this_thread()

    def tracer(self) -> Tracer | None:
        window = self.windows.window
        return window.tracer if window and window.thread == get_ident() else None

    def _fail(self, error: Exception) -> None:
        if isinstance(error, RecursionError):  # the program is about to meet its own
            return
        self.windows.why_off = SWITCHED_OFF
        self.windows.check()
        self.switch(False)
        if self.flight:
            self.flight.finish(has_crashed=False)
        self.recorder.log.failure("watch", error)
