"""A weak set whose callbacks are built-ins. Those of `weakref`'s are Python, and would drop a signal's error."""

import weakref
from functools import partial
from typing import Any


class WeakObjects(dict[int, weakref.ref[Any]]):
    """Holds objects weakly and by identity, in the order in which they were added."""

    def add(self, *values: object) -> None:
        for value in values:
            if id(value) not in self:
                self[id(value)] = weakref.ref(value, partial(self.pop, id(value)))

    def living(self) -> list[Any]:
        return [value for reference in self.copy().values() if (value := reference()) is not None]
