"""Decides which captures are different ranks, which are one rank seen twice, and which are no rank at all."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import count, pairwise
from pathlib import Path
from typing import NamedTuple

from stepscope.contract.warnings import RANK_ASSUMED, RANK_REPEATED, TRUNCATED, WINDOWS_OF_ONE_PROCESS
from stepscope.ingest.files import unpacked_name
from stepscope.ingest.recording import Notice, Recording


class ProcessIdentity(NamedTuple):
    """What is kept of a process once its tables are written, to compare it with the others."""

    process: int
    name: str  # of its file, after that of the archive around it
    rank: int | None
    world_size: int | None
    pid: int | None
    digest: bytes  # the same for every copy of a capture, however it is packed
    events: int
    is_cut: bool
    is_watched: bool
    # These are known only once its tables are derived.
    start_ns: int = 0
    end_ns: int = 0
    steps: tuple[int, int] | None = None  # its first and its last


def identity_of(number: int, part: Path, recording: Recording) -> ProcessIdentity:
    """Call this before deriving, which changes the recording."""
    tables = (recording.events, recording.device_events, recording.frames, recording.allocations, recording.counters)
    process, events, is_watched = recording.process, sum(map(len, tables)), recording.watch is not None
    # Two processes of a run, or two snapshots, can be alike in having no events.
    origin = unpacked_name(process.origin) if is_watched or not events else None
    digest = hashlib.sha256(ascii([process.rank, process.pid, origin, sorted(recording.names)]).encode())
    for table in tables:
        digest.update(table.start.tobytes())
        digest.update(table.end.tobytes())
    is_cut = not is_watched and any(notice.code == TRUNCATED for notice in recording.notices)
    name = part.name if process.origin == part.name else f"{part.name}/{process.origin}"
    ids = process.rank, process.world_size, process.pid
    return ProcessIdentity(number, name, *ids, digest.digest(), events, is_cut, is_watched)


def uncounted_processes(identities: Sequence[ProcessIdentity]) -> dict[int, str]:
    """Find the copies and the strays, which must not count as ranks. Each gets a message with its name and why."""
    reasons: dict[int, str] = {}
    by_digest: dict[bytes, ProcessIdentity] = {}
    by_name: dict[str, ProcessIdentity] = {}
    for each in sorted(identities, key=lambda each: (each.is_cut, -each.events, len(each.name))):
        same = by_digest.setdefault(each.digest, each)
        fullest = by_name.setdefault(unpacked_name(each.name), each)
        if same is not each:
            whose = "an earlier trace in the same file" if same.name == each.name else same.name
            reasons[each.process] = f"{each.name}: it holds the same events as {whose}, which are counted once"
        elif each.is_cut and fullest.name != each.name and each.rank in (None, fullest.rank):
            reasons[each.process] = f"{each.name}: it is cut short, and is taken for a copy of {fullest.name}"
    named = [each for each in identities if each.rank is not None]
    world_size = max((each.world_size or 0 for each in named), default=0)
    if 0 < world_size <= len({each.rank for each in named}):
        for each in identities:
            if each.rank is None and each.process not in reasons and not each.is_watched:
                reasons[each.process] = f"{each.name}: it names no rank, and all {world_size} of the job's are there"
    return reasons


def settle_ranks(identities: Sequence[ProcessIdentity]) -> tuple[dict[int, int], list[Notice]]:
    """Give a rank to each process that names none, and warn of what was assumed. All parts must have been read."""
    alike = defaultdict(list)
    for each in identities:
        alike[each.rank, each.pid].append(each)
    processes = []  # each is the captures of one process
    for (_, pid), captures in alike.items():
        if pid is not None and _follow_each_other(captures):
            processes.append(captures)
        else:
            processes += [[each] for each in captures]
    processes.sort(key=lambda captures: captures[0].process)
    named = [captures[0].rank for captures in processes if captures[0].rank is not None]
    taken, unnamed = set(named), [captures for captures in processes if captures[0].rank is None]
    free = (rank for rank in count() if rank not in taken)
    assigned = {each.process: rank for captures, rank in zip(unnamed, free, strict=False) for each in captures}
    notices = [
        Notice(
            RANK_ASSUMED,
            len(unnamed) if len(processes) > 1 else 0,
            "Processes that name no rank were numbered in order of file name, then of GPU.",
        ),
        Notice(
            WINDOWS_OF_ONE_PROCESS,
            sum(len(captures) for captures in processes if len(captures) > 1),
            "Captures with one process id that follow each other in time are windows of one rank, and are added up.",
        ),
        Notice(
            RANK_REPEATED,
            len(named) - len(taken),
            "Several processes name the same rank, as after a restart or in files of two jobs. They are added "
            "together, except that `ranks` takes each step from the latest.",
        ),
    ]
    return assigned, [notice for notice in notices if notice.occurrences]


def _follow_each_other(captures: list[ProcessIdentity]) -> bool:
    """Whether captures are windows of one process. Containers can share a process id, but they run at the same time."""
    return all(
        earlier.end_ns <= later.start_ns and not (earlier.steps and later.steps and earlier.steps[1] >= later.steps[0])
        for earlier, later in pairwise(sorted(captures, key=lambda each: each.start_ns))
    )
