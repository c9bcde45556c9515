"""A schedule's entries, checked and in order."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple


class ScheduleEntry(NamedTuple):
    cls: Any
    begin: int
    end: int

    def delayed(self, steps: int) -> "ScheduleEntry":
        return ScheduleEntry(self.cls, self.begin + steps, self.end + steps)


def checked(schedule: Iterable[tuple[Any, int, int]]) -> list[ScheduleEntry]:
    """Raises what xformers does, also under `python -O`."""
    entries = sorted((ScheduleEntry(cls, begin, end) for cls, begin, end in schedule), key=lambda entry: entry.begin)
    for entry in entries:
        if not 0 <= entry.begin < entry.end:
            raise AssertionError(f"an entry needs 0 <= begin < end, but has begin={entry.begin} and end={entry.end}")
    for earlier, later in pairwise(entries):
        if later.begin < earlier.end:
            raise AssertionError(
                f"steps {earlier.begin} to {earlier.end} overlap steps {later.begin} to {later.end}, "
                "and profilers that run together disturb each other"
            )
    return entries
