"""The host's time over all steady steps, from stack samples. Costs that come every Nth step are averaged in."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stepscope.analyses.common.scope import ORDINARY
from stepscope.analyses.common.stacks import NO_LINE, Line, StackFrame, StackTable
from stepscope.diagnose.activities import built_in_callee, evident_activity
from stepscope.diagnose.budget.pieces import Activity, SampledPiece
from stepscope.store.database import Database, Row
from stepscope.store.schema import PHASES

_JUST_AFTER_NS = 500_000  # a collection holds the GIL, so the sample that it delayed comes as it ends
# Checkpoints, logging and a loader's restarts fall in these, and the few steps before a window may have none.
_OCCASIONAL = ("input", "other")


def place_of(frames: Sequence[StackFrame]) -> Line:
    return next((frame.place for frame in reversed(frames) if frame.is_users), NO_LINE)


@dataclass
class StepTimes:
    """Means per step of the main kind, with the other kinds' steps averaged in."""

    steps: int
    step_ns: float
    weights: dict[str, float]  # what one ordinary step of each kind counts for
    phases: dict[tuple[str, str], float]  # by kind and phase, on the host


def step_times(database: Database, process: int, main_kind: str) -> StepTimes:
    kinds = database.rows(
        f"""
        SELECT kind, count(*) AS steps, count(*) FILTER (steady) AS steady, count(*) FILTER {ORDINARY} AS ordinary,
               avg(duration_ns - input_ns - other_ns) FILTER (steady) + avg(input_ns + other_ns) FILTER {ORDINARY} AS ns
        FROM steps WHERE process = ? AND (kind != 'other' OR kind = ?) GROUP BY kind
        """,
        [process, main_kind],
    )
    steps = next(row["steps"] for row in kinds if row["kind"] == main_kind)
    weights = {row["kind"]: row["steps"] / row["ordinary"] / steps for row in kinds}
    steady_weights = {row["kind"]: row["steps"] / row["steady"] / steps for row in kinds}
    phases = database.rows(
        f"""
        SELECT kind, phase, sum(phases.duration_ns) AS ns FROM phases JOIN steps USING (process, step)
        WHERE process = ? AND (steady OR (after_change AND phase IN {_OCCASIONAL})) GROUP BY ALL
        """,
        [process],
    )
    return StepTimes(
        steps,
        sum(row["ns"] * row["steps"] / steps for row in kinds),
        weights,
        {
            (row["kind"], row["phase"]): row["ns"]
            * (weights if row["phase"] in _OCCASIONAL else steady_weights)[row["kind"]]
            for row in phases
            if row["kind"] in weights and row["phase"] in PHASES
        },
    )


def sampled_pieces(database: Database, process: Row, times: StepTimes, stacks: StackTable) -> list[SampledPiece]:
    """They add up to each phase's exact length. Those that could be operators or Python are given as TORCH."""
    collected, collections = _collections(database, process["process"], times, stacks)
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
                  -- On a busy machine it comes later, but most of its time is still the collection's.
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
        scale = max(length - collected[kind, phase], 0) / max(sum(row["ns"] for row in rows), 1)
        for row in rows:
            frames = stacks[row["stack"]]
            callee = row["callee"] or built_in_callee(frames)
            activity = Activity.INPUT if phase == "input" else evident_activity(frames, callee) or Activity.TORCH
            samples = row["samples"] * process["watched"]
            pieces.append(
                SampledPiece(
                    phase=phase,
                    place=place_of(frames),
                    ns=row["ns"] * scale,
                    samples=samples,
                    activity=activity,
                    kind=kind,
                    frames=frames,
                    callee=callee,
                    steps=frozenset(row["steps"]),
                    seen_ns=row["ns"],
                )
            )
    return pieces + collections


def _collections(
    database: Database, process: int, times: StepTimes, stacks: StackTable
) -> tuple[Counter[tuple[str, str]], list[SampledPiece]]:
    """Their time is exact. It is shared among the stacks that were seen as collections ended."""
    rows = database.rows(
        f"""
        SELECT kind, collection.phase, sum(collection.duration_ns) AS ns, list(DISTINCT step) AS steps,
               CASE WHEN time_ns <= collection.start_ns + collection.duration_ns + 10 * {_JUST_AFTER_NS}
                    THEN {{'stack': stack, 'callee': callee}} END AS seen
        FROM (FROM collections WHERE process = $1 AND phase != 'input') collection JOIN steps USING (process, step)
        ASOF LEFT JOIN (SELECT time_ns, stack, callee FROM samples WHERE process = $1 AND worker IS NULL)
        ON collection.start_ns <= time_ns
        WHERE {ORDINARY} GROUP BY ALL
        """,
        [process],
    )
    collected: Counter[tuple[str, str]] = Counter()
    pieces = []
    for row in rows:
        if (row["kind"], row["phase"]) in times.phases:
            seen, ns = row["seen"] or {"stack": None, "callee": None}, round(row["ns"] * times.weights[row["kind"]])
            collected[row["kind"], row["phase"]] += ns
            frames, is_called = stacks[seen["stack"]], (seen["callee"] or "").rpartition(".")[2] == "collect"
            pieces.append(
                SampledPiece(
                    phase=row["phase"],
                    place=place_of(frames),
                    ns=ns,
                    kind=row["kind"],
                    activity=Activity.CALLED_COLLECTION if is_called else Activity.COLLECTION,
                    frames=frames,
                    steps=frozenset(row["steps"]),
                    seen_ns=row["ns"],
                    comes_in_bursts=True,
                )
            )
    return collected, pieces
