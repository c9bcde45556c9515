"""Timelines of a typical step and of the slowest."""

from stepscope.analyses.common.scope import COUNTED
from stepscope.analyses.steps import StepExtent, step_extents
from stepscope.analyses.timeline import TimeRange
from stepscope.contract.units import duration
from stepscope.contract.warnings import NO_STEADY_STEPS, Topic, has_warning
from stepscope.diagnose.replay.critical_path import path_as_recorded
from stepscope.diagnose.replay.graph import load_graph
from stepscope.diagnose.replay.recorded_steps import WHOLE_STEP
from stepscope.output.html.tracks import CriticalPathMask, tracks
from stepscope.output.html.view import Absent, Budget, Subject, View
from stepscope.store.arrays import Pool
from stepscope.store.database import literal

_NOTICEABLE_SHARE = 1 / 50


def view(subject: Subject, budget: Budget) -> View:
    texts = Pool[str]({"": 0})
    timelines = {}
    for title, step in _steps_to_show(subject).items():
        if step["step"] not in timelines:
            span = _span(subject, step)
            laid_out = tracks(subject, span, _critical_path(subject, step), budget.slices, texts)
            lead = subject.with_rank(_lead(subject, step, span))
            timelines[step["step"]] = {"title": title, "lead": lead, **laid_out}
    if not timelines:
        raise Absent("")
    return {
        "steps": list(timelines.values()),
        "texts": list(texts),
        "notes": subject.notes(Topic.OPERATORS, Topic.DEVICE),
    }


def _steps_to_show(subject: Subject) -> dict[str, StepExtent]:
    """Choose steps by title. One step may come under several."""
    own, kind = f"process = {subject.process['process']:d}", literal(subject.scope.kind or "")
    steps = step_extents(
        subject.database, f"{own} AND kind = {kind} AND recorded > 0 AND step IN (SELECT step FROM events WHERE {own})"
    )
    steps = [step for step in steps if step["recorded"] >= WHOLE_STEP] or steps
    steps = [step for step in steps if not step["warmup"]] or steps
    steps.sort(key=lambda step: step["duration_ns"])
    found = {}
    if steps:
        typical = "Stalled step" if subject.is_from_ring and len(steps) == 1 else "Typical step"
        found[typical] = steps[(len(steps) - 1) // 2]
        found["Slowest recorded" if subject.process["watched"] else "Slowest step"] = steps[-1]
    elif whole := _whole_capture(subject):
        found["Whole capture"] = whole
    if subject.process["watched"] and subject.series.slowest:
        found["Slowest of the run"] = subject.series.slowest
    return found


def _whole_capture(subject: Subject) -> StepExtent | None:
    query = """
        SELECT min(start_ns) AS start_ns, max(start_ns + duration_ns) AS end_ns FROM (
            SELECT process, start_ns, duration_ns FROM events
            UNION ALL SELECT process, start_ns, duration_ns FROM device_events
        ) WHERE process = ?
    """
    start, end = subject.database.rows(query, [subject.process["process"]])[0].values()
    if start is None:
        return None
    return {"step": None, "start_ns": start, "end_ns": end, "duration_ns": end - start, "recorded": 1, "warmup": False}


def _span(subject: Subject, step: StepExtent) -> TimeRange:
    """A step's timeline goes on until the device has done the work that the step gave it."""
    process = subject.process["process"]
    done = subject.database.value(
        "SELECT max(start_ns + duration_ns) FROM device_events WHERE process = ? AND step = ?", [process, step["step"]]
    )
    return TimeRange(process, step["start_ns"], max(step["end_ns"], done or 0, step["start_ns"] + 1))


def _lead(subject: Subject, step: StepExtent, span: TimeRange) -> str:
    if step["step"] is None:
        return "All that was recorded."
    text = f"Step {step['step']:,} took {duration(step['duration_ns'])}"
    has_ordinary = not has_warning(subject.summary["warnings"], NO_STEADY_STEPS)
    if not (subject.process["watched"] and has_ordinary) or subject.is_from_ring:
        text += "."
    elif step["recorded"]:
        text += f" under the profiler; an ordinary step takes {duration(subject.summary['step_ns'])}."
    else:
        text += ". No window was open, so it has phases and sampled Python, but no operators."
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
