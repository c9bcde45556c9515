"""Finds each collective on every rank, aligns the ranks' clocks, and splits waiting from transfer.

No rank can finish a collective before the last has joined it, and then all finish together. So the ends give the
clocks' offsets, and the time from a rank's start to the last rank's start is waiting.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from stepscope.contract.results import Located, select_keys
from stepscope.store.arrays import Array, pick
from stepscope.store.database import Database

_ENDS_AGREE_NS = 1_000_000
# Ends may also differ by this share of the longest member, since a busy host wakes gloo's threads late.
_ENDS_AGREE_SHARE = 0.25
_LOWEST = np.iinfo(np.int64).min

# Bus bandwidth is defined as in NVIDIA's nccl-tests, by how often all of the buffer but a rank's own share crosses the
# busiest link.
_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1, "gather": 1, "scatter": 1}
_SENT_WHOLE = ("broadcast", "reduce", "send_recv", "send", "recv")

# After a restart, a rank has recorded the same step twice. This is SQL for a table with the later rows only.
LATEST = """(
    SELECT * EXCLUDE (began_ns) FROM {table} JOIN (SELECT process, start_ns AS began_ns FROM processes) USING (process)
    QUALIFY step IS NULL OR process = arg_max(process, (began_ns, process)) OVER (PARTITION BY rank, step)
)"""


class _Collective(Located):
    name: Annotated[str, "Such as `all_reduce`"]
    bytes: Annotated[int | None, "The larger of its input and its output; the median, if sizes vary"]
    group_size: Annotated[int | None, "The number of ranks that take part"]
    phase: Annotated[str, "The phase that issues it"]


class CollectiveRow(_Collective):
    """The calls of one collective from one phase and line, with sizes that are within a factor of two."""

    calls: Annotated[float, "Calls per rank and step"]
    time_ns: Annotated[int, "Time in them, per rank and step"]
    wait_ns: Annotated[int | None, "The part of `time_ns` before the last rank has joined"]
    exposed_ns: Annotated[int, "The part of `time_ns` in which the rank computes nothing"]
    transfer_call_ns: Annotated[int, "The median transfer of one call"]
    includes_waiting: Annotated[bool, "Whether transfer may hold waiting, so that bandwidths are lower bounds"]
    bandwidth: Annotated[int | None, "Its bytes a second of transfer"]
    bus_bandwidth: Annotated[int | None, "What each link carries, as nccl-tests defines it"]


@dataclass
class MatchedCollectives:
    """Every collective of every rank, with an element for each in the arrays."""

    # Besides what `_load` selects, there are `wait` (-1 without a counterpart), `waited` (the part of it that is
    # counted) and `is_last` (whether this rank joined last).
    columns: dict[str, Array]
    # Ranks that wait for each other, even through others, have the same number here.
    islands: dict[int, int]
    # This is how far each process's clock is usually ahead of the first one that it communicates with.
    offsets: dict[int, int]


def match_collectives(database: Database) -> MatchedCollectives:
    columns = _load(database)
    processes, node = np.unique(columns["process"], return_inverse=True)
    # In a broadcast and its like, a rank that only sends can finish early, so their ends say nothing of the clocks.
    start, end, ends_together = columns["start"], columns["end"], ~columns["is_rooted"]

    # The rows of one collective on all its ranks share an instance number, and unmatched rows have -1.
    instance = np.where(columns["counts_agree"], columns["place"], -1)
    window = _windows(columns["step"])
    offset, _ = _drifting_offsets(np.where(ends_together, instance, -1), node, window, end, len(processes))
    agrees = _ends_agree(instance, start - offset, end - offset)
    checked = (instance >= 0) & ends_together
    if np.count_nonzero(agrees & checked) < np.count_nonzero(checked) / 2:
        # The offsets came from false pairs.
        offset[:], instance[:] = 0, -1
    instance[~agrees & ends_together] = -1
    _match_by_ends(columns, instance, start - offset, end - offset)

    offset, is_aligned = _drifting_offsets(np.where(ends_together, instance, -1), node, window, end, len(processes))
    arrival, usual = start - offset, _medians(node, offset, len(processes))
    last_arrival = _largest(instance, arrival)
    wait = np.where(instance >= 0, (last_arrival - arrival).clip(0, end - start), -1)
    offsets = dict(zip(processes[is_aligned].tolist(), usual[is_aligned].tolist(), strict=True))
    columns["wait"] = wait
    columns["waited"] = (start + wait - (end - columns["counted"])).clip(0, columns["counted"])
    columns["is_last"] = (instance >= 0) & (arrival == last_arrival)
    return MatchedCollectives(columns, _islands(columns, instance), offsets)


def collective_table(
    database: Database, columns: dict[str, Array], rank_steps: int, has_all_ranks: bool
) -> list[CollectiveRow]:
    """Sum up some of the matched collectives, which come from `rank_steps` steps over all ranks."""
    described = database.rows(
        """
        SELECT DISTINCT hash(name, bytes, group_size, phase, file, line) AS description,
               name, bytes, group_size, phase, file, line, function
        FROM collectives
        """
    )
    by_hash = {row["description"]: select_keys(_Collective, row) for row in described}
    order = np.argsort(columns["description"], kind="stable")
    alike: dict[object, list[tuple[Array, _Collective]]] = defaultdict(list)
    for rows in filter(len, np.split(order, np.flatnonzero(np.diff(columns["description"][order])) + 1)):
        each = by_hash[int(columns["description"][rows[0]])]
        # Sizes that vary with the data would each get a row, so those within a factor of two share one.
        magnitude = None if each["bytes"] is None else each["bytes"].bit_length()
        place = each["phase"], each["file"], each["line"], each["function"]
        alike[each["name"], magnitude, each["group_size"], place].append((rows, each))
    table = [_collective_row(columns, parts, rank_steps, has_all_ranks) for parts in alike.values()]
    return sorted(table, key=lambda row: (-row["exposed_ns"], -row["time_ns"], str(row)))


def _collective_row(
    columns: dict[str, Array], parts: list[tuple[Array, _Collective]], rank_steps: int, has_all_ranks: bool
) -> CollectiveRow:
    rows, first = np.concatenate([rows for rows, _ in parts]), parts[0][1]
    sizes = np.concatenate([np.full(len(own), each["bytes"] or 0, float) for own, each in parts])
    wait = columns["wait"][rows]
    is_split = bool((wait >= 0).any())
    timed = wait >= 0 if is_split else np.ones(len(rows), bool)
    transfer = float(np.median((columns["end"][rows] - columns["start"][rows] - wait.clip(min=0))[timed]))
    size = None if first["bytes"] is None else round(np.median(sizes[timed]))
    bandwidth = round(size * 1e9 / transfer) if size and transfer > 0 else None
    factor = _bus_factor(first["name"], first["group_size"])
    return {
        **first,
        "bytes": size,
        "calls": len(rows) / rank_steps,
        "time_ns": round(columns["counted"][rows].sum() / rank_steps),
        "wait_ns": round(columns["waited"][rows].sum() / rank_steps) if is_split else None,
        "exposed_ns": round(columns["exposed"][rows].sum() / rank_steps),
        "transfer_call_ns": round(transfer),
        "includes_waiting": not (is_split and has_all_ranks),
        "bandwidth": bandwidth,
        "bus_bandwidth": round(bandwidth * factor) if bandwidth and factor else None,
    }


def _bus_factor(name: str, members: int | None) -> float | None:
    if name in _SENT_WHOLE:
        return 1
    return _PASSES[name] * (members - 1) / members if name in _PASSES and members else None


def _islands(columns: dict[str, Array], instance: Array) -> dict[int, int]:
    ranks, node = np.unique(columns["rank"][instance >= 0], return_inverse=True)
    shared = np.unique(instance[instance >= 0], return_inverse=True)[1]
    return dict(zip(ranks.tolist(), _first_of_island(shared, node, len(ranks)).tolist(), strict=True))


def _load(database: Database) -> dict[str, Array]:
    """Read all collectives, and give each a `place` that its counterparts on the other ranks share.

    Ranks issue a group's collectives in one order. gloo's threads may swap two, so sizes are compared as well.
    """
    return database.arrays(
        f"""
        WITH named AS (
            SELECT process, rank, coalesce(step, -1) AS step, start_ns, duration_ns, counted_ns, exposed_ns,
                   blocking_ns,
                   name IN ('broadcast', 'reduce', 'gather', 'scatter') AS is_rooted,
                   group_size IS NULL AND world_size IS NOT NULL AS has_unknown_members, hash(process_group) AS team,
                   hash(process_group, if(name IN ('send', 'recv'), 'send_recv', name),
                        if(name IN ('all_to_all', 'send_recv', 'dispatch', 'combine'), NULL, bytes)) AS kind,
                   hash(name, bytes, group_size, phase, file, line) AS description
            FROM {LATEST.format(table="collectives")} JOIN (SELECT process, world_size FROM processes) USING (process)
        ), counts AS (
            SELECT kind, step, team, min(calls) = max(calls) AS is_even, count(*) AS members
            FROM (SELECT kind, step, team, rank, count(*) AS calls FROM named GROUP BY ALL) GROUP BY ALL
        ), present AS (
            SELECT team, step, count(DISTINCT rank) AS present FROM named GROUP BY ALL
        ), placed AS (
            SELECT *, row_number() OVER (PARTITION BY rank, kind, step ORDER BY start_ns) AS position FROM named
        )
        SELECT process, rank, step, start_ns AS start, start_ns + duration_ns AS "end", counted_ns AS counted,
               exposed_ns AS exposed, blocking_ns AS blocking, is_rooted, kind, description, has_unknown_members,
               if(has_unknown_members, least(present, 2), present) AS present,
               is_even AND members = present AND members > 1 AND NOT has_unknown_members AS counts_agree,
               (hash(kind, step, position) >> 2)::BIGINT AS place
        FROM placed JOIN counts USING (kind, step, team) JOIN present USING (team, step) ORDER BY process, start_ns
        """
    )


def _largest(instance: Array, values: Array) -> Array:
    """Return for each row the largest value among the rows of its instance."""
    distinct, group = np.unique(instance, return_inverse=True)
    largest = np.full(len(distinct), _LOWEST)
    np.maximum.at(largest, group, values)
    chosen: Array = largest[group]
    return chosen


def _medians(groups: Array, values: Array, size: int) -> Array:
    """Return each group's median in exact integer arithmetic, or 0 for an empty group."""
    ordered, counts = np.append(values[np.lexsort((values, groups))], 0), np.bincount(groups, minlength=size)
    first = np.cumsum(counts) - counts
    low, high = ordered[first + (counts - 1) // 2], ordered[first + counts // 2]
    return np.where(counts > 0, low + (high - low) // 2, 0)


def _windows(step: Array) -> Array:
    """Number the runs of consecutive steps. A row outside all steps goes with the one before it."""
    steps = np.unique(step[step >= 0])
    latest = np.maximum.accumulate(np.where(step >= 0, np.arange(len(step)), 0))
    window: Array = np.searchsorted(steps[1:][np.diff(steps) > 1], step[latest], side="right")
    return window


def _drifting_offsets(instance: Array, node: Array, window: Array, end: Array, nodes: int) -> tuple[Array, Array]:
    """Return each row's clock offset, and whether each process shares any collective.

    Clocks drift between windows, so each window corrects its process's offset as far as its own collectives allow.
    """
    offset, takes_part = _offsets(instance, node, end, nodes)
    offset, windows = offset[node], int(window.max(initial=0)) + 1
    if windows > 1:
        part = node * windows + window
        offset += _offsets(instance, part, end - offset, nodes * windows)[0][part]
    return offset, takes_part


def _offsets(instance: Array, node: Array, end: Array, nodes: int) -> tuple[Array, Array]:
    """Return each process's clock offset, and whether it shares any collective.

    Offsets spread from one process to those that share a collective with it, and on from them.
    """
    rows = instance >= 0
    instances, instance = np.unique(instance[rows], return_inverse=True)
    node, end = node[rows], end[rows]
    offset, takes_part = np.zeros(nodes, np.int64), np.bincount(node, minlength=nodes) > 0
    is_known = (_first_of_island(instance, node, nodes) == np.arange(nodes)) | ~takes_part
    while not is_known.all():
        known = is_known[node]
        reference = _medians(instance[known], (end - offset[node])[known], len(instances))
        new = ~known & (np.bincount(instance[known], minlength=len(instances)) > 0)[instance]
        offset += _beyond_scatter(node[new], (end - reference[instance])[new], nodes)
        is_known[node[new]] = True
    return offset, takes_part


def _beyond_scatter(node: Array, gaps: Array, nodes: int) -> Array:
    """Return each node's median gap, or 0 if its gaps scatter by more, as when a busy host notes gloo's ends late."""
    typical = _medians(node, gaps, nodes)
    return np.where(np.abs(typical) > _medians(node, np.abs(gaps - typical[node]), nodes), typical, 0)


def _first_of_island(instance: Array, node: Array, nodes: int) -> Array:
    """Return for each node the lowest one that it is connected to through shared instances."""
    first = np.arange(nodes)
    while True:
        lowest, reached = np.full(instance.max(initial=0) + 1, nodes), first.copy()
        np.minimum.at(lowest, instance, first[node])
        np.minimum.at(reached, node, lowest[instance])
        if (reached == first).all():
            return first
        first = reached[reached]


def _ends_agree(instance: Array, start: Array, end: Array) -> Array:
    first_end = -_largest(instance, -end)
    slack = np.maximum(_ENDS_AGREE_NS, _ENDS_AGREE_SHARE * _largest(instance, end - start))
    agree: Array = (_largest(instance, end) - first_end <= slack) | (_largest(instance, start) <= first_end)
    return agree


def _match_by_ends(columns: dict[str, Array], instance: Array, start: Array, end: Array) -> None:
    """Match the rest by their ends, for captures that lost events or do not say which ranks take part."""
    left = np.flatnonzero((instance < 0) & (columns["present"] > 1))
    left = left[np.lexsort((end[left], columns["kind"][left]))]
    for rows in np.split(left, np.flatnonzero(np.diff(columns["kind"][left])) + 1):
        while len(rows):
            rank = columns["rank"][rows]
            kept, anchor = _around_anchors(rows[rank == rank.min()], rows, columns, start, end)
            instance[kept] = (1 << 62) + anchor
            rows = rows[(instance[rows] < 0) & (rank > rank.min()) & columns["has_unknown_members"][rows]]


def _around_anchors(
    anchors: Array, rows: Array, columns: dict[str, Array], start: Array, end: Array
) -> tuple[Array, Array]:
    """Join each row to the anchor with the nearest end, if enough ranks then do. Return the rows and anchors."""
    rank = columns["rank"][rows]
    anchor = anchors[np.searchsorted(end[anchors[:-1]] + np.diff(end[anchors]) // 2, end[rows])]
    distance = np.abs(end[rows] - end[anchor])
    order = np.lexsort((distance, rank, anchor))
    is_nearest = np.append(True, (np.diff(anchor[order]) != 0) | (np.diff(rank[order]) != 0))
    overlaps = (start[rows] <= end[anchor]) & (start[anchor] <= end[rows])
    kept = order[is_nearest & (overlaps & (distance <= _ENDS_AGREE_NS))[order]]
    _, group, members = np.unique(anchor[kept], return_inverse=True, return_counts=True)
    kept = kept[members[group] >= pick(columns["present"], anchor[kept])]
    return rows[kept], anchor[kept]
