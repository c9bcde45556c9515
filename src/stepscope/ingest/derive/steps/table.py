"""Times each step and its phases, and decides which steps are warm-up and which are steady."""

import numpy as np

from stepscope.contract.warnings import STEPS_UNDER_CUPTI
from stepscope.ingest.derive.device.clock import on_the_clock
from stepscope.ingest.derive.steps.after_window import UndisturbedSteps, report_change, window_openings
from stepscope.ingest.derive.timeline import BACKWARD, FORWARD, OPTIMIZER, StepTimeline
from stepscope.ingest.recording import EventKind, RecordedWindow, Recording, WatchRecording
from stepscope.store.arrays import Array, pick
from stepscope.store.columns import Coded, Columns, Nullable
from stepscope.store.intervals import Intervals, containing, covered, holding, union
from stepscope.store.schema import PHASES, STEP_KINDS

_TRAIN, _PREFILL, _INFERENCE, _EVAL, _OTHER = map(STEP_KINDS.index, ("train", "prefill", "inference", "eval", "other"))
_SLOW = 1.5  # An early step that takes this many times as long as later ones is still warming up.
_EARLY_STEPS = 5
_NEAR_ITS_END = 0.1  # A reading within this share of a step from its end is taken to be at its end.


class TimedSteps:
    """The figures of the table `steps`, with an entry for each of the timeline's steps. An unknown figure is -1."""

    def __init__(self, recording: Recording, timeline: StepTimeline) -> None:
        self.timeline, steps, watch = timeline, timeline.steps, recording.watch
        self.parts = timeline.split_steps()  # a column for each phase
        self.kind = np.where(steps.kind >= 0, steps.kind, _kinds(self.parts))
        self.recorded = np.ones(len(steps))  # the share of the step that lies in a window
        self.under_cupti = self.on_device = self.after_change = self.warmup = np.zeros(len(steps), bool)
        self.in_gc = self.resident = self.on_cpu = self.in_graphs = self.faults = self.lag = np.full(len(steps), -1)
        if watch:
            self._read_watch(watch)
            self._retime_on_device(watch.device_clock)
        elif timeline.device_clock is not None:
            self._retime_on_device(timeline.device_clock)
            on_host, reached = timeline.device_clock.T
            self.lag = reached[np.searchsorted(on_host, steps.start)] + on_host[0] - steps.start
        self.duration = self.parts.sum(axis=1)
        self.steady = self._choose_steady(recording)

    def columns(self) -> Columns:
        steps = self.timeline.steps
        return {
            "step": steps.number,
            "kind": Coded(self.kind, STEP_KINDS),
            "warmup": self.warmup,
            "recorded": self.recorded,
            "steady": self.steady,
            "after_change": self.after_change,
            "concurrent": np.zeros(len(steps), bool),
            "clock": Coded(self.on_device.astype(np.int8), ("host", "device")),
            "start_ns": steps.start,
            "end_ns": steps.end,
            "lag_ns": Nullable(self.lag),
            "duration_ns": self.duration,
            **{f"{phase}_ns": self.parts[:, column].copy() for column, phase in enumerate(PHASES)},
            "gc_ns": Nullable(self.in_gc),
            "cpu_ns": Nullable(self.on_cpu),
            "graph_ns": Nullable(self.in_graphs),
            "samples": Nullable(steps.samples),
            "resident_bytes": Nullable(self.resident),
            "page_faults": Nullable(self.faults),
        }

    def _read_watch(self, watch: WatchRecording) -> None:
        timeline, steps, on_host = self.timeline, self.timeline.steps, self.parts.sum(axis=1)
        # Operators are divided by this share, so a neighbouring window that has none must not add to it.
        timed = [each for each in watch.windows if each.state == "saved" and not (each.only_memory or each.inspects)]
        in_timed, in_any = covered(_spans(timed), steps), covered(_spans(watch.windows), steps)
        self.recorded = (np.where(in_timed > 0, in_timed, in_any) / on_host.clip(min=1)).clip(max=1)
        self.under_cupti = covered(union(watch.attached), steps) > 0
        collections = Intervals(watch.collections[:, 0], watch.collections[:, 1])
        self.in_gc = timeline.split_steps(covered(collections, timeline.stretches)).sum(axis=1)
        if not watch.serves:  # A server's readings are of many threads.
            self.on_cpu = _cpu_time(watch.cpu_time, steps, timeline.uncounted)
        self.in_graphs = covered(watch.graphs, steps)
        self.resident = pick(watch.resident[:, 1], np.searchsorted(watch.resident[:, 0], steps.end) - 1)
        is_near_a_window = np.append(0, self.recorded)[:-1] + self.recorded > 0
        self.faults = np.where(is_near_a_window, -1, _page_faults(watch.page_faults, steps, on_host))

    def _retime_on_device(self, clock: Array) -> None:
        self.on_device, _ = on_the_clock(clock, self.timeline.steps)
        _, lengths = on_the_clock(clock, self.timeline.stretches)
        self.parts[self.on_device] = self.timeline.split_steps(lengths)[self.on_device]

    def _choose_steady(self, recording: Recording) -> Array:
        """This also finds the warm-up, and the steps whose speed a window changed."""
        watch, steps, unfinished = recording.watch, self.timeline.steps, self.timeline.is_unfinished
        is_main, is_outside = self.kind == self.kind.min(initial=_OTHER), self.recorded == 0
        undisturbed = is_outside, ~self.under_cupti, self.on_device, ~_follows_a_window(recording, steps, self.recorded)
        if not watch:
            self.warmup = _one_time_work(recording, steps, self.duration, is_main & ~unfinished)
            return _steady(self.kind, ~unfinished, ~self.warmup, ~steps.cut_short, *undisturbed)
        if watch.is_whole:
            self.warmup = self._warmup_among(is_main)
            # A step that compiles is slow and has many page faults, whatever a window does.
            compiles = holding(steps, np.array([each[0] for each in watch.described["compilations"]], np.int64))
            for opened in window_openings(watch, steps.start[is_main]):
                # Next to faster later steps, all those before the window would pass for warm-up.
                is_before = steps.start < opened
                warmup = self._warmup_among(is_main & is_before)
                usable = _steady(self.kind, ~steps.cut_short, ~warmup, *undisturbed)
                rows = np.flatnonzero(usable & is_main & is_outside & ~warmup & ~compiles)
                figures = steps.start, self.duration, self.on_cpu, self.faults, self.on_device
                if report_change(recording, UndisturbedSteps(rows, *(each[rows] for each in figures)), opened):
                    self.warmup, self.after_change = warmup, usable & ~_steady(self.kind, usable, is_before)
                    break
        steady = _steady(self.kind, ~steps.cut_short, ~self.warmup, *undisturbed)
        steady[self.after_change] = False
        if (steady & self.under_cupti & is_outside & is_main).any():
            message = (
                "Every step ran while NVIDIA's tracing library, CUPTI, slowed its launches, so the step time may be "
                "too high. Run more steps."
            )
            recording.warn(STEPS_UNDER_CUPTI, 1, message)
        return steady

    def _warmup_among(self, among: Array) -> Array:
        warmup, rows = np.zeros(len(among), bool), np.flatnonzero(among)
        warmup[rows[: _warmup_length(self.duration[rows], self.recorded[rows] > 0)]] = True
        warmup[:1] |= self.kind[:1] == _PREFILL  # That is the model's first call of all.
        return warmup


def _kinds(parts: Array) -> Array:
    trains = (parts[:, BACKWARD] > 0) | (parts[:, OPTIMIZER] > 0)
    if parts[:, BACKWARD].any():  # Then a stray zero_grad does not make a step a training step.
        trains = (parts[:, BACKWARD] > 0) | (trains & (parts[:, FORWARD] == 0))
    forward_only = _EVAL if trains.any() else _INFERENCE
    return np.select([trains, parts[:, FORWARD] > 0], [_TRAIN, forward_only], _OTHER)


def _cpu_time(readings: Array, steps: Intervals, uncounted: Intervals) -> Array:
    """Interpolate the readings on a clock that stands still in pauses, whose CPU time is no step's.

    A pause may compute or wait. So between two readings with one between them, the job is taken to have computed at its
    usual rate, as far as those readings allow.
    """
    if len(readings) < 2:
        return np.full(len(steps), -1)

    def counted_until(times: Array) -> Array:
        since = Intervals(np.full(len(times), readings[0, 0]), times)
        counted: Array = since.end - since.start - covered(uncounted, since)
        return counted

    time, used = counted_until(readings[:, 0]), np.diff(readings[:, 1]).clip(min=0)
    counted = np.diff(time)
    paused = np.diff(readings[:, 0]) - counted
    is_plain = paused == 0
    rate = used[is_plain].sum() / max(counted[is_plain].sum(), 1) if is_plain.any() else 1
    beside_a_pause = np.minimum(np.clip(rate * counted, used - paused, used), counted)
    total = np.append(0, np.cumsum(np.where(is_plain, used, beside_a_pause)))
    before, after = (np.interp(counted_until(each), time, total) for each in (steps.start, steps.end))
    is_known = (steps.start >= readings[0, 0]) & (steps.end <= readings[-1, 0])
    return np.where(is_known, np.rint(after - before).astype(np.int64), -1)


def _page_faults(readings: Array, steps: Intervals, durations: Array) -> Array:
    """The job counts where it guesses that steps end, so a step that it guessed wrongly has no count."""
    if len(readings) < 2:
        return np.full(len(steps), -1)
    time, count = readings[np.argsort(readings[:, 0], kind="stable")].T
    halfway = time[:-1] + np.diff(time) // 2
    first, last = (np.searchsorted(halfway, each) for each in (steps.start, steps.end))
    miss = np.maximum(abs(time[first] - steps.start), abs(time[last] - steps.end))
    return np.where(miss <= _NEAR_ITS_END * durations, count[last] - count[first], -1).clip(min=-1)


def _spans(windows: list[RecordedWindow]) -> Intervals:
    """A window that was never closed slowed the job until its last moment."""
    spans = [(window.start_ns, window.end_ns or np.iinfo(np.int64).max // 2) for window in windows]
    start, end = np.array(spans, np.int64).reshape(-1, 2).T
    return Intervals(start, end)


def _one_time_work(recording: Recording, steps: Intervals, durations: Array, among: Array) -> Array:
    """Mark a trace's warm-up. Most begin after it, so first steps count only if no later one is nearly as slow."""
    warmup, rows = np.zeros(len(steps), bool), np.flatnonzero(among)
    slowest_later = np.maximum.accumulate(durations[rows][::-1])[::-1][1:]
    is_slow = (durations[rows[:-1]] > _SLOW * slowest_later)[: min(_EARLY_STEPS, len(rows) // 2)]
    if len(rows) == 2 and is_slow.any():  # The second may be only a part of a step.
        called = recording.events.start[recording.events.kind != EventKind.RUNTIME]
        first, second = np.bincount(containing(steps, called) + 1, minlength=len(steps) + 1)[rows + 1]
        is_slow &= second >= first / 2
    warmup[rows[: np.flatnonzero(is_slow).max(initial=-1) + 1]] = True
    return warmup


def _warmup_length(durations: Array, in_window: Array) -> int:
    """Count the first step, the early ones up to the last that is slow, and any slow ones straight after."""
    half = len(durations) // 2
    if not half:
        return 0
    slow = (durations > _SLOW * np.median(durations[half:])) & ~in_window
    length = 1 + int(np.flatnonzero(slow[: min(_EARLY_STEPS, half)]).max(initial=0))
    while length < half and slow[length]:
        length += 1
    return length


def _follows_a_window(recording: Recording, steps: Intervals, recorded: Array) -> Array:
    """Mark the steps in which a rank waits for peers that took longer to save a window, or pages are fetched again."""
    follows = np.zeros(len(steps), bool)
    if recording.watch:
        if (recording.process.world_size or 0) > 1:
            follows[1:] = recorded[:-1] > 0
        outside = np.flatnonzero(recorded == 0)
        next_ones = np.searchsorted(steps.end[outside], recording.watch.trims)
        follows[outside[next_ones[next_ones < len(outside)]]] = True
    return follows


def _steady(kind: Array, *preferences: Array) -> Array:
    """Within each kind, apply each preference in turn unless it would leave no step."""
    steady = np.zeros(len(kind), bool)
    for each in np.unique(kind):
        chosen = kind == each
        for preferred in preferences:
            chosen = chosen & preferred if (chosen & preferred).any() else chosen
        steady |= chosen
    return steady
