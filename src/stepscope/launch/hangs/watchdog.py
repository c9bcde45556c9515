"""Notices that no step has ended for far longer than usual, has the evidence gathered, and tells the user."""

import contextlib
import os
import shlex
import statistics
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from msgspec.structs import replace

from stepscope.contract import layout
from stepscope.contract.units import wait
from stepscope.launch.companions import within
from stepscope.launch.hangs import gathering
from stepscope.launch.hangs.activity import WAITING, Activity, activity_of
from stepscope.launch.hangs.evidence import Evidence, read_silence, silences, write_evidence
from stepscope.launch.hangs.gathering import FILE_SECONDS, Subject
from stepscope.launch.hangs.verdict import Hang, headline, judge, missing_ranks, ranks_in
from stepscope.launch.journals import Journal, Journals

_USUAL_STEPS = 10  # A silence is also longer than this many usual steps.
_STEPS_REMEMBERED = 32
_KEPT_SILENCES = 20
_SECONDS_FOR_OTHER_HOSTS = 5  # beyond the limit of silence, since a shared file system shows new files late
_LONGEST_BETWEEN_SAVES = 60
_LONGEST_BETWEEN_LOOKS = 600
_LONGEST_LOOK = 30  # seconds; any more were spent suspended


@dataclass
class _Silence:
    evidence: Evidence
    folder: Path | None = None
    verdict: Hang | None = None
    next_look: float = 0
    next_save: float = 0
    is_told: bool = False  # as a hang, by this launcher
    tried: set[str] = field(default_factory=set)

    @property
    def is_hang(self) -> bool:
        return self.verdict is not None and self.verdict["state"] == "hang"


class Watchdog:
    """Its clock runs only while it is ticked, so the time for which a job is suspended as a whole does not count."""

    def __init__(
        self, run: Path, journals: Journals, least_seconds: float, is_shared: bool, tell: Callable[[str], None]
    ) -> None:
        self._run, self._journals, self._tell = run, journals, tell
        self._least, self._is_shared = least_seconds, is_shared
        self._name = layout.process_name(os.getpid())
        self._clock = self._last_step = 0.0
        self._step_times: deque[float] = deque(maxlen=_STEPS_REMEMBERED)
        self._has_stepped = False
        self._known: dict[int, Journal] = {}  # by process id
        self._last_call: dict[int, float] = {}
        self._silence: _Silence | None = None
        self._survived: dict[tuple[str | None, int | None], int] = {}
        self._told_pauses: set[tuple[str, bool]] = set()  # by kind, and whether it came after start-up
        self._written: deque[Path] = deque()

    def tick(self, seconds: float, journals: list[Journal]) -> None:
        self._clock += seconds
        steps, has_called = self._follow(journals)
        is_watching = all(each.header.is_watching for each in journals if each.header.added and _lives(each))
        if steps or not is_watching or (has_called and self._silence and self._silence.is_hang):
            self.job_went_on()
            if steps and self._has_stepped:  # The first step's time has all of start-up in it.
                self._step_times.append(self._silent / steps)
            self._has_stepped |= steps > 0
            self._last_step = self._clock
        elif self._silent >= self._limit or self._silence:
            self._look_into_silence()

    def job_went_on(self) -> None:
        if not (silence := self._silence):
            return
        self._silence, silence.evidence.went_on = None, True
        self._save(silence)
        if silence.verdict and silence.is_hang:
            self._survived[silence.verdict["file"], silence.verdict["line"]] = silence.evidence.silent_ns
        if silence.is_told:
            self._tell(f"The job went on after {wait(silence.evidence.silent_ns)}, so that verdict is withdrawn.")

    def job_failed(self) -> None:
        if self._silence:
            self._save(self._silence)

    @property
    def _silent(self) -> float:
        return self._clock - self._last_step

    @property
    def _limit(self) -> float:
        times = min(_USUAL_STEPS, 2 * len(self._step_times))  # The first few may have been compiling.
        return max(self._least, times * statistics.median_low(self._step_times or [0]))

    def _follow(self, journals: list[Journal]) -> tuple[int, bool]:
        """Return the most steps that a process has ended since the last tick, and whether any has ended a call."""
        steps, has_called = 0, False
        for pid, journal in {each.header.pid: each for each in journals}.items():  # `exec` keeps the id
            before, self._known[pid] = self._known.get(pid), journal
            old = before.header if before and before.start == journal.start else None
            if journal.header.steps != (old.steps if old else 0):
                steps = max(steps, journal.header.steps - (old.steps if old else 0), 1)
            if journal.header.added != (old.added if old else 0):
                self._last_call[pid], has_called = self._clock, True
        return steps, has_called

    def _look_into_silence(self) -> None:
        silence = self._silence
        if silence is None or self._clock >= silence.next_look:
            evidence = None if silence is None and self._others_step() else self._look()
            # A pause that ends during a look can pass for anything, so a hang must be seen twice.
            if evidence and (verdict := judge([replace(evidence, is_settled=True)])) and verdict["state"] == "hang":
                evidence = self._look()
            if evidence is None:
                if silence is None:
                    self._last_step = self._clock - self._limit / 2
                return
            if silence and silence.is_hang and not _has_moved(silence.evidence, evidence):
                silence.next_look = self._clock + max(self._limit, min(self._silent / 4, _LONGEST_BETWEEN_LOOKS))
                return
            if silence:
                evidence.is_settled, silence.evidence = silence.evidence.is_settled, evidence
                if evidence.is_settled:
                    self._add_unheard_ranks(silence)
            self._silence = silence = silence or _Silence(evidence)
            silence.next_look, silence.next_save = self._clock + self._limit, 0
        if self._clock >= silence.next_save:
            self._judge(silence)

    def _look(self) -> Evidence | None:
        """Gather evidence, unless nothing is left to look at, or the job steps or ends meanwhile."""

        def steps() -> dict[int, int]:
            return {each.start: each.header.steps for each in self._journals.unfinished()}

        began, before = time.monotonic(), steps()
        has_stepped = any(
            before.get(each.start, each.header.steps) != each.header.steps for each in self._known.values()
        )
        if has_stepped or not (subjects := self._subjects()):
            return None
        ranks = gathering.gather(subjects, self._journals, self._limit * 1e9)
        self._clock += min(time.monotonic() - began, _LONGEST_LOOK)
        if all(each.process.state == "ended" for each in ranks) or not before.items() <= steps().items():
            return None
        silent_ns, survived = round(self._silent * 1e9), [(*place, ns) for place, ns in self._survived.items()]
        return Evidence(time.time_ns() - silent_ns, silent_ns, silent_ns, round(self._limit * 1e9), ranks, survived)

    def _subjects(self) -> list[Subject]:
        """Choose the processes that matter: the ranks, or else those that step, or else the innermost that record."""
        living = {pid for pid, journal in self._known.items() if _lives(journal)}
        found = [
            Subject(pid, each.header.rank, max(each.header.world_size, 1), each, self._makes_calls(pid))
            for pid, each in self._known.items()
            if each.header.beat_ns
        ]
        ranks = [each for each in found if each.rank >= 0]
        unrecorded = gathering.ranks_by_environment(known={each.pid for each in ranks})
        ranks += [each._replace(journal=self._known.get(each.pid)) for each in unrecorded]
        if any(each.pid in living or not each.journal for each in ranks):
            # Of a rank that was restarted, the latest process counts.
            return sorted({each.rank: each for each in ranks}.values(), key=lambda each: each.rank)
        found = [each for each in found if each.pid in living]
        found = [each for each in found if each.journal and each.journal.header.added] or found
        with contextlib.suppress(psutil.Error):
            parents = {parent.pid for each in found for parent in psutil.Process(each.pid).parents()}
            return [each for each in found if each.pid not in parents or each.makes_calls]
        return []

    def _makes_calls(self, pid: int) -> bool:
        return pid in self._last_call and self._clock - self._last_call[pid] < self._limit / 2

    def _others_step(self) -> bool:
        """This host's ranks may have no steps to make, while those of other hosts do."""
        if not self._is_shared:
            return False
        heard = within(FILE_SECONDS, lambda: list(gathering.heard_elsewhere(self._run, self._own_folders)))
        since = (beat.time_ns - beat.last_step_ns + age_ns for _, beat, age_ns in heard or () if beat.steps)
        return any(ns < self._limit * 1e9 / 2 for ns in since)

    @property
    def _own_folders(self) -> set[Path]:
        return {self._run / layout.PROCESSES / each.folder.name for each in self._known.values()}

    def _judge(self, silence: _Silence) -> None:
        everyones = self._save(silence)
        if not silence.evidence.is_settled:
            patience = min(self._limit, _LONGEST_BETWEEN_SAVES) + _SECONDS_FOR_OTHER_HOSTS if self._is_shared else 0
            waited = (silence.evidence.silent_ns - silence.evidence.limit_ns) / 1e9
            if missing_ranks(ranks_in(everyones)) and waited < patience:
                return
            silence.evidence.is_settled = True
            self._add_unheard_ranks(silence)
            everyones = self._save(silence)
        silence.next_save = self._clock + min(self._silent / 10, _LONGEST_BETWEEN_SAVES)
        silence.verdict = verdict = judge(everyones)
        if verdict is None:
            return
        if silence.is_told and not silence.is_hang:
            silence.is_told = False
            self._tell("The job has moved on, so that verdict is withdrawn.")
        # A loop is at another line at each look.
        line = None if verdict["kind"] in ("computing", "loop") else verdict["line"]
        if silence.is_hang and self._is_first_to_tell(silence, f"hang-{verdict['kind']}-{line}"):
            silence.is_told = True
            command = f"stepscope hang {shlex.quote(str(self._run))}"
            self._tell(" ".join(filter(None, (headline(verdict), verdict["advice"], f"All stacks: {command}"))))
        elif not silence.is_hang and (pause := (verdict["kind"], self._has_stepped)) not in self._told_pauses:
            self._told_pauses.add(pause)
            if self._is_first_to_tell(silence, verdict["kind"]):
                self._tell(headline(verdict))

    def _add_unheard_ranks(self, silence: _Silence) -> None:
        if missing := missing_ranks(ranks_in(self._save(silence))):
            found = within(FILE_SECONDS, lambda: gathering.ranks_from_logs(self._run, missing, self._own_folders))
            silence.evidence.ranks += found or []

    def _save(self, silence: _Silence) -> list[Evidence]:
        """Write this launcher's evidence, and return that of all launchers."""

        def exchange() -> dict[str, Evidence]:
            if silence.folder is None:
                silence.folder = self._folder_to_join()
                self._written.append(silence.folder)
            write_evidence(silence.folder, self._name, silence.evidence)
            while len(self._written) > _KEPT_SILENCES:
                self._forget(self._written.popleft())
            return read_silence(silence.folder)[0] if self._is_shared else {}

        silence.evidence.silent_ns = round(self._silent * 1e9)
        return list(((within(FILE_SECONDS, exchange) or {}) | {self._name: silence.evidence}).values())

    def _folder_to_join(self) -> Path:
        """Join the silence that another launcher has opened, or else open the next."""
        if not (folders := silences(self._run)):
            return self._run / layout.HANGS / "1"
        found = read_silence(folders[-1])[0]
        is_over = self._name in found or any(each.went_on for each in found.values())
        return folders[-1].with_name(str(int(folders[-1].name) + is_over))

    def _forget(self, folder: Path) -> None:
        for file in (folder / f"{self._name}.json", *folder.glob(".told-*")):
            file.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # other launchers' files are theirs to remove
            folder.rmdir()

    def _is_first_to_tell(self, silence: _Silence, what: str) -> bool:
        """Of several launchers only one speaks, since their output often goes to one file."""

        def is_taken() -> bool:
            try:
                os.close(os.open(f"{silence.folder}/.told-{what}", os.O_CREAT | os.O_EXCL, 0o666))
            except FileExistsError:
                return True
            return False

        if what in silence.tried:
            return False
        silence.tried.add(what)
        return not (self._is_shared and silence.folder and within(FILE_SECONDS, is_taken))


def _has_moved(before: Evidence, now: Evidence) -> bool:
    """A job that is being torn down has not moved on, and its first evidence is what explains it."""

    def living(evidence: Evidence) -> dict[int, Activity]:
        found = {rank.rank: activity_of(rank) for rank in evidence.ranks if rank.unheard_ns is None}
        return {rank: activity for rank, activity in found.items() if activity.kind != "dead_rank"}

    old, new = living(before), living(now)
    return old.keys() == new.keys() and any(
        each.kind != WAITING and (each.kind, each.place) != (new[rank].kind, new[rank].place)
        for rank, each in old.items()
    )


def _lives(journal: Journal) -> bool:
    """A process that has turned into another program no longer counts."""
    try:
        process = psutil.Process(journal.header.pid)
        return process.status() != psutil.STATUS_ZOMBIE and "python" in process.exe().lower()
    except (psutil.Error, OSError):
        return False
