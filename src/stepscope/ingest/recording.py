"""What an importer hands over: one process's capture as columns, with nothing derived yet.

Start at `Recording`, near the end. The classes before it are its rows and tables, then those that describe memory,
then what only stepscope's own runs have.

Times are int64 nanoseconds, since the Unix epoch if the source allows. Rows may come in any order, and none may end
before it starts. A value that repeats is kept once in a `Pool`, and a column holds its code. In a column of codes or
ids, -1 means none. A table is built with `of`, as in `Events.of(starts, ends, code=codes, thread=thread, kind=kind)`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from stepscope.contract.compiled import CompiledWork
from stepscope.contract.criteria import StallRule
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import Code
from stepscope.ingest.folded_log import FoldedLog
from stepscope.ingest.inspection import Inspection
from stepscope.store.arrays import Array, Pool, column_of
from stepscope.store.intervals import Intervals

# The start of the name of the range in which autograd runs a node and its hooks.
EVALUATES_A_NODE = "autograd::engine::evaluate_function: "
CALLS_A_GRAPH = "## Call CompiledFxGraph"  # and that of the range around a graph that Inductor compiled
# A longer event has lost its start or its end, as when a profiler writes 0 for a time that it could not take.
LONGEST_EVENT_NS = 30 * 24 * 3600 * 10**9
HOST = -1  # the device number of the host's own memory
IntervalsT = TypeVar("IntervalsT", bound=Intervals)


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
    """A line of source code. `user` is False inside Python itself and installed libraries."""

    file: str | None
    line: int | None
    function: str | None
    user: bool


class Module(NamedTuple):
    """A module, named as in the table `modules`. `path` is None where the source does not give its place."""

    model: str
    path: str | None
    type: str


class Inputs(NamedTuple):
    """An operator's arguments. Each field is a JSON array with an entry for each argument, as torch writes them."""

    shapes: str | None
    types: str | None
    strides: str | None
    values: str | None

    @classmethod
    def encode(cls, shapes: list[Any], types: list[str], values: list[Any]) -> Self:
        import msgspec  # late, because the drop-ins load this module into the user's job

        def as_json(entries: list[Any]) -> str:
            return msgspec.json.format(msgspec.json.encode(entries), indent=0).decode()

        return cls(as_json(shapes), as_json(types), None, as_json(values))


class CollectiveMessage(NamedTuple):
    """What a trace says of a collective. `elements` counts the larger of its input and its output."""

    name: str
    elements: int
    dtype: str
    group: str
    group_size: int


class GivenCost(NamedTuple):
    """The cost that one of the program's own formulas gave for a call."""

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
    """A row of the table `warnings`."""

    code: Code
    occurrences: int
    message: str


@dataclass
class Spans(Intervals):
    """Intervals on a host thread. `thread` is into `Recording.threads`, and the holder says what `code` is into."""

    thread: Array = column_of(np.int32)
    code: Array = column_of(np.int32)


@dataclass
class Events(Spans):
    """Operators, annotations and runtime calls. Each needs a `thread`, a `kind` and a `code` into `Recording.names`."""

    kind: Array = column_of(np.int8)  # an EventKind
    inputs: Array = column_of(np.int32)  # into `Recording.inputs`
    site: Array = column_of(np.int32)  # the user's line, into `Recording.sites`, if the event itself names it
    external_id: Array = column_of(np.int64)  # an id that an operator shares with the calls and kernels it starts
    correlation: Array = column_of(np.int64)  # an id that a runtime call shares with the device work it launches
    sequence: Array = column_of(np.int64)  # autograd's number, which an operator shares with its backward node
    forward_thread: Array = column_of(np.int32)  # positive for a backward node: torch's id of its forward's thread


@dataclass
class DeviceEvents(Intervals):
    """Kernels, copies and memsets. Each needs a `code`, a `kind`, a `device` and a `stream`."""

    code: Array = column_of(np.int32)  # into `Recording.names`
    kind: Array = column_of(np.int8)  # a DeviceKind
    device: Array = column_of(np.int32)
    stream: Array = column_of(np.int64)
    geometry: Array = column_of(np.int32)  # into `Recording.geometries`
    bytes: Array = column_of(np.int64)  # copied or set
    external_id: Array = column_of(np.int64)  # as in `Events`
    correlation: Array = column_of(np.int64)  # that of the runtime call that launched it
    node: Array = column_of(np.int64, none=0)  # the id of the CUDA graph's node that it replays


@dataclass
class Allocations(Intervals):
    """Allocations and frees, which end as they start. `bytes` is negative for a free, and `device` may be HOST.

    `allocated` and `reserved` are the allocator's totals afterwards.
    """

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
    """Readings of counters, which end as they start. `code` and `domain` are into `Recording.names`."""

    code: Array = column_of(np.int32)
    domain: Array = column_of(np.int32)
    value: Array = column_of(np.float64)


@dataclass
class Samples(Intervals):
    """Stack samples. Each was taken at `end`, and stands for the time since `start`."""

    stack: Array = column_of(np.int64)  # into `Recording.stacks`
    worker: Array = column_of(np.int64)  # a DataLoader worker's process id
    loader: Array = column_of(np.int32)  # the same for the workers that a loader started together
    callee: Array = column_of(np.int32)  # into `Recording.names`


@dataclass
class Process:
    """The row of the table `processes`, whose columns explain these fields. `origin` is the name of the file.

    A rank that is left out is assigned once all files have been read.
    """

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
    tool: str | None = None  # An importer names its tool here, which stops advice about torch's profiler.
    flight_recorder: bool = False


@dataclass
class TracedAllocations(Allocations):
    """Allocations from a source that has no operators, and itself says where each came from."""

    site: Array = column_of(np.int32)
    phase: Array = column_of(np.int8)  # into `schema.PHASES`, or -1
    category: Array = column_of(np.int8)  # a layout.Category, or -1


@dataclass
class Storages(Intervals):
    """Tensors' storages. Each was seen alive at `start`, and died at `end`, which is -1 if it outlived the history."""

    device: Array = column_of(np.int32)
    address: Array = column_of(np.int64)
    bytes: Array = column_of(np.int64)
    category: Array = column_of(np.int8)
    module: Array = column_of(np.int32)
    site: Array = column_of(np.int32)
    name: Array = column_of(np.int32)  # into `Recording.names`


class Segment(NamedTuple):
    """Memory that a GPU's allocator holds, as in the table `segments`."""

    device: int
    address: int
    bytes: int
    used_bytes: int
    requested_bytes: int
    largest_free_bytes: int


@dataclass
class MemoryHistory:
    """A stretch of time in which memory was followed on all devices. The table `memory_histories` has these fields."""

    source: str
    start_ns: int
    end_ns: int
    window: int | None = None
    last_step_ns: int | None = None
    is_whole: bool = False  # whether what was alive at its start is known
    storages: Storages = field(default_factory=Storages)
    segments: list[Segment] = field(default_factory=list)
    totals: list[tuple[int, int, int]] = field(default_factory=list)  # device, allocated and reserved at the end

    @property
    def is_counted(self) -> bool:
        """Whether the job looked up what its tensors are for."""
        return self.is_whole and self.source in ("window", "out_of_memory")


class KeepingLine(NamedTuple):
    """A line that keeps what a step made, as in the table `keepers`."""

    window: int
    holder: str
    bytes: int
    on_gpu: bool
    has_graph: bool
    site: int


@dataclass
class FailedAllocation:
    """The last time that the process ran out of memory, as in the table `failed_allocations`."""

    time_ns: int
    count: int
    is_fatal: bool | None
    device: int
    requested_bytes: int | None
    resident_bytes: int | None = None
    message: str | None = None
    module: int = -1
    site: int = -1
    state: MemoryHistory | None = None  # the tensors that were alive then


@dataclass
class MemoryRecording:
    histories: list[MemoryHistory] = field(default_factory=list)
    keepers: list[KeepingLine] = field(default_factory=list)
    failure: FailedAllocation | None = None
    # Windows that only followed memory ran more slowly, so their operators and allocations are kept here instead.
    apart: Recording | None = None


class Crash(NamedTuple):
    """The exception that ended a process, and the user's line that it came from."""

    error: str
    file: str | None
    line: int | None
    function: str | None


@dataclass
class Calls(Intervals):
    """The outermost calls of loaders, modules, backward and optimizers. `key` tells one callee from another."""

    call: Array = column_of(np.int64)  # a layout.Call
    key: Array = column_of(np.int64)
    mode: Array = column_of(np.int64)
    batch: Array = column_of(np.int64)  # the batch size


@dataclass
class RecordedWindow:
    """A stretch of a run in which collectors were on, as in the table `windows`."""

    window: int
    start_ns: int
    end_ns: int | None = None
    ended_by: str | None = None
    state: str = "lost"
    collectors: str | None = None
    only_memory: bool = False
    trigger: int | None = None
    inspects: bool = False


class CompiledWindow(NamedTuple):
    work: CompiledWork
    modules: list[int]  # for each of the window's modules, its code in `Recording.modules`


class Ring(Protocol):
    """A file of the flight recorder. It has every thread's operators from `since_ns` on."""

    name: str
    since_ns: int
    until_ns: int
    operators: int
    thread: tuple[str, str]  # pid and tid of the stepping thread

    def recording(self, start_ns: int, end_ns: int) -> Recording: ...

    def events(self, recording: Recording, start_ns: int, end_ns: int) -> Events: ...


class SavedRing(NamedTuple):
    """A ring, with the stall for which the job saved it. The table `stalls` explains the fields."""

    ring: Ring
    start_ns: int
    end_ns: int
    usual_ns: int
    overwritten: int
    is_ongoing: bool


class RunExcerpt(NamedTuple):
    """The only stretch of a run that is to count, such as one stall, and the window that holds its events."""

    start_ns: int
    end_ns: int
    window: RecordedWindow
    whole_run: Recording | None = None  # the run's windows, from which a ring's operators take modules and lines


@dataclass
class WatchRecording:
    """The part of a run that covers every step. An array has a row for each reading, with the columns noted here."""

    torch_ready_ns: int | None
    calls: Calls
    samples: Samples
    collections: Array  # start, end, generation
    resident: Array  # time, bytes that are not stepscope's own
    device_memory: Array  # time, allocated bytes, reserved bytes
    step_memory: Array  # time, heap, private resident and device bytes, whether it follows a window
    device_clock: Array  # host time, the device's time on reaching the same point of the program
    windows: list[RecordedWindow]
    pauses: Intervals  # between the program's `pause()` and `resume()`
    attached: Intervals  # while CUPTI slowed launches; sorted, and may overlap
    graphs: Intervals  # calls outside training that built autograd's graph
    cpu_time: Array  # time, the thread's CPU time
    page_faults: Array  # a step's end, the count so far
    trims: Array  # when malloc's free pages were given back
    tokens: Array  # start, end, is first, tokens made
    input_lengths: Array  # time, length from then on
    described: dict[str, list[tuple[Any, ...]]]  # whole rows, by table
    is_finished: bool  # whether the process wrote the end of its log
    crash: Crash | None
    stall_rule: StallRule
    rings: list[SavedRing]
    late_samples: Samples  # taken because a step was late; they have no length
    serves: bool  # whether its model was called from many threads
    concurrent: Calls  # forward calls that ran beside the one that was followed
    folded: FoldedLog | None = None  # the totals of a long log, if segments of it are gone
    gaps: Intervals = field(default_factory=Intervals)  # where they are
    machine: list[tuple[Any, ...]] = field(default_factory=list)  # whole rows
    excerpt: RunExcerpt | None = None
    is_whole: bool = True  # False once deriving has cut it down to the excerpt


@dataclass
class Recording:
    """All that a source says of one process. Only `process` is required; fill in what the format has.

    Most formats need `events`, and `device_events` for a GPU. Nesting follows from the times. Steps follow from
    annotations such as `ProfilerStep#3`, or from repetition.
    """

    process: Process
    devices: list[Device] = field(default_factory=list)

    # Pools, which give the codes for the tables below, as in `recording.names["aten::mm"]`.
    threads: Pool[tuple[str, str]] = field(default_factory=Pool)  # pid and tid, as the source spells them
    names: Pool[str] = field(default_factory=Pool)
    inputs: Pool[Inputs] = field(default_factory=Pool)
    geometries: Pool[tuple[str | None, str | None]] = field(default_factory=Pool)  # grid and block, as JSON arrays
    sites: Pool[Site] = field(default_factory=Pool)
    stacks: Pool[tuple[int, int]] = field(default_factory=Pool)  # the codes of the caller's stack and of a site
    modules: Pool[Module] = field(default_factory=Pool)
    tensor_lists: Pool[tuple[int, int, str]] = field(default_factory=Pool)  # length, elements and their type
    messages: Pool[CollectiveMessage] = field(default_factory=Pool)

    # What happened.
    events: Events = field(default_factory=Events)
    device_events: DeviceEvents = field(default_factory=DeviceEvents)
    allocations: Allocations = field(default_factory=Allocations)
    annotations: Annotations = field(default_factory=Annotations)
    counters: Counters = field(default_factory=Counters)

    # The context of events, which is joined to them by thread and time.
    frames: Spans = field(default_factory=Spans)  # Python calls, which nest; codes into `sites`
    whole_stacks: Spans = field(default_factory=Spans)  # in place of `frames`; codes into `stacks`
    lines: Spans = field(default_factory=Spans)  # the user's running line; codes into `sites`
    module_calls: Spans = field(default_factory=Spans)  # codes into `modules`
    list_calls: Spans = field(default_factory=Spans)  # calls that take a list of tensors; codes into `tensor_lists`
    message_events: Spans = field(default_factory=Spans)  # collectives' operators and kernels; codes into `messages`

    # Launch calls that name their kernel, as arrays with rows of correlation, graph node and a code into `names`.
    named_launches: list[Array] = field(default_factory=list)
    # Arrays with rows of a sync's correlation, device and stream, and the same of the call that recorded its event.
    syncs: list[Array] = field(default_factory=list)
    # Traces that were taken while the process captured its CUDA graphs. They share `names` and `inputs`.
    graph_captures: list[Recording] | None = None
    has_subgroups: bool = False  # whether some process group has only a part of the job's ranks
    memory: MemoryRecording = field(default_factory=MemoryRecording)  # what is known besides `allocations`
    collective_calls: list[tuple[Any, ...]] = field(default_factory=list)  # whole rows
    notices: list[Notice] = field(default_factory=list)  # see `warn`

    # Only stepscope's own runs have these.
    watch: WatchRecording | None = None
    compiled: list[CompiledWindow] = field(default_factory=list)
    inspection: tuple[Inspection, Recording] | None = None  # with the lines and modules of its window
    given_costs: dict[str, dict[str, GivenCost]] = field(default_factory=dict)  # by name, then by inputs as JSON
    # The sequence numbers of backward nodes that serve weights which no optimizer updates, by `events.graph`.
    needless_nodes: dict[str, list[int]] = field(default_factory=dict)

    def sharing_pools(self) -> Recording:
        """Return an empty recording that shares this one's process, pools and warnings."""
        pools: dict[str, Any] = {name: value for name, value in vars(self).items() if isinstance(value, Pool)}
        return Recording(self.process, notices=self.notices, **pools)

    def warn(self, code: Code, count: int, message: str) -> None:
        """Report what was dropped, repaired or left unknown, unless `count` is 0. Codes are in contract/warnings.py."""
        if count:
            self.notices.append(Notice(code, int(count), message))


# What a reader gives: each process in turn, and an error for each piece that it had to leave out.
Recordings = Iterator[Recording | StepscopeError]


def joined(earlier: IntervalsT, later: IntervalsT) -> IntervalsT:
    return concatenated([earlier, later]) if earlier else later


def concatenated(parts: list[IntervalsT]) -> IntervalsT:
    names = [column.name for column in fields(parts[-1])]
    return type(parts[-1])(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})
