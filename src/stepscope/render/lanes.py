"""Spreads slices that overlap in part over extra lanes, since Perfetto drops one that does not nest."""

import contextlib
from collections.abc import Iterator

import pyarrow as pa

from stepscope.store.database import Database

MAX_LANES = 64


@contextlib.contextmanager
def with_lanes(database: Database, table: str, track: str, siblings: str) -> Iterator[str]:
    """`table` with a `lane` column. `track` names the columns of one track, and `siblings` of slices side by side."""
    # Where no two siblings overlap, everything nests. That leaves few tracks, or none, to walk through.
    crowded = database.rows(
        f"""
        SELECT DISTINCT hash({track}) AS track FROM {table}
        QUALIFY start_ns < lag(start_ns + duration_ns) OVER (PARTITION BY {siblings} ORDER BY id)
        """
    )
    moved: dict[str, list[int]] = {"process": [], "id": [], "lane": []}
    for each in crowded:
        slices = database.arrays(
            f"""
            SELECT process, id, start_ns, start_ns + duration_ns AS end_ns FROM {table}
            WHERE hash({track}) = {each["track"]} ORDER BY start_ns, end_ns DESC, id
            """
        )
        for position, lane in enumerate(_lanes(slices["start_ns"].tolist(), slices["end_ns"].tolist())):
            if lane:
                moved["process"].append(slices["process"][position])
                moved["id"].append(slices["id"][position])
                moved["lane"].append(lane)
    database.connection.register(f"{table}_lanes", pa.table(moved, pa.schema(dict.fromkeys(moved, pa.int64()))))
    try:
        yield f"(SELECT {table}.*, coalesce(lane, 0) AS lane FROM {table} LEFT JOIN {table}_lanes USING (process, id))"
    finally:
        database.connection.unregister(f"{table}_lanes")


def _lanes(starts: list[int], ends: list[int]) -> Iterator[int]:
    """A slice goes under the last to start that holds it, or else on the first lane that is free."""
    open_slices: list[list[int]] = [[]]
    for position, (start, end) in enumerate(zip(starts, ends, strict=True)):
        holders = {}
        for lane, stack in enumerate(open_slices):
            while stack and ends[stack[-1]] <= start:
                stack.pop()
            if not stack or end <= ends[stack[-1]]:
                holders[lane] = stack[-1] if stack else -1
        lane = max(holders, key=holders.__getitem__, default=min(len(open_slices), MAX_LANES - 1))
        if lane == len(open_slices):
            open_slices.append([])
        open_slices[lane].append(position)
        yield lane
