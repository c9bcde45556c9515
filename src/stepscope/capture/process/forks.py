"""TODO: what this module does."""

from __future__ import annotations

from collections.abc import Callable

# Of modules whose state outlasts a recording. The runtime calls each in a forked child.
after_fork: list[Callable[[], None]] = []
