"""The host's time over all steady steps, from stack samples. Costs that come every Nth step are averaged in."""

from collections import defaultdict
from typing import NamedTuple

from stepscope.analyses.common.scope import ORDINARY
from stepscope.analyses.common.stacks import NO_LINE, StackTable
from stepscope.diagnose.activities import Activity, built_in_callee, collection_activity, evident_activity, place_of
from stepscope.diagnose.budget.pieces import SampledPiece, total
from stepscope.store.database import Database, Row
from stepscope.store.schema import PHASES

# A collection holds the GIL, so the sample that it delayed comes just after it ends.
_JUST_AFTER_NS = 500_000
_SOON_AFTER_NS = 5_000_000
# Checkpoints, logging and a loader's restarts fall in these phases, and the few steps before a window may have none.
_OCCASIONAL = ("input", "other")


class MeanStep(NamedTuple):
    """Means per step of the main kind, with the other kinds' steps averaged in."""

    steps: int
    step_ns: float
    weights: dict[str, float]  # What one ordinary step of each kind counts for.
    phases: dict[tuple[str, str], float]  # The host's time by kind of step and phase.


def mean_step(database: Database, process: Row, main_kind: str | None) -> MeanStep:
    """A capture that has no steps, and so no main kind, stands as one step."""
    if not main_kind:
        return MeanStep(1, process["end_ns"] - process["start_ns"], {}, {})
    kinds = database.rows(
        f"""
        SELECT kind, count(*) AS steps, count(*) FILTER (steady) AS steady, count(*) FILTER {ORDINARY} AS ordinary,
               avg(duration_ns - input_ns - other_ns) FILTER (steady) + avg(input_ns + other_ns) FILTER {ORDINARY} AS ns
        FROM steps WHERE process = ? AND (kind != 'other' OR kind = ?) GROUP BY kind
        """,
        [process["process"], main_kind],
    )
    steps = next(row["steps"] for row in kinds if row["kind"] == main_kind)
    weights = {row["kind"]: row["steps"] / row["ordinary"] / steps for row in kinds}
    steady_weights = {row["kind"]: row["steps"] / row["steady"] / steps for row in kinds}
    phases = {}
    for row in database.rows(
        f"""
        SELECT kind, phase, sum(phases.duration_ns) AS ns FROM phases JOIN steps USING (process, step)
        WHERE process = ? AND (steady OR (after_change AND phase IN {_OCCASIONAL})) GROUP BY ALL
        """,
        [process["process"]],
    ):
        kind, phase = row["kind"], row["phase"]
        if kind in weights and phase in PHASES:
            phases[kind, phase] = row["ns"] * (weights if phase in _OCCASIONAL else steady_weights)[kind]
    return MeanStep(steps, sum(row["ns"] * row["steps"] / steps for row in kinds), weights, phases)


def sampled_pieces(database: Database, process: Row, times: MeanStep, stacks: StackTable) -> list[SampledPiece]:
    """Share each phase's exact length among its stacks. One that could be operators or Python is given as TORCH."""
    timed = _collections(database, process["process"], times, stacks)
    if not database.value("SELECT EXISTS (FROM samples WHERE process = ?)", [process["process"]]):
        timed += _compilations(database, process["process"], times)
    seen = defaultdict(list)
    for row in database.rows(
        f"""
        SELECT kind, sample.phase, stack, callee, sum(weight_ns) AS ns, count(*) AS samples,
               list(DISTINCT step) AS steps
        FROM (FROM samples WHERE process = $1 AND worker IS NULL) sample JOIN steps USING (process, step)
        ASOF LEFT JOIN (
            SELECT start_ns AS began_ns, start_ns + duration_ns AS ended_ns FROM collections WHERE process = $1
            UNION ALL SELECT -1, -1
        ) ON time_ns >= began_ns
        WHERE {ORDINARY}
              AND (sample.phase = 'input' OR (
                  time_ns > ended_ns + least({_JUST_AFTER_NS}, ended_ns - began_ns)
                  -- On a busy machine the delayed sample comes later, but most of its time is still the collection's.
                  AND ended_ns - greatest(began_ns, time_ns - weight_ns) < weight_ns / 2
              ))
        GROUP BY ALL
        """,
        [process["process"]],
    ):
        seen[row["kind"], row["phase"]].append(row)
    pieces = []
    for (kind, phase), length in times.phases.items():
        rows = seen[kind, phase] or [{"stack": None, "callee": None, "ns": 1, "samples": 0, "steps": []}]
        known = total(each for each in timed if (each.step_kind, each.phase) == (kind, phase))
        scale = max(length - known, 0) / max(sum(row["ns"] for row in rows), 1)
        for row in rows:
            frames = stacks[row["stack"]]
            callee = row["callee"] or built_in_callee(frames)
            pieces.append(
                SampledPiece(
                    phase=phase,
                    place=place_of(frames),
                    ns=row["ns"] * scale,
                    sampled_ns=row["ns"] * scale,
                    samples=row["samples"] if process["watched"] else 0,
                    activity=Activity.INPUT if phase == "input" else evident_activity(frames, callee) or Activity.TORCH,
                    step_kind=kind,
                    frames=frames,
                    callee=callee,
                    steps=frozenset(row["steps"]),
                    seen_ns=row["ns"],
                )
            )
    return pieces + timed


def _compilations(database: Database, process: int, times: MeanStep) -> list[SampledPiece]:
    """Without stacks, only a trace's ranges show that it compiles."""
    rows = database.rows(
        f"""
        SELECT kind, phase, step, sum(compilation.duration_ns) AS ns
        FROM (FROM compilations WHERE process = $1) compilation
        ASOF JOIN (SELECT start_ns AS began_ns, step, phase FROM phases WHERE process = $1) ON start_ns >= began_ns
        JOIN steps USING (process, step) WHERE {ORDINARY} GROUP BY ALL ORDER BY ALL
        """,
        [process],
    )
    return [
        SampledPiece(
            phase=row["phase"],
            place=NO_LINE,
            ns=row["ns"] * times.weights[row["kind"]],
            sampled_ns=row["ns"] * times.weights[row["kind"]],
            activity=Activity.COMPILING,
            step_kind=row["kind"],
            steps=frozenset([row["step"]]),
            seen_ns=row["ns"],
            comes_in_bursts=True,
        )
        for row in rows
        if (row["kind"], row["phase"]) in times.phases
    ]


def _collections(database: Database, process: int, times: MeanStep, stacks: StackTable) -> list[SampledPiece]:
    """Share the exact time of garbage collections among the stacks that were seen as they ended."""
    pieces = []
    for row in database.rows(
        f"""
        SELECT kind, collection.phase, sum(collection.duration_ns) AS ns, list(DISTINCT step) AS steps,
               CASE WHEN time_ns <= collection.start_ns + collection.duration_ns + {_SOON_AFTER_NS}
                    THEN {{'stack': stack, 'callee': callee}} END AS seen
        FROM (FROM collections WHERE process = $1 AND phase != 'input') collection JOIN steps USING (process, step)
        ASOF LEFT JOIN (SELECT time_ns, stack, callee FROM samples WHERE process = $1 AND worker IS NULL)
        ON collection.start_ns <= time_ns
        WHERE {ORDINARY} GROUP BY ALL
        """,
        [process],
    ):
        if (row["kind"], row["phase"]) in times.phases:
            seen = row["seen"] or {"stack": None, "callee": None}
            frames, ns = stacks[seen["stack"]], round(row["ns"] * times.weights[row["kind"]])
            pieces.append(
                SampledPiece(
                    phase=row["phase"],
                    place=place_of(frames),
                    ns=ns,
                    sampled_ns=ns,
                    activity=collection_activity(seen["callee"]),
                    step_kind=row["kind"],
                    frames=frames,
                    steps=frozenset(row["steps"]),
                    seen_ns=row["ns"],
                    comes_in_bursts=True,
                )
            )
    return pieces
