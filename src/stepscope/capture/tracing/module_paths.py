"""Names modules as their model's `named_modules()` does, without keeping any of them alive.

A compiled module has the name that it would have in eager mode.
"""

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

from stepscope.capture.torch_internals.live_objects import instances
from stepscope.capture.torch_internals.program import COMPILED_CHILD, Module, children, class_name

Description = tuple[str, str, str]  # model, path, class


class CalledModules:
    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._references: list[weakref.ref[Any]] = []
        self._first_seen_as: list[Description] = []

    def number(self, module: Any) -> int:
        if not self._knows(module):
            # It is described now, in case the program deletes it before the window closes.
            for path, part in walk(module):
                if not self._knows(part):
                    self._numbers[id(part)] = len(self._references)
                    self._references.append(weakref.ref(part))
                    self._first_seen_as.append((class_name(module), path, class_name(part)))
        return self._numbers[id(module)]

    def module(self, number: int) -> Any:
        return self._references[number]()

    def living(self) -> list[Any]:
        return [module for reference in self._references if (module := reference()) is not None]

    def describe(self) -> list[Description]:
        """Return a description for each number, followed by those of the containers that were never called."""
        living = [reference() for reference in self._references]
        owned = describe_owners(self.living())
        numbered = [owned.get(id(module), first) for module, first in zip(living, self._first_seen_as, strict=True)]
        return [*numbered, *sorted(set(owned.values()) - set(numbered))]

    def _knows(self, module: Any) -> bool:
        return id(module) in self._numbers and self._references[self._numbers[id(module)]]() is module


def describe_owners(called: list[Any], modules: list[Any] | None = None) -> dict[int, Description]:
    """Describe modules by id. A program may call only `model.encoder`, so owners are sought among all modules."""
    if not called:
        return {}
    live = {id(each): each for each in called}
    order = {key: position for position, key in enumerate(live)}
    live |= {id(each): each for each in modules or instances(Module)[0]}
    owned = {id(child) for module in live.values() for _, child in children(module)}
    models = [list(walk(module)) for key, module in live.items() if key not in owned]
    # A module in two models goes to the one that was itself called, or else to the larger.
    models.sort(key=lambda model: (order.get(id(model[0][1]), len(order)), -len(model)))

    descriptions: dict[int, Description] = {}
    named: Counter[str] = Counter()
    for model in models:
        if any(id(module) in order and id(module) not in descriptions for _, module in model):
            name = class_name(model[0][1])
            named[name] += 1
            name += f"#{named[name]}" if named[name] > 1 else ""
            for path, module in model:
                descriptions.setdefault(id(module), (name, path, class_name(module)))
    return descriptions


def walk(module: Any, path: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    seen = set() if seen is None else seen
    if id(module) not in seen:
        seen.add(id(module))
        yield path, module
        for name, child in children(module):
            inner = f"{path}.{name}" if path else name
            yield from walk(child, path if name == COMPILED_CHILD else inner, seen)
