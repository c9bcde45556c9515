"""What an importer hands over: one process's capture as columns, with nothing derived yet.

Times are int64 nanoseconds since the Unix epoch. In a column of codes or ids, -1 means none.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import Code
from stepscope.store.arrays import Array, Pool, column_of
from stepscope.store.intervals import Intervals

if TYPE_CHECKING:
    from stepscope.ingest.memory_recording import Memory
    from stepscope.ingest.watch_recording import Watch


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


class Message(NamedTuple):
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


Table = TypeVar("Table", bound=Intervals)


def joined(earlier: Table, later: Table) -> Table:
    return concatenated([earlier, later]) if earlier else later


def concatenated(parts: list[Table]) -> Table:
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
    messages: Pool[Message] = field(default_factory=Pool)
    message_events: Spans = field(default_factory=Spans)  # operators and kernels; codes into `messages`
    given_costs: dict[str, dict[str, GivenCost]] = field(default_factory=dict)  # by name, and inputs as JSON
    needless_nodes: dict[str, list[int]] = field(default_factory=dict)  # sequence numbers, by how needless
    memory: Memory | None = None  # what is known of memory besides `allocations`
    named_launches: list[Array] = field(default_factory=list)  # rows of correlation, graph node, kernel in `names`
    # Rows of a sync's correlation, device and stream, and the same of the call that recorded its event.
    syncs: list[Array] = field(default_factory=list)
    graph_captures: list[Recording] | None = None  # traces of its CUDA graphs' capture, with the same names and inputs
    watch: Watch | None = None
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
Readings = Iterator[Recording | StepscopeError]
