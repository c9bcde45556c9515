"""Spends the budget: tries each change, repeats the doubtful ones, and measures the winners together."""

import math
from collections.abc import Callable, Sequence

from stepscope.analyses.compile.overview import COMPILE_OFF
from stepscope.contract import layout
from stepscope.contract.trials import Survey
from stepscope.tune.candidates import Contender, Patch, entry_of
from stepscope.tune.measuring.bench import Bench
from stepscope.tune.measuring.entry import Entry
from stepscope.tune.measuring.process import TrialFailure
from stepscope.tune.measuring.speed import Speedup

LEAST_GAIN = 1.03  # A smaller one is not worth a change to the source.
_PLAIN_GAIN = 1.2  # One round is enough above this. Below it, the process may just have been lucky.
_PLAIN_LOSS = 0.9
_WORTH_ANOTHER_ROUND = 1.05
_MOST_ROUNDS = 3
_LONG_SHOT = 0.2  # of the best promise
_PATCH_ROUNDS, _MOST_PATCH_ROUNDS = 3, 6
_NARROW = 1.04  # An interval's top over its estimate.
_RESERVED_SHARE = 0.35  # of the time, for the patches
_LONGEST_PAYBACK_NS = 3600e9


def is_gain(speedup: Speedup | None) -> bool:
    return speedup is not None and speedup.low > 1 and speedup.estimate >= LEAST_GAIN


def payback_step(bench: Bench, entry: Entry) -> int | None:
    speedup = bench.speedup(entry)
    if not (entry.one_off_ns and speedup and bench.step_ns and is_gain(speedup)):
        return None
    return math.ceil(entry.one_off_ns / (bench.step_ns * (1 - 1 / speedup.estimate)))


class Search:
    """It can be interrupted at any point, and `patches` then still returns only what was measured."""

    def __init__(
        self, bench: Bench, survey: Survey, contenders: list[Contender], on_heat: Callable[[], object]
    ) -> None:
        self.contenders = contenders
        self.ran_out_of_time = False
        self._bench, self._survey, self._on_heat = bench, survey, on_heat
        self._most_reserved = _RESERVED_SHARE * bench.seconds_left
        self._combined: dict[str, list[Patch]] = {layout.FIX_PATCH: [], layout.PRECISION_PATCH: []}
        self._most_steps = survey.steps if survey.has_ended else None

    def run(self) -> None:
        self._bench.prepare_for([each.entry for each in self.contenders])
        quick = [each for each in self.contenders if not each.change.compiles or self._survey.compiles]
        self._try(quick)
        for contender in self.contenders:
            if contender not in quick:
                self._try([contender])
        self._try_what_was_hidden()
        self._leave_out_the_costly()
        self._combine()

    def measure_given(self, entry: Entry) -> None:
        """Measure a patch of the user's own."""
        self._bench.measure([entry])
        self._bench.check_with_equal_draws(entry)
        self._bench.check_reach(entry)
        self._on_heat()
        self._narrow([entry])

    def patches(self) -> dict[str, Patch]:
        """Return the best of what was measured as a patched copy, which may be a single change."""
        best: dict[str, Patch] = {}
        for name, combined in self._combined.items():
            singles = [Patch([each], each.entry) for each in self._winners(name) if not each.on_top_of]
            whole = [each for each in combined if self._passes(each.entry, name)]
            # A change that was measured again as a patch goes by the fresh figure, which its selection did not favour.
            singles = [
                each
                for each in singles
                if all(each.contenders != other.contenders for other in combined if other.entry.rounds)
            ]
            if choices := whole or singles:
                best[name] = max(choices, key=lambda each: self._estimate(each.entry))
        same, lower = best.get(layout.FIX_PATCH), best.get(layout.PRECISION_PATCH)
        adds_something = lower and any(self._needs_precision_patch(each) for each in lower.contenders)
        if lower and not (adds_something and (not same or self._estimate(lower.entry) > self._estimate(same.entry))):
            del best[layout.PRECISION_PATCH]
        return best

    def _try(self, contenders: Sequence[Contender], against: Entry | None = None) -> None:
        while waiting := sorted(filter(self._needs_a_round, contenders), key=self._urgency):
            # A long shot waits until the likely gains are settled.
            alike = (each for each in waiting if self._urgency(each) <= _LONG_SHOT * self._urgency(waiting[0]))
            heat = list(alike)[: self._bench.heat_size] or waiting[:1]
            # The estimate rests on a cold start until something has run, so the first change is tried regardless.
            fewest = 0 if self._bench.baseline.evidence else 1
            while len(heat) > fewest and not self._has_time_for(len(heat), self._reserve()):
                heat.pop()
            if not heat:
                self.ran_out_of_time = True
                return
            self._bench.spare_seconds = self._reserve()
            self._bench.measure([each.entry for each in heat], against)
            for contender in heat:
                self._follow_up(contender)
            self._on_heat()

    def _needs_a_round(self, contender: Contender) -> bool:
        entry, speedup = contender.entry, self._bench.speedup(contender.entry)
        if entry.failure or len(entry.rounds) + entry.busy_rounds >= _MOST_ROUNDS or entry.busy_rounds > 1:
            return False
        if speedup is None:
            return True
        if not entry.is_whole or (
            entry.verdict and entry.verdict.results == "different" and entry.is_checked_with_equal_draws
        ):
            return False
        if is_gain(speedup):
            return len(entry.rounds) < 2 and speedup.low < _PLAIN_GAIN
        return speedup.estimate >= LEAST_GAIN and speedup.high >= _WORTH_ANOTHER_ROUND

    def _urgency(self, contender: Contender) -> float:
        """A change that has been seen to gain goes before one that only promises to."""
        speedup = self._bench.speedup(contender.entry)
        return -(1 - 1 / speedup.estimate if speedup else contender.change.promise)

    def _follow_up(self, contender: Contender) -> None:
        entry = contender.entry
        if is_gain(self._bench.speedup(entry)) and self._has_time_for(2, 0):
            self._bench.check_with_equal_draws(entry)
        crashed = entry.failure and entry.failure.status == "failed"
        is_wrong = entry.verdict and entry.verdict.results == "different" and not self._bench.may_differ_by_draws(entry)
        if len(contender.ways) > 1 and (crashed or (is_wrong and is_gain(self._bench.speedup(entry)))):
            del contender.ways[0]
            contender.enter()

    def _try_what_was_hidden(self) -> None:
        """Where work overlaps, as with a GPU or workers, the slowest part hides the gains in the others."""
        overlaps = self._survey.device_type != "cpu" or any(
            each.made.settings.get("num_workers") for each in self._survey.loaders
        )
        winners = self._winners(layout.FIX_PATCH)
        if not overlaps or math.prod(self._estimate(each.entry) for each in winners) < _PLAIN_GAIN:
            return
        taken = {each.change.group for each in winners} - {""}
        hidden = [
            Contender(each.remedy, each.change, list(each.ways), winners)
            for each in self.contenders
            if (speedup := self._bench.speedup(each.entry)) and not is_gain(speedup) and speedup.high > 1
            if each.change.group not in taken and each.change.promise >= LEAST_GAIN - 1
        ]
        try:
            self._try(hidden, entry_of("the winners", winners, may_end_early=False))
        except TrialFailure:  # The winners fail together, which combining them will sort out.
            pass
        finally:
            gains = {each.change: each for each in hidden if is_gain(self._bench.speedup(each.entry))}
            self.contenders[:] = [gains.get(each.change, each) for each in self.contenders]

    def _leave_out_the_costly(self) -> None:
        """Run the program on, to see whether it lasts until a one-off cost has paid back."""
        steps = [self._payback_step(each) or 0 for each in self._winners(layout.PRECISION_PATCH)]
        if (
            max(steps, default=0) > self._survey.steps
            and self._most_steps is None
            and self._has_time_for(0, self._reserve())
        ):
            seconds = min(self._bench.seconds_left - self._reserve(), self._most_reserved / 2)
            self._most_steps = self._bench.count_steps(max(steps), seconds)

    def reason_to_leave_out(self, contender: Contender) -> str | None:
        """Say why a change that gains is in no patch, if that is for its cost."""
        if (gain := self._gain_over_eager(contender)) is not None and gain < LEAST_GAIN:
            return "It is in no patch, because eager steps are as fast, and need no compiling."
        step = self._payback_step(contender)
        if step and self._most_steps is not None and step > self._most_steps:
            return "It is in no patch, because the program ends before it has paid back."
        if step and step * (self._bench.step_ns or 0) > _LONGEST_PAYBACK_NS:
            return "It is in no patch, because it takes over an hour to pay back."
        if (contender.entry.speedup_once_compiled or 1) < _PLAIN_LOSS:
            return (
                "It is in no patch, because it is slower in the steps in which the unchanged program does not compile."
            )
        if self._bench.fills_memory(contender.entry):
            return "It is in no patch, because it leaves too little memory for a larger batch."
        return None

    def doubt_about(self, contender: Contender) -> str | None:
        """Say why a change that gained is in no patch, if it was measured again as one and that did not confirm it."""
        attempts = [patch for each in self._combined.values() for patch in each if contender in patch.contenders]
        smallest = min(attempts, key=lambda patch: len(patch.contenders), default=None)
        is_kept = any(contender in patch.contenders for patch in self.patches().values())
        if is_kept or not (smallest and (speedup := self._bench.speedup(smallest.entry))):
            return None
        figures = f"{speedup.estimate:.2f}x ({speedup.low:.2f} to {speedup.high:.2f})"
        if len(smallest.contenders) > 1:
            return f"It is in no patch, because it did not help beside the other changes, with which it gave {figures}."
        return (
            f"It is in no patch, because fresh runs did not confirm it: they gave {figures}. A larger --budget may "
            "settle that."
        )

    def _gain_over_eager(self, contender: Contender) -> float | None:
        """Compare another way to compile with turning the compiler off, where that gains too."""
        eager = next((each for each in self.contenders if each.change.label == COMPILE_OFF), None)
        if not (contender.change.compiles and eager and self._passes(eager.entry, layout.FIX_PATCH)):
            return None
        return self._estimate(contender.entry) / self._estimate(eager.entry)

    def _payback_step(self, contender: Contender) -> int | None:
        """Trials share the compiler's cache, so against eager mode the cost is what the first recording compiled."""
        own, gain = payback_step(self._bench, contender.entry), self._gain_over_eager(contender)
        if not (gain and gain > 1 and self._bench.step_ns):
            return own
        saved_ns = self._bench.step_ns / self._estimate(contender.entry) * (gain - 1)
        return max(own or 0, math.ceil(self._survey.compile_ns / saved_ns))

    def _winners(self, patch: str) -> list[Contender]:
        """Return the best change of each group that may go into the patch, the largest gain first."""
        winners: dict[object, Contender] = {}
        for each in sorted(self.contenders, key=lambda each: (bool(each.on_top_of), -self._estimate(each.entry))):
            is_allowed = patch == layout.PRECISION_PATCH or not each.change.lowers_precision
            if each.way.edits and is_allowed and self._passes(each.entry, patch) and not self.reason_to_leave_out(each):
                winners.setdefault(each.change.group or each, each)
        return list(winners.values())

    def _combine(self) -> None:
        """Measure the patched copies. If changes get in each other's way, the one with the least gain is dropped."""
        self._bench.spare_seconds = 0
        wanted = {name: self._winners(name) for name in self._combined}
        if not any(map(self._needs_precision_patch, wanted[layout.PRECISION_PATCH])):
            del wanted[layout.PRECISION_PATCH]
        while wanted := {name: winners for name, winners in wanted.items() if winners}:
            if not self._has_time_for(len(wanted), 0):
                self.ran_out_of_time = True
                return
            patches = {
                name: Patch(winners, entry_of(name, winners, may_end_early=False)) for name, winners in wanted.items()
            }
            for name, patch in patches.items():
                # The compiler's cache is warm by now, which it will not be at the user's first run.
                patch.entry.one_off_ns = sum(each.entry.one_off_ns or 0 for each in patch.contenders) or None
                self._combined[name].append(patch)
            self._bench.measure([each.entry for each in patches.values()])
            for patch in patches.values():
                self._bench.check_with_equal_draws(patch.entry)
            self._on_heat()
            wanted = {name: each.contenders[:-1] for name, each in patches.items() if self._falls_short(each, name)}
        attempts = (
            [each.entry for each in combined if self._is_sound(each.entry, name)]
            for name, combined in self._combined.items()
        )
        self._narrow([max(entries, key=self._estimate) for entries in attempts if entries])

    def _falls_short(self, patch: Patch, name: str) -> bool:
        speedup, best_alone = self._bench.speedup(patch.entry), self._bench.speedup(patch.contenders[0].entry)
        is_slower = speedup and best_alone and speedup.high < best_alone.estimate
        return bool(is_slower) or not self._is_sound(patch.entry, name)

    def _narrow(self, entries: Sequence[Entry]) -> None:
        """Add rounds for as long as the headline's interval is wide."""

        def is_open(entry: Entry) -> bool:
            speedup, rounds = self._bench.speedup(entry), len(entry.rounds)
            if entry.failure or rounds + 2 * entry.busy_rounds >= _MOST_PATCH_ROUNDS:
                return False
            return not speedup or rounds < _PATCH_ROUNDS or speedup.high > _NARROW * speedup.estimate

        while (heat := list(filter(is_open, entries))) and self._has_time_for(len(heat), 0):
            self._bench.measure(heat)
            self._on_heat()

    def _passes(self, entry: Entry, patch: str) -> bool:
        return is_gain(self._bench.speedup(entry)) and self._is_sound(entry, patch)

    def _is_sound(self, entry: Entry, patch: str) -> bool:
        allowed = ("same", "close") if patch == layout.PRECISION_PATCH else ("same",)
        has_passed = entry.is_whole and entry.verdict is not None and entry.verdict.results in allowed
        return has_passed and not (entry.failure or self._bench.fills_memory(entry))

    def _needs_precision_patch(self, contender: Contender) -> bool:
        return contender.change.lowers_precision or not self._is_sound(contender.entry, layout.FIX_PATCH)

    def _estimate(self, entry: Entry) -> float:
        speedup = self._bench.speedup(entry)
        return speedup.estimate if speedup else 0

    def _reserve(self) -> float:
        """Return the seconds to keep for measuring the patches."""
        has_winners = bool(self._winners(layout.PRECISION_PATCH))
        return min(_PATCH_ROUNDS * self._bench.seconds_for(1), self._most_reserved) if has_winners else 0

    def _has_time_for(self, entries: int, reserve: float) -> bool:
        return self._bench.seconds_for(entries) + reserve <= self._bench.seconds_left
