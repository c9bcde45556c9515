"""Tables as the page takes them. Figures stay raw, and each column names the unit to show them in."""

from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from stepscope.output.columns import ColumnSpec
from stepscope.output.html.names import place

LINE = ColumnSpec("place", "Line", "line", "The innermost line of your own code")
OPERATOR = ColumnSpec("name", "Operator", "operator")
PHASE = ColumnSpec("phase", "Phase", "phase")


class PageTable(TypedDict):
    """This is `Table` in web/src/content.ts."""

    title: str
    columns: list[dict[str, object]]
    rows: list[list[object]]
    total: int
    depths: NotRequired[list[int]]
    full_bar: NotRequired[float]


def table(title: str, rows: Sequence[Mapping[str, Any]], columns: Sequence[ColumnSpec], most: int) -> PageTable:
    """Keep the first `most` rows, and the columns in which they have anything. `file` and `line` give a `place`."""
    kept = [{"place": place(row.get("file"), row.get("line")), **row} for row in rows[:most]]
    shown = [column for column in columns if any(_is_something(row.get(column.key), column) for row in kept)]
    return {
        "title": title,
        "columns": [described(each) for each in shown],
        "rows": [[row.get(column.key) for column in shown] for row in kept],
        "total": len(rows),
    }


def described(column: ColumnSpec) -> dict[str, object]:
    return {key: value for key, value in column._asdict().items() if key != "short_title"}


def _is_something(value: object, column: ColumnSpec) -> bool:
    return bool(value) if column.unit == "ns" else value not in (None, "", [])
