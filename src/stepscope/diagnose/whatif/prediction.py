"""How long would a step take with some of its work removed, or made faster?"""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Annotated, Literal, TypedDict

import numpy as np

from stepscope.analyses.common.provenance import is_from_ring
from stepscope.analyses.common.scope import Scope, main_scope, step_time
from stepscope.analyses.table import Data
from stepscope.contract.errors import StepscopeError
from stepscope.contract.results import Phase, TableResult
from stepscope.contract.warnings import (
    COLLECTIVES_AS_RECORDED,
    DEVICE_BEHIND,
    NO_STEPS,
    PARTLY_RECORDED,
    POOR_REPLAY,
    PROFILED_STEPS_ONLY,
    TOO_LARGE_TO_REPLAY,
    UNEVEN_STEPS,
    UNEXPLAINED_STALLS,
    warning,
)
from stepscope.diagnose.replay.critical_path import parts_of_path
from stepscope.diagnose.replay.graph import StepGraph, load_graph
from stepscope.diagnose.replay.recorded_steps import WHOLE_STEP
from stepscope.diagnose.replay.simulation import Replay, measured_step_times, replay, share_collectives
from stepscope.diagnose.whatif.selectors import beyond_the_median, change_for, nothing_named, parse_selector
from stepscope.store.arrays import Array
from stepscope.store.database import Database, Row

_MOST_RANKS = 16
_EVENTS = 500_000


class PathRow(TypedDict):
    """One part of the first rank's critical path in a mean step."""

    on: Annotated[Literal["host", "device"], "Where the time is spent"]
    phase: Phase
    name: Annotated[str, "The outermost operator or the kernel, or in brackets what else takes the time"]
    replay_ns: Annotated[int, "Its time on the path when the steps are replayed unchanged"]
    predicted_ns: Annotated[int, "Its time on the path with the changes"]


class AskedChange(TypedDict):
    """One `--remove` or `--speedup`."""

    kind: Annotated[str, "`phase`, `op`, `module`, `kernel` or `line`"]
    name: Annotated[str, "What it names"]
    speedup: Annotated[float | None, "How many times faster that becomes, or null if it is removed"]


class WhatifResult(TableResult[PathRow]):
    """A step's predicted time, with the critical path before and after the changes."""

    step_ns: Annotated[int, "The median step as measured, which is the summary's step time"]
    replay_ns: Annotated[int, "The median step replayed unchanged"]
    predicted_ns: Annotated[int, "The median step replayed with the changes"]
    saving_ns: Annotated[int, "`replay_ns` less `predicted_ns`"]
    occasional_saving_ns: Annotated[int, "Host time that a `line=` also saves in a mean step, if few steps run it"]
    replay_error: Annotated[float, "`replay_ns` over `step_ns`, less 1"]
    recorded_step_ns: Annotated[int, "The median recorded step, with the profiler's cost"]
    recorded_replay_ns: Annotated[int, "The median step replayed unchanged, with the profiler's cost"]
    unexplained_ns: Annotated[int, "The device's waits in a step that have no recorded reason, and were kept"]
    is_corrected: Annotated[bool, "Whether the profiler's cost was taken out"]
    has_device: Annotated[bool, "Whether the replayed steps have any device work"]
    steps: Annotated[int, "The number of steps that were replayed, or 0 if the capture has none"]
    ranks: Annotated[list[int], "The ranks that were replayed"]
    changes: Annotated[list[AskedChange], "What was asked about"]


def whatif(database: Database, remove: Sequence[str], speedup: Sequence[str]) -> Data:
    selectors = [parse_selector(text, False) for text in remove] + [parse_selector(text, True) for text in speedup]
    scope = main_scope(database)
    graphs = _graphs(database, scope)
    changes = [[graph.unchanged()] for graph in graphs]
    for selector in selectors:
        found = [change_for(database, graph, selector) for graph in graphs]
        if not any(names_something for _, names_something in found):
            raise nothing_named(graphs[0], selector)
        for listed, (change, _) in zip(changes, found, strict=True):
            listed.append(change)

    unchanged = [listed[0] for listed in changes]
    before, as_recorded = replay(graphs, unchanged), replay(graphs, unchanged, as_recorded=True)
    after = replay(graphs, [reduce(and_, listed) for listed in changes])
    recorded_ns = _median([measured_step_times(graph) for graph in graphs])
    is_corrected = all(graph.is_corrected for graph in graphs)
    step_ns = step_time(database, scope) if scope.kind else recorded_ns
    if not step_ns:
        raise StepscopeError("the recorded steps take no time, so there is nothing to predict")
    replay_ns, predicted_ns = (_median([run.steps for run in runs]) for runs in (before, after))
    path_before, path_after = parts_of_path(before[0]), parts_of_path(after[0])
    rows = [
        dict(zip(("on", "phase", "name"), part, strict=True))
        | {"replay_ns": path_before[part], "predicted_ns": path_after[part]}
        for part, _ in (path_before | path_after).most_common()
    ]
    data = {
        "step_ns": step_ns,
        "replay_ns": replay_ns,
        "predicted_ns": predicted_ns,
        "saving_ns": replay_ns - predicted_ns,
        "replay_error": replay_ns / step_ns - 1,
        "recorded_step_ns": recorded_ns,
        "recorded_replay_ns": _median([run.steps for run in as_recorded]),
        "unexplained_ns": sum(graphs[0].unexplained.values()) // len(graphs[0].stretch.steps),
        "is_corrected": is_corrected,
        "has_device": any(graph.stretch.has_device for graph in graphs),
        "steps": 0 if graphs[0].stretch.is_one_pass else len(graphs[0].stretch.steps),
        "ranks": [graph.stretch.process["rank"] for graph in graphs],
        "changes": [{"kind": each.kind, "name": each.name, "speedup": each.speedup} for each in selectors],
        "columns": ["on", "phase", "name", "replay_ns", "predicted_ns"],
        "rows": rows,
    }
    beyond = beyond_the_median(database, graphs[0], selectors, step_ns)
    return data | beyond | {"warnings": beyond["warnings"] + replay_warnings(database, scope, data, before, after)}


def _graphs(database: Database, scope: Scope) -> list[StepGraph]:
    processes = database.rows(
        f"""
        FROM processes WHERE end_ns > start_ns AND coalesce(tool, '') NOT IN ('mxnet', 'allocator')
        AND ($1 IS NULL OR process IN (SELECT process FROM steps WHERE kind = $1))
        ORDER BY rank, process LIMIT {_MOST_RANKS}
        """,
        [scope.kind],
    )
    if not processes:
        raise StepscopeError("there is nothing to replay: that needs a run, or a trace of a PyTorch program")
    events = _EVENTS // len(processes)
    first = load_graph(database, scope, processes[0], events)
    if not first.weights.any():
        raise StepscopeError("there is nothing to replay: the recorded steps take no time")
    numbers = first.stretch.steps.number.tolist()
    return [first, *(load_graph(database, scope, each, _EVENTS, numbers) for each in processes[1:])]


def _median(steps: list[Array]) -> int:
    return round(float(np.median(np.concatenate(steps))))


# MERGED What a reader of a prediction should know about the replay behind it.

_POOR_REPLAY = 0.05
_HOST_BOUND = 0.5
_UNEVEN = 1.15


def replay_warnings(
    database: Database, scope: Scope, data: Data, before: list[Replay], after: list[Replay]
) -> list[Row]:
    graphs, found = [run.graph for run in before], []
    on_host = sum(row["replay_ns"] for row in data["rows"] if row["on"] == "host" and row["phase"] != "input")
    ranks = database.value("SELECT max(greatest(world_size, rank + 1)) FROM processes")
    query = f"SELECT avg(duration_ns) / nullif(median(duration_ns), 0) FROM steps WHERE {scope.steady}"
    unevenness = database.value(query) or 1
    has_collectives = any(len(graph.collectives) for graph in graphs)
    for code, applies, message in (
        (NO_STEPS, not data["steps"], "The capture has no steps, so it is replayed whole, as one."),
        (
            UNEVEN_STEPS,
            unevenness > _UNEVEN,
            f"The mean step is {unevenness - 1:.0%} longer than the median, which these figures are. A cost that comes "
            "in only some steps is missing here; `summary` averages it in.",
        ),
        (
            POOR_REPLAY,
            abs(data["replay_error"]) > _POOR_REPLAY,
            f"The unchanged replay is {abs(data['replay_error']):.0%} off the measured step, so the model misses "
            "something. Go by the difference between the replay and the prediction, and take it as rough.",
        ),
        (
            UNEXPLAINED_STALLS,
            data["unexplained_ns"] > _POOR_REPLAY * data["step_ns"],
            f"Device work waits {data['unexplained_ns'] / 1e6:,.1f} ms a step for something that the capture lacks. "
            "The replay keeps those waits at their recorded lengths.",
        ),
        (
            DEVICE_BEHIND,
            any(run.is_device_behind for run in (*before, *after)),
            "The host runs ahead of the device, so steps are timed by when their device work is done.",
        ),
        (
            PROFILED_STEPS_ONLY,
            not (data["is_corrected"] or is_from_ring(database)) and on_host > _HOST_BOUND * data["replay_ns"],
            "Every step ran under a profiler, which slows the host. Without it the host's part is smaller, and the "
            "gains differ. `stepscope run` measures that and takes it out.",
        ),
        (
            TOO_LARGE_TO_REPLAY,
            any(graph.stretch.is_too_large for graph in graphs),
            "A step has over a million events, so only its phases are replayed.",
        ),
        (
            PARTLY_RECORDED,
            any((graph.stretch.steps.share < WHOLE_STEP).any() for graph in graphs),
            "The window holds only part of a step, which stands for the whole.",
        ),
        (
            COLLECTIVES_AS_RECORDED,
            has_collectives and (len(graphs) < max(ranks, 2) or not share_collectives(graphs)),
            "Not every rank's collectives could be replayed together, so their times still include waiting for others.",
        ),
    ):
        if applies:
            found.append(warning(code, message))
    return found
