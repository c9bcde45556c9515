"""Results as JSON and CSV."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import msgspec

from stepscope.contract.errors import StepscopeError
from stepscope.store.columns import as_utf8
from stepscope.store.database import Row

_encoder = msgspec.json.Encoder(enc_hook=str, decimal_format="number")
# Where a spreadsheet would see a formula begin. Some trim a cell first, and many cut cells at semicolons or tabs.
_BEFORE_A_FORMULA = re.compile(r'^(?=[\t\r]|\s*[=+\-@])|(?<=[;\t\r\n])(?="*[=+\-@])')


def write_json(stream: TextIO, data: Mapping[str, Any]) -> None:
    stream.write(msgspec.json.format(_encode(dict(data)), indent=2).decode() + "\n")


def json_text(value: Any) -> str:
    return _encode(value).decode()


def write_csv(stream: TextIO, data: Mapping[str, Any]) -> None:
    """A result that is not a table becomes one of keys and values."""
    writer = csv.writer(stream)
    if "rows" in data:
        writer.writerow(map(csv_cell, data["columns"]))
        writer.writerows([csv_cell(row[column]) for column in data["columns"]] for row in data["rows"])
    else:
        writer.writerow(("key", "value"))
        writer.writerows((key, csv_cell(value)) for key, value in _flattened("", dict(data)))


def csv_cell(value: Any) -> Any:
    text = json_text(value) if isinstance(value, list | dict | bool) else value
    # The apostrophe keeps a spreadsheet from running a label.
    return _BEFORE_A_FORMULA.sub("'", text) if isinstance(text, str) else text


def _encode(value: Any) -> bytes:
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:  # a file's name need not be text
        return _encoder.encode(map_strings(value, as_utf8))


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_strings(each, change) for key, each in value.items()}
    return [map_strings(each, change) for each in value] if isinstance(value, list | tuple) else value


def _flattened(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, list | dict):
        yield prefix.removeprefix("."), value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flattened(f"{prefix}.{key}", inner)


# MERGED Results as Arrow tables and pandas frames.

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
