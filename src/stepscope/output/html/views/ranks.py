"""The ranks side by side, and their collectives."""

import math

from stepscope.analyses.ranks.comparison import RankRow
from stepscope.output.columns import ColumnSpec
from stepscope.output.html.tables import LINE, PHASE, table
from stepscope.output.html.view import Absent, Budget, Subject, View
from stepscope.output.text.ranks import communication_sentence, verdict_sentence
from stepscope.store.database import Row

_MOST_BARS = 128
_RANK_COLUMNS = (
    ColumnSpec("rank", "Rank", "rank"),
    ColumnSpec("step_ns", "Step", "ns", "The median"),
    ColumnSpec(
        "late_ns", "Late by", "+ns", "How much longer than a typical rank it keeps the others waiting, in a step"
    ),
    ColumnSpec("wait_ns", "Waiting", "ns", "In collectives, until the last rank joins them", has_bar=True),
    ColumnSpec("transfer_ns", "Transfer", "ns", "In collectives, once all ranks have joined"),
    ColumnSpec("exposed_ns", "Exposed", "ns", "In collectives, while it computes nothing", has_bar=True),
    ColumnSpec("unmatched_ns", "Of it unmatched", "ns", "Exposed in collectives without a counterpart in the capture"),
    ColumnSpec("overlapped_ns", "Hidden", "ns", "In collectives, behind computation"),
    ColumnSpec("last_share", "Joins last", "share", "Of its collectives"),
    ColumnSpec("clock_offset_ns", "Clock", "+ns", "How far its clock is ahead of the first rank's"),
)
_COLLECTIVE_COLUMNS = (
    ColumnSpec("name", "Collective", "code"),
    PHASE,
    LINE,
    ColumnSpec("bytes", "Size", "bytes", "The larger of its input and its output"),
    ColumnSpec("group_size", "Ranks", "count"),
    ColumnSpec("calls", "Calls", "ratio", "Per rank and step"),
    ColumnSpec("exposed_ns", "Exposed", "ns", has_bar=True),
    ColumnSpec("wait_ns", "Waiting", "ns"),
    ColumnSpec("transfer_call_ns", "One transfer", "ns", "The median"),
    ColumnSpec("bandwidth", "Bytes/s", "bytes/s", "Its size over its transfer time"),
    ColumnSpec(
        "bus_bandwidth", "Bus bytes/s", "bytes/s", "What each link carries, to compare with the hardware's figure"
    ),
    ColumnSpec("includes_waiting", "With waits", "yes", "Not all of its ranks are here, so its speed is a lower bound"),
)


def view(subject: Subject, budget: Budget) -> View:
    result = subject.ranks
    if not result or not (result["ranks"] > 1 or result["collectives"]):
        raise Absent("")
    rows, late = result["rows"], result["late"]["ranks"] if result["late"] else []
    if len(rows) > budget.rows:
        rows = sorted(rows, key=lambda row: -(row["late_ns"] or 0))
    tables = [table("Ranks", rows, _RANK_COLUMNS, budget.rows)]
    if result["collectives"]:
        collectives = [{**row, "includes_waiting": row["includes_waiting"] or None} for row in result["collectives"]]
        tables.append(table("Collectives", collectives, _COLLECTIVE_COLUMNS, budget.rows))
    whole = "rank and step" if result["kind"] else "rank over the whole capture"
    return {
        "headline": verdict_sentence(result),
        "lead": f"{communication_sentence(result)} The tables' times are of one {whole}, unless they say otherwise.",
        "bars": _bars(result["rows"], set(late)),
        "tables": tables,
        "notes": subject.notes(own=result["warnings"]),
    }


def _bars(ranks: list[RankRow], late: set[int]) -> list[Row]:
    """Of neighbours that must share a bar, the latest is drawn, so that no straggler is averaged away."""
    rows = [row for row in ranks if row["step_mean_ns"] and row["exposed_ns"] is not None]
    together = math.ceil(len(rows) / _MOST_BARS) or 1
    bars = []
    for first in range(0, len(rows), together):
        members = rows[first : first + together]
        row = max(members, key=lambda each: (each["rank"] in late, each["late_ns"] or 0))
        step = row["step_mean_ns"] or 0
        exposed = min(row["exposed_ns"] or 0, step)
        unmatched = min(row["unmatched_ns"] or 0, exposed)
        waiting = min(row["wait_ns"] or 0, exposed - unmatched)
        bars.append(
            {
                "rank": row["rank"],
                "first": members[0]["rank"],
                "last": members[-1]["rank"],
                "is_late": row["rank"] in late,
                "parts": [step - exposed, exposed - unmatched - waiting, waiting, unmatched],
            }
        )
    return bars
