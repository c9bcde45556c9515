"""Timelines of a typical step and of the slowest."""

from collections.abc import Iterator

from stepscope.analyses.common.scope import COUNTED
from stepscope.analyses.table import Data
from stepscope.analyses.timeline import TimeRange
from stepscope.contract.units import duration
from stepscope.contract.warnings import NO_STEADY_STEPS
from stepscope.diagnose.replay.critical_path import path_as_recorded
from stepscope.diagnose.replay.graph import load_graph
from stepscope.diagnose.replay.recorded_steps import WHOLE_STEP
from stepscope.output.html.tracks import CriticalPathMask, tracks
from stepscope.output.html.view import Absent, Budget, Subject
from stepscope.store.arrays import Pool
from stepscope.store.database import Row


def view(subject: Subject, budget: Budget) -> Data:
    texts = Pool[str]({"": 0})
    chosen = list(_chosen(subject))
    if not chosen:
        raise Absent("")
    steps = []
    for title, step in chosen:
        span = _span(subject, step)
        steps.append(
            {"title": title, "lead": _lead(subject, step, span)}
            | tracks(subject, span, _path(subject, step), budget.slices, texts)
        )
    return {
        "steps": steps,
        "texts": list(texts),
        "notes": subject.notes("operators", "device"),
    }


def _chosen(subject: Subject) -> Iterator[tuple[str, Row]]:
    database, process = subject.database, subject.process
    own = f"process = {process['process']:d}"
    steps = database.rows(
        f"FROM steps WHERE {own} AND kind = ? AND recorded > 0 AND step IN (SELECT step FROM events WHERE {own})",
        [subject.scope.kind],
    )
    for is_preferred in (lambda step: step["recorded"] >= WHOLE_STEP, lambda step: not step["warmup"]):
        steps = list(filter(is_preferred, steps)) or steps
    steps.sort(key=lambda step: step["duration_ns"])
    found = {}
    if steps:
        found["Stalled step" if subject.is_of_a_ring and len(steps) == 1 else "Typical step"] = steps[
            (len(steps) - 1) // 2
        ]
        found["Slowest recorded" if process["watched"] else "Slowest step"] = steps[-1]
    elif whole := _whole_capture(subject):
        found["Whole capture"] = whole
    for slowest in subject.series["slowest"] if process["watched"] else ():
        found["Slowest of the run"] = slowest
    shown = set()
    for title, step in found.items():
        if step["step"] not in shown:
            shown.add(step["step"])
            yield title, step


def _whole_capture(subject: Subject) -> Row | None:
    (bounds,) = subject.database.rows(
        """
        SELECT min(start_ns) AS start_ns, max(start_ns + duration_ns) AS end_ns FROM (
            SELECT process, start_ns, duration_ns FROM events
            UNION ALL SELECT process, start_ns, duration_ns FROM device_events
        ) WHERE process = ?
        """,
        [subject.process["process"]],
    )
    return bounds | {"step": None, "recorded": 1} if bounds["start_ns"] is not None else None


def _span(subject: Subject, step: Row) -> TimeRange:
    """Until the device has done what the step gave it."""
    process = subject.process["process"]
    done = subject.database.value(
        "SELECT max(start_ns + duration_ns) FROM device_events WHERE process = ? AND step = ?", [process, step["step"]]
    )
    return TimeRange(process, step["start_ns"], max(step["end_ns"], done or 0, step["start_ns"] + 1))


def _lead(subject: Subject, step: Row, span: TimeRange) -> str:
    if step["step"] is None:
        return f"All that was recorded.{subject.of_one_process}"
    text = f"Step {step['step']:,} took {duration(step['duration_ns'])}"
    has_ordinary = all(each["code"] != NO_STEADY_STEPS for each in subject.summary["warnings"])
    if not (subject.process["watched"] and has_ordinary) or subject.is_of_a_ring:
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
    if (paused or 0) > step["duration_ns"] / 50:
        text += f" The view also has {duration(paused)} of pauses, which are not counted."
    if (later := span.end_ns - step["end_ns"]) > step["duration_ns"] / 50:
        text += f" The view goes on for {duration(later)}, until the GPU has done the step's work."
    return text + subject.of_one_process


def _path(subject: Subject, step: Row) -> CriticalPathMask | None:
    if not step["recorded"] or subject.process["tool"] == "mxnet" or (step["step"] is None and subject.scope.kind):
        return None
    graph = load_graph(subject.database, subject.scope, subject.process, 1, [step["step"]])
    stretch = graph.stretch
    if stretch.is_too_large or not (stretch.is_one_pass or stretch.steps.number.tolist() == [step["step"]]):
        return None
    on_host, on_device = path_as_recorded(graph)
    return CriticalPathMask(graph.threads, on_host, set(on_device.tolist()))
