"""Decodes JSON objects into columns, with no Python object for any of them. `scanner.c` does the work.

The libraries that can do this are too slow or lose too much: Arrow's reader cannot keep a nested value as text, and
DuckDB's takes longer than a whole summary should.
"""

import ctypes
import mmap
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int64, c_uint8, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stepscope.ingest.files import MachineError
from stepscope.store.arrays import Array

_LIBRARY = Path(__file__).with_name("libscanner.so")
_MOST_FIELDS, _MOST_COLUMNS, _KEY_SLOTS, _TEXT_SLOT_BYTES = 64, 32, 1024, 16  # as in scanner.c
_TEXT_SLOTS = 1 << 15
_TEXT_BYTES = 8 << 20


class Kind(IntEnum):
    """What a field must hold. The first three are kept as their JSON text."""

    ANY = 0
    STRING = 1
    STRING_OR_INTEGER = 2
    INTEGER = 3
    ADDRESS = 4  # an integer, which counts as absent if it is too large
    TIME = 5  # in microseconds, which become nanoseconds
    OBJECT = 6  # which has the inner fields
    REFUSED = 7  # an object that has this key is left to the caller


class Field(NamedTuple):
    """A key, and the column for its values. Neighbours that are kept as text can share a column."""

    key: str
    kind: Kind
    column: str = ""
    default: int = -1


class _Field(ctypes.Structure):
    _fields_ = (("key", c_char_p), *((name, c_int64) for name in ("key_bytes", "is_inner", "kind", "column")))


class _Layout(ctypes.Structure):
    _fields_ = (
        ("fields", _Field * _MOST_FIELDS),
        ("field_count", c_int64),
        ("defaults", c_int64 * _MOST_COLUMNS),
        ("prepared", c_uint8 * (_KEY_SLOTS + 2 * _MOST_COLUMNS)),
    )


class _Batch(ctypes.Structure):
    _fields_ = (
        *(("values", c_void_p), ("most_rows", c_int64), ("rows", c_int64), ("used_columns", c_uint64)),
        *(("texts", c_void_p), ("most_text_bytes", c_int64), ("text_bytes", c_int64)),
        *(("slots", c_void_p), ("slot_count", c_int64), ("text_count", c_int64)),
        *(("is_full", c_int64), ("codes_given", c_int64 * _MOST_COLUMNS)),
    )


@cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(_LIBRARY))
    except OSError as error:
        raise MachineError(f"the trace scanner cannot be loaded ({error}); install stepscope with pip") from None
    library.prepare.argtypes, library.prepare.restype = [POINTER(_Layout)], None
    library.scan.argtypes = [POINTER(_Layout), POINTER(_Batch), c_char_p, c_int64, c_int64]
    library.scan.restype = c_int64
    return library


class Layout:
    """The fields to read of each object, and of the one object inside it. All others are checked and passed over."""

    def __init__(self, outer: Sequence[Field], inner: Sequence[Field]) -> None:
        fields = [*outer, *inner]
        self.defaults = {field.column: field.default for field in fields if field.column}
        self.positions = {column: position for position, column in enumerate(self.defaults)}
        self.widths = {column: sum(field.column == column for field in fields) for column in self.defaults}
        self.native = _Layout(field_count=len(fields), defaults=tuple(self.defaults.values()))
        for at, field in enumerate(fields):
            key, column = field.key.encode(), self.positions.get(field.column, 0)
            self.native.fields[at] = _Field(key, len(key), at >= len(outer), field.kind, column)
        _library().prepare(self.native)


class Batch:
    """Up to `most_rows` objects as columns. A column of text holds positions in `texts`."""

    def __init__(self, layout: Layout, most_rows: int) -> None:
        self._layout = layout
        self._values = _zeros(8 * len(layout.positions) * most_rows).view(np.int64).reshape(-1, most_rows)
        self._slots, self._texts = _zeros(_TEXT_SLOT_BYTES * _TEXT_SLOTS), _zeros(_TEXT_BYTES)
        self.clear()

    def clear(self) -> None:
        """Begin anew in the same memory, which is far cheaper than fresh pages. Earlier columns must not be in use."""
        self._slots[:] = 0
        self._native = _Batch(values=self._values.ctypes.data, most_rows=self._values.shape[1])
        self._native.slots, self._native.slot_count = self._slots.ctypes.data, _TEXT_SLOTS
        self._distinct: dict[int, list[bytes]] = {}

    def __len__(self) -> int:
        return int(self._native.rows)

    @property
    def is_full(self) -> bool:
        return bool(self._native.is_full)

    def scan(self, text: bytes, start: int = 0) -> int:
        """Add objects from `start` on, and return where the last one ends.

        This stops before anything that is incomplete, invalid or of the wrong kind, and when the batch is full.
        """
        if not self and len(self._texts) < 2 * len(text):  # so that an empty batch has room for any one object
            self._texts = _zeros(2 * len(text))
        self._native.texts, self._native.most_text_bytes = self._texts.ctypes.data, len(self._texts)
        return int(_library().scan(self._layout.native, self._native, text, start, len(text)))

    def has(self, column: str) -> bool:
        """Whether any row has a value in the column."""
        return bool(self._native.used_columns >> self._layout.positions[column] & 1)

    def __getitem__(self, column: str) -> Array:
        if self.has(column):
            return self._values[self._layout.positions[column], : len(self)]
        return np.broadcast_to(self._layout.defaults[column], len(self))

    def texts(self, column: str) -> list[bytes]:
        """List a column's distinct values, once scanning is over. Each is its fields' JSON, with NUL between them.

        A field that is absent is empty. The list ends with a value that has no field, which the position -1 picks.
        """
        if not self._distinct:
            for text in self._texts[: self._native.text_bytes].tobytes().split(b"\1")[:-1]:
                self._distinct.setdefault(text[0] - ord("A"), []).append(text[1:])
        return [*self._distinct.get(self._layout.positions[column], ()), bytes(self._layout.widths[column] - 1)]


def _zeros(size: int) -> Array:
    """Only the pages that are written to take memory. NumPy's own arrays ask for huge pages, which would undo that."""
    return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
