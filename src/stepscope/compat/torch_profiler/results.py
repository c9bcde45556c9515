"""The traces of a profile's last cycle, or of all its cycles, each read when it is first needed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from stepscope.compat.torch_profiler.event_list import EventList, Row
from stepscope.compat.torch_profiler.events import FunctionEvent, FunctionEventAvg

if TYPE_CHECKING:
    from stepscope.compat.torch_profiler.trace_reader import EventColumns


class Results:
    def __init__(self, use_device: str | None, profile_memory: bool, with_flops: bool) -> None:
        self.traces: list[Path] = []
        self.metadata: dict[str, object] = {}
        self._use_device, self._profile_memory, self._with_flops = use_device, profile_memory, with_flops
        self._first_of_last_cycle = 0
        self._read: list[EventColumns] = []
        self._events: tuple[int, EventList[FunctionEvent]] | None = None

    def begin_cycle(self, metadata: Mapping[str, object]) -> None:
        self.metadata = {key: value for key, value in metadata.items() if value}
        self._first_of_last_cycle = len(self.traces)

    @property
    def traces_of_last_cycle(self) -> list[Path]:
        return self.traces[self._first_of_last_cycle :]

    def columns(self) -> list[EventColumns]:
        from stepscope.compat.torch_profiler.trace_reader import read_events

        for trace in self.traces[len(self._read) :]:
            origin_ns = next((each.origin_ns for each in self._read if len(each.order)), None)
            self._read.append(read_events(trace, self._use_device, self._with_flops, origin_ns))
        return self._read

    def events(self) -> EventList[FunctionEvent]:
        if self._events is None or self._events[0] != len(self.traces):
            events = (each.event(row) for each in self.columns() for row in each.order.tolist())
            self._events = len(self.traces), self._listed(events)
        return self._events[1]

    def key_averages(self, by_shapes: bool, stack_depth: int, by_overload: bool) -> EventList[FunctionEventAvg]:
        from stepscope.compat.torch_profiler.summing import sum_alike

        sums = (row for each in self.columns() for row in sum_alike(each, by_shapes, stack_depth > 0))
        return self._listed(sums).key_averages(by_shapes, stack_depth, by_overload)

    def _listed(self, rows: Iterable[Row]) -> EventList[Row]:
        return EventList(rows, profile_memory=self._profile_memory, with_flops=self._with_flops)
