"""`profile`, with the arguments and methods of both of torch's profilers, and the session that follows its schedule.

A cycle is a run of recording steps, up to one that saves. It is one window, unless a pause cuts it into several.
"""

from __future__ import annotations

import json
import os
import sys
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from torch.profiler import ProfilerAction, ProfilerActivity

from stepscope.api.recording import SavedSession
from stepscope.capture.api.session import warn
from stepscope.capture.process.log import now
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.torch_internals.program import distributed_info
from stepscope.capture.windows.schedules import Turn
from stepscope.capture.windows.settings import Trace
from stepscope.capture.windows.window import Collectors, ProfilerWindow
from stepscope.compat.torch_profiler.activities import CPU, Requested, choose, device_name, parse
from stepscope.compat.torch_profiler.events import FunctionEvent, FunctionEventAvg
from stepscope.compat.torch_profiler.execution_trace import ExecutionTraceObserver, ObserverCollector, clean_up_observer
from stepscope.compat.torch_profiler.exports import write_chrome_trace, write_memory_timeline
from stepscope.compat.torch_profiler.results import EventList, Results
from stepscope.contract.errors import ScheduleError, StepscopeError

if TYPE_CHECKING:
    from stepscope.api.reading import Profile

_OPTIONS_IN_A_TRACE = ("record_shapes", "profile_memory", "with_stack", "with_modules", "with_flops")
_NONE, _WARMUP = ProfilerAction.NONE, ProfilerAction.WARMUP
_RECORD, _RECORD_AND_SAVE = ProfilerAction.RECORD, ProfilerAction.RECORD_AND_SAVE
_OUT_OF_ORDER = {(_WARMUP, _NONE), (_RECORD, _NONE), (_RECORD, _WARMUP)}


class NoResults(StepscopeError, AssertionError):
    """What was asked for is not in the profile. torch raises an `AssertionError` then, which programs catch."""


class profile:
    """`torch.profiler.profile` and `torch.autograd.profiler.profile` in one.

    It also records a run folder, `folder`, which `load()` and every stepscope command read. Kineto is always used, and
    reading needs no time limit, so `use_kineto` and `post_processing_timeout_s` change nothing.
    """

    def __init__(
        self,
        enabled: bool = True,
        *,
        activities: Requested | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[..., object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: Any = None,
        execution_trace_observer: Any = None,
        acc_events: bool = False,
        custom_trace_id_callback: Callable[[], str] | None = None,
        post_processing_timeout_s: float | None = None,
        activity_filters: dict[ProfilerActivity, set[str]] | None = None,
        use_cpu: bool = True,
        use_cuda: bool | None = None,
        use_device: str | None = None,
        use_kineto: bool = True,
    ) -> None:
        if isinstance(enabled, Iterable):
            raise TypeError("the first argument of profile is `enabled`; pass the activities as activities=[...]")
        self.enabled = enabled
        requested, filters = parse(activities)
        self.activities = choose(requested, use_cpu, use_cuda, use_device) if enabled else requested
        self.activity_filters = filters | (activity_filters or {})
        self.use_device = device_name(self.activities)
        self.schedule = schedule or _record_every_step
        self.record_steps = schedule is not None
        self.on_trace_ready = on_trace_ready
        self.record_shapes = record_shapes
        self.profile_memory = profile_memory
        self.with_stack = with_stack
        self.with_flops = with_flops
        self.with_modules = with_modules
        self.experimental_config = experimental_config
        self.execution_trace_observer = execution_trace_observer
        if enabled and not execution_trace_observer:  # ENABLE_PYTORCH_EXECUTION_TRACE may ask for one.
            self.execution_trace_observer = ExecutionTraceObserver.build_execution_trace_obs_from_env()
        self.acc_events = acc_events
        self.custom_trace_id_callback = custom_trace_id_callback
        self._metadata: dict[str, object] = {}
        self._session = _CycleSession(self)
        self._session.action_at(0)  # This refuses a schedule that cannot be followed.

    def start(self) -> None:
        if self.enabled:
            self._session.start()

    def stop(self) -> None:
        self._session.stop()

    def step(self) -> None:
        """End a step. As in torch, a scheduled profile that is only ever stepped starts when its wait is over."""
        if self._session.is_running:
            self._session.step()
            return
        self.step_num += 1
        if self.record_steps and self.folder is None and self.current_action is not ProfilerAction.NONE:
            self.start()

    def __enter__(self) -> Self:
        """A profile that is not enabled gives None, which programs test for."""
        self.start()
        return self if self.enabled else cast(Self, None)

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
        finally:
            if self.execution_trace_observer:
                clean_up_observer(self.execution_trace_observer)

    def toggle_collection_dynamic(self, enable: bool, activities: Iterable[ProfilerActivity]) -> None:
        """Switch activities off or on, until the next call. With all of them off, the profile is paused."""
        self._session.toggle(enable, activities)

    @property
    def step_num(self) -> int:
        return self._session.step_number

    @step_num.setter
    def step_num(self, number: int) -> None:
        self._session.step_number = number

    @property
    def current_action(self) -> ProfilerAction:
        return self._session.action_at(self.step_num)

    @property
    def folder(self) -> Path | None:
        """The run folder of the latest `start()`."""
        return self._session.folder

    def load(self) -> Profile:
        """Return stepscope's own results for the run folder, which holds every cycle."""
        return self._session.load()

    def add_metadata(self, key: str, value: str) -> None:
        """Add a key to every trace that is exported from now on."""
        self._metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        try:
            self._metadata[key] = json.loads(value)
        except ValueError:
            warn(f"The metadata {key!r} is not JSON, and is kept as a string.")
            self._metadata[key] = value

    preset_metadata_json = add_metadata_json

    def set_custom_trace_id_callback(self, callback: Callable[[], str] | None) -> None:
        self.custom_trace_id_callback = callback

    def get_trace_id(self) -> str | None:
        return self._session.trace_id

    @property
    def profiler(self) -> Self | None:
        """In torch this is the older profiler, which does the work. It is None until a cycle begins."""
        return self if self._session.results else None

    def events(self) -> EventList[FunctionEvent]:
        """Return an object for each event. `key_averages()` makes none, and is much faster."""
        return self._results().events()

    @property
    def function_events(self) -> EventList[FunctionEvent]:
        return self.events()

    def key_averages(
        self, group_by_input_shape: bool = False, group_by_stack_n: int = 0, group_by_overload_name: bool = False
    ) -> EventList[FunctionEventAvg]:
        """Sum the events by name, and optionally by input shapes, the stack's innermost frames, and overload."""
        return self._results().key_averages(group_by_input_shape, group_by_stack_n, group_by_overload_name)

    def total_average(self) -> FunctionEventAvg:
        return self.key_averages().total_average()

    @property
    def self_cpu_time_total(self) -> float:
        return self.key_averages().self_cpu_time_total

    def table(self, *arguments: Any, **options: Any) -> str:
        """Lay out a row for each event, with the arguments of `EventList.table`."""
        return self.events().table(*arguments, **options)

    def export_chrome_trace(self, path: str | os.PathLike[str], use_python_export: bool = False) -> None:
        """Write the last cycle, compressed if the name ends in `.gz`. Both of torch's exporters give this format."""
        results = self._results()
        if self._session.is_recording and not results.traces_of_last_cycle:
            raise NoResults("the profile is still recording; export it after it stops, or from on_trace_ready")
        options = {name: 1 for name in _OPTIONS_IN_A_TRACE if getattr(self, name)}
        write_chrome_trace(Path(path), results.traces_of_last_cycle, options | results.metadata | self._metadata)

    def export_stacks(self, path: str | os.PathLike[str], metric: str = "self_cpu_time_total") -> None:
        """Write each stack with its microseconds, in the folded format of flame graphs."""
        if not self.with_stack:
            raise NoResults("export_stacks() requires with_stack=True")
        self.key_averages(group_by_stack_n=sys.maxsize).export_stacks(path, metric)

    def export_memory_timeline(self, path: str | os.PathLike[str], device: str | None = None) -> None:
        """Write the bytes in use over time, as `.html`, `.json`, `.json.gz` or `.raw.json.gz`."""
        if not self.profile_memory:
            raise ValueError("profile_memory=True is required for a memory timeline")
        allocations = [each.allocations for each in self._results().columns()]
        write_memory_timeline(Path(path), allocations, device or self.use_device or "cpu")

    def __str__(self) -> str:
        return self.table() if self._session.results and not self._session.is_recording else repr(self)

    def __repr__(self) -> str:
        state = "unfinished" if self._session.is_running or self.folder is None else f"in {self.folder}"
        return f"<stepscope.compat.torch_profiler.profile {state}>"

    def _results(self) -> Results:
        if self._session.results:
            return self._session.results
        if self.folder is None:
            raise NoResults(f"the profile has no results: it {'was not started' if self.enabled else 'is disabled'}")
        raise NoResults(f"the profile has no results: its schedule was still waiting at step {self.step_num}")


def _record_every_step(step: int) -> ProfilerAction:
    return ProfilerAction.RECORD


class _CycleSession(SavedSession):
    def __init__(self, owner: profile) -> None:
        super().__init__(self._turn_at)
        self.results: Results | None = None
        self.trace_id: str | None = None
        self._owner = owner
        self._decided: tuple[int, ProfilerAction] | None = None
        self._followed = _NONE
        self._has_results_of_this_cycle = False
        self._switched_off: set[ProfilerActivity] = set()
        observer = owner.execution_trace_observer
        self._other_collectors = (ObserverCollector(observer),) if observer else ()

    def action_at(self, step: int) -> ProfilerAction:
        """A schedule may keep state, so it is asked once a step."""
        if self._decided is None or self._decided[0] != step:
            action = self._owner.schedule(step)
            if action not in (_NONE, _WARMUP, _RECORD, _RECORD_AND_SAVE):
                raise ScheduleError(f"a schedule returns NONE, WARMUP, RECORD or RECORD_AND_SAVE, not {action!r}")
            self._decided = step, action
        return self._decided[1]

    @property
    def is_recording(self) -> bool:
        """Whether the schedule is in an active step, paused or not."""
        return self.is_running and self._policy.turn is not None and not self._policy.turn.is_warmup

    def stop(self) -> None:
        was_running, was_recording = self.is_running, self.is_recording
        super().stop()
        self._followed = _NONE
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
        if action is not _NONE and (before is _NONE or (before, action) in _OUT_OF_ORDER):
            self._begin_cycle()
        self._followed = action
        return None if action is _NONE else Turn(self._collectors(), action is _WARMUP, action is _RECORD_AND_SAVE)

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
            "use_device": None if device == "cuda" else device,  # The window decides on CUDA, which Nsight may hold.
            "with_modules": owner.with_modules,
            "experimental_config": owner.experimental_config,
            "activity_filters": owner.activity_filters,
        }
        trace = Trace(
            host=CPU in activities,
            device=device == "cuda",
            syncs=False,  # As in torch, only `experimental_config` asks for them.
            shapes=owner.record_shapes or owner.with_flops,
            memory=owner.profile_memory,
            stacks=owner.with_stack,
            lines=owner.with_stack or owner.with_modules,
            is_as_torchs=True,
            step_ranges=owner.record_steps,
            torch_options={name: value for name, value in options.items() if value},
        )
        return trace, *self._other_collectors

    def _window_opened(self, window: ProfilerWindow) -> None:
        self._begin_results()

    def _window_closed(self, window: ProfilerWindow) -> None:
        if window.trace and self.results:
            self.results.traces.append(window.trace)

    def _turns_ended(self) -> None:
        self._begin_results()
        self._followed = _NONE
        if self._owner.on_trace_ready:
            self._owner.on_trace_ready(self._owner)

    def _begin_results(self) -> None:
        """Start this cycle's results, once. That waits until it records, so warm-up keeps the previous ones."""
        if not self._has_results_of_this_cycle:
            self._has_results_of_this_cycle = True
            if not (self.results and self._owner.acc_events):
                self.results = self._no_results()
            self.results.begin_cycle({"trace_id": self.trace_id, "distributedInfo": distributed_info()})

    def _no_results(self) -> Results:
        owner = self._owner
        return Results(owner.use_device, owner.profile_memory, owner.with_flops)


for _entry in (profile.start, profile.stop, profile.step, profile.toggle_collection_dynamic):
    hide_from_compiler(_entry, callees_too=True)
