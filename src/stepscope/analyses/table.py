"""What every table command does to its result: it adds the capture's warnings, sorts the rows and limits them."""

from numbers import Number
from typing import Any, TypeVar, cast

from stepscope.contract.errors import StepscopeError
from stepscope.contract.results import TableResult
from stepscope.contract.warnings import WarningRow
from stepscope.store.database import Database

Arranged = TypeVar("Arranged", bound=TableResult[Any])

_ASCENDING_NUMBERS = ("step", "rank", "process", "device", "line", "start_ns", "index")


def capture_warnings(database: Database) -> list[WarningRow]:
    """List what was dropped or repaired in reading. Equal warnings of several ranks become one."""
    return database.rows_as(
        WarningRow,
        "SELECT code, sum(count)::BIGINT AS count, message FROM warnings GROUP BY code, message ORDER BY code, message",
    )


def arrange(table: Arranged, sort: str | None, limit: int | None) -> Arranged:
    """Sort by a column, named with or without `_ns` and optionally with `:asc` or `:desc`. Nulls go last."""
    rows, column = table["rows"], None
    if limit is not None and limit < 0:
        raise StepscopeError(f"the limit must be 0 or more, not {limit}")
    if sort:
        name, _, direction = sort.rpartition(":") if sort.endswith((":asc", ":desc")) else (sort, "", "")
        column = name if name in table["columns"] else f"{name}_ns"
        if column not in table["columns"]:
            choices = ", ".join(table["columns"])
            raise StepscopeError(f"cannot sort by {sort!r}; use one of {choices}, optionally with :asc or :desc")
        known = [row for row in rows if row[column] is not None]
        is_amount = bool(known) and isinstance(known[0][column], Number) and column not in _ASCENDING_NUMBERS
        try:
            known.sort(key=lambda row: row[column], reverse=direction == "desc" if direction else is_amount)
        except TypeError:
            raise StepscopeError(f"cannot sort by {column!r}: its values have no order") from None
        rows = known + [row for row in rows if row[column] is None]
    total = table.get("total_rows", len(rows))
    return cast(Arranged, {**table, "rows": rows[:limit], "sorted_by": column, "total_rows": total})
