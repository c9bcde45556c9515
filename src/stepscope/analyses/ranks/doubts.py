"""What makes a comparison of ranks less sure than it looks."""

from itertools import groupby

import numpy as np

from stepscope.analyses.ranks.lateness import Lateness
from stepscope.analyses.scope import is_watched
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
from stepscope.store.database import Database, Row

_FEW_STEPS = 3
_RANGES_LISTED = 8


def rank_ranges(ranks: list[int]) -> str:
    """As in "0, 2-5"."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda at: at[1] - at[0])]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_RANGES_LISTED]]
    return ", ".join(texts) + (f" and {more:,} more" if (more := sum(map(len, runs[_RANGES_LISTED:]))) else "")


def doubts(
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
