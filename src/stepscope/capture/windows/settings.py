"""The settings of torch's profiler for one window, and how much of them this process can afford."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from typing import Any

from stepscope.capture.process.log import Log
from stepscope.capture.process.signals import gettrace
from stepscope.capture.torch_internals import features, swapping
from stepscope.capture.tracing.retention import MEMORY_BYTES_PER_EVENT
from stepscope.contract.errors import ScheduleError
from stepscope.contract.machine import free_memory
from stepscope.contract.warnings import SHAPES_WITHHELD

TRACE_BYTES_PER_EVENT = 1500  # with shapes, allocations and a kernel
FEWEST_EVENTS = 1000


@dataclass(frozen=True)
class Trace:
    """Settings of torch's profiler. It can run only once at a time, so those of one window are merged."""

    host: bool = True
    device: bool = True
    syncs: bool = True  # with `device`: what each wait for it was waiting for
    shapes: bool = False
    memory: bool = False
    stacks: bool = False
    lines: bool = False
    owners: bool = False  # with `memory`: look at the tensors of each batch, backward and optimizer step
    leaks: bool = False  # with `owners` and `lines`: find the lines that keep what a step makes
    only_memory: bool = False  # its operators say where memory went, and are not timed
    inspects: bool = False  # with `shapes`, `memory` and `lines`: save values' likeness and data flow, and no trace
    max_events: float | None = None
    max_seconds: float = math.inf
    max_lines: float = math.inf  # calls of the tracer
    is_as_torchs: bool = False  # operators inside torch.func's transforms have shapes too, whatever that costs
    step_ranges: bool = False  # ProfilerStep#N, as torch.profiler marks them
    torch_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        limit = self.max_events
        if limit is not None and not (isinstance(limit, Real) and limit >= 1):
            raise ScheduleError(f"max_events must be 1 or more, or None for no limit, not {limit!r}")

    def merged_with(self, other: Trace) -> Trace:
        flags = ("host", "device", "syncs", "shapes", "memory", "stacks", "lines", "owners", "step_ranges")
        limits = [each.max_events for each in (self, other) if each.host]
        return Trace(
            **{flag: getattr(self, flag) or getattr(other, flag) for flag in flags},
            max_events=None if None in limits else max(filter(None, limits), default=None),
            torch_options={**self.torch_options, **other.torch_options},
        )


@dataclass(frozen=True)
class NamedTrace(Trace):
    """Settings with a name, under which the window reports them and switches them off."""

    name: str = ""


# These are the windows of `stepscope run`, without their limits.
OPERATORS_WINDOW = NamedTrace(name="Operators", shapes=True, lines=True)
MEMORY_WINDOW = NamedTrace(name="Memory", memory=True, lines=True, owners=True, only_memory=True)
INSPECTION = NamedTrace(name="Inspection", device=False, shapes=True, memory=True, lines=True, inspects=True)


def affordable(wanted: Trace, log: Log, may_trace_gpu: bool, why_no_shapes: str | None) -> Trace:
    """Cut the settings down to what cannot harm the job, and to what its free disk and memory can hold."""
    if wanted.shapes and wanted.lines and not (why_no_shapes or wanted.is_as_torchs) and gettrace() is not None:
        why_no_shapes = "under a debugger nothing would keep them out of torch.func's transforms"
    if wanted.shapes and not (features.SHAPES.is_usable(log) and swapping.is_possible()):
        why_no_shapes = "on this torch they would make swap_tensors raise"
    if wanted.shapes and why_no_shapes:
        log.notice(SHAPES_WITHHELD, f"Operators have no shapes, and so no FLOPs, since {why_no_shapes}.")
    on_disk = log.room() / TRACE_BYTES_PER_EVENT / 2
    in_memory = free_memory() * log.share / MEMORY_BYTES_PER_EVENT
    limit = min(wanted.max_events or math.inf, max(min(on_disk, in_memory), FEWEST_EVENTS))
    # Subclasses have constructors of their own, which `replace` could not call.
    plain = Trace(**{each.name: getattr(wanted, each.name) for each in fields(Trace)})
    device, shapes = wanted.device and may_trace_gpu, wanted.shapes and not why_no_shapes
    return replace(plain, device=device, shapes=shapes, max_events=limit)


def has_room_for_a_window(log: Log) -> bool:
    return log.has_room_for(2 * FEWEST_EVENTS * TRACE_BYTES_PER_EVENT, "A window")


def can_trace_lines(log: Log) -> bool:
    return features.LINES.is_usable(log) and features.COMPILER.is_usable(log)
