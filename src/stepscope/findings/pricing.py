"""Turns a suspect's cuts into time saved per step.

On a CPU the pieces run one after another, so the saving is their sum. On a GPU the steps are replayed without them.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, reduce
from operator import and_

import numpy as np

from stepscope.derive.arrays import pick
from stepscope.findings.ledger import Ledger
from stepscope.findings.pieces import Operation, Sampled
from stepscope.findings.suspect import Suspect
from stepscope.replay.graph import Change, Graph
from stepscope.replay.overhead import USUAL_NS_PER_SEGMENT, less_per_event, watched_phases
from stepscope.replay.simulation import replay
from stepscope.store.recording import Array
from stepscope.store.schema import PHASES

_LEFT_OF_TRACED_PYTHON = 0.5  # with_stack=True about doubles the time between operators


class Pricing:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._changes: dict[int, tuple[Suspect, Change, float]] = {}

    @cached_property
    def graph(self) -> Graph:
        ledger = self._ledger
        is_watched = ledger.process["watched"]
        watched = watched_phases(ledger.database, ledger.scope, ledger.id) if is_watched else None
        graph = Graph(ledger.stretch, watched)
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

    def saving(self, suspects: Sequence[Suspect], as_recorded: bool = False) -> float:
        """Of all their fixes together."""
        ledger = self._ledger
        if not ledger.on_gpu:
            return sum(each.extra_ns + sum(piece.ns * share for piece, share in each.cuts.items()) for each in suspects)
        if not ledger.stretch.has_device:
            return sum(map(self._by_the_device_clock, suspects))
        changes = [self._change(each) for each in suspects]
        changed = reduce(and_, (change for change, _ in changes), self.graph.unchanged())
        unchanged = self._steps(self.graph.unchanged(), True) if as_recorded else self._unchanged_steps
        saved = unchanged - self._steps(changed, as_recorded)
        if len(saved) > 2:  # the first step has none before it to overlap with
            saved[0] = max(saved[0], np.median(saved[1:]))
        return max(float(saved.mean()), 0) + sum(extra for _, extra in changes)

    def _by_the_device_clock(self, suspect: Suspect) -> float:
        """With no kernels to replay, host work counts only as far as CUDA events show the device held up by it."""
        by_phase: Counter[str] = Counter()
        for piece, share in suspect.cuts.items():
            by_phase[piece.phase] += round(piece.ns * share)
        (held_up,) = self._ledger.rows(
            "SELECT avg(input_ns) AS input, avg(other_ns) AS other FROM steps "
            f"WHERE process = $1 AND clock = 'device' AND {self._ledger.scope.steady}"
        )
        return suspect.extra_ns + sum(min(by_phase[phase], float(ns or 0)) for phase, ns in held_up.items())

    def waits_in(self, operations: Iterable[Operation]) -> list[int]:
        """The numbers of the replay's waits that lie inside them."""
        if not self._ledger.stretch.has_device:
            return []
        inside = np.isin(self._ledger.call[self.graph.wait_calls], [each.row for each in operations])
        return np.flatnonzero(inside).tolist()

    @cached_property
    def _unchanged_steps(self) -> Array:
        return self._steps(self.graph.unchanged(), False)

    def _steps(self, change: Change, as_recorded: bool) -> Array:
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

    def _change(self, suspect: Suspect) -> tuple[Change, float]:
        """And the time that it saves outside the replayed steps."""
        if id(suspect) in self._changes:
            return self._changes[id(suspect)][1:]
        graph, ledger, change = self.graph, self._ledger, self.graph.unchanged()
        left, extra = np.ones(len(ledger.call) + 1), suspect.extra_ns
        by_phase: Counter[str] = Counter()
        for piece, share in suspect.cuts.items():
            if isinstance(piece, Operation):
                left[piece.row] = 1 - share
            elif isinstance(piece, Sampled) and (piece.comes_in_bursts or piece.kind != ledger.scope.kind):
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
        self._changes[id(suspect)] = suspect, change, extra
        return change, extra
