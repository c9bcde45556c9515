"""How long would a step take with some of its work removed, or made faster?"""

from collections.abc import Sequence
from functools import reduce
from operator import and_

import numpy as np

from stepscope.analyses.scope import Scope, is_of_a_ring, main_scope
from stepscope.analyses.table import Data, warning
from stepscope.errors import StepscopeError
from stepscope.replay.critical_path import parts_of_path
from stepscope.replay.graph import Graph, load_graph
from stepscope.replay.selectors import change_for, nothing_named, parse
from stepscope.replay.simulation import Replay, finished_steps, replay, share_collectives
from stepscope.store.database import Database, Row
from stepscope.store.recording import Array

_MOST_RANKS = 16
_EVENTS = 500_000
_POOR_REPLAY = 0.05
_HOST_BOUND = 0.5
_UNEVEN = 1.15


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
    recorded_ns = _median([_recorded_steps(run) for run in as_recorded])
    is_corrected = all(graph.is_corrected for graph in graphs)
    step_ns = _watched_step(database, scope, graphs) if is_corrected else recorded_ns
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
        "unexplained_ns": sum(graphs[0].dependencies.stalls.values()) // len(graphs[0].stretch.steps),
        "is_corrected": is_corrected,
        "has_device": any(graph.stretch.has_device for graph in graphs),
        "steps": 0 if graphs[0].stretch.is_one_pass else len(graphs[0].stretch.steps),
        "ranks": [graph.stretch.process["rank"] for graph in graphs],
        "changes": [{"kind": each.kind, "name": each.name, "speedup": each.speedup} for each in selectors],
        "columns": ["on", "phase", "name", "replay_ns", "predicted_ns"],
        "rows": rows,
    }
    return data | {"warnings": _warnings(database, scope, data, before, after)}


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


def _recorded_steps(run: Replay) -> Array:
    """By the same clock as the replay."""
    graph = run.graph
    segments, steps = graph.segments, graph.stretch.steps
    paused = np.bincount(segments.step + 1, (segments.end - segments.start) * (segments.phase < 0))[1:]
    finished = finished_steps(graph, steps.start, steps.end, graph.stretch.work["end"])
    lengths: Array = (finished if run.is_device_behind else steps.end - steps.start) - paused
    return lengths


def _watched_step(database: Database, scope: Scope, graphs: list[Graph]) -> int:
    processes = [graph.stretch.process["process"] for graph in graphs]
    query = f"SELECT median(duration_ns)::BIGINT FROM steps WHERE {scope.steady} AND list_contains(?, process)"
    return int(database.value(query, [processes]))


def _warnings(database: Database, scope: Scope, data: Data, before: list[Replay], after: list[Replay]) -> list[Row]:
    graphs, found = [run.graph for run in before], []
    on_host = sum(row["replay_ns"] for row in data["rows"] if row["on"] == "host" and row["phase"] != "input")
    ranks = database.value("SELECT max(greatest(world_size, rank + 1)) FROM processes")
    query = f"SELECT avg(duration_ns) / nullif(median(duration_ns), 0) FROM steps WHERE {scope.steady}"
    unevenness = database.value(query) or 1
    has_collectives = any(len(graph.collectives) for graph in graphs)
    for code, applies, message in (
        ("no_steps", not data["steps"], "The capture has no steps, so it is replayed whole, as one."),
        (
            "uneven_steps",
            unevenness > _UNEVEN,
            f"The mean step is {unevenness - 1:.0%} longer than the median, which these figures are. A cost that comes "
            "in only some steps is missing here; `summary` averages it in.",
        ),
        (
            "poor_replay",
            abs(data["replay_error"]) > _POOR_REPLAY,
            f"The unchanged replay is {abs(data['replay_error']):.0%} off the measured step, so the model misses "
            "something. Go by the difference between the replay and the prediction, and take it as rough.",
        ),
        (
            "unexplained_stalls",
            data["unexplained_ns"] > _POOR_REPLAY * data["step_ns"],
            f"Device work waits {data['unexplained_ns'] / 1e6:,.1f} ms a step for something that the capture lacks. "
            "The replay keeps those waits at their recorded lengths.",
        ),
        (
            "device_behind",
            any(run.is_device_behind for run in (*before, *after)),
            "The host runs ahead of the device, so steps are timed by when their device work is done.",
        ),
        (
            "profiled_steps_only",
            not (data["is_corrected"] or is_of_a_ring(database)) and on_host > _HOST_BOUND * data["replay_ns"],
            "Every step ran under a profiler, which slows the host. Without it the host's part is smaller, and the "
            "gains differ. `stepscope run` measures that and takes it out.",
        ),
        (
            "too_large_to_replay",
            any(graph.stretch.is_too_large for graph in graphs),
            "A step has over a million events, so only its phases are replayed.",
        ),
        (
            "partly_recorded",
            any((graph.stretch.steps.share < 0.99).any() for graph in graphs),
            "The window holds only part of a step, which stands for the whole.",
        ),
        (
            "collectives_as_recorded",
            has_collectives and (len(graphs) < max(ranks, 2) or not share_collectives(graphs)),
            "Not every rank's collectives could be replayed together, so their times still include waiting for others.",
        ),
    ):
        if applies:
            found.append(warning(code, message))
    return found
