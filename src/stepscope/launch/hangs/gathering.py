"""Gathers the evidence of a silence: from the journals, from the processes themselves, and from logs."""

import contextlib
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from stepscope.contract import layout
from stepscope.launch.companions import within
from stepscope.launch.hangs.collectives import Dump
from stepscope.launch.hangs.evidence import Process, Rank
from stepscope.launch.hangs.probing import probe
from stepscope.launch.journals import Journal, Journals
from stepscope.launch.liveness import now_by_files
from stepscope.launch.log_tails import Beat, LoggedStacks, last_beat

FILE_SECONDS = 10  # The run folder may lie on the very file system that is stuck.

_ANSWER_SECONDS = 3
_MOST_DESCENDANTS = 64  # of each rank
_RECENT_CALLS = 16
_KEPT_COLLECTIVES = 256


class Subject(NamedTuple):
    """A process that steps, or that is a rank and has yet to."""

    pid: int
    rank: int  # -1 outside a process group
    world_size: int
    journal: Journal | None = None
    makes_calls: bool = False  # lately


class _Answer(msgspec.Struct):
    uses_gpu: bool
    device_is_behind: bool
    collectives: list[str]


def ranks_by_environment(known: Collection[int]) -> list[Subject]:
    """Find the ranks that have not begun to record, which under torchrun they do only at their first model or batch."""
    found, in_ranks = [], set[int]()
    for each in psutil.Process().children(recursive=True):  # parents come first
        with contextlib.suppress(psutil.Error, OSError, KeyError, ValueError):
            variables = each.environ()
            rank, world_size = int(variables["RANK"]), int(variables["WORLD_SIZE"])
            if layout.RUN_FOLDER_VARIABLE in variables and "python" in each.exe() and 0 <= rank < world_size < 1 << 20:
                if each.ppid() not in in_ranks and each.pid not in known:
                    found.append(Subject(each.pid, rank, world_size))
                in_ranks.add(each.pid)
    return found


def gather(subjects: list[Subject], journals: Journals, limit_ns: float) -> list[Rank]:
    subjects = [each._replace(journal=(j := each.journal) and (journals.read(j.start) or j)) for each in subjects]
    folders = {each.pid: each.journal.folder for each in subjects if each.journal}
    logs = within(FILE_SECONDS, lambda: {pid: LoggedStacks(folder) for pid, folder in folders.items()}) or {}
    files = {site.file: site.is_users for log in logs.values() for site in log.sites}
    below = {each.pid: _descendants(each.pid) for each in subjects}
    # A process is asked only if it has long stood still, and none is asked while any makes headway.
    is_quiet = not any(each.makes_calls for each in subjects)
    asked = [j for each in subjects if is_quiet and (j := each.journal) and j.header.still_ns > limit_ns / 4]
    for journal in asked:
        journals.ask(journal)
    processes = probe({*below, *(pid for pids in below.values() for pid in pids)}, files)
    answers = within(FILE_SECONDS, lambda: _answers(asked, journals, processes)) or {}
    ranks = []
    for number, each in enumerate(subjects):
        rank = Rank(each.rank if each.rank >= 0 else number, processes[each.pid], each.world_size)
        rank.descendants = [processes[pid] for pid in below[each.pid] if processes[pid].parent]
        if each.journal:
            _add_journal(rank, each, each.journal, journals, limit_ns)
        if log := logs.get(each.pid):
            _add_log(rank, log)
        if answer := answers.get(each.pid):
            rank.uses_gpu, rank.device_is_behind = answer.uses_gpu, answer.device_is_behind
            with contextlib.suppress(ValueError):  # another torch may write another form
                dumps = (msgspec.json.decode(text, type=Dump) for text in answer.collectives)
                rank.collectives = [call for dump in dumps for call in dump.collectives()[-_KEPT_COLLECTIVES:]]
        ranks.append(rank)
    return ranks


def heard_elsewhere(run: Path, own: Collection[Path]) -> Iterator[tuple[Path, Beat, int]]:
    """Yield each process that is not this launcher's, with its last beat and how many nanoseconds old that is."""
    now = now_by_files(run)
    for folder in (run / layout.PROCESSES).glob("[!.]*"):
        if folder not in own and (last := last_beat(folder)):
            yield folder, last[0], max(round((now - last[1]) * 1e9), 0)


def ranks_from_logs(run: Path, wanted: Collection[int], own: Collection[Path]) -> list[Rank]:
    """Describe the ranks for which no launcher speaks. Of a rank that was restarted, the latest process counts."""
    heard = sorted(heard_elsewhere(run, own), key=lambda each: -each[2])
    ranks = []
    for folder, beat, age_ns in {each[1].rank: each for each in heard if each[1].rank in wanted}.values():
        ranks.append(Rank(beat.rank, Process(0), max(beat.world_size, 1), beat.steps, trains=True, unheard_ns=age_ns))
        _add_log(ranks[-1], LoggedStacks(folder))
    return ranks


def _descendants(pid: int) -> list[int]:
    with contextlib.suppress(psutil.Error):
        return [each.pid for each in psutil.Process(pid).children(recursive=True)[:_MOST_DESCENDANTS]]
    return []


def _answers(asked: list[Journal], journals: Journals, processes: Mapping[int, Process]) -> dict[int, _Answer]:
    found, deadline = {}, time.monotonic() + _ANSWER_SECONDS
    for journal in asked:
        pid, file = journal.header.pid, journal.folder / layout.HANG_ANSWER
        while (now := journals.read(journal.start)) and now.header.answered == journal.header.answered:
            if processes[pid].state != "alive" or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        else:
            with contextlib.suppress(OSError, ValueError):
                found[pid] = msgspec.json.decode(file.read_bytes(), type=_Answer)
                file.unlink()
    return found


def _add_journal(rank: Rank, subject: Subject, before: Journal, journals: Journals, limit_ns: float) -> None:
    after = journals.read(before.start)
    header = (after or before).header
    rank.steps, rank.trains, rank.thread = header.steps, bool(header.trains), header.thread
    rank.is_still = header.still_ns > limit_ns / 2
    rank.starves_sampler = after is not None and header.beat_ns == before.header.beat_ns
    if after and (subject.makes_calls or header.added != before.header.added):
        calls = [each for each in journals.latest_calls(after, _RECENT_CALLS) if each[0] != layout.Call.PAUSE]
        since = max([header.beat_ns, *(each[3] for each in calls)]) - limit_ns / 2
        rank.recent_calls = [layout.Call(call) for call, _, _, end, _, _ in calls if end > since]


def _add_log(rank: Rank, log: LoggedStacks) -> None:
    rank.last_stack, rank.error = log.last, log.error
