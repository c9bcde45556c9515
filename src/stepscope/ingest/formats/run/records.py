"""The types of what a job writes. Whatever fits them is safe to compute with.

docs/reference/run-folder.md is made from their meanings. The fields of a tuple either have a meaning each, or are named
in brackets in the meaning of the key that holds it.
"""

from typing import Annotated, Any, Required, TypedDict

from msgspec import Meta, Struct, field

from stepscope.contract.compiled import Compilation, CompiledWork, CudaGraphNote, GraphBreak
from stepscope.contract.criteria import StallRule
from stepscope.contract.layout import AnnotationKind, Call, Marker, Mode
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

Place = Annotated[tuple[str, Small | None, str], "A place is `[file, line, function]`"]
ModuleName = Annotated[tuple[str, str, str], "A module is `[model, path, class]`"]
Values = tuple[list[Any], list[str], list[Any]]
CounterReading = tuple[Time, str, str | None, float | None]
Sizes = tuple[
    Annotated[Bytes, "The process's resident bytes, or -1 if they are unknown"],
    Annotated[Bytes, "Their highest value so far, or -1"],
    Annotated[Bytes, "The bytes that malloc has handed out, or -1"],
    Annotated[Time, "When they were read"],
]
LoggedCall = tuple[
    Annotated[int, Meta(ge=0, le=7), "What was called", Call],
    Annotated[
        Id,
        "For a call of code 6, whose `step()` it was. Otherwise a key that tells loaders, modules and optimizers apart",
        Marker,
    ],
    Annotated[Time, "The start"],
    Annotated[Time, "The end"],
    Annotated[Small, "The mode of a forward call", Mode],
    Annotated[Number, "The batch size, or -1 if it is unknown"],
]
StepMemory = tuple[
    Annotated[Time, "When the step ended"],
    Annotated[Bytes, "The bytes that malloc has handed out, or -1 if they are unknown"],
    Annotated[Bytes, "The resident bytes without mapped files, or -1"],
    Annotated[Bytes, "The bytes allocated on the GPU, or -1"],
    Annotated[Small, "1 if the step follows a window, and otherwise 0"],
]
Annotation = tuple[
    Annotated[int, Meta(ge=0, le=2), "Its kind", AnnotationKind],
    Annotated[str, "Its name"],
    Annotated[str | None, "Its domain"],
    Annotated[int, "Its thread"],
    Annotated[Time, "The start"],
    Annotated[Time, "The end"],
    Annotated[Values | None, "The values given with it, as `[shapes, types, scalars or strings]`"],
]
GivenCostRow = tuple[
    Annotated[str, "The operator's name"],
    Annotated[Any, "The shapes, types, strides and values of its inputs, as the trace has them"],
    Annotated[Id | None, "Its FLOPs"],
    Annotated[Id | None, "The bytes that it moves"],
    Annotated[str | None, "The type that it computes in"],
    Annotated[bool, "Whether it is matrix work"],
]
GivenCosts = Annotated[
    list[GivenCostRow],
    "A list with a row for each distinct call of an operator that has [a formula of the program's "
    "own](flops.md#your-own-formulas).",
]
OperatorRow = tuple[
    Annotated[Time, "The start"],
    Annotated[Time, "The end"],
    Annotated[Serial, "Its name, as a position in `names`"],
    Annotated[Serial, "An id that is the same for calls with equal arguments"],
    Annotated[Id, "Autograd's sequence number"],
    Annotated[
        list[tuple[Address, Serial, Serial, Serial]],
        "Its inputs, each as `[storage's address or 0, tensor's id, position in shapes, bytes of an element]`",
    ],
    Annotated[list[Address], "The other addresses that it read"],
]
AllocationRow = tuple[
    Annotated[Time, "When it happened"],
    Annotated[Address, "The block's address"],
    Annotated[int, Meta(gt=-1 << 44, lt=1 << 44), "Its bytes, which are negative if it was freed"],
    Annotated[Small, "The device, or -1 for the host"],
    Annotated[Bytes, "The allocator's total afterwards"],
]
ValuesRow = tuple[
    Annotated[Time, "When they were read"],
    Annotated[Address, "The storage's address"],
    Annotated[Count, "The tensor's first element in that storage"],
    Annotated[Count, "How many elements it spans"],
    Annotated[Serial, "The id of the values' digest"],
    Annotated[bool, "Whether the values differ from one another"],
    Annotated[Share, "The share of them that are ignored labels"],
    Annotated[Share, "The share that are denormal"],
    Annotated[bool, "Whether the tensor is a model's input"],
]
PaddingRow = tuple[
    Annotated[Time, "When it was read"],
    Annotated[Shape, "The batch's shape"],
    Annotated[Serial, "The axis along which it is padded"],
    Annotated[Serial, "The number of sequences"],
    Annotated[Serial, "The number of positions that are not padding"],
    Annotated[Serial, "The length of the longest sequence"],
    Annotated[bool, "Whether it holds tokens"],
]


class StallSettings(Struct):
    """What counts as a stall."""

    factor: Annotated[float, Meta(ge=1), "A stall takes this many times the usual step"] = StallRule().factor
    ms: Annotated[float, Meta(ge=0), "It also takes at least this many milliseconds more"] = StallRule().ms


class Manifest(Struct):
    """The keys of run.json that the tables are built from. `contract.run_folder.ManifestKeys` has the others."""

    command: Annotated[
        list[str], "The command's words, with `...` for each value that is not [plainly harmless](privacy.md)"
    ] = []
    git_commit: Annotated[str | None, "The commit of the script's checkout"] = None
    stall: Annotated[StallSettings, "The options that concern stalls. Without it the defaults apply"] = field(
        default_factory=StallSettings
    )

    def __post_init__(self) -> None:
        self.command = redact_command(self.command)  # an earlier release stored it nearly whole


class ProcessFacts(TypedDict, total=False):
    """What a process says of itself. A later value of a key replaces an earlier one.

    There are two keys besides those below. `executable` is the path of the process's Python, and `trains` is true once
    it has run a backward pass or an optimizer.
    """

    pid: Annotated[Small, "Its process id"]
    start_ns: Annotated[Time, "When the recording began"]
    end_ns: Annotated[
        Time, "When it ended. A log without this is of a process that is still running, or did not exit by itself"
    ]
    python_version: Annotated[str | None, "The version of Python"]
    cpu_name: Annotated[str | None, "The name of the processor"]
    torch_version: Annotated[str | None, "The version of torch"]
    torch_ready_ns: Annotated[Time, "When torch had been imported"]
    threads: Annotated[Small | None, "The number of threads that torch computes with"]
    cores: Annotated[Small | None, "The cores that the process may use"]
    device_name: Annotated[str | None, "The name of its GPU, or `CPU`"]
    rank: Annotated[Annotated[int, Meta(ge=0, lt=1 << 31)] | None, "Its rank"]
    world_size: Annotated[Small | None, "The number of ranks"]
    flight_recorder: Annotated[bool, "Whether the flight recorder ran"]
    serves: Annotated[bool, "Whether it is a server, which calls its model from many threads"]
    launcher: Annotated[str, "Its launcher's `HOST-PID`, which names a file in `machines/`"]
    gpu_uuid: Annotated[str | None, "The UUID of its GPU"]
    own_memory: Annotated[tuple[Time, Bytes], "`[time, resident bytes]` that loading stepscope's recording code took"]
    crash: Annotated[
        tuple[str, str | None, Small | None, str | None],
        "`[class, file, line, function]` of the exception that ended it",
    ]


class WindowEntry(TypedDict, total=False):
    """What the log says of a window.

    Later entries with the same number add to it. A window that is neither `saved` nor `superseded` was lost.
    """

    window: Required[Annotated[Small, "The N in the names of its files"]]
    start_ns: Annotated[Time, "When it opened"]
    end_ns: Annotated[Time, "When it closed"]
    shift_ns: Annotated[
        int,
        Meta(gt=-1 << 61, lt=1 << 61),
        "What must be added to the times in its trace to bring them onto the log's clock",
    ]
    collectors: Annotated[list[str], "The names of what collected data in it"]
    ended_by: Annotated[str | None, "Why it closed, as in the table `windows`"]
    saved: Annotated[bool, "Whether its files were written"]
    has_trace: Annotated[bool, "Whether it has a trace"]
    has_lines: Annotated[bool, "Whether source lines and modules were followed"]
    has_memory: Annotated[bool, "Whether memory was followed"]
    only_memory: Annotated[bool, "Whether its operators serve only to say where memory went"]
    inspects: Annotated[bool, "Whether it is the inspection"]
    superseded: Annotated[bool, "Whether a later window took its place"]
    other_threads: Annotated[bool, "Whether other Python threads ran the program's code meanwhile"]
    hides_transforms: Annotated[bool, "Whether operators inside `vmap` and other transforms were left out"]
    trigger: Annotated[Small | None, "The number of the `stepscope trigger` that asked for it"]
    on_gpu: Annotated[bool, "Whether its trace should have kernels"]
    attached_ns: Annotated[Time, "When CUPTI, the library that traces kernels, was attached for it"]
    cupti_error: Annotated[str | None, "The error that CUPTI reported"]
    sizes_preparing: Annotated[
        tuple[Sizes, Sizes] | None,
        "The process's memory `[before, after]` the pause that prepared it. It is null unless the window was prepared "
        "ahead",
    ]
    sizes_opening: Annotated[tuple[Sizes, Sizes], "The memory `[before, after]` the pause that opened it"]
    sizes_closing: Annotated[tuple[Sizes, Sizes], "The memory `[before, after]` the pause that closed it"]
    trimmed: Annotated[bool, "Whether free pages were given back to the system"]


class RingEntry(TypedDict, total=False):
    """What the log says of one save of the flight recorder's buffer, and of the stall that caused it.

    Later entries with the same number add to it.
    """

    ring: Required[Annotated[Small, "The N in `ring-N.bin`"]]
    start_ns: Annotated[Time, "When the stalled step began"]
    end_ns: Annotated[Time, "When it ended, or when it was noticed if it had yet to end"]
    usual_ns: Annotated[Time, "The usual time of a step"]
    begun: Annotated[Number, "The number of operators that began in the stall"]
    is_ongoing: Annotated[bool, "Whether the stall had yet to end"]
    removed: Annotated[bool, "Whether the file has since been deleted"]


class OutOfMemoryEntry(TypedDict, total=False):
    """The last allocation that failed. A later value of a key replaces an earlier one."""

    time_ns: Annotated[Time, "When it failed"]
    count: Annotated[Small, "How many have failed so far"]
    message: Annotated[str, "The error's message"]
    site: Annotated[Place | None, "The user's line that asked for the memory"]
    device: Annotated[Small | None, "The GPU in use"]
    resident_bytes: Annotated[Bytes | None, "The process's resident bytes then"]
    is_fatal: Annotated[bool, "Whether the error ended the program"]


class LogLine(Struct):
    """The step log has a JSON object on each line.

    Each value is a list, which continues the list of that name in the lines before. A line that does not parse, or
    holds the wrong types, ends the log with a warning.

    Times are nanoseconds since the Unix epoch, advanced by the monotonic clock.
    """

    facts: Annotated[list[ProcessFacts], "What the process says of itself"] = []
    windows: Annotated[list[WindowEntry], "News of windows"] = []
    rings: Annotated[list[RingEntry], "News of the flight recorder's saves"] = []
    out_of_memory: Annotated[list[OutOfMemoryEntry], "News of failed allocations"] = []
    notices: Annotated[
        list[tuple[str, str]], "`[code, message]` of each [warning](warnings.md) from inside the job"
    ] = []
    sites: Annotated[
        list[tuple[str, Small, str, bool]],
        "`[file, line, function, is the user's]` of each line in a stack. Sites are numbered from 0, in order",
    ] = []
    stacks: Annotated[
        list[tuple[Small, Small]],
        "`[caller's stack or -1, site]` of each distinct stack. Stacks are numbered in the same way",
    ] = []
    callees: Annotated[
        list[tuple[Small, str | None]],
        "`[stack, what its line was calling or null]` for stacks that end in the user's code",
    ] = []
    calls: Annotated[
        list[LoggedCall], "The outermost calls of loaders, modules, backward and optimizers, from which steps are found"
    ] = []
    samples: Annotated[
        list[tuple[Time, Time, Small]], "`[previous sample's time, time, stack]` of each sample of the stack"
    ] = []
    late_samples: Annotated[
        list[tuple[Time, Small]], "`[time, stack]` of each sample that the flight recorder took because a step was late"
    ] = []
    concurrent_calls: Annotated[
        list[tuple[Time, Time, Id, Number]],
        "`[start, end, key, batch size]` of a server's forward calls that ran beside the one in `calls`",
    ] = []
    collections: Annotated[list[tuple[Time, Time, Small]], "`[start, end, generation]` of each garbage collection"] = []
    resident: Annotated[
        list[tuple[Time, Bytes]], "`[time, resident bytes]` of the whole process, including what stepscope uses"
    ] = []
    resident_peak: Annotated[
        list[tuple[Time, Bytes]], "`[time, the most bytes that were ever resident]`, as the kernel counts them"
    ] = []
    device_memory: Annotated[
        list[tuple[Time, Bytes, Bytes]], "`[time, allocated bytes, reserved bytes]` on the GPU"
    ] = []
    step_memory: Annotated[list[StepMemory], "The memory in use as steps end"] = []
    device_clock: Annotated[
        list[tuple[Time, Number]], "`[time on the host, nanoseconds on the device since the first entry]`"
    ] = []
    pauses: Annotated[list[tuple[Time]], "`[time]` of each `pause()` and `resume()`, in turn"] = []
    cupti_releases: Annotated[
        list[tuple[Time]], "`[time]` at which CUPTI was detached, or was left attached for good"
    ] = []
    annotations: Annotated[list[Annotation], "The program's own labels"] = []
    counters: Annotated[
        list[CounterReading], "`[time, name, domain, value]` of each reading of the program's own counters"
    ] = []
    graphs: Annotated[
        list[tuple[Time, Time]], "`[start, end]` of forward calls outside training whose result requires gradients"
    ] = []
    tokens: Annotated[
        list[tuple[Time, Time, Small, Small]], "`[start, end, is the first, tokens made]` for each step of `generate()`"
    ] = []
    input_lengths: Annotated[
        list[tuple[Time, Number]], "`[time, length]` whenever the length of a model's input changes outside training"
    ] = []
    page_faults: Annotated[
        list[tuple[Time, Time]], "`[time, the process's minor page faults so far]` as steps end"
    ] = []
    cpu_time: Annotated[list[tuple[Time, Time]], "`[time, the sampled thread's CPU time]`"] = []
    settings: Annotated[
        list[tuple[str, str | None, Small | None, str | None]],
        "`[name, file, line, function]`, as in the table `settings`",
    ] = []
    compilations: Annotated[list[Compilation], "Each time that `torch.compile` compiled"] = []
    graph_breaks: Annotated[list[GraphBreak], "Each place where it had to end a graph"] = []
    cuda_graph_notes: Annotated[list[CudaGraphNote], "Each time that it recorded a CUDA graph, or left one out"] = []

    def __post_init__(self) -> None:
        check_numbers((self.compilations, self.graph_breaks, self.cuda_graph_notes))


class PythonTrace(Struct):
    """The source lines and modules that ran in a window."""

    pid: Annotated[int, "The traced process, as the trace names it"]
    tid: Annotated[int, "The traced thread, as the trace names it"]
    sites: Annotated[list[Place], "The user's lines that ran"]
    lines: Annotated[
        list[Time], "A flat list of `start, end, position in sites`. Periods too short to hold an operator are left out"
    ]
    modules: Annotated[list[ModuleName], "The modules that were called"]
    module_calls: Annotated[list[Time], "A flat list of `start, end, position in modules`"]
    needless_nodes: Annotated[
        list[Id], "The sequence numbers of autograd nodes that work only for weights that no optimizer holds"
    ] = []
    partly_needless_nodes: Annotated[list[Id], "Those of nodes that do a part of their work for such weights"] = []
    tensor_lists: Annotated[
        list[tuple[Time, Time, Small, Bytes, str]],
        "`[start, end, tensors, elements, type]` of each list that an optimizer or gradient clipping worked on",
    ] = []
    compiled: Annotated[CompiledWork | None, "What compiled code did"] = None


class InspectionFile(Struct):
    """What the inspection saw.

    The times in `operators`, `nodes`, `allocations` and `samples` are torch's, and need the window's `shift_ns`.
    Arguments, tensors and digests of values get ids in the order of their appearance, so the file shows only which of
    them are equal.
    """

    names: Annotated[list[str], "The names of operators"]
    shapes: Annotated[list[tuple[Count, ...]], "The shapes of their inputs"]
    operators: Annotated[list[OperatorRow], "The outermost calls of operators outside backward"]
    nodes: Annotated[
        list[tuple[Time, Id, list[Address], tuple[Time, Time] | None]],
        "`[time, sequence number, addresses that it read, recomputation]` of each autograd node. The last is `[start, "
        "end]` or null",
    ]
    allocations: Annotated[list[AllocationRow], "Each block of memory that was allocated or freed"]
    samples: Annotated[list[ValuesRow], "What was found in the values of tensors"]
    returns: Annotated[
        list[tuple[Time, Time, str, Place, Serial]],
        "`[start, end, function, calling place, id of the result's digest or 0]` of long calls from the user's code",
    ]
    padding: Annotated[list[PaddingRow], "The padded batches"]
    step_ends: Annotated[list[Time], "When steps ended"]
    unseen_reads: Annotated[
        list[tuple[Time, list[Address] | None]],
        "`[time, addresses or null for any]` of code that reads memory without an operator",
    ]
    sees_every_read: Annotated[bool, "It is false if other threads ran the program's code, or operators were left out"]
    inputs_overlap: Annotated[bool, "Whether a model's input held the end of an earlier one"]
    on_gpu: Annotated[bool, "Whether the job computes on a GPU"]
    free_bytes: Annotated[Count | None, "The memory that was free at the end, on that GPU or else on the host"]
