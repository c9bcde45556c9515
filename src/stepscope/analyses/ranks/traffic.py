"""Time and bandwidth by collective. Bandwidths are defined as in NVIDIA's nccl-tests."""

from collections import defaultdict

import numpy as np

from stepscope.store.arrays import Array
from stepscope.store.database import Database, Row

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
