"""What commands' results are declared with.

A result is a TypedDict, so mypy checks every key and the value is already the command's JSON. Each key says what it
means, through `Annotated` or one of the aliases below, and the reference is made from that.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Generic, NotRequired, TypedDict, TypeVar, cast

from stepscope.contract.warnings import WarningRow

RowType = TypeVar("RowType")

Warnings = Annotated[list[WarningRow], "What was dropped, repaired or left in doubt"]
Rank = Annotated[int, "The process's rank"]
Phase = Annotated[str | None, "`input`, `forward`, `backward`, `optimizer` or `other`"]
SourceFile = Annotated[str | None, "The file of your own code"]
SourceLine = Annotated[int | None, "The line in that file"]
SourceFunction = Annotated[str | None, "The function that holds the line"]


class Located(TypedDict):
    """A place in the user's own code, as far as it is known."""

    file: SourceFile
    line: SourceLine
    function: SourceFunction


class TableResult(TypedDict, Generic[RowType]):
    """A result with rows. A command that has more to say subclasses it."""

    columns: Annotated[list[str], "The keys of each row, in order"]
    rows: Annotated[list[RowType], "The table"]
    warnings: Warnings
    sorted_by: NotRequired[Annotated[str | None, "The column that `--sort` named"]]
    total_rows: NotRequired[Annotated[int, "The number of rows before `--limit`"]]


def columns_of(row_type: type) -> list[str]:
    """The keys of a TypedDict in the order of their declaration, with inherited ones first."""
    return list(row_type.__annotations__)


def table_of(row_type: type[RowType], rows: list[RowType], warnings: Iterable[WarningRow] = ()) -> TableResult[RowType]:
    return {"columns": columns_of(row_type), "rows": rows, "warnings": list(warnings)}


def select_keys(row_type: type[RowType], row: Mapping[str, object]) -> RowType:
    """Narrow a query's row, or a subclass of `row_type`, to the keys of that type. One that is missing raises."""
    return cast(RowType, {key: row[key] for key in columns_of(row_type)})


def all_null(row_type: type[RowType]) -> RowType:
    """A row of which nothing is known. The caller must fill in each key that cannot be null."""
    return cast(RowType, dict.fromkeys(columns_of(row_type)))
