"""Turns a suspect's cuts into time saved per step.

On a CPU the pieces run one after another, so the saving is their sum. On a GPU the steps are replayed without them.
Either way a saving is no more than its cause, and all savings together leave the device its own work.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from stepscope.analyses.common.scope import ORDINARY
from stepscope.diagnose.budget.pieces import Operation, Piece, SampledPiece
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, sample_count
from stepscope.diagnose.replay.graph import GraphChange, StepGraph
from stepscope.diagnose.replay.segments import USUAL_NS_PER_SEGMENT, less_per_event, watched_phases
from stepscope.diagnose.replay.simulation import HOST, Replay, replay
from stepscope.store.arrays import Array, pick
from stepscope.store.intervals import containing
from stepscope.store.schema import PHASES

_LEFT_OF_TRACED_PYTHON = 0.5  # with_stack=True about doubles the time between operators
_NINETY_PERCENT = 1.64
_DRIFT = 0.1  # between one run and the next


class Saving(NamedTuple):
    """Per step, but for `one_off_ns`."""

    saving_ns: float
    low_ns: float
    high_ns: float
    one_off_ns: float


class SavingEstimator:
    def __init__(self, ledger: StepBudget) -> None:
        self._ledger = ledger
        self._changes: dict[Candidate, tuple[GraphChange, float]] = {}

    @cached_property
    def graph(self) -> StepGraph:
        ledger = self._ledger
        is_watched = ledger.process["watched"]
        watched = watched_phases(ledger.database, ledger.scope, ledger.id) if is_watched else None
        graph = StepGraph(ledger.stretch, watched)
        if watched is None:
            graph.weights = less_per_event(graph.recorded, USUAL_NS_PER_SEGMENT)
            if not is_watched and ledger.rows("FROM samples WHERE process = $1 LIMIT 1"):
                is_slowed = (pick(ledger.call, graph.segments.owner) < 0) & (graph.segments.phase > 0)
                graph.weights[is_slowed] *= _LEFT_OF_TRACED_PYTHON
        for phase, ns in ledger.late_on_host.items():  # which would hide the device's work from later fixes
            rows = (graph.segments.phase == PHASES.index(phase)) & (graph.segments.step >= 0)
            if there := graph.weights[rows].sum() / max(len(graph.stretch.steps), 1):
                graph.weights[rows] *= max(1 - ns / there, 0)
        return graph

    def prices(self, suspects: Sequence[Candidate], least: float) -> dict[Candidate, Saving]:
        """Of those that are worth `least` a step. Fixes overlap, so each gets what it adds to the earlier ones."""
        savings: dict[Candidate, float] = {}
        for suspect in suspects:
            added = min(self.saving([*savings, suspect]) - sum(savings.values()), self.saving([suspect]))
            if self.over_the_run(suspect, added) >= least:
                savings[suspect] = max(added, 0)
        ranges = {suspect: self._range(suspect, saving) for suspect, saving in savings.items()}
        # The tops of the ranges must fit into the step together, as the estimates do.
        spare = self._room(list(savings), at_best=True) - sum(savings.values())
        wanted = sum(high - savings[suspect] for suspect, (_, high) in ranges.items())
        fitting = min(max(spare, 0) / wanted, 1) if wanted else 0
        return {
            each: Saving(savings[each], low, savings[each] + fitting * (high - savings[each]), self._one_off(each))
            for each, (low, high) in ranges.items()
        }

    def saving(self, suspects: Sequence[Candidate], as_recorded: bool = False) -> float:
        """Per step, of all their fixes together."""
        estimate = self._estimate(suspects, as_recorded)
        if as_recorded:  # such steps are longer than those that set the limits
            return estimate
        return min(estimate, sum(map(self._cause, suspects)), self._room(suspects))

    def over_the_run(self, suspect: Candidate, saving: float) -> float:
        """A saving per step with the suspect's one-off cost spread over all steps, by which findings are compared."""
        return saving + self._one_off(suspect) / self._ledger.times.steps

    def waited(self, waits: list[int]) -> float:
        """For how long a step's host is blocked in these waits of the replay."""
        return float(self._waited[waits].sum()) / self._ledger.recorded_steps

    def on_host(self, operations: Iterable[Operation]) -> float:
        """The host's own work for them in a step of the replay, without their waits."""
        inside = np.isin(self._call_of_segment, [each.row for each in operations])
        return float(self.graph.weights[inside].sum()) / self._ledger.recorded_steps

    def waits_in(self, operations: Iterable[Operation]) -> list[int]:
        """The numbers of the replay's waits that lie inside them."""
        if not self._ledger.stretch.has_device:
            return []
        inside = np.isin(self._ledger.call[self.graph.wait_calls], [each.row for each in operations])
        return np.flatnonzero(inside).tolist()

    def _range(self, suspect: Candidate, saving: float) -> tuple[float, float]:
        samples, (low, high) = sample_count(suspect), suspect.spread
        error = math.hypot(_DRIFT, _NINETY_PERCENT / math.sqrt(samples) if samples else 0)
        most = min(self._cause(suspect), self._room([suspect], at_best=True))
        top = min(saving * (1 + math.hypot(high - 1, error)), most)
        return saving * max(1 - math.hypot(1 - low, error), 0), max(top, saving)

    def _one_off(self, suspect: Candidate) -> float:
        pieces = suspect.cuts.items() if suspect.is_one_off else ()
        return suspect.warmup_ns + sum(
            piece.seen_ns * share for piece, share in pieces if isinstance(piece, SampledPiece)
        )

    def _cause(self, suspect: Candidate) -> float:
        """All the time in a step that its fix touches."""
        ledger, pieces = self._ledger, _recurring(suspect)
        if not ledger.stretch.has_device:
            return suspect.extra_ns + sum(piece.ns for piece in pieces)
        on_host = self.on_host(piece for piece in pieces if isinstance(piece, Operation)) * (suspect.of != "work")
        on_device = float(self.graph.durations[self._change(suspect)[0].device < 1].sum()) / ledger.recorded_steps
        sampled = sum(piece.ns for piece in pieces if not isinstance(piece, Operation))
        if pieces and all(piece.phase == "input" for piece in pieces):  # of which a backlog on the device hides a part
            sampled = min(sampled, self._input_ns)
        return suspect.extra_ns + sampled + on_host + on_device + self.waited(suspect.waits)

    @cached_property
    def _input_ns(self) -> float:
        """By the headline's clock."""
        kinds = f"SELECT kind, sum(input_ns) AS ns FROM steps WHERE process = $1 AND {ORDINARY} GROUP BY kind"
        weights = self._ledger.times.weights
        return sum(row["ns"] * weights.get(row["kind"], 0) for row in self._ledger.rows(kinds)) if weights else math.inf

    def _room(self, suspects: Sequence[Candidate], at_best: bool = False) -> float:
        """The step, less the device's work that their fixes leave. At best they remove all that they touch."""
        ledger = self._ledger
        if not ledger.stretch.has_device:
            return self._held_up(suspects) if ledger.on_gpu else ledger.times.step_ns
        graph, work = self.graph, ledger.stretch.work
        left = reduce(and_, (self._change(each)[0] for each in suspects), graph.unchanged()).device
        # A collective's time is mostly waiting, and streams can overlap, so the busiest one's other work is the floor.
        is_own = (work["role"] != "communication") & (containing(ledger.stretch.steps, graph.dependencies.issued) >= 0)
        streams = np.unique(work["stream"], return_inverse=True)[1]
        busiest = np.bincount(streams, graph.durations * is_own * (left == 1 if at_best else left)).max()
        removed = sum(each.extra_ns * (1 if at_best else each.extra_share) for each in suspects if each.of != "host")
        own_ns = max(float(busiest) / ledger.recorded_steps - removed, 0)
        return max(self._ledger.times.step_ns - own_ns, 0)

    def _held_up(self, suspects: Sequence[Candidate]) -> float:
        """With no kernels to replay, host work counts only as far as CUDA events show the device held up by it."""
        phases = {piece.phase for each in suspects for piece in _recurring(each)}
        in_phases = sum(ns for phase, ns in self._idle_by_phase.items() if phase in phases)
        return min(in_phases + sum(each.extra_ns for each in suspects), self._ledger.times.step_ns)

    @cached_property
    def _idle_by_phase(self) -> dict[str, float]:
        (held_up,) = self._ledger.rows(
            "SELECT avg(input_ns) AS input, avg(other_ns) AS other FROM steps "
            f"WHERE process = $1 AND clock = 'device' AND {self._ledger.scope.steady}"
        )
        return {phase: float(ns or 0) for phase, ns in held_up.items()}

    def _estimate(self, suspects: Sequence[Candidate], as_recorded: bool) -> float:
        ledger = self._ledger
        if not ledger.stretch.has_device:
            by_phase: dict[str, float] = defaultdict(float)
            for piece, share in (cut for each in suspects for cut in _recurring(each).items()):
                by_phase[piece.phase] += piece.ns * share
            if ledger.on_gpu:
                by_phase = {phase: min(by_phase[phase], ns) for phase, ns in self._idle_by_phase.items()}
            return sum(by_phase.values()) + sum(each.extra_ns * each.extra_share for each in suspects)
        changes = [self._change(each) for each in suspects]
        changed = reduce(and_, (change for change, _ in changes), self.graph.unchanged())
        unchanged = self._steps(self.graph.unchanged(), True) if as_recorded else self._unchanged.steps
        saved = unchanged - self._steps(changed, as_recorded)
        if len(saved) > 2:  # the first step has none before it to overlap with
            saved[0] = max(saved[0], min(np.median(saved[1:]), self._removed_from_the_first(changed)))
        return max(float(saved.mean()), 0) + sum(extra for _, extra in changes)

    def _removed_from_the_first(self, change: GraphChange) -> float:
        """A step cannot gain from the removal of work that it lacks. A wait's removal can gain any amount."""
        graph = self.graph
        on_host = (graph.recorded * (1 - change.host))[graph.segments.step == 0].sum()
        on_device = (graph.durations * (1 - change.device))[graph.step_of_work == 0].sum()
        return float(on_host + on_device) if change.waits.all() else math.inf

    @cached_property
    def _unchanged(self) -> Replay:
        return replay([self.graph], [self.graph.unchanged()])[0]

    @cached_property
    def _waited(self) -> Array:
        """By wait: how much it adds to the host's delay in the unchanged replay."""
        run, waits = self._unchanged, self.graph.dependencies.waits
        for_start = np.array([waits[number].for_start for number in run.wait_order], bool)
        released = np.where(for_start, run.start[run.released_by], run.end[run.released_by])
        reached = np.append(0, np.cumsum(run.weights))[run.wait_positions]
        delays = np.maximum.accumulate(np.where(run.released_by == HOST, 0, released - reached))
        waited = np.zeros(len(waits))
        waited[run.wait_order] = np.diff(delays, prepend=0)
        return waited

    def _steps(self, change: GraphChange, as_recorded: bool) -> Array:
        return replay([self.graph], [change], as_recorded)[0].steps

    @cached_property
    def _call_of_segment(self) -> Array:
        """The time between two operators goes with the second, if that is of the same phase."""
        segments = self.graph.segments
        call = pick(self._ledger.call, segments.owner)
        busy = np.flatnonzero(call >= 0)
        following = pick(busy, np.searchsorted(busy, np.arange(len(call))).clip(max=len(busy) - 1))
        is_near = (pick(segments.phase, following) == segments.phase) & (segments.end - segments.start < 200_000)
        return np.where((call < 0) & is_near, pick(call, following), call)

    def _change(self, suspect: Candidate) -> tuple[GraphChange, float]:
        """And the time that it saves outside the replayed steps."""
        if suspect in self._changes:
            return self._changes[suspect]
        graph, ledger, change = self.graph, self._ledger, self.graph.unchanged()
        left, extra = np.ones(len(ledger.call) + 1), suspect.extra_ns * suspect.extra_share
        by_phase: Counter[str] = Counter()
        for piece, share in _recurring(suspect).items():
            if isinstance(piece, Operation):
                left[piece.row] = 1 - share
            elif isinstance(piece, SampledPiece) and (piece.comes_in_bursts or piece.kind != ledger.scope.kind):
                extra += piece.ns * share
            else:
                by_phase[piece.phase] += round(piece.ns * share)
        if suspect.of != "work":
            change.host = left[self._call_of_segment]
        if suspect.of != "host":
            change.device = left[pick(ledger.call, ledger.stretch.launchers)]
        for phase, ns in by_phase.items():
            rows = (graph.segments.phase == PHASES.index(phase)) & (graph.segments.step >= 0)
            rows &= (pick(ledger.call, graph.segments.owner) < 0) | (phase == "input")
            there = (graph.weights if graph.is_corrected else graph.recorded)[rows].sum() / len(graph.stretch.steps)
            change.host[rows] *= max(1 - ns / there, 0) if there else 1
            extra += max(ns - there, 0) * graph.is_corrected
        change.waits[suspect.waits] = False
        self._changes[suspect] = change, extra
        return change, extra


def _recurring(suspect: Candidate) -> Mapping[Piece, float]:
    return {} if suspect.is_one_off else suspect.cuts
