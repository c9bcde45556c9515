"""The types of what a job writes, as docs/run-folder.md describes it. Whatever fits them is safe to compute with."""

from typing import Annotated, Any, Required, TypedDict

from msgspec import Meta, Struct, field

from stepscope.contract.compiled import Compilation, CompiledWork, CudaGraphNote, GraphBreak
from stepscope.contract.criteria import StallRule
from stepscope.contract.redaction import redact_command
from stepscope.ingest.formats.run.compiled import check_numbers

# Small enough that the sum or the difference of two fits in 64 bits.
Time = Annotated[int, Meta(ge=0, lt=1 << 62)]
Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Number = Annotated[int, Meta(gt=-1 << 62, lt=1 << 62)]
Small = Annotated[int, Meta(ge=-1, lt=1 << 31)]
Id = Annotated[int, Meta(ge=-1 << 63, le=(1 << 63) - 1)]
Bytes = Annotated[int, Meta(ge=-1, lt=1 << 56)]

Serial = Annotated[int, Meta(ge=0, lt=1 << 31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Address = Annotated[int, Meta(ge=0)]
Shape = Annotated[tuple[Serial, ...], Meta(max_length=64)]

Sizes = tuple[Bytes, Bytes, Bytes, Time]  # resident, its peak so far, from malloc; and when
Place = tuple[str, Small | None, str]  # file, line and function
ModuleName = tuple[str, str, str]  # model, path and class
Values = tuple[list[Any], list[str], list[Any]]  # shapes, types, and scalars or strings
Annotation = tuple[Annotated[int, Meta(ge=0, le=2)], str, str | None, int, Time, Time, Values | None]
CounterReading = tuple[Time, str, str | None, float | None]
GivenCosts = list[tuple[str, Any, Id | None, Id | None, str | None, bool]]


class StallSettings(Struct):
    factor: Annotated[float, Meta(ge=1)] = StallRule().factor
    ms: Annotated[float, Meta(ge=0)] = StallRule().ms


class Manifest(Struct):
    command: list[str] = []
    git_commit: str | None = None
    stall: StallSettings = field(default_factory=StallSettings)

    def __post_init__(self) -> None:
        self.command = redact_command(self.command)  # an earlier release stored it nearly whole


class ProcessFacts(TypedDict, total=False):
    pid: Small
    start_ns: Time
    end_ns: Time
    python_version: str | None
    cpu_name: str | None
    torch_version: str | None
    torch_ready_ns: Time
    threads: Small | None
    cores: Small | None
    device_name: str | None
    rank: Annotated[int, Meta(ge=0, lt=1 << 31)] | None
    world_size: Small | None
    flight_recorder: bool
    serves: bool
    launcher: str
    gpu_uuid: str | None
    own_memory: tuple[Time, Bytes]
    crash: tuple[str, str | None, Small | None, str | None]


class WindowEntry(TypedDict, total=False):
    """What the log says of a window. Later entries with the same number add to it."""

    window: Required[Small]
    start_ns: Time
    end_ns: Time
    shift_ns: Annotated[int, Meta(gt=-1 << 61, lt=1 << 61)]
    collectors: list[str]
    ended_by: str | None
    saved: bool
    has_trace: bool
    has_lines: bool
    has_memory: bool
    only_memory: bool
    inspects: bool
    superseded: bool
    other_threads: bool
    hides_transforms: bool
    trigger: Small | None
    on_gpu: bool
    attached_ns: Time
    cupti_error: str | None
    sizes_preparing: tuple[Sizes, Sizes] | None
    sizes_opening: tuple[Sizes, Sizes]
    sizes_closing: tuple[Sizes, Sizes]
    trimmed: bool


class RingEntry(TypedDict, total=False):
    """What the log says of a ring, and of the stall for which it was saved."""

    ring: Required[Small]
    start_ns: Time
    end_ns: Time
    usual_ns: Time
    begun: Number
    is_ongoing: bool
    removed: bool


class OutOfMemoryEntry(TypedDict, total=False):
    time_ns: Time
    count: Small
    message: str
    site: Place | None
    device: Small | None
    resident_bytes: Bytes | None
    is_fatal: bool


class LogLine(Struct):
    facts: list[ProcessFacts] = []
    windows: list[WindowEntry] = []
    rings: list[RingEntry] = []
    out_of_memory: list[OutOfMemoryEntry] = []
    notices: list[tuple[str, str]] = []
    sites: list[tuple[str, Small, str, bool]] = []
    stacks: list[tuple[Small, Small]] = []
    callees: list[tuple[Small, str | None]] = []
    calls: list[tuple[Annotated[int, Meta(ge=0, le=7)], Id, Time, Time, Small, Number]] = []
    samples: list[tuple[Time, Time, Small]] = []
    late_samples: list[tuple[Time, Small]] = []
    concurrent_calls: list[tuple[Time, Time, Id, Number]] = []
    collections: list[tuple[Time, Time, Small]] = []
    resident: list[tuple[Time, Bytes]] = []
    resident_peak: list[tuple[Time, Bytes]] = []
    device_memory: list[tuple[Time, Bytes, Bytes]] = []
    step_memory: list[tuple[Time, Bytes, Bytes, Bytes, Small]] = []
    device_clock: list[tuple[Time, Number]] = []
    pauses: list[tuple[Time]] = []
    cupti_releases: list[tuple[Time]] = []
    annotations: list[Annotation] = []
    counters: list[CounterReading] = []
    graphs: list[tuple[Time, Time]] = []
    tokens: list[tuple[Time, Time, Small, Small]] = []
    input_lengths: list[tuple[Time, Number]] = []
    page_faults: list[tuple[Time, Time]] = []
    cpu_time: list[tuple[Time, Time]] = []
    settings: list[tuple[str, str | None, Small | None, str | None]] = []
    compilations: list[Compilation] = []
    graph_breaks: list[GraphBreak] = []
    cuda_graph_notes: list[CudaGraphNote] = []

    def __post_init__(self) -> None:
        check_numbers((self.compilations, self.graph_breaks, self.cuda_graph_notes))


class PythonTrace(Struct):
    """The file window-N.python.json. `lines` and `module_calls` are flat lists of start, end and a position."""

    pid: int
    tid: int
    sites: list[Place]
    lines: list[Time]
    modules: list[ModuleName]
    module_calls: list[Time]
    needless_nodes: list[Id] = []
    partly_needless_nodes: list[Id] = []
    tensor_lists: list[tuple[Time, Time, Small, Bytes, str]] = []
    compiled: CompiledWork | None = None


class InspectionFile(Struct):
    """The file window-N.inspection.json."""

    names: list[str]
    shapes: list[tuple[Count, ...]]
    operators: list[tuple[Time, Time, Serial, Serial, Id, list[tuple[Address, Serial, Serial, Serial]], list[Address]]]
    nodes: list[tuple[Time, Id, list[Address], tuple[Time, Time] | None]]
    allocations: list[tuple[Time, Address, Annotated[int, Meta(gt=-1 << 44, lt=1 << 44)], Small, Bytes]]
    samples: list[tuple[Time, Address, Count, Count, Serial, bool, Share, Share, bool]]
    returns: list[tuple[Time, Time, str, Place, Serial]]
    padding: list[tuple[Time, Shape, Serial, Serial, Serial, Serial, bool]]
    step_ends: list[Time]
    unseen_reads: list[tuple[Time, list[Address] | None]]
    sees_every_read: bool
    inputs_overlap: bool
    on_gpu: bool
    free_bytes: Count | None
