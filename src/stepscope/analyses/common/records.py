"""Builds the TypedDicts of results from their own declarations, so that their keys are not listed a second time."""

from collections.abc import Mapping
from typing import cast

from stepscope.contract.results import RowType, columns_of


def select_keys(row_type: type[RowType], row: Mapping[str, object]) -> RowType:
    """Narrow a query's row, or a subclass of `row_type`, to the keys of that type. One that is missing raises."""
    return cast(RowType, {key: row[key] for key in columns_of(row_type)})


def all_null(row_type: type[RowType]) -> RowType:
    """A row of which nothing is known. The caller must fill in each key that cannot be null."""
    return cast(RowType, dict.fromkeys(columns_of(row_type)))
