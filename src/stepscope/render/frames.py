"""Results as Arrow tables and pandas frames."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from stepscope.errors import StepscopeError
from stepscope.render.data_formats import json_text
from stepscope.store.database import Row

if TYPE_CHECKING:  # printing a result should not wait for Arrow
    import pyarrow as pa


def arrow_table(columns: Sequence[str], rows: Sequence[Row]) -> "pa.Table":
    import pyarrow as pa

    return pa.table({column: _array(column, [row[column] for row in rows]) for column in columns})


def _array(column: str, values: list[Any]) -> "pa.Array":
    """Lists and objects become JSON, as in the stored tables: shapes nest unevenly, which no Arrow type allows."""
    import pyarrow as pa

    if all(value is None for value in values) and column.endswith(("_ns", "bytes", "flops", "calls")):
        return pa.array(values, pa.int64())
    if any(isinstance(value, list | dict) for value in values):
        values = [None if value is None else json_text(value) for value in values]
    elif any(isinstance(value, int) and abs(value) >= 2**63 for value in values):  # as FLOPs can be
        values = [None if value is None else float(value) for value in values]
    return pa.array(values)


def pandas_frame(table: "pa.Table") -> Any:
    import pyarrow as pa

    try:
        import pandas
    except ImportError:
        raise StepscopeError("to_pandas() needs pandas; run `pip install pandas`, or use to_arrow()") from None
    # With a null among them, plain integers would become floats, and times since the epoch lose their last digits.
    exact = {pa.int64(): pandas.Int64Dtype(), pa.int32(): pandas.Int32Dtype(), pa.bool_(): pandas.BooleanDtype()}
    return table.to_pandas(types_mapper=exact.get)
