"""What launchers save when no step ends. Each silence is a folder under `hangs/`, with a file from each launcher."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from stepscope.contract import layout
from stepscope.launch.hangs.collectives import Collective
from stepscope.launch.log_tails import Frame

_MOST_BYTES = 64 << 20

Span = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
Rate = Annotated[float, msgspec.Meta(ge=0, lt=1e18)]
Stack = list[Frame]
# What a thread's system call waits for.
Blocker = Literal["lock", "file_lock", "file", "pipe", "terminal", "network", "poll", "sleep", "process"]


class Thread(Struct, omit_defaults=True):
    """One thread that runs Python. The launcher looks at it a few times."""

    id: Annotated[int, "The system's id of the thread"]
    name: Annotated[str, "Its name"] = ""
    stacks: Annotated[list[Stack], "Its distinct stacks, with the latest last"] = []
    is_busy: Annotated[bool, "Whether it was computing"] = False
    holds_gil: Annotated[bool, "Whether it held the GIL at every look"] = False
    blocker: Annotated[Blocker | None, "What its system call waited for at most looks"] = None
    target: Annotated[str | None, "The file that it is blocked on"] = None
    bytes_per_second: Annotated[Rate, "The bytes a second that it read and wrote"] = 0
    wakeups_per_second: Annotated[Rate, "How often a second it woke up"] = 0
    line_does: Annotated[
        Literal["wait", "sync", "loop"] | None, "What its innermost line does, judged by the source text"
    ] = None


class Process(Struct, omit_defaults=True):
    """A process of the job."""

    pid: Annotated[int, "Its id"]
    parent: Annotated[int, "Its parent's id"] = 0
    name: Annotated[str, "Its name"] = ""
    state: Annotated[Literal["alive", "stopped", "ended"], "Its state"] = "alive"
    signal: Annotated[int, "The signal that killed it, if its parent has yet to collect its status"] = 0
    threads: Annotated[list[Thread], "Its threads that run Python"] = []
    is_busy: Annotated[
        bool, "Whether any thread was computing, except those that spin while they wait for a device or a network"
    ] = False
    allocates: Annotated[bool, "Whether it kept touching new memory"] = False
    bytes_per_second: Annotated[Rate, "The bytes a second that it read and wrote"] = 0
    unreadable: Annotated[Literal["forbidden", "failed"] | None, "Why its stacks could not be read"] = None


class Rank(Struct, omit_defaults=True):
    """What is known of one rank."""

    rank: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31), "Its number"]
    process: Annotated[Process, "Its process"]
    world_size: Annotated[int, msgspec.Meta(ge=1, lt=1 << 20), "The number of ranks"] = 1
    steps: Annotated[Span, "The steps that it has completed"] = 0
    trains: Annotated[bool, "Whether it trains"] = False
    thread: Annotated[int, "The id of the thread that runs its steps"] = 0
    descendants: Annotated[list[Process], "The processes that it started, and theirs"] = []
    recent_calls: Annotated[list[layout.Call], "The kinds of call that ended lately, although no step did"] = []
    is_still: Annotated[bool, "Whether its own samples have shown one stack for most of the time without a step"] = (
        False
    )
    starves_sampler: Annotated[bool, "Whether the thread that takes those samples could not run"] = False
    last_stack: Annotated[Stack, "The last stack that it sampled"] = []
    error: Annotated[str | None, "The exception that ended it"] = None
    unheard_ns: Annotated[Span | None, "If only its log speaks for it, how long ago that was last written"] = None
    uses_gpu: Annotated[bool, "Whether it uses a GPU"] = False
    device_is_behind: Annotated[bool, "Whether that GPU has yet to reach the end of the last call"] = False
    collectives: Annotated[list[Collective], "Its latest collectives"] = []


class Evidence(Struct):
    """What one launcher saw while no step ended.

    The file holds no verdict, so every reader works the diagnosis out from the files of all launchers. A key that is
    left out is 0, false, empty or null, unless its type says otherwise.
    """

    began_ns: Annotated[Span, "When the last step ended"]
    silent_ns: Annotated[Span, "How long ago that was, or how long it took until the next step ended"]
    looked_ns: Annotated[Span, "How long ago it was when the ranks were looked at"]
    limit_ns: Annotated[Span, "How long the job could go without a step before the launcher looked"]
    ranks: Annotated[list[Rank], "The launcher's ranks"]
    survived: Annotated[
        list[tuple[str | None, int | None, Span]],
        "`[file, line, nanoseconds]` of earlier pauses after which the job went on",
    ] = []
    is_settled: Annotated[bool, "Whether the launcher has stopped waiting for those of other hosts"] = False
    went_on: Annotated[bool, "Whether the job went on afterwards"] = False


def silences(run: Path) -> list[Path]:
    """List the folders of a run's silences, the latest last."""
    folders = (each for each in (run / layout.HANGS).glob("*") if each.name.isdecimal())
    return sorted(folders, key=lambda each: int(each.name))


def read_silence(folder: Path) -> tuple[dict[str, Evidence], list[str]]:
    """Return each launcher's evidence by its name, and the files that cannot be read."""
    found, damaged = {}, []
    for path in sorted(folder.glob("[!.]*.json")):
        try:
            with path.open("rb") as file:
                found[path.stem] = msgspec.json.decode(file.read(_MOST_BYTES), type=Evidence)
        except FileNotFoundError:
            continue
        except (OSError, ValueError, RecursionError):
            damaged.append(f"{layout.HANGS}/{folder.name}/{path.name}")
    return found, damaged


def write_evidence(folder: Path, launcher: str, evidence: Evidence) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{launcher}"
    draft.write_bytes(msgspec.json.encode(evidence))
    draft.replace(folder / f"{launcher}.json")
