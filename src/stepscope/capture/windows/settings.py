"""TODO: what this module does."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from stepscope.contract.errors import ScheduleError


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
    keepers: bool = False  # with `owners` and `lines`: find the lines that keep what a step makes
    only_memory: bool = False  # its operators say where memory went, and are not timed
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
