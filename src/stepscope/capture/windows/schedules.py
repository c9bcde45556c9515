"""Schedules, which say from a step's number which collectors are on."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from stepscope.capture.windows.collectors import Operators, checked
from stepscope.capture.windows.window import Collectors
from stepscope.contract.errors import ScheduleError


class Turn(NamedTuple):
    """What to do in one step. Neighbouring steps with equal collectors share a window, up to one that `is_last`."""

    collectors: Collectors
    is_warmup: bool = False
    is_last: bool = False


Schedule = Callable[[int], Turn | None]


def always(collectors: Collectors) -> Schedule:
    return lambda step: Turn(collectors) if collectors else None


@dataclass(frozen=True, kw_only=True)
class cycle:
    """After `skip` steps: `wait` steps, `warmup` to set the profiler up, and `active` in a window.

    That happens `repeat` times, or without end for 0.
    """

    active: int
    wait: int = 0
    warmup: int = 0
    repeat: int = 1
    skip: int = 0

    def __post_init__(self) -> None:
        for name, count in vars(self).items():
            _at_least(1 if name == "active" else 0, count, name)

    def of(self, collectors: Collectors) -> Schedule:
        length = self.wait + self.warmup + self.active

        def turn(step: int) -> Turn | None:
            done, position = divmod(step - self.skip, length)
            if done < 0 or 0 < self.repeat <= done or position < self.wait or not collectors:
                return None
            return Turn(collectors, position < self.wait + self.warmup, position == length - 1)

        return turn


def _over_ranges(entries: Iterable[Any]) -> Schedule:
    """Make a schedule from entries of the form `(collectors, first step, step to stop before)`."""
    ranges = sorted(map(_range, entries), key=lambda each: each[1])
    for (_, first, stop), (_, next_first, next_stop) in pairwise(ranges):
        if next_first < stop:
            raise ScheduleError(
                f"steps {first} to {stop} overlap steps {next_first} to {next_stop}; to run collectors together, "
                "list them in one entry"
            )

    def turn(step: int) -> Turn | None:
        turns = (
            Turn(collectors, False, step == stop - 1) for collectors, first, stop in ranges if first <= step < stop
        )
        return next(turns, None)

    return turn


def schedule_of(schedule: object, collectors: object) -> Schedule:
    """Make a schedule from the arguments of `stepscope.profile`."""
    if schedule is None or isinstance(schedule, cycle):
        chosen = (Operators(),) if collectors is None else checked(collectors)
        return schedule.of(chosen) if schedule else always(chosen)
    if not isinstance(schedule, Iterable) or isinstance(schedule, str):
        raise ScheduleError(
            f"a schedule is a stepscope.cycle, or a list of (collectors, first, stop), not {schedule!r}"
        )
    if collectors is not None:
        raise ScheduleError("this schedule names its own collectors, so `collectors` cannot be given too")
    return _over_ranges(schedule)


def _range(entry: Any) -> tuple[Collectors, int, int]:
    if not (isinstance(entry, tuple | list) and len(entry) == 3):
        raise ScheduleError(f"an entry of a schedule is (collectors, first step, step to stop before), not {entry!r}")
    first = _at_least(0, entry[1], "the first step")
    return checked(entry[0]), first, _at_least(first + 1, entry[2], f"the end of a window that begins at {first}")


def _at_least(least: int, count: Any, what: str) -> int:
    if not hasattr(count, "__index__") or count < least:
        raise ScheduleError(f"{what} must be a whole number, {least} or more, not {count!r}")
    return operator.index(count)
