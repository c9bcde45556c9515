"""The names and codes of the run folder. The rest of this text opens docs/reference/run-folder.md.

A reader refuses a higher version of the format, and ignores keys that it does not know. Version 1 is the same as
version 2, but has no log segments, no `progress` list, no `hangs/` and no `machines/`.

A folder can be read while the job runs, and after a kill or a full disk. If `tables/` is missing, incomplete or from
another version of stepscope, a reader builds the tables in [the cache](sources.md#the-cache). It adds nothing to the
folder except a missing `peaks.json`.

The folder holds the command line and the program's labels, both [without secrets](privacy.md). It also holds file
paths, the guards that made `torch.compile` compile again, and the names of the host, its processor, threads, variables
and called functions. It holds no environment variable. The only source text in it is the few lines that the report
quotes and those in the patches of `tune`.
"""

import os
import re
import struct
from collections.abc import Callable
from enum import IntEnum, IntFlag
from typing import Annotated, NamedTuple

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
ATTEMPT_PREFIX = "attempt-"
TRIGGERS = "triggers"
TRIGGER_REQUEST = "request"
TRIGGER_START = "start"
TRIGGER_WAITING, TRIGGER_SAVED, TRIGGER_FAILED = "waiting", "saved", "failed"
LAST_STATE = "out-of-memory.json"
LAST_SNAPSHOT = "out-of-memory.snapshot.pickle"

RING_FORMAT = "stepscope-ring"
RING_ENTRY = struct.Struct("<qIIIHBB")  # `ingest/formats/run/ring.py` names the fields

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
    """The options of `stepscope run` that concern windows."""

    start: Annotated[int, "The steps that pass before the window opens"]
    steps: Annotated[int, "The steps that it covers"]
    events: Annotated[int, "It closes early at about this many events"]
    seconds: Annotated[float, "It closes early after this many seconds"]
    memory_steps: Annotated[int, "The steps that a window which follows memory covers"] = 0
    kernels: Annotated[bool, "Whether windows open even where they leave a mark on the job"] = False
    inspects: Annotated[bool, "Whether the inspection is taken"] = False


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


def _numbered(name: Callable[[int], str]) -> str:
    return name(1).replace("1", "N")


CONTENTS = {
    MANIFEST: "What was run, and with which options. It is written before the job starts",
    ENDING: "How the job ended. `stepscope run` writes it afterwards",
    PEAKS: "Measured peaks, written after the job if it needs any",
    REPORT: "The report, which `stepscope run` writes last",
    TUNING: (
        "[The result of `tune`](json.md#tune), rewritten as tuning goes on. If it is damaged, the summary leaves it "
        "out with a warning"
    ),
    FIX_PATCH: "The changes with which `tune` made the job faster and got the same results",
    PRECISION_PATCH: "Those, and the changes that lower precision or give only close results",
    GIVEN_PATCH: "A copy of the patch that was given to `tune --patch`",
    f"{PROCESSES}/HOST-PID/": "What one process recorded, as the next table lists",
    f"{RANKS}/RANK": "Where profiles of several ranks share the folder, the name of that rank's subfolder",
    f"{LAUNCHERS}/HOST-PID": (
        "Where several launchers share the folder, a file for each. It is empty until that launcher writes its ending "
        "into it"
    ),
    f"{TRIGGERS}/N/{TRIGGER_REQUEST}": "What the Nth `stepscope trigger` asked for",
    f"{TRIGGERS}/N/{TRIGGER_START}": "The step at which the ranks agreed to open that window",
    f"{TRIGGERS}/N/{trigger_answer('HOST-PID')}": "One process's answer to that request",
    f"{HANGS}/N/HOST-PID.json": (
        "What one launcher saw the Nth time that steps stopped ending. The latest 20 such folders are kept"
    ),
    f"{MACHINES}/HOST-PID.jsonl": "One launcher's readings of its machine",
    f"{ATTEMPT_PREFIX}N/": "An earlier attempt of a Ray Train job, which is a run folder itself",
    f"{TABLES}/TABLE/PROCESS.parquet": (
        "[The tables](tables.md), which `stepscope run` derives from the other files after the job. For a large job "
        "these are only the small tables, merged"
    ),
}
PROCESS_CONTENTS = {
    LOG: "The step log, which the process appends to twice a second",
    _numbered(log_file): "The segments in which a long step log goes on",
    FOLDED: "The totals of those segments, most of which are then deleted",
    _numbered(window_trace): (
        "torch's own trace of window N. After the job, `stepscope run` compresses it and adds `.gz` to its name"
    ),
    _numbered(window_python): "The source lines and modules that ran in that window",
    _numbered(window_graph): "torch's execution trace, if that was collected",
    _numbered(window_costs): "What the program's own formulas gave, if it has any",
    _numbered(window_memory): "The tensors seen in a window that followed memory",
    _numbered(window_snapshot): "The GPU allocator's snapshot at the end of such a window",
    _numbered(window_inspection): "What the inspection saw. Its window has this file in place of a trace",
    _numbered(ring_file): "What the flight recorder saved at a stall",
    LAST_STATE: "The tensors that were alive at the last failed allocation",
    LAST_SNAPSHOT: "The GPU allocator's snapshot at that failure",
    HANG_ANSWER: "What the process tells its launcher during a hang. The launcher deletes it once it is read",
    f"{WORKERS}/PID-LOADER.jsonl": (
        "The stack samples of a DataLoader worker, in the form of the step log. Workers that a loader started "
        "together share `LOADER`, which older runs lack. The first 32 workers write up to 2 MiB each"
    ),
}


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
    """What an entry of the flight recorder marks."""

    END = 0  # The end of an operator or a label
    OPERATOR = 1  # The beginning of an operator
    LABEL = 2  # The beginning of a label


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
    """What the thread that runs the steps was seen doing."""

    FETCH = 0  # A DataLoader produced a batch
    LOADER = 1  # A DataLoader started or ran out
    FORWARD = 2  # A forward call
    BACKWARD = 3  # A backward pass
    OPTIMIZER = 4  # An optimizer's `step()`
    ZERO_GRAD = 5  # An optimizer's `zero_grad()`
    STEP = 6  # A `step()` that marks the end of a step, such as `stepscope.step()`
    PAUSE = 7  # stepscope itself paused the job, to open or save a window


class Marker(IntEnum):
    """Whose `step()` marked the end of a step."""

    PROGRAM = 0  # The program called `stepscope.step()`
    PROFILE = 1  # It called the `step()` of a profile
    CALLBACK = 2  # A framework's callback moved a profile's schedule on, which does not decide where steps end


class AnnotationKind(IntEnum):
    """What the program labelled."""

    RANGE = 0  # A range, which nests with the other ranges of its thread
    TASK = 1  # A task, which need not nest
    MARK = 2  # A single moment


class Mode(IntFlag):
    """The circumstances of a forward call. The mode is the sum of those that apply."""

    GRAD = 1  # Gradients were enabled
    TRAINING = 2  # The module was in training mode
