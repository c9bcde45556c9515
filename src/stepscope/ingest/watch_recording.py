"""What an importer hands over of a process that stepscope itself watched."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from stepscope.contract.criteria import StallRule
from stepscope.ingest.recording import Events, Recording, Samples
from stepscope.store.arrays import Array, column_of
from stepscope.store.intervals import Intervals


class Crash(NamedTuple):
    """The exception that ended a process, and the user's line that it came from."""

    error: str
    file: str | None
    line: int | None
    function: str | None


@dataclass
class Calls(Intervals):
    """What the watch saw. `key` tells one loader, module or optimizer from another."""

    call: Array = column_of(np.int64)
    key: Array = column_of(np.int64)
    mode: Array = column_of(np.int64)
    batch: Array = column_of(np.int64)


@dataclass
class Window:
    window: int
    start_ns: int
    end_ns: int | None = None
    ended_by: str | None = None
    state: str = "lost"
    collectors: str | None = None
    only_memory: bool = False
    trigger: int | None = None


class Ring(Protocol):
    """A file of the flight recorder. It has every thread's operators from `since_ns` on."""

    name: str
    since_ns: int
    until_ns: int
    operators: int
    thread: tuple[str, str]  # the one that steps

    def recording(self, start_ns: int, end_ns: int) -> Recording: ...

    def events(self, recording: Recording, start_ns: int, end_ns: int) -> Events: ...


class SavedRing(NamedTuple):
    """With the stall that the job saved it for."""

    ring: Ring
    start_ns: int
    end_ns: int
    usual_ns: int
    overwritten: int
    is_ongoing: bool


class Focus(NamedTuple):
    """The only stretch of a run that is to count, and the window that its events are of."""

    start_ns: int
    end_ns: int
    window: Window
    lender: Recording | None = None  # the window whose modules and lines a ring's operators are to borrow


@dataclass
class Watch:
    """The part of a run that covers every step. Two-dimensional arrays have a row per reading."""

    torch_ready_ns: int | None
    calls: Calls
    samples: Samples
    collections: Array  # start, end, generation
    resident: Array  # time, bytes that are not stepscope's own
    device_memory: Array  # time, allocated bytes, reserved bytes
    step_memory: Array  # time, heap, private resident and device bytes, whether it follows a window
    device_clock: Array  # host time, the device's time on reaching the same point of the program
    windows: list[Window]
    pauses: Intervals = field(default_factory=Intervals)  # the program's own
    attached: Intervals = field(default_factory=Intervals)  # while CUPTI slowed launches; sorted, and may overlap
    graphs: Intervals = field(default_factory=Intervals)  # forward calls outside training that recorded one
    cpu_time: Array = field(default_factory=lambda: np.empty((0, 2), np.int64))  # time, the thread's CPU time
    page_faults: Array = field(default_factory=lambda: np.empty((0, 2), np.int64))  # a step's end, the count so far
    trims: Array = field(default_factory=lambda: np.empty(0, np.int64))  # when malloc's free pages were given back
    tokens: Array = field(default_factory=lambda: np.empty((0, 4), np.int64))  # start, end, is the first, how many
    input_lengths: Array = field(default_factory=lambda: np.empty((0, 2), np.int64))  # time, length from then on
    described: dict[str, list[tuple[Any, ...]]] = field(default_factory=dict)  # whole rows, by table
    is_finished: bool = True  # the process wrote the end of its log
    crash: Crash | None = None
    stall_rule: StallRule = field(default_factory=StallRule)
    rings: list[SavedRing] = field(default_factory=list)
    late_samples: Samples = field(default_factory=Samples)  # taken because a step was late; they have no length
    serves: bool = False  # its model was called from many threads
    concurrent: Calls = field(default_factory=Calls)  # forward calls that ran beside the one that was followed
    focus: Focus | None = None
    is_whole: bool = True  # until all but the focus has been left out
