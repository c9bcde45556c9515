"""The result of `stepscope ranks`. It needs the small tables of all ranks, and the full ones of two at most."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from statistics import median
from typing import Annotated, Any, TypedDict

import numpy as np

from stepscope.analyses.common.provenance import is_watched
from stepscope.analyses.ranks.cause import StragglerCause, find_cause
from stepscope.analyses.ranks.collectives import LATEST, CollectiveRow, collective_table, match_collectives
from stepscope.analyses.ranks.last_places import LastPlace, last_places
from stepscope.analyses.ranks.lateness import Basis, Lateness, UnevenRanks, by_own_work, by_waits
from stepscope.contract import warnings as codes
from stepscope.contract.results import Rank, TableResult, columns_of, select_keys, table_of
from stepscope.contract.warnings import WarningRow, warning
from stepscope.store.arrays import Array
from stepscope.store.database import Database, literal
from stepscope.store.schema import PHASES, STEP_KINDS

_FEW_STEPS = 3
_RANGES_LISTED = 8
# A damaged capture can claim any world size.
_MOST_RANKS = 1 << 20

_PhaseMean = Annotated[int | None, "This phase of the mean steady step"]


class Communication(TypedDict):
    """A rank's time in collectives, as means over the recorded steps."""

    wait_ns: Annotated[int | None, "Before the last rank has joined them; null if none has a counterpart"]
    transfer_ns: Annotated[int | None, "After the last rank has joined them"]
    exposed_ns: Annotated[int | None, "While the rank computes nothing"]
    overlapped_ns: Annotated[int | None, "While it computes"]


class _RankSteps(TypedDict):
    rank: Rank
    steps: Annotated[int, "Its number of steps of the main kind, or 0 if none of them is steady"]
    step_ns: Annotated[int | None, "Its median steady step"]
    step_mean_ns: Annotated[int | None, "Its mean steady step"]
    late_ns: Annotated[int | None, "How much longer it works in a step than the median of the others"]


class RankRow(_RankSteps, Communication):
    """One rank's steps and communication."""

    blocking_ns: Annotated[int | None, "Exposed time that lasts until a collective ends, which findings go by"]
    unmatched_ns: Annotated[int | None, "Exposed time in collectives that have no counterpart on the other ranks"]
    last_share: Annotated[float | None, "The share of its collectives that it joins last"]
    clock_offset_ns: Annotated[int | None, "How far its clock is ahead of the first rank that it is connected to"]
    input_ns: _PhaseMean
    forward_ns: _PhaseMean
    backward_ns: _PhaseMean
    optimizer_ns: _PhaseMean
    other_ns: _PhaseMean


class LateRanks(StragglerCause):
    """The ranks that keep the others waiting, with the cause for the latest of them."""

    ranks: Annotated[list[int], "All late ranks, the latest first"]
    peer: Annotated[int, "The typical rank that the straggler is compared with"]
    basis: Annotated[Basis, "Whether lateness is from own work in all steady steps, or from waits in recorded ones"]
    late_ns: Annotated[int, "How late the straggler is in a mean step"]
    late_steps: Annotated[int, "In how many of the compared steps it is late"]
    saving_ns: Annotated[
        int, "What a step would save if they kept up, so that the slowest of the rest decided its length"
    ]


class RanksSummary(TypedDict):
    """What the summary says of a job's ranks."""

    straggler: Annotated[int | None, "The latest of the late ranks"]
    late: Annotated[LateRanks | None, "Who is late, and why"]
    uneven: Annotated[UnevenRanks | None, "With no straggler, a difference of a fifth of the step or more"]
    ranks: Annotated[int, "The number of ranks in the capture"]
    communication: Annotated[Communication, "The medians over the ranks"]
    compared_steps: Annotated[int, "The number of steps that lateness rests on"]
    kind: Annotated[str | None, "The kind of those steps"]
    world_size: Annotated[int | None, "The number of ranks in the job"]
    last_places: Annotated[list[LastPlace], "Where ranks last were, unless the job ended normally"]


class RanksResult(RanksSummary, TableResult[RankRow]):
    """The result of `stepscope ranks`."""

    missing_ranks: Annotated[list[int], "The job's ranks that the capture lacks"]
    collectives: Annotated[list[CollectiveRow], "The collectives, those with the most exposed time first"]


def compare_ranks(database: Database, of_rank: Callable[[int], Database]) -> RanksResult:
    """`database` has the small tables of all ranks, and `of_rank` opens the full tables of one."""
    kinds = database.value("SELECT list(DISTINCT kind) FROM steps")
    kind = min(kinds, key=STEP_KINDS.index) if kinds else None
    by_rank = _step_times(database, kind)
    rows = list(by_rank.values())
    world_size = database.value("SELECT max(world_size) FROM processes")
    missing = sorted(set(range(min(world_size or 0, _MOST_RANKS))).difference(by_rank))

    matched = match_collectives(database)
    columns, step_counts = _in_compared_steps(database, matched.columns, kind)
    _add_communication(by_rank, columns, step_counts)
    for process in database.rows("SELECT process, rank FROM processes ORDER BY start_ns"):
        if process["process"] in matched.offsets:
            by_rank[process["rank"]]["clock_offset_ns"] = matched.offsets[process["process"]]

    step_ns = median([row["step_mean_ns"] for row in rows if row["step_mean_ns"] is not None] or [0])
    lateness = _lateness(database, kind, columns, step_ns, matched.islands)
    if lateness:
        for rank, late_ns in zip(lateness.ranks.tolist(), lateness.mean.tolist(), strict=True):
            by_rank[rank]["late_ns"] = round(late_ns)
    late = _late_ranks(lateness, of_rank) if lateness and lateness.late else None
    result: RanksResult = {
        "straggler": late["ranks"][0] if late else None,
        "late": late,
        "uneven": lateness.uneven if lateness and not late else None,
        "ranks": len(rows),
        "communication": _median_communication(rows),
        "compared_steps": len(lateness.steps) if lateness else 0,
        "kind": kind,
        "world_size": world_size,
        "missing_ranks": missing,
        **table_of(RankRow, rows),
        "collectives": collective_table(database, columns, sum(step_counts.values()), has_all_ranks=not missing),
        "last_places": last_places(database) if len(rows) > 1 or missing else [],
    }
    return {**result, "warnings": _warnings(database, result, columns)}


def has_ranks(database: Database) -> bool:
    query = "SELECT count(DISTINCT rank) > 1 OR max(world_size) > 1 OR EXISTS (FROM collectives) FROM processes"
    return bool(database.value(query))


def ranks_summary(result: RanksResult) -> RanksSummary:
    """Leave out the parts that grow with the number of ranks."""
    return select_keys(RanksSummary, result)


def pace_setter(result: RanksResult) -> int:
    """Return the straggler, or else the rank that comes nearest to being one."""
    if result["straggler"] is not None:
        return result["straggler"]
    return max(result["rows"], key=lambda row: (row["steps"] > 0, row["late_ns"] or 0))["rank"]


def rank_ranges(ranks: list[int]) -> str:
    """Write ranks as ranges, such as "0, 2-5"."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda at: at[1] - at[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_RANGES_LISTED]]
    return ", ".join(texts) + (f" and {more:,} more" if (more := sum(map(len, runs[_RANGES_LISTED:]))) else "")


def _median_communication(rows: Sequence[Mapping[str, Any]]) -> Communication:
    known = {key: [row[key] for row in rows if row[key] is not None] for key in columns_of(Communication)}
    return select_keys(Communication, {key: round(median(times)) if times else None for key, times in known.items()})


def _step_times(database: Database, kind: str | None) -> dict[int, RankRow]:
    """Start each rank's row with its steps. Its lateness and communication are still null."""
    means = ", ".join(f"(avg({phase}_ns) FILTER (steady))::BIGINT AS {phase}_ns" for phase in PHASES)
    later = ("late_ns", *columns_of(Communication), "blocking_ns", "unmatched_ns", "last_share", "clock_offset_ns")
    rows = database.rows_as(
        RankRow,
        f"""
        SELECT * REPLACE (if(step_ns IS NULL, 0, steps) AS steps) FROM (SELECT DISTINCT rank FROM processes) LEFT JOIN (
            SELECT rank, count(*) AS steps, (median(duration_ns) FILTER (steady))::BIGINT AS step_ns,
                   (avg(duration_ns) FILTER (steady))::BIGINT AS step_mean_ns,
                   {", ".join(f"NULL AS {name}" for name in later)}, {means}
            FROM {LATEST.format(table="steps")} WHERE kind = {literal(kind or "")} GROUP BY rank
        ) USING (rank) ORDER BY rank
        """,
    )
    return {row["rank"]: row for row in rows}


def _in_compared_steps(
    database: Database, columns: dict[str, Array], kind: str | None
) -> tuple[dict[str, Array], dict[int, int]]:
    """Keep the collectives of steps that can be compared, and count each rank's. A capture without steps is one."""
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
    return {name: values[kept] for name, values in columns.items()}, Counter(steps["rank"].tolist())


def _add_communication(by_rank: dict[int, RankRow], columns: dict[str, Array], step_counts: dict[int, int]) -> None:
    ranks, group = np.unique(columns["rank"], return_inverse=True)
    is_matched = columns["wait"] >= 0
    amounts = {name: columns[name] for name in ("waited", "counted", "exposed", "blocking", "is_last")}
    amounts |= {"is_matched": is_matched, "matched_time": np.where(is_matched, columns["counted"], 0)}
    amounts["unmatched"] = np.where(is_matched, 0, columns["exposed"])
    sums = {name: np.bincount(group, values).tolist() for name, values in amounts.items()}
    for position, rank in enumerate(ranks.tolist()):
        row, steps = by_rank[rank], step_counts[rank]
        total = {name: values[position] for name, values in sums.items()}
        row["exposed_ns"] = round(total["exposed"] / steps)
        row["overlapped_ns"] = round((total["counted"] - total["exposed"]) / steps)
        row["blocking_ns"] = round(total["blocking"] / steps)
        row["unmatched_ns"] = round(total["unmatched"] / steps)
        if total["is_matched"]:
            row["wait_ns"] = round(total["waited"] / steps)
            row["transfer_ns"] = round((total["matched_time"] - total["waited"]) / steps)
            row["last_share"] = total["is_last"] / total["is_matched"]


def _lateness(
    database: Database, kind: str | None, columns: dict[str, Array], step_ns: float, islands: dict[int, int]
) -> Lateness | None:
    whole_run, more_cpu = None, dict[int, float]()
    if kind and is_watched(database) and database.value("SELECT max(world_size) > 1 FROM processes"):
        whole_run, more_cpu = by_own_work(database, kind, step_ns, islands)
    span = step_ns or database.value("SELECT median(end_ns - start_ns) FROM processes")
    recorded = by_waits(columns, span, islands, more_cpu) if (columns["wait"] >= 0).any() else None
    if whole_run and recorded:
        # The whole run is the better evidence, unless it misses much of the cause.
        return recorded if recorded.saving_ns > 1.5 * whole_run.saving_ns else whole_run
    return whole_run or recorded


def _late_ranks(lateness: Lateness, of_rank: Callable[[int], Database]) -> LateRanks:
    straggler, peer = lateness.late[0], lateness.peer
    position = int(np.searchsorted(lateness.ranks, straggler))
    late_ns = round(float(lateness.mean[position]))
    return {
        "ranks": lateness.late,
        "peer": peer,
        "basis": lateness.basis,
        "late_ns": late_ns,
        "late_steps": int(np.count_nonzero(lateness.excess[position] >= late_ns / 4)),
        "saving_ns": round(lateness.saving_ns),
        **find_cause(of_rank(straggler), of_rank(peer), late_ns, by_own_work=lateness.basis == "steps"),
    }


def _warnings(database: Database, result: RanksResult, columns: dict[str, Array]) -> list[WarningRow]:
    rows, count, missing, world_size = result["rows"], result["ranks"], result["missing_ranks"], result["world_size"]
    found = []
    if missing:
        message = (
            f"Only {count:,} of the job's {world_size:,} ranks {'is' if count == 1 else 'are'} here (missing: "
            f"{rank_ranges(missing)}). The straggler may be a missing one, and waiting for it counts as transfer."
        )
        found.append(warning(codes.RANKS_MISSING, message))
    elif count == 1:
        found.append(warning(codes.ONE_RANK, "There is only one rank, so there is nothing to compare."))
    if count > 1 and not len(columns["rank"]):
        remedy = "No window covered one." if is_watched(database) else "For NCCL, record with the CUDA activity."
        message = f"No collective was recorded in a step, so waits are unknown. {remedy}"
        found.append(warning(codes.NO_COLLECTIVES, message))
    elif count > 1 and (unmatched := int(np.count_nonzero(columns["wait"] < 0))):
        message = (
            f"{unmatched:,} of {len(columns['wait']):,} collectives have no counterpart on the other ranks. They "
            "count as exposed or overlapped, but not as waiting or transfer."
        )
        found.append(warning(codes.COLLECTIVES_UNMATCHED, message))
    if len(columns["rank"]) and (silent := [row["rank"] for row in rows if row["exposed_ns"] is None]):
        message = f"No collective was recorded in a step of rank {rank_ranges(silent)}, so waits for it are unknown."
        found.append(warning(codes.RANK_WITHOUT_COLLECTIVES, message))
    if count > 1 and columns["has_unknown_members"].any():
        message = (
            "The job has subgroups, and the capture does not say which one runs each collective. Those that end "
            "together are taken for one, and the ranks' clocks to agree."
        )
        found.append(warning(codes.GROUPS_UNKNOWN, message))
    elif any(row["wait_ns"] is not None and row["clock_offset_ns"] is None for row in rows):
        message = "No collective ends on all its ranks together, so waits hold any difference between their clocks."
        found.append(warning(codes.CLOCKS_UNALIGNED, message))
    if result["late"] and result["compared_steps"] < _FEW_STEPS and not is_watched(database):
        message = "The straggler was found in so few steps that it may be chance, or a profiler that started late."
        found.append(warning(codes.FEW_COMPARED_STEPS, message))
    return found
