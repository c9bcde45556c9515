"""Measures versions of the program against a baseline: it forms the heats, and books what their runs show."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from stepscope.contract.machine import free_memory
from stepscope.contract.trials import Evidence, Survey
from stepscope.tune.measuring import gpu
from stepscope.tune.measuring.checking import Verdict, check, check_results, nudge_for, worst
from stepscope.tune.measuring.entry import Entry
from stepscope.tune.measuring.heat import HEAD_START, Heat, Run
from stepscope.tune.measuring.process import Launcher, TimedRun, TrialFailure, Version
from stepscope.tune.measuring.reach import unchecked_lines
from stepscope.tune.measuring.schedule import Schedule, fitted
from stepscope.tune.measuring.speed import Round, Speedup, drift_of, speedup

_BUSY = 0.15  # of a run's time
_HOPELESS_AFTER_LAPS = 3
_HOPELESS_BELOW = 1.02
_PATIENCE = 6  # times what the baseline takes
_SPARE_SECONDS = 10
_SHARE_FOR_COMPILING = 0.6  # of the time that is left
_HANDLING_SECONDS = 0.3
_FULL_MEMORY = 0.8
_SHORTEST_TURN_NS = 40_000_000  # A thawed process is slow for its first milliseconds.
_OTHER_DRAWS = "It draws other random numbers, as another seed would. Given equal ones, its results agree."
_NO_SECOND_CHECK = "The results differ, perhaps only by the random numbers, and could not be compared with equal ones."


class Bench:
    def __init__(
        self, launcher: Launcher, survey: Survey, schedule: Schedule, deadline: float, on_status: Callable[[str], None]
    ) -> None:
        self.schedule, self.deadline = schedule, deadline
        self.spare_seconds = 0.0  # A slow start may not eat into this much of the end of the budget.
        self.busy_runs = 0
        self.baseline = Entry("baseline", Version(), may_end_early=False, needs_the_machine=schedule.most_alive == 1)
        self._control = Entry("control", Version(nudge=nudge_for(survey.precision)), may_end_early=False)
        self._launcher, self._survey, self._on_status = launcher, survey, on_status
        self._lead_seconds, self._lap_seconds = survey.lead_ns / 1e9, survey.loop_ns / 1e9 / len(schedule.laps)
        self._free_bytes = free_memory()
        self._baseline_totals: list[float] = []
        self._timed: list[Entry] = []
        self._unchecked: list[Run] = []
        self._with_equal_draws: list[Evidence] = []
        self._heats = 0
        self._generates = any(each.name == "generate" for each in survey.calls)

    @property
    def step_ns(self) -> float | None:
        return fmean(self._baseline_totals) / sum(self.schedule.laps) if self._baseline_totals else None

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def heat_size(self) -> int:
        """The number of entries that a heat should have."""
        return 3 if self.baseline.needs_the_machine else max(self.schedule.most_alive - 1 - len(self._controls), 1)

    def prepare_for(self, entries: Sequence[Entry]) -> None:
        """Fit the schedule to all that will be measured, before anything is."""
        laps = len(self.schedule.laps)
        self.schedule = fitted(self.schedule, self._survey, [each for entry in entries for each in entry.reshapings])
        self._lap_seconds *= laps / len(self.schedule.laps)

    def seconds_for(self, entries: int) -> float:
        """Estimate a heat of this many entries."""
        runs = entries + 1 + len(self._controls)
        each = self._lead_seconds + self._lap_seconds * len(self.schedule.laps) + _HANDLING_SECONDS
        at_once = 1 if self.baseline.needs_the_machine else min(runs, self.schedule.most_alive, self._survey.cores)
        shared = min(HEAD_START * self._survey.setup_ns / 1e9, self._lead_seconds) * (1 - 1 / at_once)
        return runs * (each - 0.8 * shared)

    def speedup(self, entry: Entry) -> Speedup | None:
        return self._speedup(entry.rounds) if entry.rounds else None

    def fills_memory(self, entry: Entry) -> bool:
        """Say whether a version takes more memory than the baseline, and leaves too little for a larger batch."""
        if not (entry.evidence and (baseline := self.baseline.evidence)):
            return False
        on_host = entry.evidence.peak_bytes * max(self._survey.world_size, 1) / self._free_bytes
        share = entry.evidence.device_share if self._survey.device_type != "cpu" else on_host
        return share > _FULL_MEMORY and entry.evidence.peak_bytes > 1.02 * baseline.peak_bytes

    def measure(self, entries: Sequence[Entry], against: Entry | None = None) -> None:
        """Give each entry one more round, or a failure. It raises if the baseline itself fails."""
        base = against or self.baseline
        base.needs_the_machine |= self.baseline.needs_the_machine
        alone = [each for each in entries if each.needs_the_machine]
        together = [*self._controls, *(each for each in entries if each not in alone)]
        size = self.schedule.most_alive - 1
        while together and not base.needs_the_machine:
            alone += self._heat(base, together[:size], takes_turns=True)
            del together[:size]
        if alone := [each for each in (*alone, *together) if each is not self._control]:
            self._heat(base, [*self._controls, *alone], takes_turns=False)

    def check_with_equal_draws(self, entry: Entry) -> None:
        """Workers and kernels decide which random numbers are drawn. Where results differ, compare with equal ones."""
        if not self.may_differ_by_draws(entry):
            return
        versions = [*([] if self._with_equal_draws else [self.baseline.version, self._control.version]), entry.version]
        entry.verdict, entry.is_checked_with_equal_draws = Verdict("unverified", remark=_NO_SECOND_CHECK), True
        self._on_status(f"checking {entry.label} with equal random numbers")
        with contextlib.suppress(TrialFailure):
            *references, evidence = map(self._evidence_with_equal_draws, versions)
            baseline, control = self._with_equal_draws = self._with_equal_draws or references
            entry.verdict = verdict = self._verdict(entry, baseline, control, evidence, is_whole=True)
            # No two runs of a program without a seed agree anyway.
            if verdict.results in ("same", "close") and self._survey.is_seeded:
                entry.verdict = verdict._replace(results="close", remark=_OTHER_DRAWS)

    def may_differ_by_draws(self, entry: Entry) -> bool:
        verdict, baseline = entry.verdict, self.baseline.evidence
        if not (verdict and verdict.results == "different" and verdict.differs_in and baseline and entry.evidence):
            return False
        has_other_workers = baseline.loader_workers != entry.evidence.loader_workers
        return (self._survey.model_draws or has_other_workers) and not entry.is_checked_with_equal_draws

    def check_reach(self, entry: Entry) -> None:
        """Take back the pass of a patch that changes lines which a trial does not run."""
        if not ((verdict := entry.verdict) and verdict.results in ("same", "close")):
            return
        entry.verdict = Verdict("unverified", remark="It could not be seen whether the changed lines ran.")
        self._on_status("checking that the changed lines run")
        with contextlib.suppress(TrialFailure):
            lines = unchecked_lines(self._launcher, self.schedule, entry.version, self._survey.has_ended, self.deadline)
            remark = f"The results agree, but the steps that were checked never ran {', '.join(lines[:3])}."
            entry.verdict = Verdict("unverified", remark=remark) if lines else verdict

    def count_steps(self, most: int, seconds: float) -> int | None:
        """Return at most how many steps the program makes, if it ends within that many and within this time."""
        self._on_status("seeing how long the program runs")
        deadline, lap = min(time.monotonic() + self._lead_seconds + seconds, self.deadline), sum(self.schedule.laps)
        with contextlib.closing(TimedRun(self._launcher, Version(), self.schedule.plan, is_alone=True)) as run:
            try:
                run.warm_up(deadline)
                while len(run.laps) * lap < most:
                    run.advance(lap, deadline)
            except TrialFailure as failure:
                return self.schedule.steps + len(run.laps) * lap if failure.status == "failed" else None
        return None

    def limit(self, entry: Entry, is_starting: bool) -> float:
        """Return when to give up on a run. Nothing tells how long compiling should take."""
        usual = self._lead_seconds if is_starting else self._lap_seconds
        seconds = _PATIENCE * usual + _SPARE_SECONDS
        if entry.may_compile or self._survey.compiles:
            seconds = max(seconds, self.seconds_left * _SHARE_FOR_COMPILING)
        if entry.may_compile and entry.may_end_early:
            seconds = min(seconds, max(self.seconds_left - self.spare_seconds - self.seconds_for(0), 2 * usual))
        return min(time.monotonic() + seconds, self.deadline)

    def is_hopeless(self, so_far: Round) -> bool:
        return len(so_far.changed) >= _HOPELESS_AFTER_LAPS and self._speedup([so_far]).high < _HOPELESS_BELOW

    @property
    def _controls(self) -> list[Entry]:
        """The control runs only once."""
        return [] if self._control.evidence else [self._control]

    def _speedup(self, rounds: Sequence[Round]) -> Speedup:
        took_turns = all(each.took_turns for each in rounds)
        drift = drift_of(self._control.rounds, [each.rounds for each in self._timed], took_turns)
        return speedup(rounds, drift, self._control.rounds[0].changed if self._control.rounds else ())

    def _heat(self, base: Entry, entries: Sequence[Entry], takes_turns: bool) -> list[Entry]:
        """Return the entries that have to run again with the machine to themselves."""
        self._heats += 1
        labels = "; ".join(each.label for each in entries if each is not self._control) or "the baseline"
        self._on_status(f"trying {labels}" + ("" if takes_turns else ", in whole runs"))
        heat = Heat(self._launcher, self._survey, self.schedule, self, base)
        is_gpu_busy = gpu.is_used_by_others(self._survey.device_uuid)
        try:
            heat.run([base, *entries] if self._heats % 2 else [*entries, base], takes_turns)
            is_gpu_busy = is_gpu_busy or gpu.is_used_by_others(self._survey.device_uuid)
        finally:  # An interrupt keeps the runs that have finished.
            again = self._book(base, heat.runs, is_gpu_busy)
            self._check_results()
        if failure := next(
            (heat.runs[each].failure for each in (base, self._control) if _has_failed(heat, each)), None
        ):
            if not takes_turns:
                raise failure
            base.needs_the_machine = True  # The program may need a port, a lock or a GPU for itself.
            return list(entries)
        return again

    def _book(self, base: Entry, runs: dict[Entry, Run], is_gpu_busy: bool) -> list[Entry]:
        reference, control, again = runs.get(base), runs.get(self._control), []
        if not (reference and reference.evidence) or (control and control.failure):
            return []
        base.needs_the_machine |= reference.took_turns and self._is_misled_by_turns(reference)
        if base is self.baseline:
            self._lead_seconds, self._lap_seconds = reference.lead_ns / 1e9, fmean(reference.times) / 1e9
        for entry, run in runs.items():
            self._book_evidence(run)
            is_short_of_memory = run.failure and run.failure.status == "out_of_memory"
            is_misled = run.evidence and self._is_misled_by_turns(run)
            if run.took_turns and (base.needs_the_machine or is_short_of_memory or is_misled):
                entry.needs_the_machine = True
                again += [] if entry is base else [entry]
            elif run.failure:
                entry.failure = run.failure
                self._on_status(f"{entry.label}: {run.failure.last_words}")
            elif run.evidence:
                lost_share = max(reference.timed.usage.lost_share, run.timed.usage.lost_share)
                self._book_times(run, reference, is_busy=is_gpu_busy or lost_share > _BUSY)
        return again

    def _is_misled_by_turns(self, run: Run) -> bool:
        return fmean(run.times) < _SHORTEST_TURN_NS or run.waits_unfrozen(self._survey.cores)

    def _book_evidence(self, run: Run) -> None:
        entry, is_whole = run.entry, len(run.timed.laps) == len(self.schedule.laps)
        entry.compiles_in_laps |= any(lap.compile_ns for lap in run.timed.laps)
        if run.evidence and (entry.evidence is None or (is_whole and not entry.is_whole)):
            entry.evidence, entry.is_whole = run.evidence, is_whole
        if run.evidence and entry not in (self.baseline, self._control):
            self._unchecked.append(run)

    def _book_times(self, run: Run, reference: Run, is_busy: bool) -> None:
        entry = run.entry
        if is_busy:
            entry.busy_rounds += 1
            self.busy_runs += run is not reference and entry is not self._control
        elif entry is self.baseline:
            self._baseline_totals.append(sum(run.times))
        elif run is not reference:
            if not entry.rounds:
                self._timed.append(entry)
            this_round, one_off_ns = run.against(reference)
            entry.rounds.append(this_round)
            entry.speedup_once_compiled = run.speedup_once_compiled(reference)
            entry.one_off_ns = one_off_ns if entry.one_off_ns is None else entry.one_off_ns

    def _check_results(self) -> None:
        """Check every run, since a race need not show each time."""
        baseline, control = self.baseline.evidence, self._control.evidence
        while baseline and control and self._unchecked:
            entry, evidence = (run := self._unchecked.pop()).entry, run.evidence
            if evidence and not entry.is_checked_with_equal_draws:
                is_whole = len(run.timed.laps) == len(self.schedule.laps)
                verdict = self._verdict(entry, baseline, control, evidence, is_whole)
                if not _has_loaded(entry.version, evidence):
                    verdict = Verdict("unverified", remark="The program loaded none of the changed files.")
                entry.verdict = worst(verdict, entry.verdict or verdict)

    def _verdict(
        self, entry: Entry, baseline: Evidence, control: Evidence, changed: Evidence, is_whole: bool
    ) -> Verdict:
        by_sample = bool(entry.reshapings) and self.schedule.plan.samples_rows
        verdict = check(baseline, control, changed, is_whole, by_sample)
        for each in entry.reshapings if by_sample and verdict.results in ("same", "close") else ():
            # The program's own code meets the other shapes, unless padding has left no trace in the outputs.
            if each.results is not None and (each.batching or baseline.has_padding or self._generates):
                verdict = worst(verdict, check_results(baseline, control, changed, each.results, verdict.results))
        return verdict

    def _evidence_with_equal_draws(self, version: Version) -> Evidence:
        plan = replace(self.schedule.plan, equalises_draws=True)
        with contextlib.closing(TimedRun(self._launcher, version, plan, is_alone=True)) as run:
            run.warm_up(self.deadline)
            run.advance(sum(self.schedule.laps), self.deadline)
            return run.evidence(self.deadline)


def _has_failed(heat: Heat, entry: Entry) -> bool:
    return entry in heat.runs and heat.runs[entry].failure is not None


def _has_loaded(version: Version, evidence: Evidence) -> bool:
    """Only a Python file can be seen to have been loaded."""
    changed = {path: content for path, content in version.files.items() if content is not None}
    digests = {hashlib.sha256(content).hexdigest() for content in changed.values()}
    return not changed or any(path.suffix != ".py" for path in changed) or bool(digests & {*evidence.loaded_files})
