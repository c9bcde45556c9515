"""How long would a step take with some of its work removed, or made faster?"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Literal, TypedDict

import numpy as np

from stepscope.analyses.common.provenance import is_from_ring
from stepscope.analyses.common.scope import Scope, main_scope, step_time
from stepscope.contract import warnings
from stepscope.contract.errors import StepscopeError
from stepscope.contract.results import Phase, TableResult, columns_of
from stepscope.contract.units import duration
from stepscope.contract.warnings import WarningRow, warning
from stepscope.diagnose.replay.critical_path import parts_of_path
from stepscope.diagnose.replay.graph import StepGraph, load_graph
from stepscope.diagnose.replay.recorded_steps import WHOLE_STEP
from stepscope.diagnose.replay.simulation import Replay, measured_step_times, replay, share_collectives
from stepscope.diagnose.whatif.selectors import beyond_the_median, changes_for, parse_selector
from stepscope.store.arrays import Array
from stepscope.store.database import Database

_MOST_RANKS = 16
_EVENTS = 500_000
_POOR_REPLAY = 0.05  # of the step
_HOST_BOUND = 0.5  # of the critical path
_UNEVEN = 1.15  # The mean step is this many times the median.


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
    basis: Annotated[Literal["estimated"], "How the savings were found: the changes were replayed, not tried"]
    replay_error: Annotated[float, "`replay_ns` over `step_ns`, less 1"]
    recorded_step_ns: Annotated[int, "The median recorded step, with the profiler's cost"]
    recorded_replay_ns: Annotated[int, "The median step replayed unchanged, with the profiler's cost"]
    unexplained_ns: Annotated[int, "The device's waits in a step that have no recorded reason, and were kept"]
    is_corrected: Annotated[bool, "Whether the profiler's cost was taken out"]
    has_device: Annotated[bool, "Whether the replayed steps have any device work"]
    steps: Annotated[int, "The number of steps that were replayed, or 0 if the capture has none"]
    ranks: Annotated[list[int], "The ranks that were replayed"]
    changes: Annotated[list[AskedChange], "What was asked about"]


def whatif(database: Database, remove: Sequence[str], speedup: Sequence[str]) -> WhatifResult:
    selectors = [parse_selector(text, has_speedup=False) for text in remove]
    selectors += [parse_selector(text, has_speedup=True) for text in speedup]
    scope = main_scope(database)
    graphs = _load_graphs(database, scope)
    first, changes = graphs[0], changes_for(database, graphs, selectors)
    unchanged = [graph.unchanged() for graph in graphs]
    before, after = replay(graphs, unchanged), replay(graphs, changes)
    recorded_ns = _median(measured_step_times(graph) for graph in graphs)
    step_ns = step_time(database, scope) if scope.kind else recorded_ns
    if not step_ns:
        raise StepscopeError("the recorded steps take no time, so there is nothing to predict")
    replay_ns, predicted_ns = _median(run.steps for run in before), _median(run.steps for run in after)
    path_before, path_after = parts_of_path(before[0]), parts_of_path(after[0])
    occasional_ns, line_warnings = beyond_the_median(database, first, selectors, step_ns)
    result: WhatifResult = {
        "step_ns": step_ns,
        "replay_ns": replay_ns,
        "predicted_ns": predicted_ns,
        "saving_ns": replay_ns - predicted_ns,
        "basis": "estimated",
        "replay_error": replay_ns / step_ns - 1,
        "recorded_step_ns": recorded_ns,
        "recorded_replay_ns": _median(run.steps for run in replay(graphs, unchanged, as_recorded=True)),
        "unexplained_ns": sum(first.unexplained.values()) // len(first.recorded.steps),
        "is_corrected": all(graph.is_corrected for graph in graphs),
        "has_device": any(graph.recorded.has_device for graph in graphs),
        "steps": len(first.recorded.steps) if first.recorded.kind else 0,
        "ranks": [graph.recorded.process["rank"] for graph in graphs],
        "changes": [{"kind": each.kind, "name": each.name, "speedup": each.speedup} for each in selectors],
        "columns": columns_of(PathRow),
        "rows": [
            PathRow(
                on=part.on, phase=part.phase, name=part.name, replay_ns=path_before[part], predicted_ns=path_after[part]
            )
            for part, _ in (path_before | path_after).most_common()
        ],
        "occasional_saving_ns": occasional_ns,
        "warnings": line_warnings,
    }
    result["warnings"] += _replay_warnings(database, scope, result, graphs, [*before, *after])
    return result


def _load_graphs(database: Database, scope: Scope) -> list[StepGraph]:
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
    first = load_graph(database, scope, processes[0], _EVENTS // len(processes))
    if not first.weights.any():
        raise StepscopeError("there is nothing to replay: the recorded steps take no time")
    numbers = first.recorded.steps.number.tolist()
    return [first, *(load_graph(database, scope, each, _EVENTS, numbers) for each in processes[1:])]


def _median(step_times: Iterable[Array]) -> int:
    return round(float(np.median(np.concatenate(list(step_times)))))


def _replay_warnings(
    database: Database, scope: Scope, result: WhatifResult, graphs: list[StepGraph], runs: list[Replay]
) -> Iterator[WarningRow]:
    """Say what a reader of a prediction should know about the replay behind it."""
    if not result["steps"]:
        yield warning(warnings.NO_STEPS, "The capture has no steps, so it is replayed whole, as one.")
    query = f"SELECT avg(duration_ns) / nullif(median(duration_ns), 0) FROM steps WHERE {scope.steady}"
    if (unevenness := database.value(query) or 1) > _UNEVEN:
        yield warning(
            warnings.UNEVEN_STEPS,
            f"The mean step is {unevenness - 1:.0%} longer than the median, which these figures are. A cost that comes "
            "in only some steps is missing here; `summary` averages it in.",
        )
    if (error := abs(result["replay_error"])) > _POOR_REPLAY:
        yield warning(
            warnings.POOR_REPLAY,
            f"The unchanged replay is {error:.0%} off the measured step, so the simulation misses something. Go by "
            "the difference between the replay and the prediction, and take it as rough.",
        )
    if result["unexplained_ns"] > _POOR_REPLAY * result["step_ns"]:
        yield warning(
            warnings.UNEXPLAINED_STALLS,
            f"Device work waits {duration(result['unexplained_ns'])} a step for something that the capture lacks. "
            "The replay keeps those waits at their recorded lengths.",
        )
    if any(run.is_device_behind for run in runs):
        message = "The host runs ahead of the device, so steps are timed by when their device work is done."
        yield warning(warnings.DEVICE_BEHIND, message)
    on_host = sum(row["replay_ns"] for row in result["rows"] if row["on"] == "host" and row["phase"] != "input")
    if on_host > _HOST_BOUND * result["replay_ns"] and not (result["is_corrected"] or is_from_ring(database)):
        yield warning(
            warnings.PROFILED_STEPS_ONLY,
            "Every step ran under a profiler, which slows the host. Without it the host's part is smaller, and the "
            "gains differ. `stepscope run` measures that and takes it out.",
        )
    if any(graph.recorded.is_too_large for graph in graphs):
        message = "A step has over a million events, so only its phases are replayed."
        yield warning(warnings.TOO_LARGE_TO_REPLAY, message)
    if any((graph.recorded.steps.share < WHOLE_STEP).any() for graph in graphs):
        yield warning(
            warnings.PARTLY_RECORDED, "Only part of a step was profiled, and it is taken to stand for the whole."
        )
    if any(len(graph.collectives) for graph in graphs):
        ranks = database.value("SELECT max(greatest(world_size, rank + 1)) FROM processes")
        if len(graphs) < max(ranks, 2) or not share_collectives(graphs):
            yield warning(
                warnings.COLLECTIVES_AS_RECORDED,
                "Not every rank's collectives could be replayed together, so their times still include waiting for "
                "others.",
            )
