"""Every warning that a result can carry, declared once with its severity and its remedy.

The code that raises a warning writes its message, which has the particulars. The reference is made from this list.
"""

from collections.abc import Iterable
from enum import StrEnum, auto
from fnmatch import fnmatchcase
from functools import partial
from typing import Annotated, NamedTuple, NewType, TypedDict

# Only this module makes codes, so mypy refuses one that is not declared. A `*` stands for the name of a part.
Code = NewType("Code", str)


class Severity(StrEnum):
    INFO = "info"  # The figures are right, but could be misread.
    DOUBT = "doubt"  # A figure may be wrong or rough.
    LOSS = "loss"  # Something is missing from the result.
    ERROR = "error"  # A part of stepscope did not work.


class Topic(StrEnum):
    """The figures that a warning bears on. The report shows it beside them, or at the top if it has no topic."""

    STEP = auto()
    FINDINGS = auto()
    OPERATORS = auto()
    DEVICE = auto()
    FLOPS = auto()
    LINES = auto()
    MEMORY = auto()
    RANKS = auto()


class Declaration(NamedTuple):
    severity: Severity
    remedy: str
    topics: tuple[Topic, ...]
    is_caveat: bool = False  # It undermines a verdict, so it is shown before it.


class WarningRow(TypedDict):
    """Something that was dropped, repaired or left in doubt."""

    code: Annotated[str, "One of [the warnings](warnings.md)"]
    count: Annotated[int, "How often it happened"]
    message: Annotated[str, "What happened, and what it means for the figures"]


DECLARED: dict[Code, Declaration] = {}


def warning(code: Code, message: str, count: int = 1) -> WarningRow:
    return {"code": code, "count": count, "message": message}


def has_warning(warnings: Iterable[WarningRow], code: Code) -> bool:
    return any(each["code"] == code for each in warnings)


def code_for(family: Code, part: str) -> Code:
    """Fill in the `*` of a family of codes: PART_FAILED for "stack sampler" is `stack_sampler_failed`."""
    return Code(family.replace("*", part.replace(" ", "_").lower()))


def declaration_of(code: str) -> Declaration | None:
    """Look a code up. A run that another release recorded may hold one that is not declared here."""
    of_families = (found for family, found in DECLARED.items() if fnmatchcase(code, family))
    return DECLARED.get(Code(code)) or next(of_families, None)


def is_caveat(code: str) -> bool:
    return (found := declaration_of(code)) is not None and found.is_caveat


def _declare(severity: Severity, code: str, remedy: str, *topics: Topic) -> Code:
    DECLARED[Code(code)] = Declaration(severity, remedy, topics)
    return Code(code)


def _caveat(code: Code) -> Code:
    DECLARED[code] = DECLARED[code]._replace(is_caveat=True)
    return code


_info = partial(_declare, Severity.INFO)
_doubt = partial(_declare, Severity.DOUBT)
_loss = partial(_declare, Severity.LOSS)
_error = partial(_declare, Severity.ERROR)

# The files of a capture.
TRUNCATED = _caveat(_loss("truncated", "Copy the file again, or let the profiler finish writing it."))
DAMAGED_GZIP = _caveat(_doubt("damaged_gzip", "Copy the file again, since its checksum does not match."))
JOINED_FILES = _loss("joined_files", "Keep each capture in a file of its own.")
FILE_SKIPPED = _loss("file_skipped", "Mend or remove the file that the message names.")
REPAIRED_EVENTS = _info("repaired_events", "Nothing is needed, since the events were mended and kept.")
UNREADABLE_EVENTS = _loss("unreadable_events", "Record again if the count is large.")
EVENTS_WITHOUT_TIME = _loss("events_without_time", "Record again if the count is large.")
NEGATIVE_DURATIONS = _loss("negative_durations", "Record again if the count is large.")
UNKNOWN_CATEGORIES = _loss("unknown_categories", "Upgrade stepscope, or report the kinds that are named.")
UNMATCHED_BEGINS = _loss("unmatched_begins", "End each range before the profile is written.")
UNMATCHED_ENDS = _loss("unmatched_ends", "Begin each range after the profiler has started.")
RANGES_WITHOUT_START = _loss("ranges_without_start", "Start the capture before those NVTX ranges begin.")
RANGES_LEFT_OPEN = _info("ranges_left_open", "Stop the capture after those NVTX ranges end.")
MXNET_PROFILE = _info("mxnet_profile", "Find tasks and memory in the tables `annotations` and `counters`.")
UNSUPPORTED_DEVICE = _caveat(
    _loss("unsupported_device", "Profile a CUDA or ROCm device, with `ProfilerActivity.CUDA`.")
)

# The recording of a job.
UNFINISHED = _loss("unfinished", "Wait for the job to end, or look at why it was killed.")
DISK_NEARLY_FULL = _loss("disk_nearly_full", "Write the run to a disk with more room, with `-o`.")
WORKER_UNREADABLE = _loss("worker_unreadable", "Record again for the lines inside loader workers.")
COUNTER_NOT_A_NUMBER = _loss("counter_not_a_number", "Give `counter` a single number.")
RECORDS_DROPPED = _loss("*_dropped", "Record fewer annotations or counter values.")
PART_FAILED = _error("*_failed", "Mend the collector if it is your own, and otherwise report the message as a bug.")
PART_UNSUPPORTED = _error("*_unsupported", "Use a version of torch that has been tried.")
COLLECTOR_UNAVAILABLE = _error("*_unavailable", "Leave that collector out, or supply what it lacks.")

# Steps.
NO_STEPS = _caveat(
    _doubt("no_steps", "Mark steps with `stepscope.step()`, or with the profiler's `step()`.", Topic.STEP)
)
NO_STEADY_STEPS = _caveat(_doubt("no_steady_steps", "Run more steps than warm-up and the windows take.", Topic.STEP))
STEPS_INFERRED = _info("steps_inferred", "Mark steps in the trace if those that were found are wrong.", Topic.STEP)
STEPS_ARE_CYCLES = _info("steps_are_cycles", "Call `stepscope.step()` to choose another unit.", Topic.STEP)
STEP_ON_OTHER_THREAD = _doubt(
    "step_on_other_thread", "Call `step()` on the thread that started the profile.", Topic.STEP
)
SEVERAL_TOKENS_A_STEP = _info(
    "several_tokens_a_step", "Go by tokens per second, not by the time of a step.", Topic.STEP
)
CONCURRENT_GENERATION = _loss("concurrent_generation", "Call `generate()` on one thread to have every call counted.")
SLOWER_AFTER_WINDOW = _doubt("slower_after_window", "Use `--window-steps 0` to time every step.", Topic.STEP)
FASTER_AFTER_WINDOW = _doubt("faster_after_window", "Use `--window-steps 0` to time every step.", Topic.STEP)
STEPS_UNDER_CUPTI = _caveat(_doubt("steps_under_cupti", "Run more steps after the window.", Topic.STEP))
CUPTI_ATTACHED = _doubt("cupti_attached", "Use `--window-steps 0` for a job that must keep its speed.", Topic.STEP)
BUSY_MACHINE = _caveat(_doubt("busy_machine", "Record again when the machine is quiet.", Topic.STEP))
NOISY_STEPS = _info("noisy_steps", "Record again on a quiet machine to be sure of those steps.", Topic.STEP)
STALLS_LEFT_OUT = _loss("stalls_left_out", "Find the other slow steps with `steps --sort duration`.")
STEPS_FOLDED = _info("steps_folded", "Record with a larger `--log-megabytes` to keep more steps whole.", Topic.STEP)
TOTALS_UNREADABLE = _caveat(_loss("totals_unreadable", "Copy the run folder again, with all its files.", Topic.STEP))
HANG_UNREADABLE = _loss("hang_unreadable", "Copy the run folder again.")

# Trials of `stepscope tune`.
TRIALS_DISTURBED = _doubt("trials_disturbed", "Tune again when the machine is quiet.", Topic.FINDINGS)
TRIALS_CUT_SHORT = _caveat(_loss("trials_cut_short", "Mend the cause, and tune again.", Topic.FINDINGS))
SOURCE_CHANGED = _caveat(_doubt("source_changed", "Tune again, and leave the source alone meanwhile.", Topic.FINDINGS))
TUNING_UNREADABLE = _loss("tuning_unreadable", "Tune again. The patches in the folder still apply.", Topic.FINDINGS)

# Windows and their operators.
NO_WINDOW = _loss("no_window", "Run more steps than `--window-start`, or lower it.", Topic.FINDINGS, Topic.OPERATORS)
WINDOW_WITHHELD = _loss("window_withheld", "Give `--kernels` to accept the harm that is named.", Topic.OPERATORS)
WINDOW_IN_WARMUP = _caveat(
    _doubt("window_in_warmup", "Run more steps than `--window-start`.", Topic.FINDINGS, Topic.OPERATORS)
)
WINDOW_SHORTENED = _loss("window_shortened", "Raise `--window-events` or `--window-seconds`.", Topic.OPERATORS)
WINDOW_FULL = _loss("window_full", "Use a schedule, or raise `max_events`.", Topic.OPERATORS)
WINDOW_LOST = _loss("window_lost", "Let the job run until its window has been saved.", Topic.OPERATORS)
WINDOW_UNREADABLE = _loss("window_unreadable", "Copy the run folder again, or record again.", Topic.OPERATORS)
THREADS_NOT_RECORDED = _loss(
    "threads_not_recorded", "Use `--flight-recorder`, which sees all threads.", Topic.OPERATORS
)
TRANSFORMS_NOT_RECORDED = _loss(
    "transforms_not_recorded", "Record without shapes to see inside transforms.", Topic.OPERATORS
)
SHAPES_WITHHELD = _loss("shapes_withheld", "Remove the cause that the message names.", Topic.OPERATORS, Topic.FLOPS)
PROFILER_YIELDED = _loss("profiler_yielded", "Run `summary` on the program's own trace.", Topic.OPERATORS)
PROFILER_BUSY = _loss("profiler_busy", "Stop torch's profiler before the window is due.", Topic.OPERATORS)
NO_OPERATORS = _loss("no_operators", "Under Nsight, run the program inside `emit_nvtx`.", Topic.OPERATORS)
FORWARD_INFERRED = _doubt("forward_inferred", "Call the model as an `nn.Module`.", Topic.OPERATORS)
UNREADABLE_MARKERS = _loss("unreadable_markers", "Record again with the drop-in for PyProf.", Topic.OPERATORS)
NO_MODULES = _loss("no_modules", "Use `stepscope run`, or trace with `with_stack=True`.")
MODULE_PATHS_INFERRED = _info("module_paths_inferred", "Use `stepscope run` for the model's own names.")
MODULES_BORROWED = _info("modules_borrowed", "Read a module's time as that of its operators.")

# The flight recorder, and triggers.
FLIGHT_RECORDER_OFF = _error("flight_recorder_off", "Install a C++ compiler, or mend what is named.", Topic.OPERATORS)
RING_NOT_SAVED = _loss("ring_not_saved", "Make room for the run folder.", Topic.OPERATORS)
RING_UNREADABLE = _loss("ring_unreadable", "Copy the run folder again, or record again.", Topic.OPERATORS)
RING_OVERWRITTEN = _loss("ring_overwritten", "Raise `--flight-megabytes`.", Topic.OPERATORS)
RING_RANGES_OPEN = _info("ring_ranges_open", "Take those operators' times as lower bounds.", Topic.OPERATORS)
RING_NAMES_LOST = _loss("ring_names_lost", "Keep numbers that change out of labels.", Topic.OPERATORS)
RING_THREADS_LOST = _loss("ring_threads_lost", "Run operators on fewer threads at once.", Topic.OPERATORS)
TRIGGER_FAILED = _loss("trigger_failed", "Ask again once the cause that is named has passed.")
TRIGGER_UNANSWERED = _info("trigger_unanswered", "Wait until the job has made a few steps.")
TRIGGER_UNEVEN = _doubt("trigger_uneven", "Ask again for windows of the same steps.")

# Work on a device.
NO_DEVICE = _info("no_device", "Use `ops` for work on the CPU.")
NO_KERNELS = _loss("no_kernels", "Record with the GPU's activities, or use `ops` for the CPU.", Topic.DEVICE)
KERNELS_LOST = _caveat(
    _error("kernels_lost", "Run `stepscope doctor` to find the cause.", Topic.FINDINGS, Topic.DEVICE)
)
KERNELS_WITHOUT_LAUNCH = _doubt(
    "kernels_without_launch", "Record the CPU's activities too, and start earlier.", Topic.DEVICE
)
LAUNCHES_WITHOUT_KERNEL = _loss(
    "launches_without_kernel", "Synchronise the device before the profiler stops.", Topic.DEVICE
)
KERNEL_BEFORE_LAUNCH = _doubt("kernel_before_launch", "Take the causes of idle time as rough.", Topic.DEVICE)
IMPOSSIBLE_DURATIONS = _doubt(
    "impossible_durations", "Record again, since the tracer stamped kernels wrongly.", Topic.DEVICE
)
DEVICE_BUSY = _loss("device_busy", "Look for work that keeps the device busy long after the step.", Topic.DEVICE)
STARTED_MID_FLIGHT = _info("started_mid_flight", "Call `step()` outside backward and graph captures.", Topic.DEVICE)
MANGLED_NAMES = _info("mangled_names", "Read the names with `c++filt`.", Topic.DEVICE)
PROCESSES_WITHOUT_DEVICE = _info(
    "processes_without_device", "Nothing is needed, since they did no work on a GPU.", Topic.DEVICE
)
GRAPHS_NOT_EXPANDED = _loss("graphs_not_expanded", "Record with `nsys profile --cuda-graph-trace=node`.", Topic.DEVICE)
GRAPH_WITHOUT_CAPTURE = _loss("graph_without_capture", "Give a trace of the capture to `--graph-capture`.")
GRAPH_CAPTURE_SKIPPED = _loss("graph_capture_skipped", "Mend or remove the capture that is named.")
GRAPH_CAPTURE_UNUSED = _info("graph_capture_unused", "Check that the trace has replays of a graph.")
GRAPH_KERNELS_UNMATCHED = _loss("graph_kernels_unmatched", "Give the capture of the same process and graphs.")
GRAPH_MATCHED_BY_ORDER = _doubt("graph_matched_by_order", "Record the capture with a torch that names its kernels.")
GRAPH_PADDED = _info("graph_padded", "Read those shapes as the padded batch's.")

# FLOPs and peaks.
FLOPS_UNKNOWN = _loss("flops_unknown", "Record shapes, and give custom operators a `stepscope.formula`.", Topic.FLOPS)
FUSED_KERNELS = _loss("fused_kernels", "Compile with Inductor, and record with `stepscope run`.", Topic.FLOPS)
COMPILER_NOT_RECORDED = _loss("compiler_not_recorded", "Record a few steps with `stepscope run`.")
COMPILED_EARLIER = _loss(
    "compiled_earlier", "Start the profile before the first call, or use `stepscope run`.", Topic.LINES
)
COSTS_ASSUMED = _doubt("costs_assumed", "Record with shapes and arguments, as `stepscope run` does.", Topic.FLOPS)
FLOPS_WITHOUT_KERNELS = _info("flops_without_kernels", "Read rates as those of the work that did run.", Topic.FLOPS)
FORMULA_FAILED = _error("formula_failed", "Mend the formula that is named.", Topic.FLOPS)
UNKNOWN_PEAK = _loss("unknown_peak", "Give `--peak`.", Topic.FLOPS)
ABOVE_PEAK = _doubt("above_peak", "Correct the peak with `--peak`.", Topic.FLOPS)
PEAK_DISTURBED = _doubt("peak_disturbed", "Run `stepscope peaks --measure` on a quiet machine.", Topic.FLOPS)

# Lines.
NO_LINES = _loss("no_lines", "Use `stepscope run`, or trace with `with_stack=True`.", Topic.LINES)
FEW_SAMPLES = _doubt("few_samples", "Run more steps.", Topic.LINES)
LINES_ARE_FUNCTIONS = _info("lines_are_functions", "Use `stepscope run` for exact lines.", Topic.LINES)
LINES_NOT_TRACED = _loss("lines_not_traced", "Record without the debugger or coverage tool.", Topic.LINES)

# Memory.
NO_MEMORY = _loss("no_memory", "Record a memory window, or trace with `profile_memory=True`.")
MEMORY_ROSE_LATER = _doubt("memory_rose_later", "Place the windows later, with `--window-start`.", Topic.MEMORY)
FREES_MISSING = _doubt("frees_missing", "Take the peak as an upper bound.", Topic.MEMORY)
FREES_REPEATED = _info("frees_repeated", "Nothing is needed, since each block is freed once.", Topic.MEMORY)
CENSUS_INCOMPLETE = _loss("census_incomplete", "Do without `gc.freeze()` while you record.", Topic.MEMORY)
MEMORY_FILE_UNREADABLE = _loss("memory_file_unreadable", "Copy the run folder again, or record again.", Topic.MEMORY)
SAVED_TENSORS_UNSUPPORTED = _loss(
    "saved_tensors_unsupported", "Use a newer torch for the line that keeps a graph.", Topic.MEMORY
)
NO_HISTORY = _loss("no_history", "Call `_record_memory_history()` before the snapshot.", Topic.MEMORY)
NO_TIMES = _doubt("no_times", "Use a newer torch for a history with times.", Topic.MEMORY)
CATEGORIES_INFERRED = _doubt("categories_inferred", "Use `stepscope run`, which looks at each tensor.", Topic.MEMORY)
HISTORY_STARTS_MID_RUN = _doubt("history_starts_mid_run", "Start the history before the model is made.", Topic.MEMORY)
PEAK_EXCEEDS_CAPACITY = _doubt("peak_exceeds_capacity", "Record again, with room for the whole history.", Topic.MEMORY)

# Ranks.
ONE_RANK = _info("one_rank", "Name a folder with the captures of all ranks.", Topic.RANKS)
RANKS_MISSING = _caveat(_loss("ranks_missing", "Add the captures of the missing ranks.", Topic.RANKS))
ONE_RANK_SHOWN = _info("one_rank_shown", "Choose another rank with `--rank`.")
RANK_ASSUMED = _doubt("rank_assumed", "Start the process group before the profiler.")
RANK_REPEATED = _caveat(_doubt("rank_repeated", "Keep the files of each job in a folder of their own."))
WINDOWS_OF_ONE_PROCESS = _info("windows_of_one_process", "Name one file to see one window.")
NO_COLLECTIVES = _loss("no_collectives", "Record a window of whole steps on every rank.", Topic.RANKS)
RANK_WITHOUT_COLLECTIVES = _loss("rank_without_collectives", "Record the same steps on every rank.", Topic.RANKS)
COLLECTIVES_UNMATCHED = _loss("collectives_unmatched", "Record the same steps on every rank.", Topic.RANKS)
GROUPS_UNKNOWN = _doubt("groups_unknown", "Use a newer torch, which names each collective's group.", Topic.RANKS)
CLOCKS_UNALIGNED = _doubt("clocks_unaligned", "Synchronise the hosts' clocks.", Topic.RANKS)
FEW_COMPARED_STEPS = _caveat(_doubt("few_compared_steps", "Record more steps.", Topic.RANKS))

# Findings and predictions.
HOST_BOUND_BY_PROFILING = _info(
    "host_bound_by_profiling", "Nothing is needed, since only the profiler slows the host.", Topic.FINDINGS
)
WORK_OUTSIDE_WINDOW = _caveat(
    _loss("work_outside_window", "Record again with the window that is named.", Topic.FINDINGS)
)
UNEVEN_STEPS = _doubt("uneven_steps", "Use `summary` for costs that come in only some steps.")
POOR_REPLAY = _doubt("poor_replay", "Go by the difference between the replay and the prediction.")
UNEXPLAINED_STALLS = _doubt("unexplained_stalls", "Record every process that uses the device.")
DEVICE_BEHIND = _info("device_behind", "Read step times as those of the device.")
PROFILED_STEPS_ONLY = _doubt("profiled_steps_only", "Use `stepscope run`, which takes the profiler's cost out.")
TOO_LARGE_TO_REPLAY = _loss("too_large_to_replay", "Select by phase, or record a smaller step.")
PARTLY_RECORDED = _doubt("partly_recorded", "Raise `--window-events` or `--window-seconds`.")
COLLECTIVES_AS_RECORDED = _doubt("collectives_as_recorded", "Name a folder with the captures of all ranks.")
OCCASIONAL_LINE = _info("occasional_line", "Use `summary`, which averages that line in.")
LINE_NOT_REPLAYED = _info("line_not_replayed", "Use `summary`, which prices settings and warm-up.")

# Comparing runs.
DIFFERENT_SETTING = _caveat(_doubt("different_*", "Record both sides with the same setting."))
NOTHING_TO_COMPARE = _loss("no_*_to_compare", "Record both sides in the same way.")
RANKS_AS_RUNS = _caveat(_doubt("ranks_as_runs", "Put the ranks of one job in one folder, and name that."))
RUN_LEFT_OUT = _loss("run_left_out", "Mark steps in the runs that are named.")
BUSY_RUN_LEFT_OUT = _loss("busy_run_left_out", "Record those runs again when the machine is quiet.")
TOO_FEW_STEPS = _caveat(_doubt("too_few_steps", "Record more steps, or more runs."))
EVALUATION_CHANGED = _caveat(_doubt("evaluation_changed", "Use `tune --patch`, whose step includes evaluation."))
FEW_STEPS_CHANGED = _doubt("few_steps_changed", "Record a window that covers the slow steps.")
GATE_INCONCLUSIVE = _caveat(_doubt("gate_inconclusive", "Record more runs, with the sides taking turns."))

# Benchmarks.
INPUT_CHANGED = _doubt("input_changed", "Give the function a copy of what it changes.")
GRAPH_RECORDED = _info("graph_recorded", "Use `torch.no_grad()` to time inference.")
GRADIENTS_UNCHECKED = _loss("gradients_unchecked", "Give the variant and the reference the same inputs and parameters.")
OPERATORS_SLOWED = _doubt("operators_slowed", "Go by the timed calls, and use operators' times as shares.")
