"""Names and codes of the run folder, which docs/run-folder.md describes."""

import os
import re
import struct
from enum import IntEnum, IntFlag
from typing import NamedTuple

FORMAT = "stepscope-run"
FORMAT_VERSION = 2

MANIFEST = "run.json"
ENDING = "ending.json"
PEAKS = "peaks.json"
REPORT = "report.html"
TUNING = "tuning.json"
FIX_PATCH, PRECISION_PATCH, GIVEN_PATCH = "fix.patch", "fix-precision.patch", "given.patch"
PROCESSES = "processes"
LOG = "watch.jsonl"
FOLDED = "folded.json"
HANG_ANSWER = "hang-answer.json"
WORKERS = "workers"
HANGS = "hangs"
MACHINES = "machines"
TABLES = "tables"
RANKS = "ranks"
LAUNCHERS = "launchers"
TRIGGERS = "triggers"
TRIGGER_REQUEST = "request"
TRIGGER_START = "start"
TRIGGER_WAITING, TRIGGER_SAVED, TRIGGER_FAILED = "waiting", "saved", "failed"
LAST_STATE = "out-of-memory.json"
LAST_SNAPSHOT = "out-of-memory.snapshot.pickle"

RING_FORMAT = "stepscope-ring"
RING_ENTRY = struct.Struct("<qIIIHBB")  # time, range, sequence, thread, name, forward thread, kind

# Tells the start-up hook of every interpreter in the job which run folder to write to.
RUN_FOLDER_VARIABLE = "STEPSCOPE_RUN_FOLDER"

# Its value is PID:DESCRIPTOR:NAME, and names a file in memory that the launcher holds. The file has blocks of one size.
# The first says how often and when each signal last reached the launcher's child. Each other is one process's journal.
LAUNCHER_VARIABLE = "STEPSCOPE_LAUNCHER"
JOURNAL_SIGNALS = 128
JOURNAL_PATH_AT = 256  # The words of `JournalHeader` come first, and the log's path begins here.
JOURNAL_ROWS_AT = 4096  # A ring of the latest calls begins here.
JOURNAL_CALL = struct.Struct("6q")
JOURNAL_BYTES = 1 << 18
JOURNAL_CALLS = (JOURNAL_BYTES - JOURNAL_ROWS_AT) // JOURNAL_CALL.size

# A long log goes on in segments, most of which are later folded into totals. These lists stay in its first file.
LASTING_LISTS = frozenset({
    "facts", "windows", "rings", "out_of_memory", "notices", "sites", "stacks", "callees", "settings", "compilations",
    "graph_breaks", "cuda_graph_notes", "pauses", "cupti_releases",
})  # fmt: skip
DEFAULT_LOG_MEGABYTES = 32
KEPT_SEGMENTS = 8
DEFAULT_HANG_SECONDS = 60


class JournalHeader(NamedTuple):
    """The first 64-bit words of a journal. The launcher writes `asked`, and the process all others."""

    added: int  # calls
    written: int  # those of them that are in the log
    log_bytes: int  # the size of the log's latest file then
    pid: int  # 0 once the recording has finished
    segment: int  # the number of that file
    steps: int
    is_watching: int
    trains: int
    rank: int  # -1 outside a process group
    world_size: int
    thread: int  # the system's id of the thread that steps
    beat_ns: int  # when the sampler last ran, which it cannot while another thread keeps the GIL
    still_ns: int  # for how long the sampled stack had not changed then
    asked: int  # how often the launcher has asked for what only the process knows of a hang
    answered: int


JOURNAL_HEADER = struct.Struct(f"{len(JournalHeader._fields)}q")
JOURNAL_WORD = JournalHeader(*range(len(JournalHeader._fields)))  # the position of each


class WindowLimits(NamedTuple):
    """The options of `stepscope run` that concern windows, as the manifest has them under `window`."""

    start: int
    steps: int
    events: int
    seconds: float
    memory_steps: int = 0
    kernels: bool = False  # The user wants windows even where they leave a mark on the job.
    inspects: bool = False


DEFAULT_WINDOW = WindowLimits(start=5, steps=3, events=200_000, seconds=30, memory_steps=1, inspects=True)
INSPECTED_STEPS = 2  # It takes two to tell what changes.


def process_name(pid: int) -> str:
    return f"{os.uname().nodename}-{pid}"


def launcher_file(run: str, pid: int) -> str:
    """The file by which a launcher holds its place in a run folder that several share."""
    return os.path.join(run, LAUNCHERS, process_name(pid))


def is_launcher(run: str, manifest: dict[str, object], pid: int) -> bool:
    return manifest.get("launcher_pid") == pid or os.path.exists(launcher_file(run, pid))


def log_file(segment: int) -> str:
    return f"watch-{segment}.jsonl" if segment else LOG


def segments_in(process: str | os.PathLike[str]) -> list[int]:
    """List the numbers of the log's files in a process's folder, in order. The first file is number 0."""
    found = (re.fullmatch(r"watch-([1-9]\d{0,8})\.jsonl", name) for name in os.listdir(process))
    return [0, *sorted(int(each[1]) for each in found if each)]


def window_trace(window: int) -> str:
    return f"window-{window}.trace.json"


def window_python(window: int) -> str:
    return f"window-{window}.python.json"


def window_graph(window: int) -> str:
    return f"window-{window}.graph.json"


def window_costs(window: int) -> str:
    return f"window-{window}.costs.json"


def window_memory(window: int) -> str:
    return f"window-{window}.memory.json"


def window_inspection(window: int) -> str:
    return f"window-{window}.inspection.json"


def window_snapshot(window: int) -> str:
    return f"window-{window}.snapshot.pickle"


def ring_file(ring: int) -> str:
    return f"ring-{ring}.bin"


def trigger_answer(process: str) -> str:
    return f"{process}.json"


class PaddedBatch(NamedTuple):
    """A row of `padding` in an inspection's file."""

    time_ns: int
    shape: tuple[int, ...]
    axis: int
    sequences: int
    real: int
    longest: int
    are_tokens: bool


class RingKind(IntEnum):
    END = 0
    OPERATOR = 1
    LABEL = 2


class Category(IntEnum):
    """What a block of memory is for."""

    PARAMETERS = 0
    GRADIENTS = 1
    OPTIMIZER = 2
    ACTIVATIONS = 3
    INPUTS = 4
    TEMPORARY = 5
    UNKNOWN = 6


class Call(IntEnum):
    """What the stepping thread was seen doing."""

    FETCH = 0  # a DataLoader produced a batch
    LOADER = 1  # a DataLoader started or ran out
    FORWARD = 2
    BACKWARD = 3
    OPTIMIZER = 4
    ZERO_GRAD = 5
    STEP = 6  # step(); its key is a Marker
    PAUSE = 7  # stepscope itself opened or saved a window


class Marker(IntEnum):
    """Whose `step()` was called."""

    PROGRAM = 0
    PROFILE = 1
    CALLBACK = 2  # A framework's callback moves the schedule, and leaves the steps to be found.


class AnnotationKind(IntEnum):
    RANGE = 0  # It nests with the other ranges of its thread.
    TASK = 1
    MARK = 2


class Mode(IntFlag):
    """The circumstances of a forward call."""

    GRAD = 1
    TRAINING = 2
