"""The command `ranks`. It reads the small tables of all ranks, and the others of two at most."""

from collections.abc import Callable, Iterable
from itertools import groupby
from statistics import median

import numpy as np

from stepscope.analyses.common.provenance import is_watched
from stepscope.analyses.ranks.cause import find_cause
from stepscope.analyses.ranks.collectives import LATEST, MatchedCollectives, match_collectives, traffic
from stepscope.analyses.ranks.last_places import last_places
from stepscope.analyses.ranks.lateness import Lateness, by_own_work, by_waits
from stepscope.analyses.table import Data
from stepscope.contract.warnings import (
    CLOCKS_UNALIGNED,
    COLLECTIVES_UNMATCHED,
    FEW_COMPARED_STEPS,
    GROUPS_UNKNOWN,
    NO_COLLECTIVES,
    ONE_RANK,
    RANK_WITHOUT_COLLECTIVES,
    RANKS_MISSING,
    warning,
)
from stepscope.store.arrays import Array
from stepscope.store.database import Database, Row, literal
from stepscope.store.schema import PHASES, STEP_KINDS

_COMMUNICATION = ("wait_ns", "transfer_ns", "exposed_ns", "overlapped_ns", "blocking_ns", "last_share")
_COLUMNS = [
    *("rank", "steps", "step_ns", "step_mean_ns", "late_ns", *_COMMUNICATION, "clock_offset_ns"),
    *(f"{phase}_ns" for phase in PHASES),
]


def compare_ranks(database: Database, of_rank: Callable[[int], Database]) -> Data:
    kinds = database.value("SELECT list(DISTINCT kind) FROM steps")
    kind = min(kinds, key=STEP_KINDS.index) if kinds else None
    rows = _step_times(database, kind)
    step_ns = median(times) if (times := [row["step_mean_ns"] for row in rows.values() if row["steps"]]) else 0
    matched = match_collectives(database)
    columns, step_counts = _in_compared_steps(database, matched, kind)
    for rank, figures in _communication(columns, step_counts).items():
        rows[rank] |= figures
    for process in database.rows("SELECT process, rank FROM processes ORDER BY start_ns"):
        if process["process"] in matched.offsets:
            rows[process["rank"]]["clock_offset_ns"] = matched.offsets[process["process"]]
    world_size = database.value("SELECT max(world_size) FROM processes")
    lateness = _lateness(database, kind, columns, step_ns, world_size, matched.islands)
    for rank, late_ns in zip(lateness.ranks.tolist(), lateness.mean.tolist(), strict=True) if lateness else ():
        rows[rank]["late_ns"] = round(late_ns)
    late = _followed(lateness, rows, of_rank) if lateness and lateness.late else None
    return {
        "straggler": late and late["ranks"][0],
        "late": late,
        "uneven": lateness.uneven if lateness and not late else None,
        "ranks": len(rows),
        "communication": _typical(list(rows.values())),
        "compared_steps": len(lateness.steps) if lateness else 0,
        "kind": kind,
        "world_size": world_size,
        "missing_ranks": (missing := _missing(rows, world_size)),
        "columns": _COLUMNS,
        "rows": list(rows.values()),
        "collectives": traffic(database, columns, sum(step_counts.values()), has_all_ranks=not missing),
        "last_places": last_places(database) if len(rows) > 1 or missing else [],
        "warnings": _warnings(database, list(rows.values()), world_size, missing, columns, lateness),
    }


def has_ranks(database: Database) -> bool:
    query = "SELECT count(DISTINCT rank) > 1 OR max(world_size) > 1 OR EXISTS (FROM collectives) FROM processes"
    return bool(database.value(query))


def ranks_summary(comparison: Data) -> Row:
    """What a summary holds of it, which does not grow with the number of ranks."""
    left_out = ("columns", "rows", "collectives", "missing_ranks", "warnings")
    return {key: value for key, value in comparison.items() if key not in left_out}


def pace_setter(comparison: Data) -> int:
    """The straggler, or else the rank that comes nearest to being one."""
    if comparison["straggler"] is not None:
        return int(comparison["straggler"])
    return int(max(comparison["rows"], key=lambda row: (row["steps"] > 0, row["late_ns"] or 0))["rank"])


def _typical(rows: list[Row]) -> Row:
    known = {key: [row[key] for row in rows if row[key] is not None] for key in _COMMUNICATION[:4]}
    return {key: round(median(values)) if values else None for key, values in known.items()}


def _step_times(database: Database, kind: str | None) -> dict[int, Row]:
    means = ", ".join(f"(avg({phase}_ns) FILTER (steady))::BIGINT AS {phase}_ns" for phase in PHASES)
    rows = database.rows(
        f"""
        SELECT * REPLACE (coalesce(steps, 0) AS steps) FROM (SELECT DISTINCT rank FROM processes) LEFT JOIN (
            SELECT rank, count(*) AS steps, (median(duration_ns) FILTER (steady))::BIGINT AS step_ns,
                   (avg(duration_ns) FILTER (steady))::BIGINT AS step_mean_ns, {means}
            FROM {LATEST.format(table="steps")} WHERE kind = {literal(kind or "")} GROUP BY rank
        ) USING (rank) ORDER BY rank
        """
    )
    for row in rows:
        row["steps"] *= row["step_ns"] is not None
    return {row["rank"]: dict.fromkeys(_COLUMNS) | row for row in rows}


def _in_compared_steps(
    database: Database, matched: MatchedCollectives, kind: str | None
) -> tuple[dict[str, Array], dict[int, int]]:
    """The collectives that figures are of, and each rank's number of such steps. Without steps, a capture is one."""
    columns = matched.columns | {"wait": matched.wait, "is_last": matched.is_last}
    last_arrival = columns["start"] + matched.wait
    columns["waited"] = (last_arrival - (columns["end"] - columns["counted"])).clip(0, columns["counted"])
    if kind is None:
        return columns, dict.fromkeys(np.unique(columns["rank"]).tolist(), 1)
    # A window takes some ranks longer to open than others, and its first step shows that as waiting.
    steps = database.arrays(
        f"""
        WITH recorded AS (
            SELECT rank, step, watched, recorded,
                   recorded > 0.99 AND (NOT watched OR step - 1 = lag(step) OVER (PARTITION BY rank ORDER BY step))
                   AS is_clean
            FROM {LATEST.format(table="steps")} JOIN (SELECT process, watched FROM processes) USING (process)
            WHERE kind = {literal(kind)} AND (process, step) IN (SELECT (process, step) FROM collectives)
        )
        SELECT rank, step FROM recorded QUALIFY is_clean OR NOT coalesce(bool_or(is_clean) OVER (), false)
        """
    )
    kept = np.isin(columns["rank"] << 40 | columns["step"], steps["rank"] << 40 | steps["step"])
    counts = np.unique(steps["rank"], return_counts=True)
    return {name: values[kept] for name, values in columns.items()}, dict(
        zip(*map(np.ndarray.tolist, counts), strict=True)
    )


def _communication(columns: dict[str, Array], step_counts: dict[int, int]) -> dict[int, Row]:
    ranks, group = np.unique(columns["rank"], return_inverse=True)
    is_matched = columns["wait"] >= 0
    amounts = (
        columns["waited"],
        columns["counted"] * is_matched,
        columns["counted"],
        columns["exposed"],
        columns["blocking"],
    )
    sums = (np.bincount(group, each).tolist() for each in (*amounts, is_matched, columns["is_last"]))
    figures = {}
    for rank, waited, split, counted, exposed, blocking, pairs, last in zip(ranks.tolist(), *sums, strict=True):
        totals = (waited, split - waited) if pairs else (None, None)
        times = *totals, exposed, counted - exposed, blocking
        per_step = [ns if ns is None else round(ns / step_counts[rank]) for ns in times]
        figures[rank] = dict(zip(_COMMUNICATION, (*per_step, last / pairs if pairs else None), strict=True))
    return figures


def _lateness(
    database: Database,
    kind: str | None,
    columns: dict[str, Array],
    step_ns: float,
    world_size: int | None,
    islands: dict[int, int],
) -> Lateness | None:
    whole_run, more_cpu = None, dict[int, float]()
    if kind and is_watched(database) and (world_size or 0) > 1:
        whole_run, more_cpu = by_own_work(database, kind, step_ns, islands)
    span = step_ns or database.value("SELECT median(end_ns - start_ns) FROM processes")
    recorded = by_waits(columns, span, islands, more_cpu) if (columns["wait"] >= 0).any() else None
    if whole_run and recorded:  # the whole run is the better witness, unless it misses much of the cause
        return recorded if recorded.saving_ns > 1.5 * whole_run.saving_ns else whole_run
    return whole_run or recorded


def _followed(lateness: Lateness, rows: dict[int, Row], of_rank: Callable[[int], Database]) -> Row:
    straggler, peer = lateness.late[0], lateness.peer
    late_ns, row = rows[straggler]["late_ns"], int(np.searchsorted(lateness.ranks, straggler))
    return {
        "ranks": lateness.late,
        "peer": peer,
        "basis": lateness.basis,
        "late_ns": late_ns,
        "late_steps": int(np.count_nonzero(lateness.excess[row] >= late_ns / 4)),
        "saving_ns": round(lateness.saving_ns),
        **find_cause(of_rank(straggler), of_rank(peer), late_ns, lateness.basis == "steps"),
    }


def _missing(present: Iterable[int], world_size: int | None) -> list[int]:
    return sorted(set(range(min(world_size or 0, 1 << 20))).difference(present))


# MERGED What makes a comparison of ranks less sure than it looks.

_FEW_STEPS = 3
_RANGES_LISTED = 8


def rank_ranges(ranks: list[int]) -> str:
    """As in "0, 2-5"."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda at: at[1] - at[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_RANGES_LISTED]]
    return ", ".join(texts) + (f" and {more:,} more" if (more := sum(map(len, runs[_RANGES_LISTED:]))) else "")


def _warnings(
    database: Database,
    rows: list[Row],
    world_size: int | None,
    missing: list[int],
    columns: dict[str, Array],
    lateness: Lateness | None,
) -> list[Row]:
    found, count = [], len(rows)
    if missing:
        message = (
            f"Only {count:,} of the job's {world_size:,} ranks {'is' if count == 1 else 'are'} here (missing: "
            f"{rank_ranges(missing)}). The straggler may be a missing one, and waiting for it counts as transfer."
        )
        found.append(warning(RANKS_MISSING, message))
    elif count == 1:
        found.append(warning(ONE_RANK, "There is only one rank, so there is nothing to compare."))
    if count > 1 and not len(columns["rank"]):
        remedy = "No window covered one." if is_watched(database) else "For NCCL, record with the CUDA activity."
        found.append(warning(NO_COLLECTIVES, f"No collective was recorded in a step, so waits are unknown. {remedy}"))
    elif count > 1 and (unmatched := int(np.count_nonzero(columns["wait"] < 0))):
        message = (
            f"{unmatched:,} of {len(columns['wait']):,} collectives have no counterpart on the other ranks. They "
            "count as exposed or overlapped, but not as waiting or transfer."
        )
        found.append(warning(COLLECTIVES_UNMATCHED, message))
    if len(columns["rank"]) and (silent := [row["rank"] for row in rows if row["exposed_ns"] is None]):
        message = f"No collective was recorded in a step of rank {rank_ranges(silent)}, so waits for it are unknown."
        found.append(warning(RANK_WITHOUT_COLLECTIVES, message))
    if count > 1 and columns["has_unknown_members"].any():
        message = (
            "The job has subgroups, and the capture does not say which one runs each collective. Those that end "
            "together are taken for one, and the ranks' clocks to agree."
        )
        found.append(warning(GROUPS_UNKNOWN, message))
    elif any(row["wait_ns"] is not None and row["clock_offset_ns"] is None for row in rows):
        message = "No collective ends on all its ranks together, so waits hold any difference between their clocks."
        found.append(warning(CLOCKS_UNALIGNED, message))
    if lateness and lateness.late and len(lateness.steps) < _FEW_STEPS and not is_watched(database):
        message = "The straggler was found in so few steps that it may be chance, or a profiler that started late."
        found.append(warning(FEW_COMPARED_STEPS, message))
    return found
