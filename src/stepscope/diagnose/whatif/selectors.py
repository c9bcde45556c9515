"""Reads the changes that `whatif` is asked about, such as `op=aten::mm:2`, and finds the work that they name."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from stepscope.contract.errors import StepscopeError
from stepscope.contract.units import duration
from stepscope.contract.warnings import LINE_NOT_REPLAYED, OCCASIONAL_LINE, WarningRow, warning
from stepscope.costs.model import Family
from stepscope.diagnose.replay.graph import GraphChange, StepGraph
from stepscope.diagnose.whatif.line_shares import LineShares, is_recorded
from stepscope.ingest.derive.device.activity import ROLES
from stepscope.store.arrays import Array, pick
from stepscope.store.database import Database
from stepscope.store.schema import PHASES

_KINDS = ("phase", "op", "module", "kernel", "line")
_LISTED_BY = {"op": "ops", "module": "modules", "kernel": "kernels", "line": "lines"}
_LEAST_SPEEDUP = 1e-6
_NOTICEABLE = 0.02  # of the step


@dataclass(frozen=True)
class Selector:
    kind: str
    name: str
    speedup: float | None  # None removes the work.

    @property
    def factor(self) -> float:
        """What the time of the named work is multiplied by."""
        return 1 / self.speedup if self.speedup else 0

    def __str__(self) -> str:
        return f"{self.kind}={self.name}"


def parse_selector(text: str, has_speedup: bool) -> Selector:
    kind, _, name = text.partition("=")
    if kind not in _KINDS or not name:
        example = "op=aten::mm:2" if has_speedup else "phase=input"
        raise StepscopeError(f"{text!r}: begin with one of {', '.join(f'{each}=' for each in _KINDS)}, as in {example}")
    speedup = None
    if has_speedup:
        name, _, times = name.rpartition(":")
        try:
            speedup = float(times.removesuffix("x"))
        except ValueError:
            speedup = math.nan
        if kind == "line" and ":" not in name:
            raise StepscopeError(f"{text!r}: give the line and then how many times faster, as in line=train.py:20:2")
        if not (name and _LEAST_SPEEDUP <= speedup < math.inf):
            raise StepscopeError(f"{text!r}: end with how many times faster, a positive number, as in op=aten::mm:2")
    if kind == "phase" and name not in PHASES:
        raise StepscopeError(f"{text!r}: the phases are {', '.join(PHASES)}")
    return Selector(kind, name, speedup)


def changes_for(database: Database, graphs: Sequence[StepGraph], selectors: Sequence[Selector]) -> list[GraphChange]:
    """Combine all selectors into one change for each rank's graph. One that names nothing on any rank is an error."""
    changes = [graph.unchanged() for graph in graphs]
    for selector in selectors:
        found = [_change_for(database, graph, selector) for graph in graphs]
        if not any(names_something for _, names_something in found):
            raise _nothing_named(graphs[0], selector)
        changes = [earlier & change for earlier, (change, _) in zip(changes, found, strict=True)]
    return changes


def beyond_the_median(
    database: Database, graph: StepGraph, selectors: Sequence[Selector], step_ns: int
) -> tuple[int, list[WarningRow]]:
    """Return what `line=` saves in the steps that a median misses, and warn of lines that the replay cannot show."""
    saving, notes = 0.0, []
    for selector in (each for each in selectors if each.kind == "line"):
        ns = LineShares(database, graph, selector.name).occasional_ns()
        saving += ns * (1 - selector.factor)
        change, _ = _change_for(database, graph, replace(selector, speedup=None))
        is_replayed = (change.host < 1).any() or (change.device < 1).any()
        if ns > _NOTICEABLE * step_ns:
            message = (
                f"{selector.name} takes time in only some steps, which the median leaves out. Averaged over all steps, "
                f"that is {duration(ns)}."
            )
            notes.append(warning(OCCASIONAL_LINE, message))
        elif not is_replayed:
            message = (
                f"{selector.name} has no time in this rank's replayed steps. If it makes a setting or is compiled in "
                "warm-up, `summary` prices that."
            )
            notes.append(warning(LINE_NOT_REPLAYED, message))
    return round(saving), notes


def _change_for(database: Database, graph: StepGraph, selector: Selector) -> tuple[GraphChange, bool]:
    """Return the change, and whether the selector names anything. A line does if it ran at all, in any step."""
    on_host, on_device, waits = _selected(database, graph, selector)
    factor = selector.factor
    if selector.kind == "line":
        on_host = LineShares(database, graph, selector.name).of_segments(on_host, 1 - factor)
    change = GraphChange(
        (1 - on_host * (1.0 - factor)).clip(min=0), np.where(on_device, factor, 1), ~waits | bool(selector.speedup)
    )
    is_named = selector.kind == "phase" or on_host.any() or on_device.any()
    return change, bool(is_named or (selector.kind == "line" and is_recorded(database, selector.name)))


def _nothing_named(graph: StepGraph, selector: Selector) -> StepscopeError:
    recorded = graph.recorded
    if selector.kind == "kernel" and not recorded.has_device:
        return StepscopeError(f"{selector}: the replayed steps have no device work")
    near = difflib.get_close_matches(selector.name, recorded.names, 1) if selector.kind == "op" else []
    hint = f"did you mean {near[0]}?" if near else f"see `stepscope {_LISTED_BY[selector.kind]}`"
    where = "that was recorded" if selector.kind == "line" else "in the replayed steps"
    return StepscopeError(f"{selector}: matches nothing {where}; {hint}")


def _matches(name: str | None, pattern: str) -> bool:
    return name is not None and (name == pattern or fnmatchcase(name, pattern))


def _selected(database: Database, graph: StepGraph, selector: Selector) -> tuple[Array, Array, Array]:
    """Mark the segments, the device work and the waits that a selector names."""
    recorded, segments, pattern = graph.recorded, graph.segments, selector.name
    events, work = recorded.events, recorded.work
    if selector.kind == "kernel":
        return np.zeros(len(segments), bool), _kernels(database, graph, pattern), np.zeros(len(graph.wait_calls), bool)
    if selector.kind == "op":
        named = recorded.named(events, lambda name: _matches(name, pattern) or _matches(name, f"aten::{pattern}"))
        inside = recorded.tree.nearest(named) >= 0
        # In a CUDA graph, the operator that a kernel belongs to is not the one that launched it.
        on_device = pick(inside, recorded.launchers, False) | pick(inside, work["operator"], False)
        return pick(inside, segments.owner, False), on_device, inside[graph.wait_calls]
    if selector.kind == "phase":
        column, on_host, wanted = "phase", segments.phase, [PHASES.index(pattern)]
    elif selector.kind == "module":
        column, on_host, wanted = "module", segments.module, _modules(database, recorded.process["process"], pattern)
    else:
        column, on_host = "place", pick(events["place"], segments.owner)
        wanted = [at for at, (file, line) in enumerate(recorded.lines) if f"/{file}:{line}".endswith(f"/{pattern}")]
    return np.isin(on_host, wanted), np.isin(work[column], wanted), np.isin(events[column][graph.wait_calls], wanted)


def _modules(database: Database, process: int, pattern: str) -> list[int]:
    """Match modules by path, with or without the model's name, or by class, and include their children."""
    modules = database.rows(
        "SELECT *, rtrim(model || '.' || path, '.') AS name FROM modules WHERE process = ?", [process]
    )
    named = [each["name"] for each in modules if any(_matches(each[key], pattern) for key in ("path", "name", "type"))]
    within = tuple(f"{name}." for name in named)
    return [each["module"] for each in modules if f"{each['name']}.".startswith(within)]


def _kernels(database: Database, graph: StepGraph, pattern: str) -> Array:
    recorded = graph.recorded
    work = recorded.work
    if pattern in ("all", *ROLES):
        chosen: Array = (work["role"] == pattern) | (pattern == "all")
        return chosen
    if pattern in set(Family):
        charged = database.arrays(
            "SELECT event FROM costs WHERE process = ? AND family = ?", [recorded.process["process"], pattern]
        )
        if (chosen := np.isin(pick(recorded.events["id"], work["charged_to"]), charged["event"])).any():
            return chosen
    return recorded.named(work, lambda name: pattern.lower() in name.lower() or _matches(name, pattern))
