"""Columns as NumPy arrays, with look-ups and sums over them. In a column of codes or rows, -1 means none."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import field
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Pool(dict[Key, int], Generic[Key]):
    """Gives each distinct value a code: `pool[value]` adds it if it is new, and `list(pool)` is in code order."""

    def __missing__(self, value: Key) -> int:
        code = self[value] = len(self)
        return code


def column_of(dtype: type[np.generic], none: int = -1) -> Any:
    """Declare a dataclass's field as a column, empty at first, in which the value `none` stands for unknown."""
    return field(default_factory=lambda: np.empty(0, dtype), metadata={"none": none})


def pick(values: Array, rows: Array, missing: int = -1) -> Array:
    """`values[rows]`, with `missing` where the row is -1."""
    if not len(values):
        return np.full(len(rows), missing, values.dtype)
    picked: Array = values.take(rows, axis=0)  # twice as fast as indexing, for 32-bit rows
    picked[rows < 0] = missing
    return picked


def find(keys: Array, rows: Array, wanted: Array) -> Array:
    """For each wanted key, the first of `rows` that has it in `keys`, or -1."""
    rows = rows[keys[rows] >= 0]
    rows = rows[np.argsort(keys[rows], kind="stable")].astype(np.int32)
    if not len(rows):
        return np.full(len(wanted), -1, np.int32)
    found: Array = rows[np.searchsorted(keys[rows], wanted).clip(max=len(rows) - 1)]
    found[keys[found] != wanted] = -1
    return found


def distinct(values: Array) -> Array:
    """Like `np.unique`, whose hashing is over ten times slower on millions of nearly sorted times or ids."""
    ordered = np.sort(values)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def grouped(keys: Sequence[Array]) -> tuple[Array, Array]:
    """Return the stable order that brings rows with equal keys together, and mark where in it each group starts."""
    order = np.lexsort(keys)
    is_first = np.ones(len(order), bool)
    is_first[1:] = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    return order, is_first


def distinct_rows(keys: Sequence[Array]) -> tuple[Array, Array]:
    """Return the distinct rows of some columns, sorted by the last column first, and each row's position among them.

    This is many times faster than `np.unique` on an axis.
    """
    order, is_first = grouped(keys)
    position = np.empty(len(order), np.int64)
    position[order] = np.cumsum(is_first) - 1
    return np.stack([key[order[is_first]] for key in keys], axis=1), position


def sum_by(groups: Array, values: Array, size: int) -> Array:
    """Sum the values of each of `size` groups, leaving out those of group -1."""
    totals = np.zeros(size + 1, np.int64)
    # Group -1 lands in the spare last place. With any other type of values, `at` is far slower.
    np.add.at(totals, groups, np.asarray(values).astype(np.int64, copy=False))
    return totals[:size]


def where_value(values: Iterable[Value], codes: Array, test: Callable[[Value], object]) -> Array:
    """Test each distinct value of a pool once, and give the answer for every code."""
    answers = np.array([*(bool(test(value)) for value in values), False])
    return answers.take(codes) if answers.any() else np.zeros(np.shape(codes), bool)


def used_codes(codes: Array, count: int) -> list[int]:
    """List in order those of `count` codes that occur. As in indexing, -1 stands for the last."""
    is_used = np.zeros(count, bool)
    is_used[codes] = True
    used: list[int] = np.flatnonzero(is_used).tolist()
    return used


def per_used_value(values: Iterable[Value], codes: Array, describe: Callable[[Value], int], missing: int) -> Array:
    """Map each code to the small integer that `describe` gives for its value, asking only about values in use."""
    listed = list(values)
    answers = np.full(len(listed) + 1, missing, np.int8)
    for code in used_codes(codes, len(answers)):
        if code < len(listed):
            answers[code] = describe(listed[code])
    chosen: Array = answers.take(codes)
    return chosen
