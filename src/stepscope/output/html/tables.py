"""Tables as the page takes them: raw figures, with the unit that each is shown in."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from stepscope.analyses.table import Data
from stepscope.output.html.places import place
from stepscope.store.database import Row

# `place` is a source line, `detail` is shown only when its row is opened, and `hidden` is only searched.
Unit = Literal[
    "text", "code", "place", "module", "detail", "hidden", "phase", "category", "yes",
    "ns", "bytes", "count", "flops", "flops/s", "bytes/s", "share", "ratio", "+ns", "+bytes",
]  # fmt: skip


class Column(NamedTuple):
    key: str
    title: str
    unit: Unit
    help: str = ""
    has_bar: bool = False


LINE = Column("place", "Line", "place", "The innermost line of your own code")
PHASE = Column("phase", "Phase", "phase")
CALLS = Column("calls", "Calls", "count")
FLOPS = Column("flops", "FLOPs", "flops", "From formulas; a multiply-add is 2")
BYTES = Column("bytes", "Moved", "bytes", "Each input read once, and each result written once")
FLOP_RATE = Column("flops_per_second", "FLOP/s", "flops/s")
BOUND = Column("bound", "Bound by", "text", "Which of the device's limits this work would reach first")
EFFICIENCY = Column("efficiency", "Of peak", "share", "The fastest possible time, as a share of the time taken")
LOST = Column("lost_ns", "Lost", "ns", "The time taken beyond the fastest possible")
RATES = (FLOP_RATE, Column("bytes_per_second", "Bytes/s", "bytes/s"), BOUND, EFFICIENCY, LOST)


def table(rows: Sequence[Row], columns: Sequence[Column], most: int) -> Data:
    """Keeps the first rows, and the columns in which they have anything."""
    kept = [{"place": place(row.get("file"), row.get("line"))} | row for row in rows[:most]]
    shown = [column for column in columns if any(_is_something(row.get(column.key), column) for row in kept)]
    return {
        "columns": [column._asdict() for column in shown],
        "rows": [[_cell(row.get(column.key)) for column in shown] for row in kept],
        "total": len(rows),
    }


def _is_something(value: object, column: Column) -> bool:
    return bool(value) if column.unit == "ns" else value not in (None, "")


def _cell(value: object) -> object:
    return float(f"{value:.6g}") if isinstance(value, float) else value
