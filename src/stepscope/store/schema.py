"""Every table and column, declared once. The Parquet files and the reference both come from here."""

from typing import Literal, NamedTuple

from stepscope.contract.counters import COUNTERS
from stepscope.contract.layout import Category

# Raise this whenever the same capture would give different tables; tables built before are then rebuilt.
TABLES_VERSION = 32

PHASES = ("input", "forward", "backward", "optimizer", "other")
# Time in these belongs to no step and no figure: stepscope's own pauses, and the program's `pause()`.
UNCOUNTED_PHASES = ("profiler", "paused", "folded")
# A capture is summarised by the first of these kinds that it has.
STEP_KINDS = ("train", "decode", "mixed", "prefill", "call", "inference", "eval", "other")
SYNC_KINDS = ("device", "stream", "event", "stream_wait")
CATEGORIES = tuple(category.name.lower() for category in Category)
MOST_TIMELINE_POINTS = 1000


class Column(NamedTuple):
    name: str
    type: Literal["integer", "real", "boolean", "text"]
    meaning: str


class Table(NamedTuple):
    meaning: str
    columns: tuple[Column, ...]


def integer(name: str, meaning: str) -> Column:
    return Column(name, "integer", meaning)


def real(name: str, meaning: str) -> Column:
    return Column(name, "real", meaning)


def text(name: str, meaning: str) -> Column:
    return Column(name, "text", meaning)


def boolean(name: str, meaning: str) -> Column:
    return Column(name, "boolean", meaning)


def table(meaning: str, *columns: Column) -> Table:
    return Table(meaning, (*OWNER, *columns))


# Every table begins with these two columns.
OWNER = (
    integer("process", "The recorded process or trace file. Ids and step numbers are local to it"),
    integer("rank", "Its rank; a source without one gets the lowest that is free"),
)
_INTERVAL = (integer("start_ns", "Start, since the Unix epoch"), integer("duration_ns", "Length"))
_WHEN = (integer("step", "`steps.step`; null outside steps"), text("phase", "As `phases.phase`"))
_SITE = (text("file", "Source file"), integer("line", "Line in it"), text("function", "Function"))
_CAUSE = (
    integer("module", "`modules.module`; backward work has the module of its forward"),
    text("path", "That module's path"),
    text("file", "File of the innermost frame of the user's code; backward work has its forward's"),
    *_SITE[1:],
)
_DEVICE = integer("device", "Device number; null for the host")
_HISTORY = integer("history", "`memory_histories.history`")
_ORIGIN = (text("operator", "The outermost `aten::` operator that allocated it, or else the innermost range"), *_CAUSE)

_RANK_TABLES = {
    "collectives": table(
        "Communication with other ranks: kernels on a GPU, and gloo's own threads on the host.",
        text("name", "Such as `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `broadcast` or `send_recv`"),
        text("process_group", "The name and ranks of its group, where those were recorded"),
        integer("group_size", "Ranks in that group, or else in the job"),
        integer("bytes", "The larger of its input and its output"),
        _DEVICE,
        *_INTERVAL,
        integer("counted_ns", "Its last part, in which no earlier collective is still under way; can be summed"),
        integer("exposed_ns", "The part of that in which the rank computes nothing"),
        integer("blocking_ns", "Of that, in pauses of computation that last until a collective ends"),
        *_WHEN,
        *_SITE,
    ),
    "step_samples": table(
        "What stack samples say of the work and the waits in each phase of a step, in a job with several ranks.",
        *_WHEN,
        integer("waiting_ns", "Time in calls that wait for other ranks"),
        integer("hook_ns", "Other time in Python that autograd called: hooks and custom backwards"),
    ),
    "collective_calls": table(
        "The calls in a dump of torch's record of collectives, in the order in which the rank made them.",
        text("process_group", "The name of its group"),
        integer("sequence", "Its number within that group, which is the same on each rank"),
        text("name", "Such as `all_reduce`"),
        text("inputs", "The types and shapes of its first tensors"),
        boolean("is_point_to_point", "Whether it is a send or a receive"),
        boolean("is_pending", "Whether it had yet to finish"),
        integer("time_ns", "When it was called"),
        integer("earlier", "How many calls before it in the dump have the same name and inputs"),
        *_SITE,
    ),
    "last_places": table(
        "Where a process that stepscope recorded last was in the user's code.",
        integer("time_ns", "When"),
        integer("steps", "How many steps it had finished"),
        text("phase", "As `phases.phase`, judged by its stack"),
        *_SITE,
        text("waits_in", "The call in which it waited for other ranks, if any"),
        integer("still_ns", "How long its stack had not changed"),
        boolean("finished", "Whether it ended its log, which a killed or running process has not"),
        text("error", "The class of the exception that ended it"),
    ),
}

_INSPECTION_TABLES = {
    "inspections": table(
        "The window in which [values and data flow](savings.md#the-inspection) were looked at.",
        integer("window", "`windows.window`"),
        integer("steps", "How many whole steps it has. It takes two to find what never changes"),
        boolean("has_one_batch", "Whether the models were given the same tensors in both"),
        boolean(
            "inputs_overlap", "Whether one of their inputs went on from the end of an earlier one, as in a rollout"
        ),
        integer("spare_bytes", "Memory that was free at a step's peak, on the device that it computes on"),
        integer("checkpointed_bytes", "Activations that a backward pass made again, and that forward did not keep"),
    ),
    "inspected_operators": table(
        "The outermost operators of the first inspected step, without views and backward.",
        text("name", "Name"),
        _CAUSE[0],
        *_SITE,
        integer("bytes", "The size of its inputs and results"),
        boolean("is_unchanging", "Whether its result was the same in the next step"),
        real("share_read", "The share of its result's rows that anything reads, or 1 where that is in doubt"),
        text("reader", "The operator that reads only that share"),
        boolean("is_chained", "For a layer, whether its next call depends on this one's result"),
        boolean(
            "feeds_its_loop", "Whether it is in a loop whose later passes all need its first result, as in a rollout"
        ),
        boolean("is_fusible", "Whether it is elementwise, and takes the result of another such or gives it its own"),
        real("denormal_share", "The largest share of denormal numbers that was seen in one of its tensors"),
    ),
    "inspected_calls": table(
        "Functions that the user's lines called in the first inspected step, apart from torch's and short ones.",
        text("callee", "The function"),
        *_SITE,
        integer("calls", "How often"),
        boolean(
            "is_unchanging", "Whether it returned the same arrays in the next step, and did nothing else that changed"
        ),
    ),
    "padding": table(
        "The batches of sequences that models were given in the inspected steps.",
        _WHEN[0],
        text("shape", "Of the mask, the token ids or the numbers, as JSON"),
        integer("axis", "The one along which sequences run"),
        integer("sequences", "How many there are"),
        integer("length", "Positions in each, with padding"),
        integer("real", "Positions that are no padding, in all"),
        integer("longest", "Those of the longest sequence"),
        boolean("are_tokens", "False if the padding is zeros among numbers, such as frames of sound"),
    ),
}

_COMPILER_TABLES = {
    "compilations": table(
        "Each time that [torch.compile](compile.md) compiled. A trace gives only the times.",
        *_INTERVAL,
        integer("earlier", "How often the function had been compiled before"),
        *_SITE,
        text("reason", "The guard that failed, without strings and values"),
        text("region", "torch's id of the function and its version, such as `2/0`"),
        text("part", "`forward`, `backward`, or `first_run` for autotuning and the recording of CUDA graphs"),
        text("outcome", "`compiled`, `limit` if compiled too often, `eager` if Dynamo gave up, or `failed`"),
        integer("resumes_at", "The line of the graph break after which this part of the function begins"),
        integer("tracing_ns", "Time in Dynamo, which traces Python and builds guards"),
        integer("autograd_ns", "Time in AOTAutograd, which traces backward and reads the cache, or in another backend"),
        integer("lowering_ns", "Time in Inductor before it generates code"),
        integer("kernels_ns", "Time in generating, building and tuning kernels"),
        integer("cache_hits", "Graphs that Inductor found in its cache"),
        integer("cache_misses", "Graphs that it looked for there in vain"),
        integer("guards", "How many guards the result has"),
        text("guard_file", "The file of the line that read what the failed guard is about"),
        integer("guard_line", "That line"),
        text("change_file", "The file of the user's line that assigns to the guarded attribute or global"),
        integer("change_line", "That line"),
        text("caller_file", "The file of the user's line that called the compiled code"),
        integer("caller_line", "That line"),
    ),
    "graph_breaks": table(
        "Where torch.compile had to end a graph, with a row for each function that it was then compiling.",
        *_SITE,
        text("reason", "torch's title for the obstacle"),
        text("callee", "The function or operator that it could not trace"),
        text("fallback", "`function` or `rest` if all or the rest of the compiled function then runs eagerly"),
        text("frame_file", "The file of the function that was being compiled"),
        integer("frame_line", "Its first line"),
        text("frame_function", "Its name"),
        text("caller_file", "For a break in a library, the file of the user's line that leads there"),
        integer("caller_line", "That line"),
    ),
    "crossings": table(
        "Each time that a graph break was crossed in a window.",
        integer("time_ns", "When"),
        *_SITE[:2],
        integer("regions", "The further compiled regions that were entered because of it"),
        integer("entry_ns", "Their guards and wrappers, forward and backward"),
        integer("eager_ns", "Host time of the operators that ran uncompiled around it"),
        integer("eager_device_ns", "The device work that those launched"),
        *_WHEN,
    ),
    "compiled_regions": table(
        "Each entry into compiled code in a window or a trace.",
        integer("event", "`events.id`"),
        text("region", "As `compilations.region`"),
        integer("guards_ns", "Time in checking guards"),
        integer("wrappers_ns", "Other time in entering and leaving its graph, forward and backward"),
        integer("graph_ns", "Host time in its graph, forward and backward"),
        integer("device_ns", "The device work that its graph launched"),
        *_WHEN,
    ),
    "compiled_parts": table(
        "The calls of the program that each kernel or operator of a compiled graph was made from.",
        integer("event", "`events.id`"),
        text("operator", "The call, such as `layer_norm`; null if the event is a graph, whose own time is shared"),
        *_CAUSE,
        real("share", "Its [share](compile.md#fused-kernels) of the event's time and bytes"),
        real("flops_share", "Its share of the event's FLOPs"),
        integer("called_in", "The module whose call in `module_calls` holds the event"),
    ),
    "cuda_graph_notes": table(
        "When torch.compile left CUDA graphs out, or recorded one.",
        integer("time_ns", "When"),
        text("event", "`skipped` or `recorded`"),
        text("region", "As `compilations.region`"),
        text("reason", "Why; null for a region's first recording"),
        *_SITE[:2],
    ),
}

TABLES = {
    "processes": table(
        "One row per recorded process or trace file.",
        text("origin", "The file or subfolder it came from"),
        boolean("watched", "Recorded by stepscope, not imported"),
        integer("world_size", "Ranks in the job"),
        integer("pid", "Process id"),
        integer("start_ns", "First moment recorded"),
        integer("end_ns", "Last moment recorded"),
        text("command", "What `stepscope run` started; null for a profile made in Python"),
        text("ending", "How that command ended; null while it runs"),
        text("python_version", "Python's version"),
        text("torch_version", "torch's version"),
        text("device_name", "The device it computed on"),
        text("cpu_name", "The host's processor"),
        integer("threads", "torch's intra-op threads"),
        integer("cores", "Cores that it may use, by its affinity and its container's quota"),
        text("git_commit", "Commit of the program's checkout"),
        text(
            "tool",
            "Null for a run or torch's trace, `allocator` for memory alone, `ring` for what the flight recorder saved, "
            "`collectives` for torch's record of those, "
            "and otherwise the tool's name, such as `nsight`, `nvprof` or `mxnet`",
        ),
        boolean("flight_recorder", "Whether that was running"),
    ),
    "devices": table(
        "The accelerators that the process could see.",
        integer("device", "Its number"),
        text("name", "Its name"),
        integer("memory_bytes", "Its capacity"),
        integer("multiprocessors", "Its SMs or compute units"),
    ),
    "threads": table(
        "Host threads that have events or annotations.",
        integer("thread", "Id"),
        text("pid", "The system's process id"),
        text("tid", "The system's thread id"),
    ),
    "steps": table(
        "One row per step. The five parts add up to `duration_ns`.",
        integer("step", "Counted from 0, or a trace's own `ProfilerStep` number"),
        text(
            "kind",
            "`train`, `eval`, `inference`; `prefill`, `decode` or `mixed` in text generation; `call` for a model "
            "that many threads call; `other` if no model was seen to run",
        ),
        boolean("warmup", "Part of warm-up"),
        real("recorded", "The share of it that a window of operators covers, or else any other window, 0 to 1"),
        boolean("steady", "Counts towards the quoted step time of its kind"),
        boolean("after_change", "Would be steady, but came after a window that changed the job's speed"),
        boolean("concurrent", "A `call` that ran beside the one that was followed, and was only timed"),
        text("clock", "`device` where CUDA events or a trace's kernels timed it, otherwise `host`"),
        integer("start_ns", "Start on the host"),
        integer("end_ns", "End on the host"),
        integer("lag_ns", "How far the device was behind the host at the start, where a trace shows that"),
        integer("duration_ns", "Length by `clock`, without pauses"),
        *(integer(f"{phase}_ns", f"Time in the phase `{phase}`, by `clock`") for phase in PHASES),
        integer("gc_ns", "Garbage collection, which is part of the phases"),
        integer("cpu_ns", "CPU time of the main loop's thread outside pauses, interpolated between stack samples"),
        integer("graph_ns", "Time in forward calls that recorded autograd's graph, where no backward was expected"),
        integer("samples", "Batch size, summed over accumulated batches"),
        integer("resident_bytes", "Process memory at the last reading before its end, without stepscope's own"),
        integer("page_faults", "Minor page faults of the process; null in and just after a window"),
        boolean("folded", "It is counted in `folded_steps` and `folded_times` too"),
    ),
    "folded_steps": table(
        "Totals of the steps that [a long log](steps.md#long-jobs) has folded: a row for each kind in each period.",
        text("kind", "As `steps.kind`"),
        integer("first_step", "The number of the first"),
        integer("last_step", "The number of the last"),
        integer("start_ns", "The start of the first"),
        integer("end_ns", "The end of the last"),
        integer("slowest_ns", "The length of the slowest"),
        integer("steps", "How many there are"),
        integer("stalls", "How many were stalls"),
        integer("steady_steps", "How many were steady. The columns below are of those alone"),
        integer("on_device", "How many were timed by the device's clock"),
        integer("duration_ns", "Their lengths"),
        *(integer(f"{phase}_ns", f"Their time in the phase `{phase}`") for phase in PHASES),
        integer("gc_ns", "Their garbage collection"),
        integer("samples", "Their batch sizes"),
        integer("without_samples", "How many have no known batch size"),
        integer("period_ns", "The time in which those samples were done"),
    ),
    "folded_times": table(
        "How many of the folded steady steps took each time.",
        text("kind", "As `steps.kind`"),
        integer("duration_ns", "The time, to five digits"),
        integer("steps", "How many took it"),
    ),
    "machine": table(
        "The counters of the process's host and GPU, about once a second. Those that could not be read are null.",
        *_INTERVAL,
        *(real(each.name, each.meaning) for each in COUNTERS),
    ),
    "phases": table(
        "The main loop's whole time, cut into periods. Only those of concurrent calls overlap others.",
        _WHEN[0],
        text(
            "phase",
            "`input`, `forward`, `backward`, `optimizer` or `other`; `profiler` while stepscope holds the job up, "
            "`paused` between `pause()` and `resume()`, `folded` where a long log has only totals",
        ),
        *_INTERVAL,
    ),
    "windows": table(
        "Periods of a run in which collectors were on.",
        integer("window", "Id"),
        integer("start_ns", "When it opened"),
        integer("end_ns", "When it closed"),
        text(
            "ended_by",
            "`steps`, `events`, `time`, `exit`, `pause`, `call`, `loop`, `shapes`, `memory`, `stall` or `profiler`",
        ),
        text("state", "`saved`, `lost`, or `superseded` by a later one and left out"),
        text("collectors", "Their names, separated by commas"),
        boolean("only_memory", "Its operators only say where memory went, and are not in `events`"),
        integer("trigger", "The number of the `stepscope trigger` that asked for it"),
        boolean("inspects", "It is [the inspection](savings.md#the-inspection), whose operators are not in `events`"),
    ),
    "events": table(
        "Operators, annotations and device runtime calls on host threads.",
        integer("id", "Id, in order of thread and start; `replayed` events come last"),
        integer("parent", "The innermost event that contains it"),
        integer("repeats", "The outer event, if this is its only child and has its name: the two are one call"),
        integer("thread", "`threads.thread`"),
        text("kind", "`operator`, `annotation` or `runtime`"),
        text("name", "Name"),
        *_INTERVAL,
        integer("self_ns", "Length less the union of its children"),
        integer("self_device_ns", "Device work that it launched itself; null if no device was recorded"),
        integer("device_ns", "The same, children included"),
        *_WHEN,
        *_CAUSE,
        integer("forward", "For backward work, the forward operator that it belongs to"),
        integer("stack", "`stacks.stack` of the Python frames around it, where those were recorded"),
        text("shapes", "Input shapes, as JSON"),
        text("types", "Input types, as JSON"),
        text("strides", "Input strides, as JSON"),
        text("arguments", "Values of scalar inputs, as JSON"),
        integer("flops", "FLOPs charged to it; null if unknown, or charged to an event around it or inside it"),
        integer("bytes", "The same for the bytes that it must read and write"),
        boolean("flops_known", "Whether the FLOPs done in its self time are known, wherever they are charged"),
        boolean("bytes_known", "The same for bytes"),
        text(
            "graph",
            "`unused` if it made an autograd node that never ran; `needless` or `partly_needless` in a node that "
            "works for weights which no optimizer updates",
        ),
        boolean("replayed", "Repeated from a graph's capture inside the call that replayed it; it has no length"),
        boolean("recomputed", "Forward work that backward ran again, as activation checkpointing makes it do"),
        boolean("compiled", "Part of a graph that torch.compile compiled"),
        boolean("left_eager", "Ran uncompiled inside a compiled function, because of a graph break"),
    ),
    "device_events": table(
        "Kernels, copies and memsets. Step, phase, module and line are those of the launch. Without one, the step "
        "is told from its neighbours.",
        integer("id", "Id, in order of device and start"),
        integer("device", "Device number"),
        integer("stream", "Stream"),
        text("kind", "`kernel`, `copy`, `memset`, or `graph` for a replay that was recorded without its kernels"),
        text("role", "`compute`, `communication` or `copy`"),
        text("name", "Name"),
        *_INTERVAL,
        integer("launch", "`events.id` of the runtime call that launched it"),
        integer("operator", "`events.id` of the operator that it is charged to"),
        *_WHEN,
        *_CAUSE,
        integer(
            "exposed_ns", "Its part of the busy time. Overlaps go to computing, then communicating, then the earlier"
        ),
        integer("idle_ns", "How long the whole device was idle just before it"),
        integer("idle_host_ns", "The part in which the host had not launched it yet"),
        integer("idle_sync_ns", "The part that the host lost by waiting for the device"),
        integer("idle_launch_ns", "The part between its launch and its start"),
        text("grid", "Grid, as JSON"),
        text("block", "Block, as JSON"),
        integer("bytes", "Bytes copied or set"),
        integer("sequence", "Autograd's number for its operator, which forward and backward share"),
        integer("outer_sequence", "That of the outermost operator around it, where it differs"),
        text("labels", "The annotations around its operator, outermost first, as JSON; backward has its forward's"),
        integer("stack", "`stacks.stack` of the same operator"),
        integer("charged_to", "`costs.event` of the formula that includes it"),
        integer("flops", "Its part of those FLOPs, by time among the operator's main kernels"),
        integer("traffic_bytes", "Its part of those bytes"),
        boolean("tensor_cores", "Whether its name says that it uses Tensor Cores or AMD's matrix cores"),
    ),
    "syncs": table(
        "Calls that wait for device work, or make a stream wait, where the capture says for what. They are not work.",
        integer("call", "`events.id` of the runtime call"),
        text("kind", "The host waits for a `device`, a `stream` or an `event`; in a `stream_wait` a stream waits"),
        integer("device", "Device number; null if the capture has no work of that device"),
        integer("stream", "The stream that the host waits for, or that is made to wait"),
        integer("event_device", "The device on which the awaited CUDA event was recorded"),
        integer("event_stream", "The stream on which it was; null if the capture lacks that"),
        integer("event_ns", "When the host recorded it, if known. It stands for its stream's work up to then"),
    ),
    "costs": table(
        "The events that are charged with work. None lies inside another, so they can be summed.",
        integer("event", "`events.id`"),
        text("name", "Its name"),
        text("family", "The kind of formula, such as `matmul`, `convolution`, `attention`, `pointwise` or `copy`"),
        text("dtype", "The type that it computes on"),
        text("precision", "The peak that applies, such as `fp32`, `tf32` or `bf16`"),
        text("sizes", "The problem's sizes, such as M, N and K, as JSON"),
        boolean("aligned", "For matrix work, whether its sizes are multiples of 16 bytes, as Tensor Cores prefer"),
        boolean("assumed", "The figures rest on something that was not recorded"),
        integer("flops", "A multiply-add is 2"),
        integer("recomputed_flops", "The part of them that redoes forward work during backward"),
        integer("bytes", "Each input read once, and each result written once"),
        integer("device", "The device that did the work; null for the host"),
        integer("time_ns", "Its length, or in a process with device work that of what it launched; null if none ran"),
        *_WHEN,
        _CAUSE[0],
    ),
    "allocations": table(
        "Tensor memory allocated and freed, where that was recorded.",
        integer("time_ns", "When"),
        integer("thread", "`threads.thread`"),
        integer("event", "`events.id` of the innermost operator or annotation that was running"),
        _DEVICE,
        integer("bytes", "Negative for a free"),
        integer("address", "Of the block"),
        integer("allocated_bytes", "The allocator's total afterwards, as torch reports it"),
        integer("reserved_bytes", "What it then held from the system"),
        *_WHEN,
    ),
    "annotations": table(
        "The program's own ranges, tasks and marks, over the whole run. Ranges in a window are `events` too.",
        text("kind", "`range`, `task` or `mark`"),
        text("name", "Name"),
        text("domain", "The group it was put in"),
        integer("thread", "`threads.thread` that began it"),
        *_INTERVAL,
        integer("paused_ns", "The part of that in the phases `paused` and `profiler`"),
        *_WHEN,
        text("shapes", "Shapes of its values, as JSON"),
        text("types", "Their types, as JSON"),
        text("arguments", "Those that are scalars or strings, as JSON"),
    ),
    "counters": table(
        "Readings of the program's own counters.",
        integer("time_ns", "When"),
        text("name", "Name"),
        text("domain", "The group it was put in"),
        real("value", "The value from then on"),
        *_WHEN,
    ),
    "modules": table(
        "The modules that ran, and their containers.",
        integer("module", "Id"),
        text("model", "The outermost module that holds it, named after its class"),
        text("path", "As in that model's `named_modules()`"),
        text("type", "Its class"),
    ),
    "module_calls": table(
        "Calls of modules. Those in the phase `backward` are recomputation.",
        integer("module", "`modules.module`"),
        integer("thread", "`threads.thread`"),
        *_INTERVAL,
        integer("self_ns", "Length less the calls of other modules inside it"),
        *_WHEN,
        text("file", "File of the line of the user's code that made the call, in a run"),
        *_SITE[1:],
    ),
    "stacks": table(
        "Python stacks, as a tree of frames.",
        integer("stack", "Id"),
        integer("parent", "The stack without this frame"),
        *_SITE,
        integer("user_stack", "The stack that ends at the innermost frame of the user's code"),
    ),
    "samples": table(
        "Where Python was: samples in a run, exact totals per row of `phases` in a trace with stacks.",
        integer("time_ns", "When"),
        integer("weight_ns", "The time it stands for"),
        integer("stack", "`stacks.stack`"),
        integer("worker", "The DataLoader worker's process id; null for the main loop"),
        integer("loader", "A number that the workers which one loader started together share"),
        text("callee", "What the user's line was calling, if that has no frame: `time.sleep`, or `operator` for `+`"),
        *_WHEN,
    ),
    "traced_lines": table(
        "The time of each line of the user's code in a window, where tracing slows it.",
        *_SITE,
        integer("time_ns", "Without the user's functions that it calls"),
        *_WHEN,
    ),
    "settings": table(
        "Settings that can slow a whole program, with each line that made them, if that is known.",
        text("name", "`threads`, `anomaly` (on or off), `tracemalloc`, or `tracer` for a debugger or Python profiler"),
        *_SITE,
    ),
    **_COMPILER_TABLES,
    "collections": table(
        "Runs of Python's garbage collector.",
        *_INTERVAL,
        integer("generation", "The generation collected"),
        *_WHEN,
    ),
    "memory_readings": table(
        "Memory in use over time.",
        integer("time_ns", "When"),
        text(
            "measure",
            "`resident` (without stepscope's own), `heap` (from malloc, as steps end), `device_allocated` or "
            "`device_reserved`",
        ),
        integer("bytes", "How much"),
    ),
    "memory_histories": table(
        "Each period in which one device's memory was followed, with its peak.",
        integer("history", "Id"),
        text("source", "`window`, `trace`, `snapshot`, `timeline`, or `out_of_memory` for the moment of a failure"),
        integer("window", "`windows.window`"),
        _DEVICE,
        integer("start_ns", "Start"),
        integer("end_ns", "End"),
        integer("last_step_ns", "In a window that looked for a leak, when its last step began"),
        boolean("is_whole", "Whether what was alive at its start is in it"),
        boolean("is_counted", "Whether the job looked up what its tensors are for; otherwise that is inferred"),
        integer("earlier_bytes", "Alive at its start"),
        integer("peak_bytes", "The most that was alive at once"),
        integer("peak_ns", "When that was first reached"),
        integer("reserved_bytes", "What the allocator then held from the device"),
        integer("peak_reserved_bytes", "The most that it held"),
        *_WHEN,
        text("operator", "Of the block that made the peak, like the columns below"),
        *_CAUSE,
    ),
    "blocks": table(
        "Each block of tensor memory, from its allocation to its free. Step and phase are of the allocation.",
        _HISTORY,
        integer("address", "Its address"),
        integer("bytes", "Its size"),
        text("category", ", ".join(f"`{name}`" for name in CATEGORIES)),
        text("name", "The parameter, optimizer state, attribute or global variable that holds it"),
        integer("start_ns", "When it was allocated; null if before the history"),
        integer("end_ns", "When it was freed; null if not in the history"),
        boolean("at_peak", "Whether it is alive at the history's peak"),
        *_WHEN,
        *_ORIGIN,
    ),
    "memory_timeline": table(
        f"Live bytes over time. Beyond {MOST_TIMELINE_POINTS:,} changes, the highest and lowest of each period.",
        _HISTORY,
        integer("time_ns", "When"),
        *_WHEN,
        integer("allocated_bytes", "Alive from then on"),
        integer("reserved_bytes", "Held by the allocator"),
        *(integer(f"{name}_bytes", f"The part in the category `{name}`") for name in CATEGORIES),
    ),
    "memory_ranges": table(
        "What the calls of each operator, module and annotation did to memory, with all that they called.",
        _HISTORY,
        text("kind", "`operator`, `module` or `annotation`"),
        text("name", "Of an operator or annotation"),
        _CAUSE[0],
        integer("calls", "Calls"),
        integer("allocated_bytes", "Allocated during them"),
        integer("freed_bytes", "Freed during them, whoever had allocated it"),
        integer("peak_bytes", "The most that one call raised live memory above its level at the start"),
    ),
    "segments": table(
        "What a GPU's allocator held when a snapshot was taken, at the end of a history.",
        _HISTORY,
        integer("address", "Its address"),
        integer("bytes", "Its size"),
        integer("used_bytes", "In live blocks"),
        integer("requested_bytes", "What those blocks were asked to hold"),
        integer("largest_free_bytes", "Its largest free block"),
    ),
    "growth": table(
        "Memory that was still growing when the run ended.",
        text("measure", "`device`, `heap`, or `resident` without the pages of files"),
        real("bytes_per_step", "The median slope"),
        integer("steps", "Over how many steps it grew, windows left out"),
        integer("start_ns", "Since when"),
    ),
    "keepers": table(
        "Lines that were seen to keep what a step made, in a window that looked for a leak.",
        integer("window", "`windows.window`"),
        text("holder", "The class of the container that grew, or `graph` for one of autograd's that spans steps"),
        integer("bytes", "About how much the step added to it"),
        boolean("on_gpu", "Whether any of that is on a GPU"),
        boolean("has_graph", "Whether it keeps autograd's graph"),
        *_SITE,
    ),
    "failed_allocations": table(
        "The last time that the process ran out of memory.",
        integer("time_ns", "When"),
        integer("count", "How many times it did"),
        boolean("is_fatal", "Whether the program, or its profile, ended with it; null for other tools' files"),
        _DEVICE,
        integer("requested_bytes", "What was asked for; rounded where the message rounds it"),
        integer("resident_bytes", "The process's memory then"),
        text("message", "The error's first line"),
        integer("history", "`memory_histories.history` of what was alive"),
        _WHEN[0],
        *_CAUSE,
    ),
    **_INSPECTION_TABLES,
    **_RANK_TABLES,
    "stalls": table(
        "Steps that were far slower than their neighbours. Extra time is what exceeds the neighbours' median.",
        integer("step", "`steps.step`, or the next number for one that has not ended"),
        integer("start_ns", "Start on the host"),
        integer("end_ns", "End on the host, or the last moment recorded"),
        integer("duration_ns", "Length, as in `steps`"),
        integer("usual_ns", "The neighbours' median"),
        boolean("has_ended", "False if the job hangs in it, or died there"),
        text("phase", "The phase with the most extra time"),
        integer("in_phase_ns", "That time"),
        integer("on_host_ns", "Extra time by the host's clock"),
        integer("in_gc_ns", "Extra time in garbage collection"),
        integer("on_cpu_ns", "Extra CPU time of the main loop's thread"),
        integer("stack", "`stacks.stack` that was sampled most on the line with the most extra time"),
        text("callee", "As `samples.callee`"),
        integer("sampled_ns", "That line's extra time"),
        integer("unsampled_ns", "The most of it that one sample stands for, as when the sampler could not run"),
        integer("worker_stack", "The same stack in DataLoader workers, if the step waited for them"),
        text("ring", "The flight recorder's file that holds it"),
        integer("operators", "Operators in that ring, or else those of the step in a window or trace"),
        integer("overwritten", "Operators of this step that the ring no longer held"),
        text("operator", "The operator with the most extra self time"),
        integer("operator_ns", "Its self time in this step"),
        integer("operator_usual_ns", "The same in a step before it"),
        integer("operator_calls", "Its calls in this step"),
        integer("operator_usual_calls", "The same in a step before it"),
        integer("in_operators_ns", "Extra time in all operators"),
        integer("in_collectives_ns", "Extra time in collectives that run on the host"),
    ),
    "warnings": table(
        "What was dropped, repaired or left unknown.",
        text("code", "A stable name"),
        integer("count", "How many times"),
        text("message", "What it means for the figures"),
    ),
}

# A job logs whole rows of these.
DESCRIBED_TABLES = ("settings", "compilations", "graph_breaks", "cuda_graph_notes")
# These are gathered from every rank of a large job; the rest are built only for ranks that are asked about.
SMALL_TABLES = ("processes", "steps", "stalls", "warnings", *_RANK_TABLES)
