"""Finds objects through the garbage collector, which runs none of the program's code."""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, cycle, islice, repeat, takewhile
from operator import call, delitem
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from stepscope.capture.process.other_threads import run_undisturbed
from stepscope.capture.torch_internals.program import Module, Tensor, with_subclasses

# Through any of these the whole program is reachable.
_DEAD_ENDS = (Tensor, Module, type, ModuleType, FunctionType, CodeType, FrameType)
_CONTAINERS = (list, tuple, dict, set, deque)
_DEPTH = 5
_WIDTH = 100_000
_MOST_YOUNG = 20_000
# Freeing a large block at once raises malloc's thresholds for good, and so changes the job's speed.
_LAST_FEW = slice(-4096, None)


def instances(*kinds: type) -> list[list[Any]]:
    """List the live objects of each kind, by their real class, since `isinstance` would ask proxies for theirs."""
    found = _of_classes({id(each) for kind in kinds for each in with_subclasses(kind)}, gc.get_objects)
    by_kind = [[each for each in found if issubclass(type(each), kind)] for kind in kinds]
    found.clear()  # as a list it may hold itself, and would then keep all the rest alive
    return by_kind


def young_tensors(generation: int) -> list[Any]:
    """List the plain tensors in one of the collector's two young generations, unless that would take long."""
    return _of_classes({id(Tensor)}, partial(gc.get_objects, generation)) if gc.get_count()[0] < _MOST_YOUNG else []


def _of_classes(wanted: set[int], list_objects: Callable[[], list[Any]]) -> list[Any]:
    """Pick the objects whose classes have these ids.

    The list of all objects can hold a tuple that another thread is still filling. That thread raises SystemError if it
    goes on while the list exists.
    """
    held: list[list[Any]] = []  # the list of all objects, which is never copied
    everything, again = chain.from_iterable(held), chain.from_iterable(held)
    found: list[Any] = []
    run_undisturbed(
        partial(held.extend, map(call, [list_objects])),
        partial(found.extend, compress(everything, map(wanted.__contains__, map(id, map(type, again))))),
        partial(deque, map(delitem, takewhile(bool, cycle(held)), repeat(_LAST_FEW)), 0),
    )
    return found


def objects_in(values: Iterable[object], seen: set[int] | None = None) -> Iterator[Any]:
    """Yield the values and what they hold, to a limited depth and width. What is in `seen` is not looked into again."""
    level, seen = list(values), set() if seen is None else seen
    for _ in range(_DEPTH):
        yield from level
        holders, level = level, []
        for each in holders:
            if len(level) < _WIDTH and id(each) not in seen and not issubclass(type(each), _DEAD_ENDS):
                held = _held_by(each)
                seen.update([id(each)] if held else ())
                level += held


def first_items(iterate: Callable[[Any], Iterable[Any]], container: Any, count: int) -> list[Any]:
    """Take a container's first items in one call of C code, so that no other thread can change it meanwhile."""
    return list(islice(chain.from_iterable(map(iterate, [container])), count))


def _held_by(holder: Any) -> list[Any]:
    if type(holder) in _CONTAINERS and len(holder) > _WIDTH:
        return first_items(iter, holder.values() if type(holder) is dict else holder, _WIDTH)
    return gc.get_referents(holder)


def tensors_in(*values: object, seen: set[int] | None = None) -> Iterator[Any]:
    return (each for each in objects_in(values, seen) if issubclass(type(each), Tensor))
