"""The operators that the program and autograd called in the recorded steps, with their work."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import itemgetter
from statistics import median
from typing import NamedTuple

import numpy as np

from stepscope.analyses.common.roofline import rated
from stepscope.analyses.common.stacks import Line
from stepscope.diagnose.budget.pieces import SAME_IN_LIKE_CALLS, Operation
from stepscope.diagnose.replay.recorded_steps import RecordedSteps, event_rows
from stepscope.diagnose.replay.segments import without_profiler_cost
from stepscope.ingest.recording import EVALUATES_A_NODE
from stepscope.peaks.peak import Peaks
from stepscope.store.arrays import Array, find, pick, sum_by
from stepscope.store.database import Database, Row
from stepscope.store.intervals import containing
from stepscope.store.schema import PHASES

_OPERATOR = re.compile(r"(?!autograd::|torch::autograd::)\w+::|triton_|cpp_fused")
_MOST_OPERATIONS = 100_000
_OUTLIER = 2  # times the median of like calls
_FEWEST_FOR_A_MEDIAN = 3


class Cell(NamedTuple):
    """The operators of one line in one phase. Samples cannot tell them apart, so they are sized together."""

    phase: str
    place: Line


def outermost_operators(recorded: RecordedSteps) -> Array:
    """For each event, find the outermost operator around it, or -1. Autograd's nodes and regions are not operators."""
    events, tree = recorded.events, recorded.tree
    is_operator = events["is_operator"] & recorded.named(events, _OPERATOR.match) & ~recorded.is_compiling
    return tree.nearest(tree.outermost(is_operator))


class OperatorCalls:
    """The outermost operators in the order in which they ran. They become pieces once their cells are sized.

    By cell, `own_ns` is their time in a recorded step without the profiler's cost, and `window_ns` is the same with it.
    """

    def __init__(self, database: Database, recorded: RecordedSteps, peaks: Peaks, outermost: Array) -> None:
        self._recorded = recorded
        self._calls = _load_calls(database, recorded, outermost)
        if self._calls:
            _add_costs(database, recorded, peaks, outermost, self._calls)
            _trim_outliers(self._calls.values(), recorded.has_device)
        self.own_ns: dict[Cell, float] = defaultdict(float)
        self.window_ns: dict[Cell, float] = defaultdict(float)
        lengths = (recorded.events["end"] - recorded.events["start"]).tolist()
        for row, call in self._calls.items():
            cell = Cell(call["phase"], call["place"])
            self.own_ns[cell] += self._per_step(call["host_ns"])
            self.window_ns[cell] += self._per_step(lengths[row])

    def pieces(self, sizes: Mapping[Cell, float]) -> list[Operation]:
        """Share each cell's size among its calls. Those of a cell that has no size get no time."""
        factors: dict[tuple[str, Line], float] = {cell: ns / self.own_ns[cell] for cell, ns in sizes.items()}
        made: dict[int, Operation] = {}
        for row, call in self._calls.items():
            ns = self._per_step(call["host_ns"]) * factors.get((call["phase"], call["place"]), 0)
            fields: Row = {**call, "ns": ns, "forward": made.get(call["forward"])}
            made[row] = Operation(**fields)
        return list(made.values())

    def _per_step(self, operator_ns: float) -> float:
        return (operator_ns + self._recorded.host_costs.call_ns) / self._recorded.count


def _load_calls(database: Database, recorded: RecordedSteps, outermost: Array) -> dict[int, Row]:
    """Return the fields of each `Operation` by its row, with a row in place of its `forward`."""
    events, work, tree = recorded.events, recorded.work, recorded.tree
    count, step = len(outermost), containing(recorded.steps, events["start"])
    rows = np.flatnonzero((outermost == np.arange(count)) & (step >= 0) & (events["phase"] >= 0))
    rows = rows[np.argsort(events["start"][rows], kind="stable")][:_MOST_OPERATIONS]
    if not len(rows):
        return {}
    nested = sum_by(outermost, np.ones(count, np.int64), count)
    host_ns = without_profiler_cost(events["end"] - events["start"], recorded.host_costs.profiler_event_ns * nested)
    launcher = pick(outermost, recorded.launchers)
    work_ns = sum_by(launcher, work["end"] - work["start"], count) if recorded.has_device else host_ns
    node = tree.nearest(recorded.named(events, lambda name: name.startswith(EVALUATES_A_NODE) or "Backward" in name))

    details = database.arrays(
        f"""
        SELECT id, coalesce(shapes, '') AS shapes, coalesce(strides, '') AS strides, coalesce(graph, '') AS graph,
               coalesce(forward, -1) AS forward, recomputed, compiled, left_eager
        FROM events WHERE {recorded.where} AND kind = 'operator'
        """
    )
    row_of_detail = event_rows(events, details["id"])
    has_unused_node = np.isin(rows, pick(outermost, row_of_detail[details["graph"] == "unused"]))
    detail = find(row_of_detail, np.arange(len(row_of_detail)), rows)
    shapes, strides, graphs = (
        [text or None for text in details[key][detail].tolist()] for key in ("shapes", "strides", "graph")
    )
    node_names = [name.removeprefix(EVALUATES_A_NODE) for name in recorded.names]
    columns = {
        "row": rows.tolist(),
        "step": step[rows].tolist(),
        "phase": [PHASES[code] for code in events["phase"][rows].tolist()],
        "place": [recorded.lines[code] for code in events["place"][rows].tolist()],
        "name": [recorded.names[code] for code in events["name"][rows].tolist()],
        "module": events["module"][rows].tolist(),
        "inputs": list(zip(shapes, strides, strict=True)),
        "events": nested[rows].tolist(),
        "host_ns": host_ns[rows].tolist(),
        "work_ns": work_ns[rows].tolist(),
        "node": [node_names[code] if code >= 0 else None for code in pick(events["name"], node[rows]).tolist()],
        "forward": pick(outermost, event_rows(events, details["forward"][detail])).tolist(),
        "graph": ["unused" if unused else graph for unused, graph in zip(has_unused_node, graphs, strict=True)],
        "is_compiled": details["compiled"][detail].tolist(),
        "is_left_eager": details["left_eager"][detail].tolist(),
        "is_recomputed": details["recomputed"][detail].tolist(),
    }
    return {values[0]: dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)}


def _add_costs(
    database: Database, recorded: RecordedSteps, peaks: Peaks, outermost: Array, calls: dict[int, Row]
) -> None:
    """A call can hold several charged operators. Their amounts add up, and the slowest says what kind of work it is."""
    costs = database.execute(
        f"""
        SELECT event, name, time_ns, ideal_ns, family, dtype, precision, aligned, flops, compute_ns, memory_ns
        FROM {rated(peaks)}
        WHERE process = ? AND event IN (SELECT id FROM events WHERE {recorded.where}) ORDER BY time_ns NULLS FIRST
        """,
        [recorded.process["process"]],
    ).fetchall()
    rows = pick(outermost, event_rows(recorded.events, np.array([cost[0] for cost in costs], np.int64)))
    for row, (_, name, time_ns, ideal_ns, family, dtype, precision, aligned, *amounts) in zip(
        rows.tolist(), costs, strict=True
    ):
        if call := calls.get(row):
            call.update(family=family, dtype=dtype, precision=precision, is_aligned=aligned)
            call["parts"] = (*call.get("parts", ()), (name, time_ns or 0, ideal_ns))
            for key, amount in zip(("flops", "compute_ns", "memory_ns"), amounts, strict=True):
                if amount is not None:
                    call[key] = call.get(key, 0) + amount


def _trim_outliers(calls: Iterable[Row], has_device: bool) -> None:
    """In so few steps, one call that the system interrupted would pass for a slow operator."""
    alike, likeness = defaultdict(list), itemgetter(*SAME_IN_LIKE_CALLS)
    for call in calls:
        alike[likeness(call)].append(call)
    for group in alike.values():
        if len(group) >= _FEWEST_FOR_A_MEDIAN:
            most = _OUTLIER * median(call["host_ns"] for call in group)
            for call in group:
                call["host_ns"] = min(call["host_ns"], most)
                if not has_device:
                    call["work_ns"] = call["host_ns"]
