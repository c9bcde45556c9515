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
Stack = list[Frame]  # outermost first
# What a thread's system call waits for.
Blocker = Literal["lock", "file_lock", "file", "pipe", "terminal", "network", "poll", "sleep", "process"]


class Thread(Struct, omit_defaults=True):
    """One thread that runs Python, over a few looks."""

    id: int
    name: str = ""
    stacks: list[Stack] = []  # the distinct ones, the latest last
    is_busy: bool = False
    holds_gil: bool = False  # at every look
    blocker: Blocker | None = None  # at most looks
    target: str | None = None  # the file that it is blocked on
    bytes_per_second: Rate = 0
    wakeups_per_second: Rate = 0
    line_does: Literal["wait", "sync", "loop"] | None = None  # by the source of its innermost line


class Process(Struct, omit_defaults=True):
    pid: int
    parent: int = 0
    name: str = ""
    state: Literal["alive", "stopped", "ended"] = "alive"
    signal: int = 0  # that killed it, if its parent has yet to ask
    threads: list[Thread] = []
    is_busy: bool = False  # in any thread but those that spin for a device or a network
    allocates: bool = False
    bytes_per_second: Rate = 0
    unreadable: Literal["forbidden", "failed"] | None = None  # why the sampler gave no stacks


class Rank(Struct, omit_defaults=True):
    rank: Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
    process: Process
    world_size: Annotated[int, msgspec.Meta(ge=1, lt=1 << 20)] = 1
    steps: Span = 0
    trains: bool = False
    thread: int = 0  # the one that steps
    descendants: list[Process] = []
    recent_calls: list[layout.Call] = []  # those that ended lately, although no step did
    is_still: bool = False  # its own sampler has seen one stack for most of the silence
    starves_sampler: bool = False
    last_stack: Stack = []  # by its own sampler
    age_of_line: int = 0  # how many sites that sampler met after it first saw the present line
    error: str | None = None
    unheard_ns: Span | None = None  # Only its log speaks for it, and was last written this long ago.
    uses_gpu: bool = False
    device_is_behind: bool = False  # It has yet to reach the end of the last call.
    collectives: list[Collective] = []


class Evidence(Struct):
    """What one launcher saw."""

    began_ns: Span  # when the last step ended
    silent_ns: Span  # how long that was ago, or how long the silence lasted
    looked_ns: Span  # the same when the ranks were looked at
    limit_ns: Span
    ranks: list[Rank]
    survived: list[tuple[str | None, int | None, Span]] = []  # lines at which the job paused before, and for how long
    is_settled: bool = False  # The launcher no longer waits for those of other hosts.
    went_on: bool = False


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
