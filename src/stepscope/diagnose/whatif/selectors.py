"""Reads the changes that `whatif` is asked about, such as `op=aten::mm:2`."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import numpy as np

from stepscope.analyses.table import Data
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import LINE_NOT_REPLAYED, OCCASIONAL_LINE, warning
from stepscope.costs.model import Family
from stepscope.diagnose.replay.graph import GraphChange, StepGraph
from stepscope.diagnose.whatif.line_shares import LineShares, is_recorded
from stepscope.ingest.derive.device.activity import ROLES
from stepscope.store.arrays import Array, pick
from stepscope.store.database import Database
from stepscope.store.schema import PHASES

_KINDS = ("phase", "op", "module", "kernel", "line")


@dataclass(frozen=True)
class Selector:
    kind: str
    name: str
    speedup: float | None  # None removes it

    @property
    def factor(self) -> float:
        """On the time of what it names."""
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
        if not (name and 1e-6 <= speedup < math.inf):
            raise StepscopeError(f"{text!r}: end with how many times faster, a positive number, as in op=aten::mm:2")
    if kind == "phase" and name not in PHASES:
        raise StepscopeError(f"{text!r}: the phases are {', '.join(PHASES)}")
    return Selector(kind, name, speedup)


# MERGED Finds the work that a selector names.

_NOTICEABLE = 0.02  # of the step
_LISTED_BY = {"op": "ops", "module": "modules", "kernel": "kernels", "line": "lines"}


def change_for(database: Database, graph: StepGraph, selector: Selector) -> tuple[GraphChange, bool]:
    """Also says whether it names anything. A line does if it ran at all, even outside the replayed steps."""
    on_host, on_device, waits = _selected(database, graph, selector)
    factor = selector.factor
    if selector.kind == "line":
        on_host = LineShares(database, graph, selector.name).of_segments(on_host, 1 - factor)
    change = GraphChange(
        (1 - on_host * (1.0 - factor)).clip(min=0), np.where(on_device, factor, 1), ~waits | bool(selector.speedup)
    )
    is_named = selector.kind == "phase" or on_host.any() or on_device.any()
    return change, bool(is_named or (selector.kind == "line" and is_recorded(database, selector.name)))


def beyond_the_median(database: Database, graph: StepGraph, selectors: Sequence[Selector], step_ns: int) -> Data:
    """What lines take in only some steps, which a median misses, and notes on the lines that the replay cannot show."""
    saving, notes = 0.0, []
    for selector in (each for each in selectors if each.kind == "line"):
        ns = LineShares(database, graph, selector.name).occasional_ns()
        saving += ns * (1 - selector.factor)
        change, _ = change_for(database, graph, replace(selector, speedup=None))
        is_replayed = (change.host < 1).any() or (change.device < 1).any()
        if ns > _NOTICEABLE * step_ns:
            message = (
                f"{selector.name} takes time in only some steps, which the median leaves out. Averaged over all steps, "
                f"that is {ns / 1e6:,.1f} ms."
            )
            notes.append(warning(OCCASIONAL_LINE, message))
        elif not is_replayed:
            message = (
                f"{selector.name} has no time in this rank's replayed steps. If it makes a setting or is compiled in "
                "warm-up, `summary` prices that."
            )
            notes.append(warning(LINE_NOT_REPLAYED, message))
    return {"occasional_saving_ns": round(saving), "warnings": notes}


def nothing_named(graph: StepGraph, selector: Selector) -> StepscopeError:
    stretch = graph.stretch
    if selector.kind == "kernel" and not stretch.has_device:
        return StepscopeError(f"{selector}: the replayed steps have no device work")
    near = difflib.get_close_matches(selector.name, stretch.names, 1) if selector.kind == "op" else []
    hint = f"did you mean {near[0]}?" if near else f"see `stepscope {_LISTED_BY[selector.kind]}`"
    where = "that was recorded" if selector.kind == "line" else "in the replayed steps"
    return StepscopeError(f"{selector}: matches nothing {where}; {hint}")


def _matches(name: str | None, pattern: str) -> bool:
    return name is not None and (name == pattern or fnmatchcase(name, pattern))


def _selected(database: Database, graph: StepGraph, selector: Selector) -> tuple[Array, Array, Array]:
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
    return np.isin(on_host, wanted), np.isin(work[column], wanted), np.isin(events[column][graph.wait_calls], wanted)


def _modules(database: Database, process: int, pattern: str) -> list[int]:
    """By path, with or without the model's name, or by class. Children are included."""
    modules = database.rows(
        "SELECT *, rtrim(model || '.' || path, '.') AS name FROM modules WHERE process = ?", [process]
    )
    named = [each["name"] for each in modules if any(_matches(each[key], pattern) for key in ("path", "name", "type"))]
    within = tuple(f"{name}." for name in named)
    return [each["module"] for each in modules if f"{each['name']}.".startswith(within)]


def _kernels(database: Database, graph: StepGraph, pattern: str) -> Array:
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
