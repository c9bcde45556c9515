"""Decides which captures are different ranks, and which are one rank seen twice."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count, pairwise
from typing import NamedTuple

from stepscope.store.recording import Notice, Process


class Identity(NamedTuple):
    process: int
    rank: int | None
    pid: int | None
    start_ns: int
    end_ns: int
    steps: tuple[int, int] | None  # its first and its last


def identity_of(number: int, process: Process, steps: Sequence[int]) -> Identity:
    span = (int(min(steps)), int(max(steps))) if steps else None
    return Identity(number, process.rank, process.pid, process.start_ns or 0, process.end_ns or 0, span)


def settle_ranks(identities: Sequence[Identity]) -> tuple[dict[int, int], list[Notice]]:
    """The rank of each process that names none, which is only known once all are read."""
    alike = defaultdict(list)
    for each in identities:
        alike[each.rank, each.pid].append(each)
    lives = []  # each is the captures of one process
    for (_, pid), captures in alike.items():
        lives += [captures] if pid is not None and _follow_each_other(captures) else [[each] for each in captures]
    lives.sort(key=lambda captures: captures[0].process)
    named = [captures[0].rank for captures in lives if captures[0].rank is not None]
    taken, unnamed = set(named), [captures for captures in lives if captures[0].rank is None]
    free = (rank for rank in count() if rank not in taken)
    assigned = {each.process: rank for captures, rank in zip(unnamed, free, strict=False) for each in captures}
    notices = [
        Notice(
            "rank_assumed",
            len(unnamed) * (len(lives) > 1),
            "Processes that name no rank were numbered in order of file name, then of GPU.",
        ),
        Notice(
            "windows_of_one_process",
            sum(len(captures) for captures in lives if len(captures) > 1),
            "Captures with one process id that follow each other in time are windows of one rank, and are added up.",
        ),
        Notice(
            "rank_repeated",
            len(named) - len(taken),
            "Several processes name the same rank, as after a restart or in files of two jobs. They are added "
            "together, except that `ranks` takes each step from the latest.",
        ),
    ]
    return assigned, [notice for notice in notices if notice.occurrences]


def _follow_each_other(captures: list[Identity]) -> bool:
    """Containers on different hosts can have the same process id, but they run at the same time."""
    return all(
        earlier.end_ns <= later.start_ns and not (earlier.steps and later.steps and earlier.steps[1] >= later.steps[0])
        for earlier, later in pairwise(sorted(captures, key=lambda each: each.start_ns))
    )
