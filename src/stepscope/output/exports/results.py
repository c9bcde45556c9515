"""Results as JSON, CSV, Arrow tables and pandas frames."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import msgspec

from stepscope.contract.errors import StepscopeError
from stepscope.contract.units import as_utf8

if TYPE_CHECKING:  # Functions import it as they need it, because printing a result should not wait for Arrow.
    import pyarrow as pa

_encoder = msgspec.json.Encoder(enc_hook=str, decimal_format="number")
# A spreadsheet would see a formula begin here. Some trim a cell first, and many cut cells at semicolons or tabs.
_BEFORE_A_FORMULA = re.compile(r'^(?=[\t\r]|\s*[=+\-@])|(?<=[;\t\r\n])(?="*[=+\-@])')


def write_json(stream: TextIO, result: Mapping[str, object]) -> None:
    stream.write(msgspec.json.format(_as_json(dict(result)), indent=2) + "\n")


def write_csv(stream: TextIO, result: Mapping[str, Any]) -> None:
    """A result that is not a table becomes one of keys and values."""
    writer = csv.writer(stream)
    if "rows" in result:
        writer.writerow(map(csv_cell, result["columns"]))
        writer.writerows([csv_cell(row[column]) for column in result["columns"]] for row in result["rows"])
    else:
        writer.writerow(("key", "value"))
        writer.writerows((key, csv_cell(value)) for key, value in _flattened("", result))


def csv_cell(value: object) -> object:
    """Nested values become JSON, and text that a spreadsheet would run as a formula gets an apostrophe."""
    text = _as_json(value) if isinstance(value, list | dict | bool) else value
    return _BEFORE_A_FORMULA.sub("'", text) if isinstance(text, str) else text


def arrow_table(columns: Sequence[str], rows: Sequence[Mapping[str, object]]) -> "pa.Table":
    import pyarrow as pa

    return pa.table({column: _array(column, [row[column] for row in rows]) for column in columns})


def pandas_frame(table: "pa.Table") -> Any:
    import pyarrow as pa

    try:
        import pandas
    except ImportError:
        raise StepscopeError("to_pandas() needs pandas; run `pip install pandas`, or use to_arrow()") from None
    # With a null among them, plain integers would become floats, and times since the epoch lose their last digits.
    exact = {pa.int64(): pandas.Int64Dtype(), pa.int32(): pandas.Int32Dtype(), pa.bool_(): pandas.BooleanDtype()}
    return table.to_pandas(types_mapper=exact.get)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Copy nested dictionaries and lists, with `change` applied to each string that is not a key."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_strings(each, change) for key, each in value.items()}
    return [map_strings(each, change) for each in value] if isinstance(value, list | tuple) else value


def _as_json(value: object) -> str:
    try:
        return _encoder.encode(value).decode()
    except UnicodeEncodeError:  # A file's name need not be valid text.
        return _encoder.encode(map_strings(value, as_utf8)).decode()


def _flattened(prefix: str, value: object) -> Iterator[tuple[str, object]]:
    if not isinstance(value, list | dict):
        yield prefix.removeprefix("."), value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _flattened(f"{prefix}.{key}", inner)


def _array(column: str, values: list[object]) -> "pa.Array":
    """Lists and objects become JSON, as in the stored tables: shapes nest unevenly, which no Arrow type allows."""
    import pyarrow as pa

    if all(value is None for value in values) and column.endswith(("_ns", "bytes", "flops", "calls")):
        return pa.array(values, pa.int64())
    if any(isinstance(value, list | dict) for value in values):
        values = [None if value is None else _as_json(value) for value in values]
    elif any(isinstance(value, int) and abs(value) >= 2**63 for value in values):  # Counts of FLOPs can be that large.
        values = [float(value) if isinstance(value, int) else value for value in values]
    return pa.array(values)
