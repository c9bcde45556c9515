"""`profile`, with the arguments and methods of both of torch's profilers."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from torch.profiler import ProfilerAction, ProfilerActivity

from stepscope.capture.api.session import warn
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.compat.torch_profiler import observers
from stepscope.compat.torch_profiler.activities import Requested, choose, device_name, parse
from stepscope.compat.torch_profiler.cycles import Cycles
from stepscope.compat.torch_profiler.event_list import EventList
from stepscope.compat.torch_profiler.events import FunctionEvent, FunctionEventAvg
from stepscope.compat.torch_profiler.exports import write_chrome_trace
from stepscope.compat.torch_profiler.results import Results
from stepscope.contract.errors import StepscopeError

if TYPE_CHECKING:
    from stepscope.api.loading import Profile

_OPTIONS_IN_A_TRACE = ("record_shapes", "profile_memory", "with_stack", "with_modules", "with_flops")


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
        self.execution_trace_observer = execution_trace_observer or (observers.from_environment() if enabled else None)
        self.acc_events = acc_events
        self.custom_trace_id_callback = custom_trace_id_callback
        self._metadata: dict[str, object] = {}
        self._cycles = Cycles(self)
        self._cycles.action_at(0)  # a schedule that cannot be followed is refused here

    def start(self) -> None:
        if self.enabled:
            self._cycles.start()

    def stop(self) -> None:
        self._cycles.stop()

    def step(self) -> None:
        """End a step. As in torch, a scheduled profile that is only ever stepped starts when its wait is over."""
        if self._cycles.is_running:
            self._cycles.step()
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
                observers.clean_up(self.execution_trace_observer)

    def toggle_collection_dynamic(self, enable: bool, activities: Iterable[ProfilerActivity]) -> None:
        """Switch activities off or on, until the next call. With all of them off, the profile is paused."""
        self._cycles.toggle(enable, activities)

    @property
    def step_num(self) -> int:
        return self._cycles.step_number

    @step_num.setter
    def step_num(self, number: int) -> None:
        self._cycles.step_number = number

    @property
    def current_action(self) -> ProfilerAction:
        return self._cycles.action_at(self.step_num)

    @property
    def folder(self) -> Path | None:
        """The run folder of the latest `start()`."""
        return self._cycles.folder

    def load(self) -> Profile:
        """stepscope's own results for the run folder, which holds every cycle."""
        return self._cycles.load()

    def add_metadata(self, key: str, value: str) -> None:
        """Every trace exported from now on has this key."""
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
        return self._cycles.trace_id

    @property
    def profiler(self) -> Self | None:
        """In torch, the older profiler that does the work. None until a cycle begins."""
        return self if self._cycles.results else None

    def events(self) -> EventList[FunctionEvent]:
        """An object for each event. `key_averages()` needs none, and is much faster."""
        return self._results().events()

    @property
    def function_events(self) -> EventList[FunctionEvent]:
        return self.events()

    def key_averages(
        self, group_by_input_shape: bool = False, group_by_stack_n: int = 0, group_by_overload_name: bool = False
    ) -> EventList[FunctionEventAvg]:
        """Totals by name, and optionally by input shapes, the innermost frames of the stack, and overload."""
        return self._results().key_averages(group_by_input_shape, group_by_stack_n, group_by_overload_name)

    def total_average(self) -> FunctionEventAvg:
        return self.key_averages().total_average()

    @property
    def self_cpu_time_total(self) -> float:
        return self.key_averages().self_cpu_time_total

    def table(self, *arguments: Any, **options: Any) -> str:
        """A row for each event. It takes the arguments of `EventList.table`."""
        return self.events().table(*arguments, **options)

    def export_chrome_trace(self, path: str | os.PathLike[str], use_python_export: bool = False) -> None:
        """Write the last cycle, compressed if the name ends in `.gz`. Both of torch's exporters give this format."""
        results = self._results()
        if self._cycles.is_recording and not results.traces_of_last_cycle:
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
        from stepscope.compat.torch_profiler.exports import write_memory_timeline

        if not self.profile_memory:
            raise ValueError("profile_memory=True is required for a memory timeline")
        allocations = [each.allocations for each in self._results().columns()]
        write_memory_timeline(Path(path), allocations, device or self.use_device or "cpu")

    def __str__(self) -> str:
        return self.table() if self._cycles.results and not self._cycles.is_recording else repr(self)

    def __repr__(self) -> str:
        state = "unfinished" if self._cycles.is_running or self.folder is None else f"in {self.folder}"
        return f"<stepscope.compat.torch_profiler.profile {state}>"

    def _results(self) -> Results:
        if self._cycles.results:
            return self._cycles.results
        if self.folder is None:
            raise NoResults(f"the profile has no results: it {'was not started' if self.enabled else 'is disabled'}")
        raise NoResults(f"the profile has no results: its schedule was still waiting at step {self.step_num}")


def _record_every_step(step: int) -> ProfilerAction:
    return ProfilerAction.RECORD


for _entry in (profile.start, profile.stop, profile.step, profile.toggle_collection_dynamic):
    hide_from_compiler(_entry, callees_too=True)
