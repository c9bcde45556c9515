"""Each step's parts and kind, and which steps count as steady."""

import numpy as np

from stepscope.contract.warnings import STEPS_UNDER_CUPTI
from stepscope.ingest.derive.device.clock import on_the_clock
from stepscope.ingest.derive.steps.after_window import Timed, openings, report_change
from stepscope.ingest.derive.timeline import BACKWARD, FORWARD, OPTIMIZER, StepTimeline
from stepscope.ingest.recording import EventKind, Recording, WatchRecording
from stepscope.store.arrays import Array, pick
from stepscope.store.columns import Coded, Columns, Nullable
from stepscope.store.intervals import Intervals, containing, covered, union
from stepscope.store.schema import PHASES, STEP_KINDS

_TRAIN, _PREFILL, _INFERENCE, _EVAL, _OTHER = map(STEP_KINDS.index, ("train", "prefill", "inference", "eval", "other"))
_SLOW = 1.5  # an early step that takes this many times the usual is still warming up
_EARLY_STEPS = 5
_NEAR_ITS_END = 0.1  # of a step


def step_table(recording: Recording, timeline: StepTimeline) -> Columns:
    steps, watch = timeline.steps, recording.watch
    parts = timeline.split_steps(timeline.stretches.end - timeline.stretches.start)
    kind = np.where(steps.kind >= 0, steps.kind, _kinds(parts))
    unknown = np.full(len(steps), -1)
    on_device, warmup, recorded = np.zeros(len(steps), bool), np.zeros(len(steps), bool), np.ones(len(steps))
    under_cupti = np.zeros(len(steps), bool)
    collecting = resident = on_cpu = in_graphs = faults = lag = unknown
    if watch:
        recorded = (covered(_windows(watch), steps) / parts.sum(axis=1).clip(min=1)).clip(max=1)
        under_cupti = covered(union(watch.attached), steps) > 0
        collections = Intervals(watch.collections[:, 0], watch.collections[:, 1])
        collecting = timeline.split_steps(covered(collections, timeline.stretches)).sum(axis=1)
        on_cpu = unknown if watch.serves else _cpu_time(watch.cpu_time, steps)  # whose readings are of many threads
        in_graphs = covered(watch.graphs, steps)
        resident = pick(watch.resident[:, 1], np.searchsorted(watch.resident[:, 0], steps.end) - 1)
        is_near_a_window = np.append(0, recorded)[:-1] + recorded > 0
        faults = np.where(is_near_a_window, -1, _page_faults(watch.page_faults, steps, parts.sum(axis=1)))
        on_device = _retime_on_device(watch.device_clock, timeline, parts)
    elif timeline.device_clock is not None:
        on_device, (moment, reached) = (
            _retime_on_device(timeline.device_clock, timeline, parts),
            timeline.device_clock.T,
        )
        lag = reached[np.searchsorted(moment, steps.start)] + moment[0] - steps.start
    durations, is_main = parts.sum(axis=1), kind == kind.min(initial=_OTHER)
    undisturbed = recorded == 0, ~under_cupti, on_device, ~_follows_a_window(recording, steps, recorded)
    after_change = np.zeros(len(steps), bool)
    preferences = [~steps.cut_short]
    if not watch:
        warmup = _one_time_work(recording, steps, durations, is_main & ~timeline.is_unfinished)
        preferences = [~timeline.is_unfinished, ~warmup, ~steps.cut_short]
    elif watch.is_whole:
        warmup = _warmup(kind, durations, recorded, is_main)
        for opened in openings(watch, steps.start[is_main]):
            # Next to faster later steps, all those before the window would pass for warm-up.
            is_before = steps.start < opened
            early_warmup = _warmup(kind, durations, recorded, is_main & is_before)
            usable = _steady(kind, ~steps.cut_short, ~early_warmup, *undisturbed)
            rows = np.flatnonzero(usable & is_main & (recorded == 0) & ~early_warmup)
            timed = Timed(rows, steps.start[rows], durations[rows], on_cpu[rows], faults[rows], on_device[rows])
            if report_change(recording, timed, opened):
                warmup, after_change = early_warmup, usable & ~_steady(kind, usable, is_before)
                break
        preferences.append(~warmup)
    steady = _steady(kind, *preferences, *undisturbed) & ~after_change
    recording.warn(
        STEPS_UNDER_CUPTI,
        (steady & under_cupti & (recorded == 0) & is_main).any(),
        "Every step ran near a window, while CUPTI slowed its launches, so the step time may be too high.",
    )
    return {
        "step": steps.number,
        "kind": Coded(kind, STEP_KINDS),
        "warmup": warmup,
        "recorded": recorded,
        "steady": steady,
        "after_change": after_change,
        "concurrent": np.zeros(len(steps), bool),
        "clock": Coded(on_device.astype(np.int8), ("host", "device")),
        "start_ns": steps.start,
        "end_ns": steps.end,
        "lag_ns": Nullable(lag),
        "duration_ns": durations,
        **{f"{phase}_ns": parts[:, column].copy() for column, phase in enumerate(PHASES)},
        "gc_ns": Nullable(collecting),
        "cpu_ns": Nullable(on_cpu),
        "graph_ns": Nullable(in_graphs),
        "samples": Nullable(steps.samples),
        "resident_bytes": Nullable(resident),
        "page_faults": Nullable(faults),
    }


def _kinds(parts: Array) -> Array:
    trains = (parts[:, BACKWARD] > 0) | (parts[:, OPTIMIZER] > 0)
    if parts[:, BACKWARD].any():  # then a stray zero_grad does not make a step a training step
        trains = (parts[:, BACKWARD] > 0) | (trains & (parts[:, FORWARD] == 0))
    forward_only = _EVAL if trains.any() else _INFERENCE
    kinds: Array = np.select([trains, parts[:, FORWARD] > 0], [_TRAIN, forward_only], _OTHER)
    return kinds


def _cpu_time(readings: Array, steps: Intervals) -> Array:
    if len(readings) < 2:
        return np.full(len(steps), -1)
    time, used = readings[:, 0] - readings[0, 0], np.cumsum(np.diff(readings[:, 1], prepend=readings[0, 1]).clip(min=0))
    before, after = (np.interp(each - readings[0, 0], time, used) for each in (steps.start, steps.end))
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


def _windows(watch: WatchRecording) -> Intervals:
    """A window that was never closed slowed the job until its last moment."""
    spans = [(window.start_ns, window.end_ns or np.iinfo(np.int64).max // 2) for window in watch.windows]
    start, end = np.array(spans, np.int64).reshape(-1, 2).T
    return Intervals(start, end)


def _retime_on_device(clock: Array, timeline: StepTimeline, parts: Array) -> Array:
    """Replace the parts of the steps that the device's clock covers, and say which those are."""
    on_device, _ = on_the_clock(clock, timeline.steps)
    parts[on_device] = timeline.split_steps(on_the_clock(clock, timeline.stretches)[1])[on_device]
    return on_device


def _warmup(kind: Array, durations: Array, recorded: Array, among: Array) -> Array:
    warmup, rows = np.zeros(len(kind), bool), np.flatnonzero(among)
    warmup[rows[: _warmup_length(durations[rows], recorded[rows] > 0)]] = True
    warmup[:1] |= kind[:1] == _PREFILL  # the model's first call of all
    return warmup


def _one_time_work(recording: Recording, steps: Intervals, durations: Array, among: Array) -> Array:
    """A trace mostly begins after warm-up. Its first steps count as that only if no later one is nearly as slow."""
    warmup, rows = np.zeros(len(steps), bool), np.flatnonzero(among)
    slowest_later = np.maximum.accumulate(durations[rows][::-1])[::-1][1:]
    is_slow = (durations[rows[:-1]] > _SLOW * slowest_later)[: min(_EARLY_STEPS, len(rows) // 2)]
    if len(rows) == 2 and is_slow.any():  # the second may be only a part of one
        called = recording.events.start[recording.events.kind != EventKind.RUNTIME]
        first, second = np.bincount(containing(steps, called) + 1, minlength=len(steps) + 1)[rows + 1]
        is_slow &= second >= first / 2
    warmup[rows[: np.flatnonzero(is_slow).max(initial=-1) + 1]] = True
    return warmup


def _warmup_length(durations: Array, in_window: Array) -> int:
    """The first step, the early ones up to the last that is slow, and any slow ones straight after."""
    half = len(durations) // 2
    if not half:
        return 0
    slow = (durations > _SLOW * np.median(durations[half:])) & ~in_window
    length = 1 + int(np.flatnonzero(slow[: min(_EARLY_STEPS, half)]).max(initial=0))
    while length < half and slow[length]:
        length += 1
    return length


def _follows_a_window(recording: Recording, steps: Intervals, recorded: Array) -> Array:
    """In such a step a rank waits for the peers that took longer to save theirs, or pages are fetched again."""
    has_peers = bool(recording.watch and (recording.process.world_size or 0) > 1)
    follows: Array = np.append(False, recorded > 0)[:-1] & has_peers
    if recording.watch:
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
