"""Estimates what a candidate's fix would save.

On a CPU the pieces run one after another, so the saving is their sum. On a GPU the steps are replayed without them.
Either way an estimate is no more than its cause, and all savings together leave the device its own work. A range is
meant to hold the true saving 80% of the time.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from stepscope.analyses.common.scope import ORDINARY
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity
from stepscope.diagnose.budget.pieces import Operation, Piece, SampledPiece, total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, is_most_of
from stepscope.diagnose.replay.graph import GraphChange, StepGraph
from stepscope.diagnose.replay.simulation import replay
from stepscope.store.arrays import pick
from stepscope.store.intervals import containing

_Z_OF_EIGHTY_PERCENT = 1.28


class Saving(NamedTuple):
    """An estimate per step and what the fix saves once in the run besides, each with its range."""

    saving_ns: float
    low_ns: float
    high_ns: float
    one_off_ns: float
    one_off_low_ns: float
    one_off_high_ns: float


class _Effect(NamedTuple):
    """A fix as a change to the replay, and the time that it saves in each step outside the replayed ones."""

    change: GraphChange
    outside_ns: float


class SavingEstimator:
    def __init__(self, budget: StepBudget) -> None:
        self._budget, self._replayed = budget, budget.replayed
        self._effects: dict[Candidate, _Effect] = {}
        self._estimates: dict[tuple[Candidate, ...], float] = {}

    def savings(self, candidates: Sequence[Candidate], least_ns: float) -> dict[Candidate, Saving]:
        """Estimate those that are worth `least_ns` a step. Fixes overlap, so each gets what it adds to earlier ones."""
        savings: dict[Candidate, float] = {}
        for candidate in candidates:
            added = min(self.together([*savings, candidate]) - sum(savings.values()), self.together([candidate]))
            if self.over_the_run(candidate, added) >= least_ns:
                savings[candidate] = max(added, 0)
        if not savings:
            return {}
        ranges = {candidate: self._range(candidate, saving) for candidate, saving in savings.items()}
        # The tops of the ranges must fit into the step together, as the estimates do.
        spare = self._room(list(savings), at_best=True) - sum(savings.values())
        wanted = sum(high - savings[candidate] for candidate, (_, high) in ranges.items())
        fitting = min(max(spare, 0) / wanted, 1) if wanted else 0
        return {
            each: Saving(savings[each], low, savings[each] + fitting * (high - savings[each]), *self._one_off(each))
            for each, (low, high) in ranges.items()
        }

    def together(self, candidates: Sequence[Candidate]) -> float:
        """Estimate the saving per step of all these fixes at once."""
        if (key := tuple(candidates)) not in self._estimates:
            self._estimates[key] = self._replay(key) if self._budget.recorded.has_device else self._sum(key)
        return min(self._estimates[key], sum(map(self._cause_ns, candidates)), self._room(candidates))

    def while_profiled(self, candidate: Candidate) -> float:
        """Estimate what a fix would save in a GPU's steps as they were recorded, with the profiler's cost left in."""
        return self._replay([candidate], as_recorded=True)

    def over_the_run(self, candidate: Candidate, saving_ns: float) -> float:
        """Add the one-off cost, spread over all steps, to a saving per step. Findings are compared by this."""
        return saving_ns + _one_off_ns(candidate) / self._budget.times.steps

    def _range(self, candidate: Candidate, saving: float) -> tuple[float, float]:
        low, high = _multiples(candidate)
        top = min(saving * high, self._room([candidate], at_best=True))
        if not self._may_exceed_its_cause(candidate):
            top = min(top, self._cause_ns(candidate))
        return saving * low, max(top, saving)

    def _may_exceed_its_cause(self, candidate: Candidate) -> bool:
        """On a CPU a cause competes with the model for cores and caches, so its removal can gain more than its length.

        That was measured for runs. A sleep competes for nothing.
        """
        sleeps = (each for each in candidate.cuts if isinstance(each, SampledPiece) and each.activity is Activity.SLEEP)
        is_on_a_cpu = self._budget.process["watched"] and not self._budget.on_gpu
        return is_on_a_cpu and not is_most_of(total(sleeps), total(candidate.cuts))

    def _one_off(self, candidate: Candidate) -> tuple[float, float, float]:
        """Return what a fix saves once, with its range, whose top is at most all steps' time."""
        ns, (low, high), times = _one_off_ns(candidate), _multiples(candidate), self._budget.times
        return ns, ns * low, max(min(ns * high, times.step_ns * times.steps + candidate.warmup_ns), ns)

    def _sum(self, candidates: Sequence[Candidate]) -> float:
        by_phase: dict[str, float] = defaultdict(float)
        left: dict[Piece, float] = {}
        for candidate in candidates:
            for piece, share in candidate.recurring_cuts.items():
                by_phase[piece.phase] += piece.ns * left.get(piece, 1) * share
                left[piece] = left.get(piece, 1) * (1 - share)
        if self._budget.on_gpu:
            by_phase = {phase: min(by_phase[phase], ns) for phase, ns in self._device_idle_by_phase.items()}
        return sum(by_phase.values()) + sum(each.extra_ns * each.extra_share for each in candidates)

    def _replay(self, candidates: Sequence[Candidate], as_recorded: bool = False) -> float:
        graph, change = self._replayed.graph, self._change(candidates)
        before = replay([graph], [graph.unchanged()], as_recorded)[0] if as_recorded else self._replayed.unchanged
        saved = before.steps - replay([graph], [change], as_recorded)[0].steps
        if len(saved) > 2:  # The first step has none before it to overlap with, so the others speak for it.
            saved[0] = max(saved[0], min(np.median(saved[1:]), _removed_from_the_first_step(graph, change)))
        return max(float(saved.mean()), 0) + sum(self._effect(each).outside_ns for each in candidates)

    def _cause_ns(self, candidate: Candidate) -> float:
        """Return all the time in a step that a fix touches, which is the most that it can save."""
        budget, replayed, pieces = self._budget, self._replayed, candidate.recurring_cuts
        if not budget.recorded.has_device:
            return candidate.extra_ns + total(pieces)
        operations = [piece for piece in pieces if isinstance(piece, Operation)]
        on_host = 0 if candidate.side == "work" else replayed.host_ns(operations)
        on_device = budget.per_step(float(replayed.graph.durations[self._effect(candidate).change.device < 1].sum()))
        sampled = total(piece for piece in pieces if not isinstance(piece, Operation))
        if pieces and all(piece.phase == "input" for piece in pieces):  # A backlog on the device hides a part of input.
            sampled = min(sampled, self._input_ns)
        return candidate.extra_ns + sampled + on_host + on_device + replayed.blocked_ns(candidate.waits)

    def _room(self, candidates: Sequence[Candidate], at_best: bool = False) -> float:
        """Return the step, less the device's work that these fixes leave. At best they remove all that they touch."""
        budget, step_ns = self._budget, self._budget.times.step_ns
        if not budget.on_gpu:
            return step_ns
        if not budget.recorded.has_device:
            phases = {piece.phase for each in candidates for piece in each.recurring_cuts}
            idle_ns = sum(ns for phase, ns in self._device_idle_by_phase.items() if phase in phases)
            return min(idle_ns + sum(each.extra_ns for each in candidates), step_ns)
        graph, work, left = self._replayed.graph, budget.recorded.work, self._change(candidates).device
        # A collective's time is mostly waiting, and streams can overlap, so the busiest one's other work is the floor.
        is_own = (work["role"] != "communication") & (containing(budget.recorded.steps, graph.dependencies.issued) >= 0)
        streams = np.unique(work["stream"], return_inverse=True)[1]
        busiest = np.bincount(streams, graph.durations * is_own * (left == 1 if at_best else left)).max()
        removed = sum(
            each.extra_ns * (1 if at_best else each.extra_share) for each in candidates if each.side != "host"
        )
        return max(step_ns - max(budget.per_step(float(busiest)) - removed, 0), 0)

    @cached_property
    def _input_ns(self) -> float:
        """The wait for input in a mean step, by the same clock as the quoted step time."""
        if not (weights := self._budget.times.weights):
            return math.inf
        query = f"SELECT kind, sum(input_ns) AS ns FROM steps WHERE process = $1 AND {ORDINARY} GROUP BY kind"
        return float(sum(row["ns"] * weights.get(row["kind"], 0) for row in self._budget.rows(query)))

    @cached_property
    def _device_idle_by_phase(self) -> dict[str, float]:
        """With no kernels to replay, host work counts only as far as CUDA events show the device held up by it."""
        (idle,) = self._budget.rows(
            "SELECT avg(input_ns) AS input, avg(other_ns) AS other FROM steps "
            f"WHERE process = $1 AND clock = 'device' AND {self._budget.scope.steady}"
        )
        return {phase: float(ns or 0) for phase, ns in idle.items()}

    def _change(self, candidates: Sequence[Candidate]) -> GraphChange:
        return reduce(and_, (self._effect(each).change for each in candidates))

    def _effect(self, candidate: Candidate) -> _Effect:
        if candidate not in self._effects:
            self._effects[candidate] = _effect_of(self._budget, candidate)
        return self._effects[candidate]


def _multiples(candidate: Candidate) -> assumptions.Spread:
    """Return a range's ends as multiples of its estimate. The three errors are independent, so their squares add up."""
    samples, (low, high) = candidate.samples, candidate.spread
    errors = assumptions.COMMON_ERROR, _Z_OF_EIGHTY_PERCENT / math.sqrt(samples) if samples else 0
    return assumptions.Spread(max(1 - math.hypot(1 - low, *errors), 0), 1 + math.hypot(high - 1, *errors))


def _effect_of(budget: StepBudget, candidate: Candidate) -> _Effect:
    graph, outside_ns = budget.replayed.graph, candidate.extra_ns * candidate.extra_share
    left = np.ones(len(budget.outermost) + 1)  # The last entry serves what is in no operator, whose row is -1.
    sampled_by_phase: Counter[str] = Counter()
    for piece, share in candidate.recurring_cuts.items():
        if isinstance(piece, Operation):
            left[piece.row] = 1 - share
        elif isinstance(piece, SampledPiece) and (piece.comes_in_bursts or piece.step_kind != budget.scope.kind):
            outside_ns += piece.ns * share
        else:
            sampled_by_phase[piece.phase] += round(piece.ns * share)
    change = graph.unchanged()
    if candidate.side != "work":
        change.host = left[budget.replayed.operator_of_segment]
    if candidate.side != "host":
        change.device = left[pick(budget.outermost, budget.recorded.launchers)]
    for phase, ns in sampled_by_phase.items():
        rows = graph.segments.in_phase(phase) & (budget.replayed.is_between_operators | (phase == "input"))
        weights = graph.weights if graph.is_corrected else graph.as_recorded
        if replayed_ns := weights[rows].sum() / len(budget.recorded.steps):
            change.host[rows] *= max(1 - ns / replayed_ns, 0)
        if graph.is_corrected:
            outside_ns += max(ns - replayed_ns, 0)
    change.waits[list(candidate.waits)] = False
    return _Effect(change, outside_ns)


def _removed_from_the_first_step(graph: StepGraph, change: GraphChange) -> float:
    """A step cannot gain from the removal of work that it lacks. A wait's removal can gain any amount."""
    on_host = (graph.as_recorded * (1 - change.host))[graph.segments.step == 0].sum()
    on_device = (graph.durations * (1 - change.device))[graph.step_of_work == 0].sum()
    return float(on_host + on_device) if change.waits.all() else math.inf


def _one_off_ns(candidate: Candidate) -> float:
    cuts = candidate.cuts.items() if candidate.is_one_off else ()
    return candidate.warmup_ns + sum(piece.seen_ns * share for piece, share in cuts if isinstance(piece, SampledPiece))
