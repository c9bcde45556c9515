"""Finds each collective on every rank, aligns the ranks' clocks, and splits waiting from transfer.

No rank can finish a collective before the last has joined it, and then all finish together. So the ends give the
clocks' offsets, and the time from a rank's start to the last rank's start is waiting.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from stepscope.store.arrays import Array, pick
from stepscope.store.database import Database, Row

_ENDS_AGREE_NS = 1_000_000
_ENDS_AGREE_SHARE = 0.25  # of the longest member, since a busy host wakes gloo's threads late
_LOWEST = np.iinfo(np.int64).min

# After a restart, a rank has recorded the same step twice.
LATEST = """(
    SELECT * EXCLUDE (began_ns) FROM {table} JOIN (SELECT process, start_ns AS began_ns FROM processes) USING (process)
    QUALIFY step IS NULL OR process = arg_max(process, (began_ns, process)) OVER (PARTITION BY rank, step)
)"""


@dataclass
class MatchedCollectives:
    """Arrays have a row per collective and rank. `wait` is -1 where no counterpart was found."""

    columns: dict[str, Array]
    instance: Array
    wait: Array
    is_last: Array
    islands: dict[int, int]  # by rank: a number that it shares with all that it waits for, even through others
    offsets: dict[int, int]  # by process: how far its clock is ahead of the first that it communicates with


def match_collectives(database: Database) -> MatchedCollectives:
    columns = _load(database)
    processes, node = np.unique(columns["process"], return_inverse=True)
    start, end, ends_together = columns["start"], columns["end"], ~columns["is_rooted"]

    instance = np.where(columns["counts_agree"], columns["place"], -1)
    offset, _ = _offsets(np.where(ends_together, instance, -1), node, end, len(processes))
    agrees = _ends_agree(instance, start - offset[node], end - offset[node])
    checked = (instance >= 0) & ends_together
    if np.count_nonzero(agrees & checked) < np.count_nonzero(checked) / 2:  # the offsets came from false pairs
        offset[:], instance[:] = 0, -1
    instance[~agrees & ends_together] = -1
    _match_by_ends(columns, instance, start - offset[node], end - offset[node])

    offset, is_aligned = _offsets(np.where(ends_together, instance, -1), node, end, len(processes))
    arrival = start - offset[node]
    last_arrival = _largest(instance, arrival)
    wait = np.where(instance >= 0, (last_arrival - arrival).clip(0, end - start), -1)
    offsets = dict(zip(processes[is_aligned].tolist(), offset[is_aligned].tolist(), strict=True))
    return MatchedCollectives(
        columns, instance, wait, (instance >= 0) & (arrival == last_arrival), _islands(columns, instance), offsets
    )


def _islands(columns: dict[str, Array], instance: Array) -> dict[int, int]:
    ranks, node = np.unique(columns["rank"][instance >= 0], return_inverse=True)
    shared = np.unique(instance[instance >= 0], return_inverse=True)[1]
    return dict(zip(ranks.tolist(), _first_of_island(shared, node, len(ranks)).tolist(), strict=True))


def _load(database: Database) -> dict[str, Array]:
    """Ranks issue a group's collectives in one order. gloo's threads may swap two, so sizes are compared as well."""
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
    """For each row, the largest value among the rows of its instance."""
    distinct, group = np.unique(instance, return_inverse=True)
    largest = np.full(len(distinct), _LOWEST)
    np.maximum.at(largest, group, values)
    chosen: Array = largest[group]
    return chosen


def medians(groups: Array, values: Array, size: int) -> Array:
    """Of integers, exactly; 0 for a group that has none."""
    ordered, counts = np.append(values[np.lexsort((values, groups))], 0), np.bincount(groups, minlength=size)
    first = np.cumsum(counts) - counts
    low, high = ordered[first + (counts - 1) // 2], ordered[first + counts // 2]
    return np.where(counts > 0, low + (high - low) // 2, 0)


def _offsets(instance: Array, node: Array, end: Array, nodes: int) -> tuple[Array, Array]:
    """Spreads from one process to those that share a collective with it, and on from them."""
    rows = instance >= 0
    instances, instance = np.unique(instance[rows], return_inverse=True)
    node, end = node[rows], end[rows]
    offset, takes_part = np.zeros(nodes, np.int64), np.bincount(node, minlength=nodes) > 0
    is_known = (_first_of_island(instance, node, nodes) == np.arange(nodes)) | ~takes_part
    while not is_known.all():
        known = is_known[node]
        reference = medians(instance[known], (end - offset[node])[known], len(instances))
        new = ~known & (np.bincount(instance[known], minlength=len(instances)) > 0)[instance]
        offset += _beyond_scatter(node[new], (end - reference[instance])[new], nodes)
        is_known[node[new]] = True
    return offset, takes_part


def _beyond_scatter(node: Array, gaps: Array, nodes: int) -> Array:
    """Each node's median gap, or 0 if its gaps scatter by more, as they do when a busy host notes gloo's ends late."""
    usual = medians(node, gaps, nodes)
    return np.where(np.abs(usual) > medians(node, np.abs(gaps - usual[node]), nodes), usual, 0)


def _first_of_island(instance: Array, node: Array, nodes: int) -> Array:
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
    """For what is left where a capture lost events, or does not say which ranks take part."""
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
    """Each row joins the anchor with the nearest end, if enough ranks then do. Gives those rows and their anchors."""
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


# MERGED Time and bandwidth by collective. Bandwidths are defined as in NVIDIA's nccl-tests.

# How often all of the buffer but a rank's own share crosses the busiest link.
_PASSES = {"all_reduce": 2, **dict.fromkeys(("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"), 1)}
_SENT_WHOLE = ("broadcast", "reduce", "send_recv", "send", "recv")


def traffic(database: Database, columns: dict[str, Array], rank_steps: int, has_all_ranks: bool) -> list[Row]:
    """A row per collective and size. Times are means per rank and step, except for `transfer_call_ns`."""
    described = database.rows(
        """
        SELECT DISTINCT hash(name, bytes, group_size, phase, file, line) AS description,
               name, bytes, group_size, phase, file, line, function
        FROM collectives
        """
    )
    by_code = {row.pop("description"): row for row in described}
    order = np.argsort(columns["description"], kind="stable")
    alike = defaultdict(list)
    for rows in filter(len, np.split(order, np.flatnonzero(np.diff(columns["description"][order])) + 1)):
        said = by_code[int(columns["description"][rows[0]])]
        # Sizes that vary with the data would each get a row, so those within a factor of two share one.
        alike[tuple((said | {"bytes": said["bytes"] and said["bytes"].bit_length()}).items())].append((rows, said))
    table = [dict(key) | _figures(columns, parts, rank_steps) for key, parts in alike.items()]
    for row in table:
        row["includes_waiting"] |= not has_all_ranks
    return sorted(table, key=lambda row: (-row["exposed_ns"], -row["time_ns"], str(row)))


def _bus_factor(name: str, members: int | None) -> float | None:
    if name in _SENT_WHOLE:
        return 1
    return _PASSES[name] * (members - 1) / members if name in _PASSES and members else None


def _figures(columns: dict[str, Array], parts: list[tuple[Array, Row]], rank_steps: int) -> Row:
    rows, said = np.concatenate([rows for rows, _ in parts]), parts[0][1]
    size = np.concatenate([np.full(len(own), each["bytes"] or 0, float) for own, each in parts])
    wait = columns["wait"][rows]
    is_split = bool((wait >= 0).any())
    timed = wait >= 0 if is_split else np.ones(len(rows), bool)
    transfer = float(np.median((columns["end"][rows] - columns["start"][rows] - wait.clip(min=0))[timed]))
    usual_size = None if said["bytes"] is None else round(np.median(size[timed]))
    bandwidth = round(usual_size * 1e9 / transfer) if usual_size and transfer > 0 else None
    factor = _bus_factor(said["name"], said["group_size"])
    return {
        "bytes": usual_size,
        "calls": len(rows) / rank_steps,
        "time_ns": round(columns["counted"][rows].sum() / rank_steps),
        "wait_ns": round(columns["waited"][rows].sum() / rank_steps) if is_split else None,
        "exposed_ns": round(columns["exposed"][rows].sum() / rank_steps),
        "transfer_call_ns": round(transfer),
        "includes_waiting": not is_split,
        "bandwidth": bandwidth,
        "bus_bandwidth": round(bandwidth * factor) if bandwidth and factor else None,
    }
