"""The operators that the program and autograd called in the recorded steps, with their work."""

import re
from statistics import median

import numpy as np

from stepscope.analyses.common.roofline import rated
from stepscope.diagnose.budget.pieces import Operation, repeated_calls
from stepscope.diagnose.replay.recorded_steps import RecordedSteps
from stepscope.diagnose.replay.segments import USUAL_NS_PER_SEGMENT, less_per_event
from stepscope.ingest.recording import EVALUATES_A_NODE
from stepscope.peaks.peak import Peaks
from stepscope.store.arrays import Array, find, pick, sum_by
from stepscope.store.database import Database
from stepscope.store.intervals import containing
from stepscope.store.schema import PHASES

_OPERATOR = re.compile(r"(?!autograd::|torch::autograd::)\w+::|triton_")
_COMPILED = re.compile(r"Torch-Compiled Region|CompiledFunction|## Call CompiledFxGraph")
_MOST_OPERATIONS = 100_000
_OUTLIER = 2


def calls_of_operators(stretch: RecordedSteps) -> Array:
    """For each event, the outermost operator around it, or -1. Autograd's nodes and regions are not operators."""
    events, tree = stretch.events, stretch.tree
    is_operator = events["is_operator"] & stretch.named(events, _OPERATOR.match)
    return tree.nearest(tree.outermost(is_operator))


def load_operations(database: Database, stretch: RecordedSteps, peaks: Peaks, call: Array) -> list[Operation]:
    """In the order in which they ran."""
    events, work, tree = stretch.events, stretch.work, stretch.tree
    count, step = len(call), containing(stretch.steps, events["start"])
    rows = np.flatnonzero((call == np.arange(count)) & (step >= 0) & (events["phase"] >= 0))
    rows = rows[np.argsort(events["start"][rows], kind="stable")][:_MOST_OPERATIONS]
    if not len(rows):
        return []
    inside = sum_by(call, np.ones(count, np.int64), count)
    host_ns = less_per_event(events["end"] - events["start"], 2 * USUAL_NS_PER_SEGMENT * inside)
    launcher = pick(call, stretch.launchers)
    work_ns = sum_by(launcher, work["end"] - work["start"], count) if stretch.has_device else host_ns
    node = tree.nearest(stretch.named(events, lambda name: name.startswith(EVALUATES_A_NODE) or "Backward" in name))
    is_compiled = tree.nearest(stretch.named(events, _COMPILED.match)) >= 0

    details = database.arrays(
        f"""
        SELECT id, coalesce(shapes, '') AS shapes, coalesce(strides, '') AS strides, coalesce(graph, '') AS graph,
               coalesce(forward, -1) AS forward
        FROM events WHERE {stretch.where} AND kind = 'operator'
        """
    )
    row_of_detail = _rows_of(stretch, details["id"])
    detail = find(row_of_detail, np.arange(len(row_of_detail)), rows)
    has_unused_node = set(pick(call, row_of_detail[details["graph"] == "unused"]).tolist())
    operations: dict[int, Operation] = {}
    for (
        row,
        shapes,
        strides,
        graph,
        forward,
        at_step,
        phase,
        place,
        name,
        module,
        host,
        worked,
        nested,
        its_node,
    ) in zip(
        *(column.tolist() for column in (rows, *(details[key][detail] for key in ("shapes", "strides", "graph")))),
        pick(call, _rows_of(stretch, details["forward"][detail])).tolist(),
        *(column[rows].tolist() for column in (step, events["phase"], events["place"], events["name"])),
        *(column[rows].tolist() for column in (events["module"], host_ns, work_ns, inside, pick(events["name"], node))),
        strict=True,
    ):
        operations[row] = Operation(
            phase=PHASES[phase],
            place=stretch.lines[place],
            row=row,
            step=at_step,
            name=stretch.names[name],
            module=module,
            inputs=(shapes or None, strides or None),
            events=nested,
            host_ns=host,
            work_ns=worked,
            node=stretch.names[its_node].removeprefix(EVALUATES_A_NODE) if its_node >= 0 else None,
            forward=operations.get(forward),
            graph="unused" if row in has_unused_node else graph or None,
            is_compiled=bool(is_compiled[row]),
        )
    _add_work(database, stretch, peaks, call, operations)
    listed = list(operations.values())
    _trim_outliers(listed, stretch.has_device)
    return listed


def _rows_of(stretch: RecordedSteps, ids: Array) -> Array:
    return find(stretch.events["id"], np.arange(len(stretch.events["id"])), ids)


def _add_work(
    database: Database, stretch: RecordedSteps, peaks: Peaks, call: Array, by_row: dict[int, Operation]
) -> None:
    """An operator can hold several that are charged. The slowest says what kind of work it is."""
    costs = database.connection.execute(
        f"""
        SELECT event, family, dtype, precision, aligned, flops, bytes, compute_ns, memory_ns FROM {rated(peaks)}
        WHERE process = ? AND event IN (SELECT id FROM events WHERE {stretch.where}) ORDER BY time_ns NULLS FIRST
        """,
        [stretch.process["process"]],
    ).fetchall()
    rows = pick(call, _rows_of(stretch, np.array([cost[0] for cost in costs], np.int64)))
    for row, (_, family, dtype, precision, aligned, *amounts) in zip(rows.tolist(), costs, strict=True):
        if each := by_row.get(row):
            each.family, each.dtype, each.precision, each.is_aligned = family, dtype, precision, aligned
            for key, amount in zip(("flops", "bytes", "compute_ns", "memory_ns"), amounts, strict=True):
                if amount is not None:
                    setattr(each, key, (getattr(each, key) or 0) + amount)


def _trim_outliers(operations: list[Operation], has_device: bool) -> None:
    """In so few steps, one call that the system interrupted would pass for a slow operator."""
    for calls in repeated_calls(operations):
        if len(calls) > 2:
            most = _OUTLIER * median(each.host_ns for each in calls)
            for each in calls:
                each.host_ns = min(each.host_ns, most)
                each.work_ns = each.work_ns if has_device else each.host_ns
