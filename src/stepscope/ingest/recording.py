"""What an importer hands over: one process's capture as columns, with nothing derived yet.

Times are int64 nanoseconds since the Unix epoch. In a column of codes or ids, -1 means none.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from stepscope.contract.criteria import StallRule
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import Code
from stepscope.store.arrays import Array, Pool, column_of
from stepscope.store.intervals import Intervals

if TYPE_CHECKING:
    pass


# The start of the name of the range in which autograd runs a node and its hooks.
EVALUATES_A_NODE = "autograd::engine::evaluate_function: "
# A longer event has lost its start or its end, as when a profiler writes 0 for a time that it could not take.
LONGEST_EVENT_NS = 30 * 24 * 3600 * 10**9


class EventKind(IntEnum):
    ANNOTATION = 0
    OPERATOR = 1
    RUNTIME = 2


class DeviceKind(IntEnum):
    KERNEL = 0
    COPY = 1
    MEMSET = 2
    GRAPH = 3  # a replay that was recorded whole, without its kernels


class Site(NamedTuple):
    file: str | None
    line: int | None
    function: str | None
    user: bool


class Module(NamedTuple):
    """`path` is None where the source names an instance but not its place in the model."""

    model: str
    path: str | None
    type: str


class Inputs(NamedTuple):
    """An operator's arguments, each field a JSON array."""

    shapes: str | None
    types: str | None
    strides: str | None
    values: str | None


class CollectiveMessage(NamedTuple):
    """What a trace says of a collective. `elements` is of its larger buffer."""

    name: str
    elements: int
    dtype: str
    group: str
    group_size: int


class GivenCost(NamedTuple):
    """What one of the program's own formulas gave."""

    flops: int | None
    bytes: int | None
    dtype: str | None
    is_matrix_work: bool


class Device(NamedTuple):
    device: int
    name: str | None
    memory_bytes: int | None
    multiprocessors: int | None = None


class Notice(NamedTuple):
    code: Code
    occurrences: int
    message: str


IntervalsT = TypeVar("IntervalsT", bound=Intervals)


def joined(earlier: IntervalsT, later: IntervalsT) -> IntervalsT:
    return concatenated([earlier, later]) if earlier else later


def concatenated(parts: list[IntervalsT]) -> IntervalsT:
    names = [column.name for column in fields(parts[-1])]
    return type(parts[-1])(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})


@dataclass
class Spans(Intervals):
    """Stretches of a host thread's time, each with a code."""

    thread: Array = column_of(np.int32)
    code: Array = column_of(np.int32)


@dataclass
class Events(Spans):
    """Operators, annotations and runtime calls. `code` is into `Recording.names`."""

    kind: Array = column_of(np.int8)
    inputs: Array = column_of(np.int32)
    site: Array = column_of(np.int32)
    external_id: Array = column_of(np.int64)
    correlation: Array = column_of(np.int64)
    sequence: Array = column_of(np.int64)
    forward_thread: Array = column_of(np.int32)

    @classmethod
    def of(cls, start: ArrayLike, end: ArrayLike, **known: ArrayLike) -> Self:
        """A single value stands for a whole column, and a column that is left out is -1."""
        empty, count, given = cls(), np.size(start), {"start": start, "end": end, **known}
        columns = dict.fromkeys(vars(empty), -1) | given
        return cls(**{name: np.full(count, values, getattr(empty, name).dtype) for name, values in columns.items()})


@dataclass
class DeviceEvents(Intervals):
    """Kernels, copies and memsets. `code` is into `Recording.names`."""

    code: Array = column_of(np.int32)
    kind: Array = column_of(np.int8)
    device: Array = column_of(np.int32)
    stream: Array = column_of(np.int64)
    geometry: Array = column_of(np.int32)
    bytes: Array = column_of(np.int64)
    external_id: Array = column_of(np.int64)
    correlation: Array = column_of(np.int64)
    node: Array = column_of(np.int64)  # the id of the CUDA graph's node that it replays, or 0


@dataclass
class Allocations(Intervals):
    """Each happens at `start`. `bytes` is negative for a free, and `device` is -1 for the host."""

    thread: Array = column_of(np.int32)
    device: Array = column_of(np.int32)
    bytes: Array = column_of(np.int64)
    address: Array = column_of(np.int64)
    allocated: Array = column_of(np.int64)
    reserved: Array = column_of(np.int64)


@dataclass
class Annotations(Spans):
    """The program's own ranges, tasks and marks. `code` and `domain` are into `Recording.names`."""

    kind: Array = column_of(np.int8)  # a layout.AnnotationKind
    domain: Array = column_of(np.int32)
    inputs: Array = column_of(np.int32)


@dataclass
class Counters(Intervals):
    """Each is a reading at `start`. `code` and `domain` are into `Recording.names`."""

    code: Array = column_of(np.int32)
    domain: Array = column_of(np.int32)
    value: Array = column_of(np.float64)


@dataclass
class Samples(Intervals):
    """Each stack was seen at `end` and stands for the time since `start`."""

    stack: Array = column_of(np.int64)
    worker: Array = column_of(np.int64)
    callee: Array = column_of(np.int32)  # into `Recording.names`


@dataclass
class Process:
    origin: str
    rank: int | None = None
    world_size: int | None = None
    pid: int | None = None
    start_ns: int | None = None
    end_ns: int | None = None
    command: str | None = None
    ending: str | None = None
    python_version: str | None = None
    torch_version: str | None = None
    device_name: str | None = None
    cpu_name: str | None = None
    threads: int | None = None
    cores: int | None = None
    git_commit: str | None = None
    tool: str | None = None
    flight_recorder: bool = False


@dataclass
class Recording:
    process: Process
    devices: list[Device] = field(default_factory=list)
    threads: Pool[tuple[str, str]] = field(default_factory=Pool)  # pid and tid, as the source spells them
    names: Pool[str] = field(default_factory=Pool)
    inputs: Pool[Inputs] = field(default_factory=Pool)
    geometries: Pool[tuple[str | None, str | None]] = field(default_factory=Pool)  # grid and block
    sites: Pool[Site] = field(default_factory=Pool)
    stacks: Pool[tuple[int, int]] = field(default_factory=Pool)  # the caller's stack and a site
    modules: Pool[Module] = field(default_factory=Pool)
    events: Events = field(default_factory=Events)
    device_events: DeviceEvents = field(default_factory=DeviceEvents)
    allocations: Allocations = field(default_factory=Allocations)
    annotations: Annotations = field(default_factory=Annotations)
    counters: Counters = field(default_factory=Counters)
    frames: Spans = field(default_factory=Spans)  # Python calls, which nest; codes into `sites`
    whole_stacks: Spans = field(default_factory=Spans)  # in place of `frames`; codes into `stacks`
    lines: Spans = field(default_factory=Spans)  # the user's running line; codes into `sites`
    module_calls: Spans = field(default_factory=Spans)  # codes into `modules`
    tensor_lists: Pool[tuple[int, int, str]] = field(default_factory=Pool)  # length, elements and their type
    list_calls: Spans = field(default_factory=Spans)  # when operators were passed those; codes into `tensor_lists`
    messages: Pool[CollectiveMessage] = field(default_factory=Pool)
    message_events: Spans = field(default_factory=Spans)  # operators and kernels; codes into `messages`
    given_costs: dict[str, dict[str, GivenCost]] = field(default_factory=dict)  # by name, and inputs as JSON
    needless_nodes: dict[str, list[int]] = field(default_factory=dict)  # sequence numbers, by how needless
    memory: MemoryRecording | None = None  # what is known of memory besides `allocations`
    named_launches: list[Array] = field(default_factory=list)  # rows of correlation, graph node, kernel in `names`
    # Rows of a sync's correlation, device and stream, and the same of the call that recorded its event.
    syncs: list[Array] = field(default_factory=list)
    graph_captures: list[Recording] | None = None  # traces of its CUDA graphs' capture, with the same names and inputs
    watch: WatchRecording | None = None
    has_subgroups: bool = False  # of ranks
    notices: list[Notice] = field(default_factory=list)

    def sharing_pools(self) -> Recording:
        """An empty recording whose codes mean the same, and whose warnings are this one's."""
        pools: dict[str, Any] = {name: value for name, value in vars(self).items() if isinstance(value, Pool)}
        return Recording(self.process, notices=self.notices, **pools)

    def warn(self, code: Code, count: int, message: str) -> None:
        """Note something that was dropped, repaired or left unknown, unless it never happened."""
        if count:
            self.notices.append(Notice(code, int(count), message))


# What a reader gives: each process in turn, and an error for each piece that it had to leave out.
Recordings = Iterator[Recording | StepscopeError]


# MERGED What an importer hands over of memory, besides the recording's allocations. The host is device -1.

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
class MemoryHistory:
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
class FailedAllocation:
    time_ns: int
    count: int
    is_fatal: bool | None
    device: int
    requested_bytes: int | None
    resident_bytes: int | None = None
    message: str | None = None
    module: int = -1
    site: int = -1
    state: MemoryHistory | None = None  # as counted at that moment


@dataclass
class MemoryRecording:
    histories: list[MemoryHistory] = field(default_factory=list)
    keepers: list[Keeper] = field(default_factory=list)
    failure: FailedAllocation | None = None
    apart: Recording | None = None  # holds the histories' allocations and operators, if the recording does not


def memory_of(recording: Recording) -> MemoryRecording:
    recording.memory = recording.memory or MemoryRecording()
    return recording.memory


# MERGED What an importer hands over of a process that stepscope itself watched.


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
class RecordedWindow:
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


class RunExcerpt(NamedTuple):
    """The only stretch of a run that is to count, and the window that its events are of."""

    start_ns: int
    end_ns: int
    window: RecordedWindow
    lender: Recording | None = None  # the window whose modules and lines a ring's operators are to borrow


@dataclass
class WatchRecording:
    """The part of a run that covers every step. Two-dimensional arrays have a row per reading."""

    torch_ready_ns: int | None
    calls: Calls
    samples: Samples
    collections: Array  # start, end, generation
    resident: Array  # time, bytes that are not stepscope's own
    device_memory: Array  # time, allocated bytes, reserved bytes
    step_memory: Array  # time, heap, private resident and device bytes, whether it follows a window
    device_clock: Array  # host time, the device's time on reaching the same point of the program
    windows: list[RecordedWindow]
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
    focus: RunExcerpt | None = None
    is_whole: bool = True  # until all but the focus has been left out
