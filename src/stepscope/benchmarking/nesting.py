"""Tensors inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def leaves(value: object, path: str) -> Iterator[tuple[str, Any]]:
    children = _children(value)
    if children is None:
        yield path, value
    for key, child in children or ():
        yield from leaves(child, f"{path}[{key!r}]")


def tensors(value: object, path: str = "") -> dict[str, Tensor]:
    return {where: leaf for where, leaf in leaves(value, path) if isinstance(leaf, Tensor)}


def with_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A container in which nothing changes stays the same object."""
    if isinstance(value, Tensor):
        return change(value)
    children = _children(value) or []
    changed = {key: with_tensors(child, change) for key, child in children}
    if all(changed[key] is child for key, child in children):
        return value
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(changed.values())
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return changed
    rebuilt = copy.copy(value)
    for key, child in changed.items():
        if isinstance(rebuilt, dict):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)  # the dataclass may be frozen
    return rebuilt
