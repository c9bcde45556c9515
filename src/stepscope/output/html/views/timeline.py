"""Timelines of a typical step, of the slowest, and of the others that the page's tables lead to."""

from collections.abc import Iterator
from itertools import islice

from stepscope.analyses.common.scope import COUNTED
from stepscope.analyses.steps import StepExtent, step_extents
from stepscope.analyses.timeline import Gap, TimeRange, longest_gaps
from stepscope.contract.units import duration
from stepscope.contract.warnings import NO_STEADY_STEPS, Topic, has_warning
from stepscope.diagnose.replay.critical_path import path_as_recorded
from stepscope.diagnose.replay.graph import load_graph
from stepscope.diagnose.replay.recorded_steps import WHOLE_STEP
from stepscope.output.html.tracks import CriticalPathMask, Looks, tracks
from stepscope.output.html.view import Absent, Budget, Subject, View
from stepscope.store.database import literal

_NOTICEABLE_SHARE = 1 / 50
_MOST_STRETCHES = 16
_LISTED = 8  # of the longest gaps, kernels and stalls, each of which is then on a timeline
_FULL_STRETCHES = 3  # All stretches together hold about as many events as this many full ones.
_LEAST_MARGIN_NS = 5_000_000


def view(subject: Subject, budget: Budget) -> View:
    everything = TimeRange(subject.process["process"], 0, 2**62)
    gaps = longest_gaps(subject.database, everything, _LISTED) if subject.summary["devices"] else []
    named = _Stretches(subject)
    for title, step in _main_steps(subject):
        named.add(step, title)
    in_full = len(named.all)
    homes = [named.add_work(gap["step"], gap["start_ns"], gap["duration_ns"]) for gap in gaps]
    named.add_others()
    if not named.all:
        raise Absent("")
    looks, timelines, left = Looks(subject), [], _FULL_STRETCHES * budget.slices
    chosen = list(islice(named.all.items(), _MOST_STRETCHES))
    for position, (key, (title, step)) in enumerate(chosen):
        share = min(max(left // (len(chosen) - position), budget.slices // 10, 10), budget.slices)
        span, most = _span(subject, step), budget.slices if position < in_full else share
        laid_out = tracks(subject, span, _critical_path(subject, step), most, looks)
        left -= len(laid_out["look"])
        lead = subject.with_rank(_lead(subject, step, span))
        timelines.append({"key": key, "title": title, "lead": lead, **laid_out})
    return {
        "steps": timelines,
        "texts": list(looks.texts),
        "longest_gaps": [_listed(gap, key, named) for gap, key in zip(gaps, homes, strict=True)],
        "notes": subject.notes(Topic.OPERATORS, Topic.DEVICE),
    }


def _listed(gap: Gap, key: str, stretches: "_Stretches") -> View:
    _, step = stretches.all[key]
    return {"step": key, "device": gap["device"], "start_ns": gap["start_ns"] - step["start_ns"]}


class _Stretches:
    """The stretches of time that get a timeline, each with its title, under the key that names it in an address."""

    def __init__(self, subject: Subject) -> None:
        self.all: dict[str, tuple[str, StepExtent]] = {}
        self._subject, self._own = subject, f"process = {subject.process['process']:d}"

    def add(self, step: StepExtent, title: str = "") -> str:
        number = step["step"]
        key = f"at{step['start_ns'] - self._subject.process['start_ns']}" if number is None else str(number)
        if number is not None:
            title = f"Step {number:,}" + (title and f": {title}")
        self.all.setdefault(key, (title, step))
        return key

    def add_work(self, number: int | None, start_ns: int, duration_ns: int) -> str:
        """See to it that something on the device is shown: in the step that launched it, or else with a margin."""
        middle = start_ns + duration_ns // 2
        for step in self._steps(f"step = {number:d}") if number is not None else ():
            if _span(self._subject, step).end_ns > start_ns and step["start_ns"] < start_ns + duration_ns:
                return self.add(step)
        for key, (_, step) in self.all.items():
            if step["start_ns"] <= middle < step["end_ns"]:
                return key
        margin = max(duration_ns // 2, _LEAST_MARGIN_NS)
        since = duration(max(start_ns - self._subject.process["start_ns"], 0))
        return self.add(_extent(start_ns - margin, start_ns + duration_ns + margin), f"Around {since}")

    def add_others(self) -> None:
        """Add what the tables of kernels, stalls and steps lead to, in that order."""
        database, numbers = self._subject.database, [each["step"] for _, each in self.all.values()]
        for row in database.rows(
            f"""
            SELECT first(struct_pack(step, start_ns, duration_ns) ORDER BY duration_ns DESC, start_ns) AS longest,
                   bool_or(list_contains($1::BIGINT[], step)) AS is_shown
            FROM device_events WHERE {self._own} AND coalesce({COUNTED}, true)
            GROUP BY name ORDER BY sum(duration_ns) DESC, name LIMIT {_LISTED}
            """,
            [numbers],
        ):
            if not row["is_shown"]:
                self.add_work(*row["longest"].values())
        stalled = f"step IN (SELECT step FROM stalls WHERE {self._own}) ORDER BY duration_ns DESC LIMIT {_LISTED}"
        for step in self._steps(stalled):
            self.add(step, "stall")
        recorded = f"step IN (SELECT step FROM events WHERE {self._own})"
        for step in self._steps(f"{recorded} ORDER BY duration_ns DESC, step LIMIT {_LISTED // 2}"):
            self.add(step)

    def _steps(self, where: str) -> list[StepExtent]:
        return step_extents(self._subject.database, f"{self._own} AND {where}")


def _main_steps(subject: Subject) -> Iterator[tuple[str, StepExtent]]:
    """One step may come under several titles."""
    own, kind = f"process = {subject.process['process']:d}", literal(subject.scope.kind or "")
    steps = step_extents(
        subject.database, f"{own} AND kind = {kind} AND recorded > 0 AND step IN (SELECT step FROM events WHERE {own})"
    )
    steps = [step for step in steps if step["recorded"] >= WHOLE_STEP] or steps
    steps = [step for step in steps if not step["warmup"]] or steps
    steps.sort(key=lambda step: step["duration_ns"])
    if steps:
        yield "stall" if subject.is_from_ring and len(steps) == 1 else "typical", steps[(len(steps) - 1) // 2]
        yield "slowest recorded" if subject.process["watched"] else "slowest", steps[-1]
    elif whole := _whole_capture(subject):
        yield "Whole capture", whole
    if subject.process["watched"] and subject.series.slowest:
        yield "slowest of the run", subject.series.slowest


def _whole_capture(subject: Subject) -> StepExtent | None:
    query = """
        SELECT min(start_ns) AS start_ns, max(start_ns + duration_ns) AS end_ns FROM (
            SELECT process, start_ns, duration_ns FROM events
            UNION ALL SELECT process, start_ns, duration_ns FROM device_events
        ) WHERE process = ?
    """
    start, end = subject.database.rows(query, [subject.process["process"]])[0].values()
    return None if start is None else {**_extent(start, end), "recorded": 1}


def _extent(start: int, end: int) -> StepExtent:
    return {"step": None, "start_ns": start, "end_ns": end, "duration_ns": end - start, "recorded": 0, "warmup": False}


def _span(subject: Subject, step: StepExtent) -> TimeRange:
    """A step's timeline goes on until the device has done the work that the step gave it."""
    process = subject.process["process"]
    done = subject.database.value(
        "SELECT max(start_ns + duration_ns) FROM device_events WHERE process = ? AND step = ?", [process, step["step"]]
    )
    return TimeRange(process, step["start_ns"], max(step["end_ns"], done or 0, step["start_ns"] + 1))


def _lead(subject: Subject, step: StepExtent, span: TimeRange) -> str:
    if step["step"] is None:
        return "All that was recorded." if step["recorded"] else "This period lies outside the steps, or across them."
    text = f"Step {step['step']:,} took {duration(step['duration_ns'])}"
    has_ordinary = not has_warning(subject.summary["warnings"], NO_STEADY_STEPS)
    if not (subject.process["watched"] and has_ordinary) or subject.is_from_ring:
        text += "."
    elif step["recorded"]:
        text += f" under the profiler; an ordinary step takes {duration(subject.summary['step_ns'])}."
    else:
        text += ". It was not profiled, so it has phases and sampled Python, but no operators."
        if any(each["step"] == step["step"] and each["ring"] for each in subject.summary["stalls"]):
            text += f" The flight recorder has them: write the report with --stall {step['step']}."
    paused = subject.database.value(
        f"SELECT sum(duration_ns) FROM phases WHERE process = ? AND step = ? AND NOT {COUNTED}",
        [span.process, step["step"]],
    )
    if (paused or 0) > _NOTICEABLE_SHARE * step["duration_ns"]:
        text += f" The view also has {duration(paused)} of pauses, which are not counted."
    if (later := span.end_ns - step["end_ns"]) > _NOTICEABLE_SHARE * step["duration_ns"]:
        text += f" The view goes on for {duration(later)}, until the GPU has done the step's work."
    return text


def _critical_path(subject: Subject, step: StepExtent) -> CriticalPathMask | None:
    if not step["recorded"] or subject.process["tool"] == "mxnet" or (step["step"] is None and subject.scope.kind):
        return None
    numbers = [] if step["step"] is None else [step["step"]]
    graph = load_graph(subject.database, subject.scope, subject.process, 1, numbers)
    recorded = graph.recorded
    if recorded.is_too_large or (recorded.kind and recorded.steps.number.tolist() != numbers):
        return None
    on_host, on_device = path_as_recorded(graph)
    return CriticalPathMask(graph.threads, on_host, set(on_device.tolist()))
