"""Runs versions of the program against a baseline, in heats.

Where memory allows, a heat's versions are all alive and take turns at the same few steps, while the others are frozen.
A machine's drift then falls on all alike. Otherwise they run one after the other, and the baseline changes ends.
"""

import contextlib
import hashlib
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from stepscope.contract.trials import Evidence, Survey
from stepscope.tune.measuring.checking import Verdict, check, nudge_for
from stepscope.tune.measuring.process import Launcher, TimedRun, TrialFailure, Version
from stepscope.tune.measuring.schedule import Schedule
from stepscope.tune.measuring.speed import Round, Speedup, drift_of, speedup

_BUSY = 0.15  # of a run's time
_MOSTLY_ON_A_CPU = 0.8
_HOPELESS_AFTER_LAPS = 3
_HOPELESS_BELOW = 1.02
_PATIENCE = 6  # times what the baseline takes
_SPARE_SECONDS = 10
_HANDLING_SECONDS = 0.3
_HEAD_START = 0.9  # of the time that set-up takes
_NOTICEABLE_ONE_OFF_NS = 500_000_000
_OTHER_MASKS = "Its dropout draws other masks, as another seed would. The results were compared without dropout."


class OutOfTime(Exception):
    """The budget has been spent."""


@dataclass(eq=False)
class Entry:
    """A version of the program, and all that its runs have shown."""

    label: str
    version: Version
    may_compile: bool = False
    may_end_early: bool = True
    rounds: list[Round] = field(default_factory=list)
    busy_rounds: int = 0
    compiles_in_laps: bool = False
    one_off_ns: float | None = None
    evidence: Evidence | None = None
    is_whole: bool = False  # The evidence is of all the steps.
    verdict: Verdict | None = None
    is_checked_without_dropout: bool = False
    failure: TrialFailure | None = None
    needs_the_machine: bool = False  # It cannot be measured by taking turns.


@dataclass(eq=False)
class _Run:
    entry: Entry
    timed: TimedRun
    lead_ns: int = 0
    is_finished: bool = False

    @property
    def times(self) -> list[int]:
        return [lap.ns for lap in self.timed.laps]

    @property
    def waits_unfrozen(self) -> bool:
        """A worker's sleep or read goes on while it is frozen, which would make it look free."""
        usage = self.timed.usage
        return self.timed.has_helpers and usage.own + usage.queued + usage.stolen < _MOSTLY_ON_A_CPU * usage.wall


class Bench:
    def __init__(
        self, launcher: Launcher, survey: Survey, schedule: Schedule, deadline: float, on_status: Callable[[str], None]
    ) -> None:
        self.schedule, self.deadline = schedule, deadline
        self.busy_runs = 0
        self.baseline = Entry("baseline", Version(), may_end_early=False)
        self._control = Entry("control", Version(nudge=nudge_for(survey.precision)), may_end_early=False)
        self._launcher, self._survey, self._on_status = launcher, survey, on_status
        self._lead_seconds, self._lap_seconds = survey.lead_ns / 1e9, survey.loop_ns / 1e9 / len(schedule.laps)
        self._baseline_totals: list[int] = []
        self._timed: list[Entry] = []
        self._without_dropout: list[Evidence] = []
        self._heats, self._order = 0, random.Random(0)

    @property
    def step_ns(self) -> float | None:
        return fmean(self._baseline_totals) / sum(self.schedule.laps) if self._baseline_totals else None

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def heat_size(self) -> int:
        """The number of entries that a heat should have."""
        most = self.schedule.most_alive
        return 3 if most == 1 else max(most - 1 - (self._control.evidence is None), 1)

    def seconds_for(self, entries: int) -> float:
        """Estimate a heat of this many entries."""
        runs = entries + 1 + (self._control.evidence is None)
        each = self._lead_seconds + self._lap_seconds * len(self.schedule.laps) + _HANDLING_SECONDS
        at_once = 1 if self.baseline.needs_the_machine else min(runs, self.schedule.most_alive, self._survey.cores)
        shared = min(_HEAD_START * self._survey.setup_ns / 1e9, self._lead_seconds) * (1 - 1 / at_once)
        return runs * (each - 0.8 * shared)

    def speedup(self, entry: Entry) -> Speedup | None:
        return self._speedup(entry.rounds) if entry.rounds else None

    def measure(self, entries: Sequence[Entry], against: Entry | None = None, spare_seconds: float = 0) -> None:
        """Give each entry one more round, or a failure. A slow start may not eat into the last `spare_seconds`."""
        base = against or self.baseline
        control = [self._control] if self._control.evidence is None else []
        alone = [
            each
            for each in entries
            if each.needs_the_machine or base.needs_the_machine or self.schedule.most_alive == 1
        ]
        together = [each for each in entries if each not in alone]
        size = self.schedule.most_alive - 1
        waiting = [*control, *together] if together else []
        while waiting and not base.needs_the_machine:
            alone += self._heat(base, waiting[:size], spare_seconds, takes_turns=True)
            del waiting[:size]
        if alone := [*alone, *waiting]:
            control = [self._control] if self._control.evidence is None and self._control not in alone else []
            self._heat(base, [*control, *alone], spare_seconds, takes_turns=False)
        for entry in entries:
            entry.verdict = entry.verdict or self._checked(entry)

    def check_without_dropout(self, entry: Entry) -> None:
        """A mask of dropout depends on the kernel that draws it. So where results differ, compare again without any."""
        if not self.may_differ_by_dropout(entry):
            return
        versions = [*([] if self._without_dropout else [self.baseline.version, self._control.version]), entry.version]
        entry.verdict = Verdict(
            "unverified", remark="Its dropout differs, and there was no time to compare without it."
        )
        entry.is_checked_without_dropout = True
        self._on_status(f"checking {entry.label} without dropout")
        with contextlib.suppress(TrialFailure):
            *references, evidence = map(self._evidence_without_dropout, versions)
            baseline, control = self._without_dropout = self._without_dropout or references
            entry.verdict = check(baseline, control, evidence, is_whole=True)
            if entry.verdict.results in ("same", "close"):
                entry.verdict = entry.verdict._replace(remark=_OTHER_MASKS)

    def may_differ_by_dropout(self, entry: Entry) -> bool:
        differs = entry.verdict is not None and entry.verdict.results == "different"
        return differs and self._survey.model_draws and not entry.is_checked_without_dropout

    def count_steps(self, most: int, seconds: float) -> int | None:
        """Return at most how many steps the program makes, if it ends within that many and within this time."""
        self._on_status("seeing how long the program runs")
        deadline, lap = min(time.monotonic() + self._lead_seconds + seconds, self.deadline), sum(self.schedule.laps)
        with contextlib.closing(self._start(self.baseline.version, is_alone=True)) as run:
            try:
                run.warm_up(deadline)
                while len(run.laps) * lap < most:
                    run.advance(lap, deadline)
            except TrialFailure as failure:
                return self.schedule.steps + len(run.laps) * lap if failure.status == "failed" else None
        return None

    def _speedup(self, rounds: Sequence[Round]) -> Speedup:
        took_turns = all(each.took_turns for each in rounds)
        return speedup(rounds, drift_of(self._control.rounds, [each.rounds for each in self._timed], took_turns))

    def _heat(self, base: Entry, entries: Sequence[Entry], spare_seconds: float, takes_turns: bool) -> list[Entry]:
        """Return the entries that have to run again with the machine to themselves."""
        self._heats += 1
        order = [base, *entries] if self._heats % 2 else [*entries, base]
        runs: dict[Entry, _Run] = {}
        self._on_status(
            "trying " + ("; ".join(each.label for each in entries if each is not self._control) or "the baseline")
        )
        try:
            for group in [[base, *entries]] if takes_turns else [[each] for each in order]:
                self._run_group(group, runs, base, spare_seconds, takes_turns)
        finally:  # An interrupt keeps the runs that have finished.
            again = self._record(base, entries, runs, takes_turns) if base in runs and runs[base].is_finished else []
        if base.failure and takes_turns:
            base.failure, base.needs_the_machine = None, True
            return list(entries)
        if failure := base.failure or self._control.failure:
            raise failure
        return again

    def _run_group(
        self, group: list[Entry], runs: dict[Entry, _Run], base: Entry, spare: float, takes_turns: bool
    ) -> None:
        with contextlib.ExitStack() as alive:
            for entry in group:
                timed = alive.enter_context(contextlib.closing(self._start(entry.version, is_alone=not takes_turns)))
                runs[entry] = _Run(entry, timed)
            if takes_turns:
                self._set_up_side_by_side([runs[each].timed for each in group])
            for run in self._order.sample([runs[each] for each in group], len(group)):
                with self._noting_failure(run):
                    run.lead_ns = run.timed.warm_up(
                        self._limit(run.entry, self._lead_seconds, spare + self.seconds_for(0))
                    )
            going = [runs[each] for each in group]
            for steps in self.schedule.laps:
                going = [run for run in going if not (run.entry.failure or run.is_finished or base.failure)]
                for run in self._order.sample(going, len(going)):
                    with self._noting_failure(run):
                        run.timed.advance(steps, self._limit(run.entry, self._lap_seconds, spare))
                for run in going:
                    is_last = len(run.timed.laps) == len(self.schedule.laps)
                    if not run.entry.failure and (is_last or self._is_hopeless(run, runs.get(base), takes_turns)):
                        with self._noting_failure(run):
                            self._finish(run, is_whole=is_last)

    def _set_up_side_by_side(self, runs: list[TimedRun]) -> None:
        """Let the runs import and load together, which is not timed, and stop them short of their first steps."""
        seconds = _HEAD_START * self._survey.setup_ns / 1e9
        end = min(time.monotonic() + seconds * max(len(runs) / self._survey.cores, 1), self.deadline)
        while runs := [run for run in runs if not run.pause_after(seconds if time.monotonic() < end else 0)]:
            time.sleep(0.05)

    def _start(self, version: Version, is_alone: bool, without_dropout: bool = False) -> TimedRun:
        if self.seconds_left <= 0:
            raise OutOfTime
        return TimedRun(self._launcher, version, replace(self.schedule.plan, without_dropout=without_dropout), is_alone)

    def _limit(self, entry: Entry, usual_seconds: float, spare_seconds: float) -> float:
        """Return when to give up on a run. Nothing tells how long compiling should take."""
        patient = time.monotonic() + _PATIENCE * usual_seconds + _SPARE_SECONDS
        if entry.may_compile or self._survey.compiles:
            patient = max(patient, min(self.deadline - spare_seconds, time.monotonic() + self.seconds_left * 0.6))
        return min(patient, self.deadline)

    @contextlib.contextmanager
    def _noting_failure(self, run: _Run) -> Iterator[None]:
        try:
            yield
        except TrialFailure as failure:
            run.timed.close()
            if self.seconds_left <= 0:
                raise OutOfTime from None
            run.entry.failure = failure
            self._on_status(f"{run.entry.label}: {failure.details.rpartition(chr(10))[2][:200] or failure.cause}")

    def _is_hopeless(self, run: _Run, base: _Run | None, takes_turns: bool) -> bool:
        laps = len(run.times)
        if not (
            run.entry.may_end_early and base and run is not base and _HOPELESS_AFTER_LAPS <= laps <= len(base.times)
        ):
            return False
        so_far = _round(base, run, takes_turns)[0]
        return self._speedup([so_far]).high < _HOPELESS_BELOW

    def _finish(self, run: _Run, is_whole: bool) -> None:
        evidence = run.timed.evidence(self._limit(run.entry, self._lead_seconds, 0))
        run.timed.close()
        run.is_finished = True
        if run.entry.evidence is None or (is_whole and not run.entry.is_whole):
            run.entry.evidence, run.entry.is_whole, run.entry.verdict = evidence, is_whole, None

    def _record(self, base: Entry, entries: Sequence[Entry], runs: dict[Entry, _Run], takes_turns: bool) -> list[Entry]:
        reference, again = runs[base], []
        base.needs_the_machine |= takes_turns and reference.waits_unfrozen
        if base is self.baseline:
            self._lead_seconds, self._lap_seconds = reference.lead_ns / 1e9, fmean(reference.times) / 1e9
        for run in [runs[each] for each in (base, *entries) if each in runs]:
            entry = run.entry
            entry.compiles_in_laps |= any(lap.compile_ns for lap in run.timed.laps)
            is_busy = max(reference.timed.usage.lost_share, run.timed.usage.lost_share) > _BUSY
            # The others may have taken its memory, or a port or a lock that the program needs.
            was_crowded = entry.failure and (entry is self._control or entry.failure.status == "out_of_memory")
            if takes_turns and (was_crowded or base.needs_the_machine or (run.is_finished and run.waits_unfrozen)):
                base.needs_the_machine |= entry is self._control
                entry.failure, entry.needs_the_machine = None, True
                if entry is not base and not (entry is self._control and entry.evidence):
                    again.append(entry)
            elif run.is_finished and is_busy:
                entry.busy_rounds += 1
                self.busy_runs += entry not in (base, self._control)
            elif run.is_finished and entry is self.baseline:
                self._baseline_totals.append(sum(run.times))
            elif run.is_finished and entry is not base:
                if not entry.rounds:
                    self._timed.append(entry)
                this_round, one_off_ns = _round(reference, run, takes_turns)
                entry.rounds.append(this_round)
                entry.one_off_ns = one_off_ns if entry.one_off_ns is None else entry.one_off_ns
        if self._control in again:
            for entry in entries:
                entry.failure = None
            return list(entries)
        return again

    def _checked(self, entry: Entry) -> Verdict | None:
        if not (self.baseline.evidence and self._control.evidence and entry.evidence):
            return None
        changed = {path: content for path, content in entry.version.files.items() if content is not None}
        digests = {hashlib.sha256(content).hexdigest() for content in changed.values()}
        if changed and all(path.suffix == ".py" for path in changed) and not digests & {*entry.evidence.loaded_files}:
            return Verdict("unverified", remark="The program loaded none of the changed files.")
        return check(self.baseline.evidence, self._control.evidence, entry.evidence, entry.is_whole)

    def _evidence_without_dropout(self, version: Version) -> Evidence:
        with contextlib.closing(self._start(version, is_alone=True, without_dropout=True)) as run:
            run.warm_up(self.deadline)
            run.advance(sum(self.schedule.laps), self.deadline)
            return run.evidence(self.deadline)


def _round(base: _Run, run: _Run, took_turns: bool) -> tuple[Round, float]:
    """Return the round, and the run's one-off cost. Compiling is one, unless the baseline keeps compiling too."""
    is_one_off = not any(lap.compile_ns for lap in base.timed.laps)
    pairs = list(zip(base.times, run.timed.laps, strict=False))
    steady = [(old, lap.ns) for old, lap in pairs if not lap.compile_ns]
    # What is left of a lap without its compiling says little, so it is given the other laps' ratio.
    ratio = sum(new for _, new in steady) / sum(old for old, _ in steady) if steady and is_one_off else None
    times = [ratio * old if ratio and lap.compile_ns else lap.ns for old, lap in pairs]
    one_off_ns = run.lead_ns - base.lead_ns + sum(run.times) - sum(times)
    is_noticeable = one_off_ns > max(_NOTICEABLE_ONE_OFF_NS, base.lead_ns / 4)
    return Round(base.times[: len(times)], times, took_turns), one_off_ns if is_noticeable else 0
