"""A profile's events and their sums, as the lists that torch returns."""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
from torch.profiler import DeviceType

from stepscope.compat.torch_profiler.events import SIZES, TIMES, FunctionEvent, FunctionEventAvg, FunctionEventColumns
from stepscope.compat.torch_profiler.table import TableStyle, format_table
from stepscope.store.arrays import sum_by

_STACK_METRICS = [f"self_{place}_time_total" for place in ("cpu", "device", "cuda", "xpu", "privateuse1")]
_SEPARATES_FRAMES = re.compile(r"[\s;]")


Row = TypeVar("Row", bound=FunctionEvent | FunctionEventAvg)


class Results:
    """The traces of a profile's last cycle, or of all its cycles. Each is read when it is first needed."""

    def __init__(self, use_device: str | None, profile_memory: bool, with_flops: bool) -> None:
        self.traces: list[Path] = []
        self.metadata: dict[str, object] = {}
        self._use_device, self._profile_memory, self._with_flops = use_device, profile_memory, with_flops
        self._first_of_last_cycle = 0
        self._read: list[FunctionEventColumns] = []
        self._events: tuple[int, EventList[FunctionEvent]] | None = None

    def begin_cycle(self, metadata: Mapping[str, object]) -> None:
        self.metadata = {key: value for key, value in metadata.items() if value}
        self._first_of_last_cycle = len(self.traces)

    @property
    def traces_of_last_cycle(self) -> list[Path]:
        return self.traces[self._first_of_last_cycle :]

    def columns(self) -> list[FunctionEventColumns]:
        # The import is late so that a job which only records never loads the derivation.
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
        sums = (row for each in self.columns() for row in _sum_alike(each, by_shapes, stack_depth > 0))
        return self._listed(sums).key_averages(by_shapes, stack_depth, by_overload)

    def _listed(self, rows: Iterable[Row]) -> EventList[Row]:
        return EventList(rows, profile_memory=self._profile_memory, with_flops=self._with_flops)


class EventList(list[Row]):
    def __init__(
        self,
        rows: Iterable[Row] = (),
        *,
        profile_memory: bool = False,
        with_flops: bool = False,
        use_device: str | None = None,
    ) -> None:
        """Each row knows its device, so `use_device` changes nothing."""
        super().__init__(rows)
        self._profile_memory, self._with_flops = profile_memory, with_flops

    @property
    def self_cpu_time_total(self) -> float:
        return sum(row.self_cpu_time_total for row in self)

    def key_averages(
        self, group_by_input_shapes: bool = False, group_by_stack_n: int = 0, group_by_overload_name: bool = False
    ) -> EventList[FunctionEventAvg]:
        sums: defaultdict[Hashable, FunctionEventAvg] = defaultdict(FunctionEventAvg)
        for row in self:
            overload = row.overload_name if group_by_overload_name else ""
            shapes = row.input_shapes if group_by_input_shapes else ""
            stack = row.stack[:group_by_stack_n] if group_by_stack_n > 0 else []
            total = sums[row.key, row.device_type, row.is_user_annotation, overload, str(shapes), *stack].add(row)
            total.overload_name, total.input_shapes, total.stack = overload, shapes, stack
        return EventList(sums.values(), profile_memory=self._profile_memory, with_flops=self._with_flops)

    def total_average(self) -> FunctionEventAvg:
        total = FunctionEventAvg()
        for row in self:
            total.add(row)
        total.key = "Total"
        return total

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        max_src_column_width: int | None = 75,
        max_name_column_width: int | None = 55,
        max_shapes_column_width: int | None = 80,
        header: str | None = None,
        top_level_events_only: bool = False,
        time_unit: str | None = None,
    ) -> str:
        """`sort_by` names an attribute of the rows, largest first. A `row_limit` of -1 shows every row."""
        rows = self if sort_by is None else sorted(self, key=lambda row: getattr(row, sort_by), reverse=True)
        widths = max_name_column_width, max_shapes_column_width, max_src_column_width
        style = TableStyle(*widths, time_unit, self._profile_memory, self._with_flops)
        return format_table(rows, style, row_limit, header, top_level_events_only)

    def supported_export_stacks_metrics(self) -> list[str]:
        return list(_STACK_METRICS)

    def export_stacks(self, path: str | os.PathLike[str], metric: str = "self_cpu_time_total") -> None:
        if metric not in _STACK_METRICS:
            raise ValueError(f"metric should be one of {_STACK_METRICS}, not {metric!r}")
        totals: defaultdict[tuple[str, ...], float] = defaultdict(float)
        for row in self:
            totals[tuple(row.stack)] += getattr(row, metric)
        with open(path, "w", encoding="utf-8") as output:
            for stack, microseconds in totals.items():
                if stack and round(microseconds) > 0:
                    frames = ";".join(_SEPARATES_FRAMES.sub("_", frame) for frame in reversed(stack))
                    output.write(f"{frames} {round(microseconds)}\n")

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the listed host events in the older profiler's format. `profile.export_chrome_trace` has all events."""
        spans = [
            {"name": row.trace_name, "ph": "X", "ts": row.time_range.start, "dur": row.cpu_time_total}
            | {"tid": row.thread, "pid": "CPU functions", "args": {}}
            for row in self
            if isinstance(row, FunctionEvent) and row.device_type == DeviceType.CPU and row.name != "[memory]"
        ]
        Path(path).write_text(json.dumps(spans))

    def __str__(self) -> str:
        return self.table()


def _sum_alike(columns: FunctionEventColumns, by_inputs: bool, by_stack: bool) -> Iterator[FunctionEventAvg]:
    """Sum a window's events in NumPy, so that only one Python object is made for each group.

    The groups are in order of first appearance. They may be finer than was asked for, so the caller merges them.
    """
    rows, values = columns.order, columns.values
    key = values["label"][rows].astype(np.int64) << 8 | values["kind"][rows]
    for name, is_wanted in (("inputs", by_inputs), ("stack", by_stack)):
        if is_wanted:
            key = np.unique(key, return_inverse=True)[1] << 32 | values[name][rows] + 1
    _, first, group, counts = np.unique(key, return_index=True, return_inverse=True, return_counts=True)
    summed = TIMES | SIZES
    if columns.with_flops:
        summed["flops"] = "flops"
    totals = {attribute: sum_by(group, values[name][rows], len(first)) for attribute, name in summed.items()}
    for number in np.argsort(first).tolist():
        total = FunctionEventAvg().add(columns.event(rows.item(first[number])))
        total.count = counts.item(number)
        for attribute, sums in totals.items():
            setattr(total, attribute, sums.item(number) / 1000 if attribute in TIMES else sums.item(number))
        yield total
