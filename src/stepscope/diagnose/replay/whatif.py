"""How long would a step take with some of its work removed, or made faster?"""

from collections.abc import Sequence
from functools import reduce
from operator import and_

import numpy as np

from stepscope.analyses.scope import Scope, main_scope, step_time
from stepscope.analyses.table import Data
from stepscope.contract.errors import StepscopeError
from stepscope.diagnose.replay.critical_path import parts_of_path
from stepscope.diagnose.replay.doubts import doubts
from stepscope.diagnose.replay.graph import Graph, load_graph
from stepscope.diagnose.replay.selection import beyond_the_median, change_for, nothing_named
from stepscope.diagnose.replay.selectors import parse
from stepscope.diagnose.replay.simulation import recorded_steps, replay
from stepscope.store.arrays import Array
from stepscope.store.database import Database

_MOST_RANKS = 16
_EVENTS = 500_000


def whatif(database: Database, remove: Sequence[str], speedup: Sequence[str]) -> Data:
    selectors = [parse(text, False) for text in remove] + [parse(text, True) for text in speedup]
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
    recorded_ns = _median([recorded_steps(graph) for graph in graphs])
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
    return data | beyond | {"warnings": beyond["warnings"] + doubts(database, scope, data, before, after)}


def _graphs(database: Database, scope: Scope) -> list[Graph]:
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
