"""Follows a torch schedule with the core's windows.

A cycle is a run of recording steps, up to one that saves. It is one window, unless a pause cuts it into several.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch.profiler import ProfilerAction, ProfilerActivity

from stepscope.api.sessions import SavedSession
from stepscope.capture.api.session import warn
from stepscope.capture.process.log import now
from stepscope.capture.torch_internals.program import distributed_info
from stepscope.capture.windows.schedules import Turn
from stepscope.capture.windows.settings import Trace
from stepscope.capture.windows.window import Collectors, ProfilerWindow
from stepscope.compat.torch_profiler.activities import CPU, device_name
from stepscope.compat.torch_profiler.observers import Observing
from stepscope.compat.torch_profiler.results import Results
from stepscope.contract.errors import ScheduleError

if TYPE_CHECKING:
    from stepscope.compat.torch_profiler.profiling import profile

NONE, WARMUP = ProfilerAction.NONE, ProfilerAction.WARMUP
RECORD, RECORD_AND_SAVE = ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE
_OUT_OF_ORDER = {(WARMUP, NONE), (RECORD, NONE), (RECORD, WARMUP)}


class Cycles(SavedSession):
    def __init__(self, owner: profile) -> None:
        super().__init__(self._turn_at)
        self.results: Results | None = None
        self.trace_id: str | None = None
        self._owner = owner
        self._decided: tuple[int, ProfilerAction] | None = None
        self._followed = NONE
        self._has_results_of_this_cycle = False
        self._switched_off: set[ProfilerActivity] = set()
        self._observing = (Observing(owner.execution_trace_observer),) if owner.execution_trace_observer else ()

    def action_at(self, step: int) -> ProfilerAction:
        """A schedule may keep state, so it is asked once a step."""
        if self._decided is None or self._decided[0] != step:
            action = self._owner.schedule(step)
            if action not in (NONE, WARMUP, RECORD, RECORD_AND_SAVE):
                raise ScheduleError(f"a schedule returns NONE, WARMUP, RECORD or RECORD_AND_SAVE, not {action!r}")
            self._decided = step, action
        return self._decided[1]

    @property
    def is_recording(self) -> bool:
        """In an active step, paused or not."""
        return self.is_running and self._policy.turn is not None and not self._policy.turn.is_warmup

    def stop(self) -> None:
        was_running, was_recording = self.is_running, self.is_recording
        super().stop()
        self._followed = NONE
        if was_running:
            self._switched_off = set()
        if was_recording:
            self._turns_ended()

    def toggle(self, enable: bool, activities: Iterable[ProfilerActivity]) -> None:
        with self._lock:
            named = self._owner.activities & set(activities)
            if not named:
                return
            self._switched_off = self._switched_off - named if enable else self._switched_off | named
            if self._switched_off == self._owner.activities:
                self.pause()
                return
            if turn := self._policy.turn:
                self._policy.take_turn(turn._replace(collectors=self._collectors()))
            if enable:
                self.resume()
            if self._policy.turn:
                self._follow_schedule(now())

    def _turn_at(self, step: int) -> Turn | None:
        before, action = self._followed, self.action_at(step)
        if (before, action) in _OUT_OF_ORDER:
            warn(f"Incorrect schedule: {before.name} followed by {action.name}, so on_trace_ready is not called.")
        if action is not NONE and (before is NONE or (before, action) in _OUT_OF_ORDER):
            self._begin_cycle()
        self._followed = action
        return None if action is NONE else Turn(self._collectors(), action is WARMUP, action is RECORD_AND_SAVE)

    def _begin_cycle(self) -> None:
        make_id = self._owner.custom_trace_id_callback
        self.trace_id = make_id() if make_id else uuid.uuid4().hex.upper()
        self.results = self.results or self._no_results()
        self._has_results_of_this_cycle = False

    def _collectors(self) -> Collectors:
        owner = self._owner
        activities = owner.activities - self._switched_off or owner.activities
        device = device_name(activities)
        options: dict[str, Any] = {
            "use_device": None if device == "cuda" else device,  # the core decides on CUDA, which Nsight may hold
            "with_modules": owner.with_modules,
            "experimental_config": owner.experimental_config,
            "activity_filters": owner.activity_filters,
        }
        trace = Trace(
            host=CPU in activities,
            device=device == "cuda",
            syncs=False,  # as in torch, `experimental_config` asks for them
            shapes=owner.record_shapes or owner.with_flops,
            memory=owner.profile_memory,
            stacks=owner.with_stack,
            lines=owner.with_stack or owner.with_modules,
            is_as_torchs=True,
            step_ranges=owner.record_steps,
            torch_options={name: value for name, value in options.items() if value},
        )
        return trace, *self._observing

    def _window_opened(self, window: ProfilerWindow) -> None:
        self._turn_results_over()

    def _window_closed(self, window: ProfilerWindow) -> None:
        if window.trace and self.results:
            self.results.traces.append(window.trace)

    def _turns_ended(self) -> None:
        self._turn_results_over()
        self._followed = NONE
        if self._owner.on_trace_ready:
            self._owner.on_trace_ready(self._owner)

    def _turn_results_over(self) -> None:
        """The last cycle's results stay until this one records, so a loop that ends in warm-up still has them."""
        if not self._has_results_of_this_cycle:
            self._has_results_of_this_cycle = True
            if not (self.results and self._owner.acc_events):
                self.results = self._no_results()
            self.results.begin_cycle({"trace_id": self.trace_id, "distributedInfo": distributed_info()})

    def _no_results(self) -> Results:
        owner = self._owner
        return Results(owner.use_device, owner.profile_memory, owner.with_flops)
