"""Finds the work that a selector names."""

import difflib
from fnmatch import fnmatchcase

import numpy as np

from stepscope.analyses.lines import SAMPLES_WITH_LINES
from stepscope.costs.cost import Family
from stepscope.derive.arrays import pick
from stepscope.derive.device_work import ROLES
from stepscope.errors import StepscopeError
from stepscope.replay.graph import Change, Graph
from stepscope.replay.selectors import Selector
from stepscope.store.database import Database
from stepscope.store.recording import Array
from stepscope.store.schema import PHASES

_LISTED_BY = {"op": "ops", "module": "modules", "kernel": "kernels", "line": "lines"}


def change_for(database: Database, graph: Graph, selector: Selector) -> tuple[Change, bool]:
    """Also says whether it names anything."""
    on_host, on_device, waits = _selected(database, graph, selector)
    factor = 1 / selector.speedup if selector.speedup else 0
    change = Change(1 - on_host * (1.0 - factor), np.where(on_device, factor, 1), ~waits | bool(selector.speedup))
    return change, bool(selector.kind == "phase" or on_host.any() or on_device.any())


def nothing_named(graph: Graph, selector: Selector) -> StepscopeError:
    stretch = graph.stretch
    if selector.kind == "kernel" and not stretch.has_device:
        return StepscopeError(f"{selector}: the replayed steps have no device work")
    near = difflib.get_close_matches(selector.name, stretch.names, 1) if selector.kind == "op" else []
    hint = f"did you mean {near[0]}?" if near else f"see `stepscope {_LISTED_BY[selector.kind]}`"
    if selector.kind == "line" and stretch.process["watched"]:
        hint += ". Only the window's steps are replayed; `summary` prices what runs in others"
    return StepscopeError(f"{selector}: matches nothing in the replayed steps; {hint}")


def _matches(name: str | None, pattern: str) -> bool:
    return name is not None and (name == pattern or fnmatchcase(name, pattern))


def _selected(database: Database, graph: Graph, selector: Selector) -> tuple[Array, Array, Array]:
    """The share of each segment that it names, and which device work and waits."""
    stretch, segments, pattern = graph.stretch, graph.segments, selector.name
    events, work = stretch.events, stretch.work
    if selector.kind == "kernel":
        return np.zeros(len(segments), bool), _kernels(database, graph, pattern), np.zeros(len(graph.wait_calls), bool)
    if selector.kind == "op":
        named = stretch.named(events, lambda name: _matches(name, pattern) or _matches(name, f"aten::{pattern}"))
        inside = stretch.tree.nearest(named) >= 0
        on_device = pick(inside, stretch.launchers, False) | pick(inside, work["operator"], False)  # as in a graph
        return pick(inside, segments.owner, False), on_device, inside[graph.wait_calls]
    if selector.kind == "phase":
        column, on_host, wanted = "phase", segments.phase, [PHASES.index(pattern)]
    elif selector.kind == "module":
        column, on_host, wanted = "module", segments.module, _modules(database, stretch.process["process"], pattern)
    else:
        column, on_host = "place", pick(events["place"], segments.owner)
        wanted = [at for at, (file, line) in enumerate(stretch.lines) if f"/{file}:{line}".endswith(f"/{pattern}")]
    shares = np.isin(on_host, wanted)
    if selector.kind == "line":
        shares = _with_python(database, graph, pattern, shares)
    return shares, np.isin(work[column], wanted), np.isin(events[column][graph.wait_calls], wanted)


def _with_python(database: Database, graph: Graph, pattern: str, in_events: Array) -> Array:
    """A line's Python is known only as a total, so it is taken evenly from its phase's time between operators."""
    stretch, segments = graph.stretch, graph.segments
    timed, amount = ("traced_lines", "time_ns") if stretch.process["watched"] else (SAMPLES_WITH_LINES, "weight_ns")
    rows = database.rows(
        f"""
        SELECT phase, sum({amount}) AS ns FROM {timed} WHERE process = $1 AND ($2 OR list_contains($3, step))
        AND ends_with('/' || file || ':' || line, '/' || $4) AND list_contains($5, phase) GROUP BY phase
        """,
        [stretch.process["process"], stretch.is_one_pass, stretch.steps.number.tolist(), pattern, PHASES],
    )
    is_python, lengths = ~pick(stretch.in_work, segments.owner, False), segments.end - segments.start
    shares = in_events.astype(float)
    for row in rows:
        in_phase = (segments.phase == PHASES.index(row["phase"])) & (segments.step >= 0)
        python_ns = row["ns"] - lengths[in_phase & in_events & ~is_python].sum()
        shares[in_phase & is_python] = np.clip(python_ns / max(lengths[in_phase & is_python].sum(), 1), 0, 1)
    return shares


def _modules(database: Database, process: int, pattern: str) -> list[int]:
    """By path, with or without the model's name, or by class. Children are included."""
    modules = database.rows(
        "SELECT *, rtrim(model || '.' || path, '.') AS name FROM modules WHERE process = ?", [process]
    )
    named = [each["name"] for each in modules if any(_matches(each[key], pattern) for key in ("path", "name", "type"))]
    within = tuple(f"{name}." for name in named)
    return [each["module"] for each in modules if f"{each['name']}.".startswith(within)]


def _kernels(database: Database, graph: Graph, pattern: str) -> Array:
    stretch = graph.stretch
    work = stretch.work
    if pattern in ("all", *ROLES):
        chosen: Array = (work["role"] == pattern) | (pattern == "all")
        return chosen
    if pattern in set(Family):
        charged = database.arrays(
            "SELECT event FROM costs WHERE process = ? AND family = ?", [stretch.process["process"], pattern]
        )
        if (chosen := np.isin(pick(stretch.events["id"], work["charged_to"]), charged["event"])).any():
            return chosen
    return stretch.named(work, lambda name: pattern.lower() in name.lower() or _matches(name, pattern))
