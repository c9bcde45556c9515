"""Tables as the page takes them: raw figures, with the unit that each is shown in."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from stepscope.analyses.table import Data
from stepscope.contract.units import location
from stepscope.store.database import Row

# `place` is a source line, `detail` is shown only when its row is opened, and `hidden` is only searched.
Unit = Literal[
    "text", "code", "place", "module", "detail", "hidden", "phase", "category", "yes",
    "ns", "bytes", "count", "flops", "flops/s", "bytes/s", "share", "ratio", "+ns", "+bytes",
]  # fmt: skip


class PageColumn(NamedTuple):
    key: str
    title: str
    unit: Unit
    help: str = ""
    has_bar: bool = False


LINE = PageColumn("place", "Line", "place", "The innermost line of your own code")
PHASE = PageColumn("phase", "Phase", "phase")
CALLS = PageColumn("calls", "Calls", "count")
FLOPS = PageColumn("flops", "FLOPs", "flops", "From formulas; a multiply-add is 2")
BYTES = PageColumn("bytes", "Moved", "bytes", "Each input read once, and each result written once")
FLOP_RATE = PageColumn("flops_per_second", "FLOP/s", "flops/s")
BOUND = PageColumn("bound", "Bound by", "text", "Which of the device's limits this work would reach first")
EFFICIENCY = PageColumn("efficiency", "Of peak", "share", "The fastest possible time, as a share of the time taken")
LOST = PageColumn("lost_ns", "Lost", "ns", "The time taken beyond the fastest possible")
RATES = (FLOP_RATE, PageColumn("bytes_per_second", "Bytes/s", "bytes/s"), BOUND, EFFICIENCY, LOST)


def table(rows: Sequence[Row], columns: Sequence[PageColumn], most: int) -> Data:
    """Keeps the first rows, and the columns in which they have anything."""
    kept = [{"place": place(row.get("file"), row.get("line"))} | row for row in rows[:most]]
    shown = [column for column in columns if any(_is_something(row.get(column.key), column) for row in kept)]
    return {
        "columns": [column._asdict() for column in shown],
        "rows": [[_cell(row.get(column.key)) for column in shown] for row in kept],
        "total": len(rows),
    }


def _is_something(value: object, column: PageColumn) -> bool:
    return bool(value) if column.unit == "ns" else value not in (None, "")


def _cell(value: object) -> object:
    return float(f"{value:.6g}") if isinstance(value, float) else value


# MERGED How the page names a source line.

_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib/python[\d.]+)/")


def place(file: str | None, line: int | None) -> str | None:
    """The same in every view, because links find their evidence by it."""
    if not file:
        return None
    return _INSTALLED.sub("", location(file, line or 0, None)).removesuffix(":0")
