"""Makes Arrow arrays from buffers.

`pa.array` imports pandas wherever it is installed and handles a mask value by value, and Arrow's `take` and `cast` are
slow to import.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from stepscope.contract.redaction import redact_text
from stepscope.store.arrays import Array, Pool
from stepscope.store.columns import Column
from stepscope.store.writer import Coded, Nullable, Values, as_utf8

ARROW_TYPES = {"integer": pa.int64(), "real": pa.float64(), "boolean": pa.bool_(), "text": pa.string()}
_NUMPY_TYPES = {"integer": np.int64, "real": np.float64, "boolean": np.bool_}


def slicer(values: Values, column: Column) -> Callable[[slice], Any]:
    """Gives some rows of the column as an array that shares no memory with it.

    Every text of every source passes here, so this is where it loses its secrets.
    """
    if isinstance(values, Nullable):
        return lambda rows: with_nulls(values.numbers[rows].astype(np.int64), values.numbers[rows] >= 0)
    if isinstance(values, Coded):
        return (_coded_texts if column.type == "text" else _coded_numbers)(values, column)
    if column.type == "text":
        return lambda rows: _texts([text and redact_text(text) for text in values[rows]])
    if isinstance(values, np.ndarray):
        return lambda rows: with_nulls(values[rows].astype(_NUMPY_TYPES[column.type]))
    return lambda rows: with_nulls(*_numbers_and_known(values[rows], column))


def with_nulls(numbers: Array, known: Array | None = None) -> Any:
    data = np.packbits(numbers, bitorder="little") if numbers.dtype == bool else np.ascontiguousarray(numbers)
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [_bits(known), pa.py_buffer(data)])


def _bits(known: Array | None) -> Any:
    return None if known is None or known.all() else pa.py_buffer(np.packbits(known, bitorder="little"))


def _known(values: Sequence[Any]) -> Array:
    return np.array([value is not None for value in values], bool)


def _numbers_and_known(values: Sequence[Any], column: Column) -> tuple[Array, Array]:
    return np.array([0 if value is None else value for value in values], _NUMPY_TYPES[column.type]), _known(values)


def _texts(texts: Sequence[str | None]) -> Any:
    encoded = [(text or "").encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)])
    if offsets[-1] >= 1 << 31:
        raise MemoryError("a column has over 2 GiB of text in one group of rows")
    buffers = [_bits(_known(texts)), pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def _coded_numbers(coded: Coded, column: Column) -> Callable[[slice], Any]:
    numbers, known = _numbers_and_known([*coded.values, None], column)  # the code -1 picks the last place

    def sliced(rows: slice) -> Any:
        codes = coded.codes[rows]
        if len(codes) and codes.min() == codes.max():
            return with_nulls(np.full(len(codes), numbers[codes[0]]), np.full(len(codes), known[codes[0]]))
        codes = codes.astype(np.intp, copy=False)
        return with_nulls(numbers[codes], known[codes])

    return sliced


def _coded_texts(coded: Coded, _: Column) -> Callable[[slice], Any]:
    # A Parquet dictionary may hold neither nulls nor duplicates.
    distinct: Pool[str | None] = Pool({None: 0})
    recode = np.array([distinct[text and redact_text(as_utf8(text))] for text in (*coded.values, None)], np.intp)
    texts = np.array(list(distinct), object)

    def sliced(rows: slice) -> Any:
        """With only the texts in use, because each row group stores its own dictionary."""
        codes = coded.codes[rows]
        is_constant = len(codes) and codes.min() == codes.max()
        looked_up = (codes[:1] if is_constant else codes).astype(np.intp, copy=False)
        is_given, is_used = np.zeros(len(recode), bool), np.zeros(len(texts), bool)
        is_given[looked_up] = True
        is_used[recode[is_given]] = True
        is_used[0] = False
        positions = (np.cumsum(is_used, dtype=np.int32) - 1)[recode][looked_up]
        if is_constant:
            positions = np.full(len(codes), positions[0])
        indices = with_nulls(positions, positions >= 0)
        return pa.DictionaryArray.from_arrays(indices, _texts(texts[is_used].tolist()), safe=False)

    return sliced
