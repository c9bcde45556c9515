"""How far each rank has come, from the last few lines of its log."""

import statistics
from collections import deque
from pathlib import Path
from typing import Annotated, TypedDict

import msgspec

from stepscope.contract.layout import Call
from stepscope.contract.results import Rank
from stepscope.launch.log_tails import Beat, LogTail, Whole, decoded

_STEPS_COMPARED = 32
_BACKWARD, _OPTIMIZER, _PAUSE = int(Call.BACKWARD), int(Call.OPTIMIZER), int(Call.PAUSE)


class LiveRank(TypedDict):
    """One rank of a running job."""

    rank: Rank
    process: Annotated[str, "Its folder under `processes/`"]
    steps: Annotated[int, "How many steps it has finished, without those of evaluation"]
    since_step_ns: Annotated[int | None, "How long ago it finished the last"]
    unheard_ns: Annotated[int, "How long ago its log was last written"]
    lag_ns: Annotated[int | None, "How much longer than the quickest rank it takes from an update to its next backward"]
    resident_bytes: Annotated[int | None, "The process's memory"]
    device_bytes: Annotated[int | None, "The memory that it has reserved on the GPU"]


class _Line(msgspec.Struct):
    progress: list[Beat] = []
    calls: list[tuple[int, int, Whole, Whole, int, int]] = []
    resident: list[tuple[int, Whole]] = []
    device_memory: list[tuple[int, int, Whole]] = []


class RankTail:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder, self._tail = folder, LogTail(folder, most_bytes)
        self.beat: Beat | None = None
        self._resident: int | None = None
        self._on_device: int | None = None
        self._leads: deque[int] = deque(maxlen=_STEPS_COMPARED)
        self._update_end = self._backward_start = 0

    def refresh(self) -> None:
        lines = self._tail.read()
        if self._tail.has_skipped:
            self._update_end = self._backward_start = 0
        for line in decoded(lines, _Line):
            self.beat = line.progress[-1] if line.progress else self.beat
            self._resident = line.resident[-1][1] if line.resident else self._resident
            self._on_device = line.device_memory[-1][2] if line.device_memory else self._on_device
            for call, _, start, end, _, _ in line.calls:
                if call == _BACKWARD:
                    self._backward_start = start
                elif call == _OPTIMIZER and self._backward_start:
                    self._leads += [self._backward_start - self._update_end] * bool(self._update_end)
                    self._update_end, self._backward_start = end, 0
                elif call == _PAUSE:
                    self._update_end = 0

    @property
    def written(self) -> float:
        return self._tail.written

    @property
    def lead_ns(self) -> int | None:
        """Ranks leave an update together, and next wait for each other in backward. The time between is their own."""
        return statistics.median_low(self._leads) if self._leads else None

    def row(self, rank: int, now: float, quickest_ns: int | None) -> LiveRank:
        assert self.beat
        unheard_ns = max(round((now - self.written) * 1e9), 0)
        return {
            "rank": rank,
            "process": self.folder.name,
            "steps": self.beat.steps,
            "since_step_ns": max(self.beat.time_ns - self.beat.last_step_ns, 0) + unheard_ns
            if self.beat.steps
            else None,
            "unheard_ns": unheard_ns,
            "lag_ns": None if quickest_ns is None or self.lead_ns is None else self.lead_ns - quickest_ns,
            "resident_bytes": self._resident,
            "device_bytes": self._on_device,
        }
