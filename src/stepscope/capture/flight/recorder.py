"""Runs the callback in a job, looks closely at a step that is late, and has the rings saved if it stalls."""

import _thread
import contextlib
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stepscope.capture.flight.building import proven_library
from stepscope.capture.flight.native import NativeCallback
from stepscope.capture.flight.ring_writer import ObservedStall, RingWriter
from stepscope.capture.process.footprint import ring_memory
from stepscope.capture.process.log import now
from stepscope.capture.sampling.recorder import Recorder
from stepscope.contract import criteria, layout
from stepscope.contract.criteria import StallRule
from stepscope.contract.errors import CollectorUnavailable
from stepscope.contract.warnings import FLIGHT_RECORDER_OFF

_STEPS_BETWEEN_UPDATES = 8
# Readers judge with hindsight, by other neighbours. A stall of theirs should not just miss being saved.
_MARGIN = 0.8
_LATE = 1.25
_LEAST_LATENESS_NS = 10_000_000
_CLOSE_SAMPLES = 20  # while a step goes from late to stalled; after that they come ever more rarely
_SHORTEST_PERIOD_NS = 2_000_000
# Ordinary samples must fall in a stall that is over before its step is late. That takes a step at least this long.
_LONG_STEP_NS = 40_000_000
_STEPS_OF_EVALUATIONS = 9
_MOST_IN_A_ROW = 3
_HANG_NS = 10_000_000_000
_WAIT_AT_EXIT_SECONDS = 10


class _Thresholds(NamedTuple):
    median: int
    late: int  # from then on, the step's stack is sampled closely
    stalled: int


class _StepTimer:
    """Derives from recent steps the lengths at which a step is late, and at which it has stalled."""

    def __init__(self, rule: StallRule) -> None:
        self.thresholds: _Thresholds | None = None
        self._rule = rule
        self._recent: deque[int] = deque(maxlen=criteria.NEIGHBOURS)
        self._steps = 0

    def add(self, length: int) -> None:
        self._recent.append(length)
        self._steps += 1
        is_due = self._steps < criteria.NEIGHBOURS or self._steps % _STEPS_BETWEEN_UPDATES == 0
        if is_due and self._steps >= criteria.FEWEST_NEIGHBOURS:
            ordered = sorted(self._recent)
            lower, median, upper = (ordered[(len(ordered) - 1) * quarters // 4] for quarters in (1, 2, 3))
            if len(ordered) < criteria.NEIGHBOURS // 2:  # among so few, two stalls would be the upper quartile
                upper = min(upper, 2 * median - lower)
            stalled = median + _MARGIN * (self._rule.longest_ordinary(lower, median, upper) - median)
            late = min(max(_LATE * upper, median + _LEAST_LATENESS_NS), (median + stalled) / 2)
            self.thresholds = _Thresholds(median, round(late), round(stalled))


class FlightOptions(NamedTuple):
    """The options of `stepscope run` that concern the flight recorder."""

    cache: str
    megabytes: float
    saves: int


class _Step(NamedTuple):
    start: int
    begun: int  # operators before it
    thresholds: _Thresholds | None
    stacks: dict[int, int]  # how often each was seen while it was late


class FlightRecorder:
    """Judges each step. No method raises. `sleep` runs on the sampler's thread, and the rest on the one that steps."""

    def __init__(self, recorder: Recorder, options: FlightOptions, rule: StallRule) -> None:
        self.obstacle: str | None = None
        self.is_mid_step = False  # backward has run, and the optimizer has yet to
        self._recorder, self._log, self._options, self._rule = recorder, recorder.log, options, rule
        self._library: Path | None = None
        self._running: tuple[NativeCallback, RingWriter] | None = None
        self._has_failed = False
        self._timer = _StepTimer(rule)
        self._step: _Step | None = None
        self._hanging: _Step | None = None
        self._previous_stall: ObservedStall | None = None
        self._thread = self._undisturbed_since = 0
        self._evaluations = 0
        self._recent_evaluations = deque([0], maxlen=_STEPS_OF_EVALUATIONS)

    def prepare(self) -> None:
        if not (self._library or self._has_failed):
            with self._guarding():
                if self.obstacle:
                    raise CollectorUnavailable(self.obstacle)
                self._library = proven_library(Path(self._options.cache), self._note("failed"))

    def start(self) -> None:
        """Start the callback if it is not running, and follow the calling thread."""
        self._thread = _thread.get_native_id()
        self.prepare()
        if self._library and not (self._running or self._has_failed):
            with self._guarding():
                native = NativeCallback(str(self._library), round(self._options.megabytes * 1e6))
                native.start()
                ring_memory.filled_bytes = native.filled_bytes
                self._running = native, RingWriter(self._log, native, self._options.saves)
                self._recorder.sampler.sleep = self.sleep
                self._log.add(("facts", {"flight_recorder": True}))

    def step_ended(self, is_first: bool, moment: int, next_start: int | None) -> None:
        """Judge the step. A source's first one starts afresh, and without `next_start` the next is not judged."""
        if not self._running:
            return
        if is_first:
            self._timer, self._step = _StepTimer(self._rule), None
        try:
            if step := self._step:
                self._timer.add(moment - step.start)
            begun = self.restart(next_start)
            if step and step.thresholds and moment - step.start > step.thresholds.stalled:
                self._on_stall(self._stall(step, moment, begun))
            else:
                self._previous_stall = None
            self.is_mid_step = False
            self._recent_evaluations.append(self._evaluations)
            self._evaluations = 0
        except Exception as error:
            self._fail(error)

    def evaluated(self, end: int) -> None:
        """Treat a forward pass without gradients as a step of its own, unless most training steps have one."""
        if self._step and not self.is_mid_step:
            self._evaluations += 1
            if self._evaluations > 2 * sorted(self._recent_evaluations)[len(self._recent_evaluations) // 2]:
                self.restart(end)

    def held_up_until(self, end: int, next_start: int | None) -> None:
        self._undisturbed_since = end
        self.restart(next_start)

    def restart(self, start: int | None) -> int:
        """Count the current step from `start`, or not at all. Return how many operators have begun."""
        if not self._running:
            return 0
        (native, writer), thresholds = self._running, self._timer.thresholds
        native.set_deadline(start + thresholds.late if start and thresholds else None)
        begun: int = native.begun()
        self._step = _Step(start, begun, thresholds, {}) if start else None
        if self._hanging:
            self._hanging = None
            with self._guarding():
                writer.has_ended()
        return begun

    def sleep(self, seconds: float) -> None:
        """Sleep in the sampler's place, and sample the stack meanwhile if a step is late."""
        if not (running := self._running):
            self._recorder.sampler.interval.sleep(seconds)
            return
        length, thresholds, earliest, sampler = round(seconds * 1e9), self._timer.thresholds, 0, self._recorder.sampler
        until = now() + (min(length, thresholds.median) if thresholds and thresholds.median > _LONG_STEP_NS else length)
        # A stall that holds the GIL can be seen only in the instant after it, so nothing may come before a sample.
        try:
            while now() < until and running[0].sleep_until_late(earliest, until, sampler.interval):
                earliest = self._seen_late(sampler.sample_late_step(), *running)
        except Exception as error:
            self._fail(error)

    def finish(self, has_crashed: bool) -> None:
        if self._running:
            (native, writer), self._running = self._running, None
            native.stop()
            with self._guarding():
                # Without a crash, no step followed the last.
                writer.finish(_WAIT_AT_EXIT_SECONDS, is_mid_step=has_crashed)

    def _seen_late(self, stack: int, native: NativeCallback, writer: RingWriter) -> int:
        """Note the stack of a late step, and return when to look again."""
        moment, step = now(), self._step
        if not (step and (thresholds := step.thresholds)) or moment - step.start < thresholds.late:
            return moment
        step.stacks[stack] = step.stacks.get(stack, 0) + 1
        if moment - step.start > thresholds.stalled + _HANG_NS and self._hanging is not step:
            stall = self._stall(step, moment, native.begun())
            stall.is_ongoing = True
            writer.keep_until_it_ends(stall)
            self._hanging = step
        lateness = max(moment - step.start, thresholds.stalled) - thresholds.late
        return moment + max(lateness // _CLOSE_SAMPLES, _SHORTEST_PERIOD_NS)

    def _stall(self, step: _Step, end: int, begun: int) -> ObservedStall:
        assert step.thresholds
        place = max(seen := dict(step.stacks), key=seen.__getitem__, default=None)
        return ObservedStall(
            step.start, end, step.thresholds.median, begun - step.begun, self._thread, self._undisturbed_since, place
        )

    def _on_stall(self, stall: ObservedStall) -> None:
        """Offer a stall for saving, but only the first few in a row, as a job that turns slower for good makes many."""
        previous, self._previous_stall = self._previous_stall, stall
        stall.in_a_row = previous.in_a_row + 1 if previous and not stall.is_much_longer_than(previous) else 1
        if self._running and stall.in_a_row <= _MOST_IN_A_ROW:
            self._running[1].offer(stall)

    def _note(self, subject: str) -> Path:
        """Return the path of a file that the job's processes on this host share."""
        return Path(self._recorder.run, layout.PROCESSES, f".flight-recorder-{subject}-{os.uname().nodename}")

    @contextlib.contextmanager
    def _guarding(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if isinstance(error, RecursionError):  # the program is about to meet its own
            return
        running, self._running, self._has_failed = self._running, None, True
        if running:
            running[0].stop()
        cause = str(error) if isinstance(error, CollectorUnavailable) else f"{type(error).__name__}: {error}"
        message = f"The flight recorder is off: {cause.splitlines()[0]}. Steps, stacks and windows are still recorded."
        (self._log.warn if self._is_first_to_tell() else self._log.notice)(FLIGHT_RECORDER_OFF, message)

    def _is_first_to_tell(self) -> bool:
        try:
            self._note("told").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True
