"""Rebuilds an operator's arguments from what a capture recorded of them."""

import json
import math
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple, NoReturn

from stepscope.costs import dtypes

_NOT_TENSORS = frozenset(("", "Scalar", "ScalarList", "TensorList", "GenericList", "Int", "Bool", "Double"))
_WORDS = {"True": True, "False": False, "": None}


class NotRecorded(Exception):
    """The capture lacks something that a formula needs."""


class _Unrecorded:
    """Stands for a value that the capture does not hold. A formula that depends on it has no answer."""

    def __bool__(self) -> NoReturn:
        raise NotRecorded

    def __eq__(self, other: object) -> NoReturn:
        raise NotRecorded

    def __repr__(self) -> str:
        return "<not recorded>"


UNRECORDED: Any = _Unrecorded()


@dataclass(slots=True)
class Tensor:
    """What is known of a tensor. Without a `dtype`, sizes in bytes are NaN, which ends as null."""

    shape: tuple[int, ...]
    dtype: str | None = None
    strides: tuple[int, ...] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> float:
        return item_size(self.dtype)

    @property
    def nbytes(self) -> float:
        """The bytes that have to be read. An expanded dimension is stored only once."""
        if self.strides and 0 in self.strides and self.numel():
            return self.itemsize * math.prod(size for size, gap in zip(self.shape, self.strides, strict=False) if gap)
        return self.dense_bytes

    @property
    def dense_bytes(self) -> float:
        """The bytes that have to be written for a result of this shape and type."""
        return self.itemsize * math.prod(self.shape)


class RecordedInputs(NamedTuple):
    """Each list has an entry per argument, or is empty if the capture has none."""

    shapes: list[Any]
    types: list[Any]
    strides: list[Any]
    values: list[Any]


NO_INPUTS = RecordedInputs([], [], [], [])
InnerCalls = list[tuple[str, list[Any]]]  # each operator's name and arguments, in no order


def item_size(dtype: str | None) -> float:
    return dtypes.ITEM_SIZES.get(dtype or "", math.nan)


def bytes_of(*arguments: object) -> float:
    """Sum the bytes of those arguments that are tensors."""
    return sum(each.nbytes for each in arguments if isinstance(each, Tensor))


def decode(*texts: str | None) -> RecordedInputs:
    """Parse a JSON text for each field of `RecordedInputs`. A damaged trace can hold any value there."""
    try:
        fields = json.loads(f"[{','.join(text or '[]' for text in texts)}]")
    except (ValueError, RecursionError):
        return NO_INPUTS
    return RecordedInputs(*(field if isinstance(field, list) else [] for field in fields))


def rebuild(recorded: RecordedInputs) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and keyword arguments: tensors, lists of them, plain values, None or `UNRECORDED`."""
    positional, keywords = [], {}
    has_values = bool(recorded.values)
    for shape, kind, strides, value in zip_longest(*recorded):
        keyword = None
        if isinstance(value, dict):  # PyProf's markers name keyword arguments.
            keyword, value = value["keyword"], value["value"]
        if kind == "TensorList" or (shape and isinstance(shape[0], list)):
            argument: Any = [Tensor(tuple(each)) for each in shape]
        elif shape or (kind and kind not in _NOT_TENSORS):
            argument = Tensor(tuple(shape), dtypes.named(kind or ""), None if strides is None else tuple(strides))
        else:
            argument = _value(value) if has_values else UNRECORDED
        if keyword:
            keywords[keyword] = argument
        else:
            positional.append(argument)
    return positional, keywords


def _value(written: object) -> object:
    """torch writes every value as a string, such as "[True, False]" or "1."."""
    if not isinstance(written, str):
        return written
    if written in _WORDS:
        return _WORDS[written]
    if written.startswith("["):
        return [_value(item.strip()) for item in written[1:-1].split(",") if item]
    try:
        return int(written) if written.lstrip("-").isdecimal() else float(written)
    except ValueError:
        return written


def per_dimension(value: Any, dimensions: int) -> list[int]:
    """Expand a stride or the like, which torch accepts as one number for all dimensions."""
    values = [value] if isinstance(value, int) else list(value)
    return values * dimensions if len(values) == 1 else values


def broadcast(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        (size,) = set(sizes) - {1} or {1}
        result.append(size)
    return tuple(reversed(result))
