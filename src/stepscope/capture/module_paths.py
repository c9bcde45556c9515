"""Names modules as their model's `named_modules()` does."""

import gc
from collections import Counter
from collections.abc import Iterator
from typing import Any

from stepscope.capture import torch_internals

Description = tuple[str, str, str]  # model, path, class


def describe(called: list[Any]) -> tuple[list[Description], dict[int, int]]:
    """Describe the models that hold the called modules, and give each module's position by its id.

    The program may call `model.encoder` and never `model`, so owners are sought among all live modules.
    """
    if not called:
        return [], {}
    live = {id(each): each for each in called}
    live |= {id(each): each for each in gc.get_objects() if issubclass(type(each), torch_internals.Module)}
    owned = {id(child) for module in live.values() for _, child in torch_internals.children(module)}
    order = {id(module): position for position, module in enumerate(called)}
    models = [list(_walk(module, "", set())) for key, module in live.items() if key not in owned]
    # A module in two models goes to the one that was itself called, or else to the larger.
    models.sort(key=lambda model: (order.get(id(model[0][1]), len(order)), -len(model)))

    descriptions: list[Description] = []
    positions: dict[int, int] = {}
    named: Counter[str] = Counter()
    for model in models:
        if not any(id(module) in order and id(module) not in positions for _, module in model):
            continue
        name = torch_internals.class_name(model[0][1])
        # A bare module, such as a loss, may be made anew in every step.
        named[name] += len(model) > 1 or next(model[0][1].parameters(), None) is not None
        name += f"#{named[name]}" if named[name] > 1 else ""
        for path, module in model:
            positions.setdefault(id(module), len(descriptions))
            descriptions.append((name, path, torch_internals.class_name(module)))
    return descriptions, positions


def _walk(module: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(module) not in seen:
        seen.add(id(module))
        yield path, module
        for name, child in torch_internals.children(module):
            yield from _walk(child, f"{path}.{name}" if path else name, seen)
