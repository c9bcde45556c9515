"""When windows open and close. A policy answers from the job's progress: it reads no clock and does nothing.

`controller.py` acts on the answers.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from stepscope.capture.memory import leaks
from stepscope.capture.windows.schedules import Turn
from stepscope.capture.windows.settings import INSPECTION, MEMORY_WINDOW, OPERATORS_WINDOW, Trace
from stepscope.capture.windows.step_detector import Progress, StepBoundary
from stepscope.capture.windows.window import ProfilerWindow
from stepscope.contract.layout import INSPECTED_STEPS, WindowLimits

CLOSE_STEPS = 10  # CUPTI stays attached for a window that is no further off

# The opening window distorts start-up and is usually thrown away, so it is kept small.
_OPENING_EVENTS = 50_000
_OPENING_CALLBACKS = 300_000
_INSPECTION_EVENTS = 100_000  # these are read in Python, while the job waits
_MOST_PARTS = 32
_EARLIEST_MEMORY_STEP = 2  # by then the optimizer has its state, and DDP has rebuilt its buckets
_MEMORY_STEPS_AHEAD = 3  # of the window of operators
_MOST_MEMORY_WINDOWS = 6
_NOTICE_NS = 2_000_000_000  # each rank looks for triggers twice a second, perhaps through a network file system
_LIMITS = ("events", "time")
_INTERRUPTIONS = ("pause", "profiler", "memory", "call")


def limit_reached(settings: Trace, elapsed_ns: int, events: int, callbacks: int, growth: float = 1) -> str | None:
    """Name the limit that a window has reached. `growth` looks a step ahead, so that none is cut off in the middle."""
    if elapsed_ns * growth > settings.max_seconds * 1e9:
        return "time"
    return "events" if events * growth > (settings.max_events or math.inf) or callbacks > settings.max_lines else None


def _limited(settings: Trace, limits: WindowLimits) -> Trace:
    return replace(settings, max_events=limits.events, max_seconds=limits.seconds)


class Policy:
    """Decides when one client's windows open and close."""

    is_asked_for = True
    is_paused = False
    is_due_soon = False

    def step_ended(self) -> bool:
        """Note the end of a step, and say whether it belongs to this policy's open window."""
        return False

    def turn_to_open(self, is_step_end: bool) -> Turn | None:
        raise NotImplementedError

    def opened(self) -> None:
        """Note that the turn last offered has become an open window."""

    def reason_to_close(self, window: ProfilerWindow) -> str | None:
        """Say why a window that is open, or only prepared, is to close now, if it is."""
        raise NotImplementedError

    def closed(self, window: ProfilerWindow) -> list[ProfilerWindow]:
        """Note that a window has closed, and return those that are no longer worth keeping."""
        return []


class Scheduled(Policy):
    """Decides a profile's windows. Neighbouring turns with equal collectors share one."""

    def __init__(self) -> None:
        self.turn: Turn | None = None
        self._is_over = False  # the open window is to end as soon as it can
        self._is_full = False

    def take_turn(self, turn: Turn | None, is_fresh: bool = False) -> None:
        """A window that reached its limit stays closed until a gap in the schedule, or a turn that `is_fresh`."""
        self.turn = turn
        self._is_full &= turn is not None and not is_fresh

    def end_window(self, is_open: bool) -> None:
        self.turn, self._is_over, self._is_full = None, is_open, False

    def turn_to_open(self, is_step_end: bool) -> Turn | None:
        return None if self.is_paused or self._is_full else self.turn

    def opened(self) -> None:
        self._is_over = False

    def reason_to_close(self, window: ProfilerWindow) -> str | None:
        turn = self.turn_to_open(is_step_end=True)
        goes_on = turn and turn.collectors == window.collectors and not (turn.is_warmup and window.is_open)
        if self._is_over:
            return "steps"
        if goes_on:
            return None
        return "pause" if self.is_paused else "steps"

    def closed(self, window: ProfilerWindow) -> list[ProfilerWindow]:
        self._is_over, self._is_full = False, window.ended_by in _LIMITS
        return []


class _Kind(Enum):
    OPENING = auto()
    OPERATORS = auto()
    MEMORY = auto()
    LEAK = auto()
    INSPECTION = auto()


class Automatic(Policy):
    """Opens one window of operators after `limits.start` steps, one of memory before it, and more if memory grows.

    The inspection follows the window of operators at once, so that CUPTI is attached only once for both.
    Until a loop shows itself, an opening window stands in for them. A more trusted source of steps starts the count
    again, and its windows replace the earlier ones. A pause or a profile cuts a window of operators into parts.
    """

    def __init__(self, limits: WindowLimits, progress: Progress) -> None:
        self.is_asked_for = limits.kernels or limits.start == 0
        self.is_due = limits.steps > 0
        self.starts_at_once = limits.start == 0
        self.is_idle = False  # later steps do not concern it, unless their source changes or memory grows
        self._limits, self._progress = limits, progress
        self._is_starting = False
        self._offered = _Kind.OPENING
        self._kind: _Kind | None = None  # of the window that is under way
        self._is_outdated = False  # that window is of an earlier loop, or of the start
        self._parts: list[ProfilerWindow] = []
        self._kept: list[ProfilerWindow] = []
        self._memory_windows_left = _MOST_MEMORY_WINDOWS if limits.steps and limits.memory_steps else 0
        self._kept_memory: list[ProfilerWindow] = []
        self._outdated_memory: list[ProfilerWindow] = []
        self._explained_bytes, self._explained_at = 0.0, 0
        self._owes_inspection = False
        self._kept_inspection: list[ProfilerWindow] = []

    @property
    def is_due_soon(self) -> bool:  # type: ignore[override]
        return self._steps_to_go <= CLOSE_STEPS

    @property
    def is_about_to_open(self) -> bool:
        return 0 <= self._steps_to_go <= CLOSE_STEPS

    @property
    def _steps_to_go(self) -> float:
        return self._limits.start - self._progress.steps if self.is_due else math.inf

    def offer_start(self, is_offered: bool) -> None:
        self._is_starting = is_offered and self.is_due and not self._progress.steps

    def end_opening(self) -> bool:
        self._is_outdated |= self._kind is _Kind.OPENING
        return self._kind is _Kind.OPENING

    def step_ended(self) -> bool:
        progress = self._progress
        is_settled = not self._limits.steps or (self._limits.start == 0 and bool(self._kind or not self.is_due))
        if progress.steps == 1 and not is_settled:
            self.is_due, self._is_outdated, self._explained_bytes = True, self._kind is not None, 0
            self._outdated_memory, self._kept_memory = self._outdated_memory + self._kept_memory, []
            self._owes_inspection = False
        if not progress.growing_bytes and progress.steps > 2 * self._explained_at:  # any growth from now on is another
            self._explained_bytes = 0
        owes_memory = self._memory_windows_left and not self._kept_memory
        self.is_idle = not (self.is_due or self._kind or owes_memory or self._owes_inspection or self._explained_bytes)
        return not self._is_outdated

    def turn_to_open(self, is_step_end: bool) -> Turn | None:
        if self._kind and not self._is_outdated:
            return self._offer(self._kind)
        if self._is_starting:
            return self._offer(_Kind.OPENING if self._limits.start else _Kind.OPERATORS)
        if not is_step_end:
            return None
        if self._steps_to_go <= 0:
            return self._offer(_Kind.OPERATORS)
        if kind := self._memory_due() or (_Kind.INSPECTION if self._owes_inspection else None):
            return self._offer(kind)
        is_cold = self._steps_to_go == 1 and self._progress.is_on_a_gpu
        return self._offer(_Kind.OPERATORS, is_warmup=True) if is_cold else None

    def opened(self) -> None:
        if self._is_outdated:  # the rest of those parts never came
            self._kept, self._parts = self._kept + self._parts, []
        self._kind, self._is_outdated, self.is_idle = self._offered, False, False
        if self._kind is _Kind.LEAK:
            self._explained_bytes, self._explained_at = self._progress.growing_bytes, self._progress.steps

    def reason_to_close(self, window: ProfilerWindow) -> str | None:
        if not window.is_open:
            return None if self._limits.start - self._progress.steps <= 1 else "loop"
        if self._is_outdated:
            return "loop"
        lengths = {_Kind.MEMORY: self._limits.memory_steps, _Kind.LEAK: leaks.STEPS, _Kind.INSPECTION: INSPECTED_STEPS}
        wanted = lengths.get(self._offered)
        earlier = 0 if wanted else sum(part.steps for part in self._parts)
        return "steps" if window.steps + earlier >= (wanted or self._limits.steps) else None

    def closed(self, window: ProfilerWindow) -> list[ProfilerWindow]:
        if self._kind in (_Kind.MEMORY, _Kind.LEAK):
            return self._memory_closed(window)
        if self._kind is _Kind.INSPECTION:
            return self._inspection_closed(window)
        self._parts.append(window)
        has_more = len(self._parts) < _MOST_PARTS and sum(part.steps for part in self._parts) < self._limits.steps
        return [] if window.ended_by in _INTERRUPTIONS and has_more else self.conclude()

    def conclude(self) -> list[ProfilerWindow]:
        """Join the parts into one window, which replaces the one before, and return the unwanted windows."""
        parts, self._parts = self._parts, []
        if not parts:
            return []
        is_opening, ended_by, self._kind = self._kind is _Kind.OPENING, parts[-1].ended_by, None
        self.is_due = is_opening or self._is_outdated or ended_by == "shapes"
        if not any(part.is_saved for part in parts):
            return []  # it is reported as lost
        if self._kept and not (any(part.steps for part in parts) or is_opening or ended_by in _LIMITS):
            return parts  # the loop ended just as it opened
        # A server's windows last for one call, and a loader alone runs no model.
        has_a_loop = self._progress.source[0] not in (StepBoundary.NONE, StepBoundary.LOADER_ALONE, StepBoundary.CALL)
        wanted, settings = self._limits.inspects and has_a_loop and not self.is_due, parts[-1].settings
        self._owes_inspection = wanted and bool(
            settings and settings.shapes
        )  # Without shapes, operators have no inputs.
        unwanted, self._kept, self._kept_inspection = self._kept + self._kept_inspection, parts, []
        return unwanted

    def _offer(self, kind: _Kind, is_warmup: bool = False) -> Turn:
        self._offered, limits = kind, self._limits
        if kind in (_Kind.MEMORY, _Kind.LEAK):
            return Turn((replace(_limited(MEMORY_WINDOW, limits), leaks=kind is _Kind.LEAK),))
        if kind is _Kind.INSPECTION:
            return Turn((_limited(INSPECTION, limits._replace(events=min(limits.events, _INSPECTION_EVENTS))),))
        memory = not self._progress.steps and limits.memory_steps > 0  # the job may end before its memory window
        settings = replace(_limited(OPERATORS_WINDOW, limits), memory=memory, owners=memory)
        if kind is _Kind.OPENING:
            settings = replace(settings, max_events=min(limits.events, _OPENING_EVENTS), max_lines=_OPENING_CALLBACKS)
        return Turn((settings,), is_warmup)

    def _memory_due(self) -> _Kind | None:
        progress, start = self._progress, max(_EARLIEST_MEMORY_STEP, self._limits.start - _MEMORY_STEPS_AHEAD)
        if not self._memory_windows_left or progress.steps < start or progress.source[0] <= StepBoundary.LOADER_ALONE:
            return None
        if not self._kept_memory:
            return None if self.is_due and progress.gives_pages_back else _Kind.MEMORY
        return _Kind.LEAK if progress.growing_bytes > 4 * self._explained_bytes else None

    def _inspection_closed(self, window: ProfilerWindow) -> list[ProfilerWindow]:
        self._kind, self._owes_inspection = None, False
        if self._is_outdated or not (window.steps or window.ended_by in _LIMITS):
            return [window]
        self._kept_inspection = [window]
        return []

    def _memory_closed(self, window: ProfilerWindow) -> list[ProfilerWindow]:
        self._kind, self._memory_windows_left = None, self._memory_windows_left - 1
        if not (window.steps or window.ended_by in _LIMITS or window.ran_out_of_memory):
            return [window]  # the loop ended or paused just as it opened
        if not window.is_saved:
            self._memory_windows_left = 0
            return []
        unwanted, self._outdated_memory = self._outdated_memory, []
        (self._outdated_memory if self._is_outdated else self._kept_memory).append(window)
        return unwanted


@dataclass
class TriggerRequest:
    number: int
    steps: int
    start: int  # the window opens after this many steps; a rank that is late sets the true number


class Triggered(Policy):
    """Decides the window that `stepscope trigger` asks for. On a GPU it is prepared a step ahead."""

    def __init__(self, limits: WindowLimits, progress: Progress) -> None:
        self.request: TriggerRequest | None = None
        self.progress = progress
        self._collectors = (_limited(OPERATORS_WINDOW, limits),)
        self._warmed_up_at = -1
        self._is_outdated = False

    @property
    def is_due_soon(self) -> bool:  # type: ignore[override]
        return self.request is not None

    def start_for(self, ranks: int) -> int:
        """Return a step that every rank has yet to reach by the time that it sees a request."""
        first, second, third = self.progress.ends
        notice = math.ceil(_NOTICE_NS / max(min(second - first, third - second), 1)) if ranks > 1 else 0
        return self.progress.steps + 1 + notice

    def step_ended(self) -> bool:
        if self.progress.steps == 1:
            self._is_outdated = True
            if self.request:
                self.request.start = 0
        return not self._is_outdated

    def turn_to_open(self, is_step_end: bool) -> Turn | None:
        if not (is_step_end and self.request and self.progress.steps >= self.request.start):
            return None
        if is_cold := self.progress.is_on_a_gpu and self._warmed_up_at != self.request.number:
            self._warmed_up_at = self.request.number
        return Turn(self._collectors, is_warmup=is_cold)

    def opened(self) -> None:
        self._is_outdated = False
        if self.request:
            self.request.start = self.progress.steps

    def reason_to_close(self, window: ProfilerWindow) -> str | None:
        if window.is_open and self._is_outdated:
            return "loop"
        return "steps" if not self.request or window.steps >= self.request.steps else None

    def closed(self, window: ProfilerWindow) -> list[ProfilerWindow]:
        return [] if window.ended_by in _LIMITS or (window.steps and window.ended_by != "shapes") else [window]
