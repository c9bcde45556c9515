"""What an importer hands over of memory, besides the recording's allocations. The host is device -1."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from stepscope.ingest.recording import Allocations, Recording
from stepscope.store.arrays import Array, column_of
from stepscope.store.intervals import Intervals

HOST = -1


@dataclass
class TracedAllocations(Allocations):
    """From a source without operators, which says for itself where each came from."""

    site: Array = column_of(np.int32)
    phase: Array = column_of(np.int8)  # into `schema.PHASES`, or -1
    category: Array = column_of(np.int8)  # a layout.Category, or -1


@dataclass
class Storages(Intervals):
    """Each was seen alive at `start`, and died at `end` or, if that is -1, not in the history."""

    device: Array = column_of(np.int32)
    address: Array = column_of(np.int64)
    bytes: Array = column_of(np.int64)
    category: Array = column_of(np.int8)
    module: Array = column_of(np.int32)
    site: Array = column_of(np.int32)
    name: Array = column_of(np.int32)  # into `Recording.names`


class Segment(NamedTuple):
    device: int
    address: int
    bytes: int
    used_bytes: int
    requested_bytes: int
    largest_free_bytes: int


@dataclass
class History:
    """A stretch of time in which memory was followed, on all devices."""

    source: str
    start_ns: int
    end_ns: int
    window: int | None = None
    last_step_ns: int | None = None
    is_whole: bool = False  # what was alive at its start is known
    storages: Storages = field(default_factory=Storages)
    segments: list[Segment] = field(default_factory=list)
    totals: list[tuple[int, int, int]] = field(default_factory=list)  # a device's allocated and reserved, at its end

    @property
    def is_counted(self) -> bool:
        """Whether the job looked up what its tensors are for."""
        return self.is_whole and self.source in ("window", "out_of_memory")


class Keeper(NamedTuple):
    window: int
    holder: str
    bytes: int
    on_gpu: bool
    has_graph: bool
    site: int


@dataclass
class Failure:
    time_ns: int
    count: int
    is_fatal: bool | None
    device: int
    requested_bytes: int | None
    resident_bytes: int | None = None
    message: str | None = None
    module: int = -1
    site: int = -1
    state: History | None = None  # as counted at that moment


@dataclass
class Memory:
    histories: list[History] = field(default_factory=list)
    keepers: list[Keeper] = field(default_factory=list)
    failure: Failure | None = None
    apart: Recording | None = None  # holds the histories' allocations and operators, if the recording does not


def memory_of(recording: Recording) -> Memory:
    recording.memory = recording.memory or Memory()
    return recording.memory
