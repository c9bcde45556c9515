"""Lets modules whose state outlasts a recording reset that state in a forked child."""

from collections.abc import Callable

# The runtime's fork handler calls each of these before it lets go of the parent's recording.
after_fork: list[Callable[[], None]] = []
