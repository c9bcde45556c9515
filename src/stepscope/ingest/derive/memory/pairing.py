"""Pairs each allocation with its free."""

from typing import NamedTuple

import numpy as np

from stepscope.store.arrays import Array


class Pairs(NamedTuple):
    """Rows of the changes. A block from before them has no allocation (-1), and one that lasts no free."""

    allocation: Array
    free: Array
    lost_frees: int  # an address was allocated again without a free between
    stray_frees: int  # an address was freed twice


def pair(size: Array, address: Array, kind: Array) -> Pairs:
    """The changes are one device's, in order. Without addresses, a free takes the newest block of its size and kind."""
    rows = np.flatnonzero(size)
    if (address[rows] >= 0).all():
        keys = [address[rows]]
    else:
        keys = [np.abs(size[rows]), kind[rows]]
        keys.append(_depths(np.sign(size[rows]), keys))
    order, is_first = _grouped(keys)
    rows = rows[order]
    allocates, has_next = size[rows] > 0, np.append(~is_first[1:], False)[: len(rows)]
    after_allocation = np.append(False, allocates[:-1])[: len(rows)] & ~is_first
    starts = allocates | is_first
    return Pairs(
        allocation=np.where(allocates, rows, -1)[starts],
        free=np.where(allocates, np.where(has_next, np.roll(rows, -1), -1), rows)[starts],
        lost_frees=int(np.count_nonzero(allocates & after_allocation)),
        stray_frees=int(np.count_nonzero(~starts & ~after_allocation)),
    )


def _grouped(keys: list[Array]) -> tuple[Array, Array]:
    """The order that brings equal keys together and keeps theirs, and where in it each group starts."""
    order = np.lexsort(keys)
    is_first = np.ones(len(order), bool)
    is_first[1:] = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    return order, is_first


def _depths(sign: Array, keys: list[Array]) -> Array:
    """Each block's place in the stack of its like, which its allocation and its free share. It serves as an address."""
    order, is_first = _grouped(keys)
    height = np.cumsum(sign[order])
    height -= (height - sign[order])[is_first][np.cumsum(is_first) - 1]
    depth = np.empty(len(order), np.int64)
    depth[order] = height + (sign[order] < 0)
    return depth
