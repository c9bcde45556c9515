"""A heat: one run each of a baseline and of some other versions, over the same steps.

Where they take turns, all are alive at once, and each runs a lap while the others are frozen. A machine's drift then
falls on all alike. Otherwise they run one after the other.
"""

import contextlib
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from stepscope.contract.trials import Evidence, Survey
from stepscope.tune.measuring.entry import Entry
from stepscope.tune.measuring.process import Launcher, TimedRun, TrialFailure
from stepscope.tune.measuring.schedule import Schedule
from stepscope.tune.measuring.speed import Round

HEAD_START = 0.9  # of the time that set-up takes
_NOTICEABLE_ONE_OFF_NS = 500_000_000
_NOTICEABLE_WAIT = 0.2
_MOSTLY = 0.7
_MOST_DRAINED = 0.75


class OutOfTime(Exception):
    """The budget has been spent."""


@dataclass(eq=False)
class Run:
    entry: Entry
    timed: TimedRun
    took_turns: bool
    lead_ns: int = 0
    evidence: Evidence | None = None  # It is there once the run has finished.
    failure: TrialFailure | None = None

    @property
    def times(self) -> list[float]:
        """The laps' times, with a charge for the batches that workers had made before the clock started."""
        laps = self.timed.laps
        queues = [lap.queue for lap in laps if lap.queue]
        drained = sum(each.ready_before - each.ready_after for each in queues) if len(queues) == len(laps) else 0
        share = min(drained / sum(each.fetched for each in queues), _MOST_DRAINED) if drained > 0 else 0
        return [lap.ns / (1 - share) for lap in laps]

    def waits_unfrozen(self, cores: int) -> bool:
        """Say whether it waits for helpers that wait too. Their sleep or read goes on while frozen, and looks free."""
        usage, laps = self.timed.usage, self.timed.laps
        waited = usage.wall - usage.stolen - sum(lap.thread_cpu_ns for lap in laps) / 1e9 - usage.queued
        if waited < _NOTICEABLE_WAIT * usage.wall or not (usage.processes > 1 or any(lap.threads > 1 for lap in laps)):
            return False
        workers = max((count for count, _ in self.evidence.loader_workers), default=0) if self.evidence else 0
        own_cpu_ns = sum(lap.process_cpu_ns if workers else lap.thread_cpu_ns for lap in laps)
        return usage.own - own_cpu_ns / 1e9 < _MOSTLY * min(max(workers, 1), cores) * waited

    def against(self, base: "Run") -> tuple[Round, float]:
        """Return the round, and this run's one-off cost. Compiling is one, unless the baseline keeps compiling too."""
        laps = list(zip(base.times, self.times, self.timed.laps, strict=False))
        steady = [(old, new) for old, new, lap in laps if not lap.compile_ns]
        # What is left of a lap without its compiling says little, so it is given the other laps' ratio.
        is_one_off = steady and not any(lap.compile_ns for lap in base.timed.laps)
        ratio = sum(new for _, new in steady) / sum(old for old, _ in steady) if is_one_off else None
        times = [ratio * old if ratio and lap.compile_ns else new for old, new, lap in laps]
        one_off_ns = self.lead_ns - base.lead_ns + sum(self.times) - sum(times)
        is_noticeable = one_off_ns > max(_NOTICEABLE_ONE_OFF_NS, base.lead_ns / 4)
        return Round(base.times[: len(times)], times, self.took_turns), one_off_ns if is_noticeable else 0

    def speedup_once_compiled(self, base: "Run") -> float | None:
        """Compare the laps in which neither side compiled, if the baseline did in others."""
        laps = list(zip(base.timed.laps, self.timed.laps, strict=False))
        steady = [(old.ns, new.ns) for old, new in laps if not (old.compile_ns or new.compile_ns)]
        is_telling = len(steady) > 1 and any(old.compile_ns for old, _ in laps)
        return sum(old for old, _ in steady) / sum(new for _, new in steady) if is_telling else None


class Rules(Protocol):
    """What a heat asks of the bench."""

    deadline: float

    def limit(self, entry: Entry, is_starting: bool) -> float: ...

    def is_hopeless(self, so_far: Round) -> bool: ...


class Heat:
    def __init__(self, launcher: Launcher, survey: Survey, schedule: Schedule, rules: Rules, base: Entry) -> None:
        self.runs: dict[Entry, Run] = {}  # It holds what has been measured even if the heat is interrupted.
        self._launcher, self._survey, self._schedule, self._rules, self._base = launcher, survey, schedule, rules, base

    def run(self, entries: Sequence[Entry], takes_turns: bool) -> None:
        """`entries` are in the order in which to start them, and include the baseline."""
        for group in [entries] if takes_turns else [[each] for each in entries]:
            with contextlib.ExitStack() as alive:
                for entry in group:
                    if time.monotonic() > self._rules.deadline:
                        raise OutOfTime
                    timed = TimedRun(self._launcher, entry.version, self._schedule.plan, is_alone=not takes_turns)
                    self.runs[entry] = Run(entry, alive.enter_context(contextlib.closing(timed)), takes_turns)
                self._run_side_by_side([self.runs[each] for each in group])

    def _run_side_by_side(self, runs: list[Run]) -> None:
        if len(runs) > 1:
            self._set_up_together([run.timed for run in runs])
        for run in self._still_going(runs):
            with self._noting_failure(run):
                run.lead_ns = run.timed.warm_up(self._rules.limit(run.entry, is_starting=True))
        for steps in self._schedule.laps:
            for run in self._still_going(runs):
                with self._noting_failure(run):
                    run.timed.advance(steps, self._rules.limit(run.entry, is_starting=False))
            for run in self._still_going(runs):
                if len(run.timed.laps) == len(self._schedule.laps) or self._is_hopeless(run):
                    with self._noting_failure(run):
                        run.evidence = run.timed.evidence(self._rules.limit(run.entry, is_starting=True))
                        run.timed.close()

    def _set_up_together(self, runs: list[TimedRun]) -> None:
        """Let the runs import and load at once, which is not timed, and stop them short of their first steps."""
        seconds = HEAD_START * self._survey.setup_ns / 1e9
        end = min(time.monotonic() + seconds * max(len(runs) / self._survey.cores, 1), self._rules.deadline)
        while runs := [run for run in runs if not run.pause_after(seconds if time.monotonic() < end else 0)]:
            time.sleep(0.05)

    def _still_going(self, runs: list[Run]) -> list[Run]:
        """The order is random, so that no version always follows the same one."""
        base = self.runs.get(self._base)
        going = [] if base and base.failure else [run for run in runs if not (run.failure or run.evidence)]
        return random.sample(going, len(going))

    def _is_hopeless(self, run: Run) -> bool:
        base = self.runs.get(self._base)
        if not (run.entry.may_end_early and base and len(run.timed.laps) <= len(base.timed.laps)):
            return False
        return self._rules.is_hopeless(run.against(base)[0])

    @contextlib.contextmanager
    def _noting_failure(self, run: Run) -> Iterator[None]:
        try:
            yield
        except TrialFailure as failure:
            run.timed.close()
            if time.monotonic() > self._rules.deadline:
                raise OutOfTime from None
            run.failure = failure
