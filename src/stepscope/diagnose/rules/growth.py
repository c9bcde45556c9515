"""Steps that take longer and longer, because some line goes over all that came before."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stepscope.analyses.common.stacks import NO_LINE, Line, StackFrame, below_user_code
from stepscope.contract.units import duration
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity, place_of
from stepscope.diagnose.budget.pieces import Piece, total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, is_most_of, rule
from stepscope.diagnose.remedies import Advice
from stepscope.diagnose.wording import at, main_callee
from stepscope.store.arrays import Array

_FEWEST_STEPS = 18
_LARGE_RISE = 0.15  # of the mean step, from the run's first third to its last
_FASTER = 1.5  # A line must grow this many times as much as the rest of the step, which shows the machine's drift.
_STANDARD_ERRORS = 3.5
_NEIGHBOURING_LINES = 6
_KEEP_A_TOTAL = Advice(
    "Keep a running total or a bounded window, in place of going over all that came before. Or do it only at the end."
)
_DETACH = Advice("Detach what is carried from step to step, so that backward need not go through the earlier ones.")


class _Thirds(NamedTuple):
    """Something's time in a mean step, and its samples, in each third of the run."""

    ns: Array
    samples: Array

    def __or__(self, other: "_Thirds") -> "_Thirds":
        return _Thirds(self.ns + other.ns, self.samples + other.samples)


_NOTHING = _Thirds(np.zeros(3), np.zeros(3))


@rule(
    "growth",
    finds=f"Lines whose time rises by {_LARGE_RISE:.0%} of the step from the run's first third to its last, while the "
    "rest of the step does not",
    leaves="The line's time in the first step",
    seen_in=("steps", "stacks"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    if not budget.process["watched"] or budget.scope.kind not in ("train", "inference", "eval"):
        return
    own = f"process = $1 AND {budget.scope.ordinary}"
    thirds = f"(SELECT *, ntile(3) OVER (ORDER BY step) - 1 AS third FROM steps WHERE {own})"
    steps = budget.rows(
        f"SELECT count(*) AS count, avg(step) AS middle, avg(duration_ns) AS ns, "
        f"avg(coalesce(cpu_ns, duration_ns)) AS cpu FROM {thirds} GROUP BY third ORDER BY third"
    )
    counts, middles, lengths = (np.array([row[key] for row in steps], float) for key in ("count", "middle", "ns"))
    if counts.sum() < _FEWEST_STEPS or (rise := lengths[2] - lengths[0]) < _LARGE_RISE * lengths.mean():
        return
    # A machine that gets busier lengthens the steps, but adds little to their time on the CPU.
    if not is_most_of(steps[2]["cpu"] - steps[0]["cpu"], rise * steps[0]["cpu"] / lengths[0]):
        return
    by_line: dict[tuple[str, Line], _Thirds] = {}
    for row in budget.rows(
        f"SELECT third, stack, phase, sum(weight_ns) AS ns, count(*) AS samples FROM samples JOIN {thirds} "
        "USING (process, step) WHERE worker IS NULL GROUP BY ALL"
    ):
        frames, in_third = budget.stacks[row["stack"]], np.arange(3) == row["third"]
        key = _part_of(frames, row["phase"]), place_of(frames)
        by_line[key] = by_line.get(key, _NOTHING) | _Thirds(in_third * row["ns"] / counts, in_third * row["samples"])
    # The model grows with its inputs, as when batches are sorted by length. torch's own layers show whether those do.
    layers = sum((seen.ns for key, seen in by_line.items() if key[0] == "layers"), np.zeros(3))
    has_steady_inputs = 0 < layers[2] < _FASTER * layers[0]
    for lines in _neighbours([key for key, seen in by_line.items() if key[0] != "layers" and seen.ns[2] > seen.ns[0]]):
        own_time, rest = _NOTHING, _NOTHING
        for key, seen in by_line.items():
            own_time, rest = (own_time | seen, rest) if key in lines else (own_time, rest | seen)
        if (lines[0][0] == "other" or has_steady_inputs) and _grows(own_time, rest, layers, lengths.mean()):
            worst = max(lines, key=lambda key: by_line[key].ns[2] - by_line[key].ns[0])
            yield _growing(budget, lines, worst, own_time.ns, middles)


def _part_of(frames: Sequence[StackFrame], phase: str) -> str:
    if phase == "backward":
        return phase
    for part, own in (("layers", below_user_code(frames)), ("model", frames)):
        if any("torch/nn/modules" in (frame.file or "") for frame in own):
            return part
    return "other"


def _neighbours(keys: list[tuple[str, Line]]) -> list[list[tuple[str, Line]]]:
    groups: list[list[tuple[str, Line]]] = []
    last: tuple[str, str | None, int] = "", None, 0
    for part, (file, line) in sorted(key for key in keys if key[1] != NO_LINE):
        if (part, file) != last[:2] or (line or 0) - last[2] > _NEIGHBOURING_LINES:
            groups.append([])
        groups[-1].append((part, (file, line)))
        last = part, file, line or 0
    return groups


def _grows(own: _Thirds, rest: _Thirds, layers: Array, step_ns: float) -> bool:
    first, middle, last = own.ns
    drift = max(rest.ns[2] / max(rest.ns[0], 1), layers[2] / layers[0] if layers[0] else 1, 1)
    if not (
        first < middle < last and last >= _FASTER * drift * first and last - drift * first >= _LARGE_RISE * step_ns
    ):
        return False
    # The share of samples does not depend on how often they were taken.
    early, late = (own.samples + rest.samples)[[0, 2]].clip(min=1)
    pooled = own.samples[[0, 2]].sum() / (early + late)
    error = math.sqrt(pooled * (1 - pooled) * (1 / early + 1 / late))
    # A line that fills most of the step leaves its share little room to rise.
    return bool(own.samples[2] / late - own.samples[0] / early >= _STANDARD_ERRORS * error * (1 - pooled))


def _growing(
    budget: StepBudget, lines: list[tuple[str, Line]], worst: tuple[str, Line], ns: Array, middles: Array
) -> Candidate:
    is_backward, places = worst[0] == "backward", {place for _, place in lines}

    def is_affected(piece: Piece) -> bool:
        return piece.phase == "backward" if is_backward else piece.place in places and piece.phase != "backward"

    sampled = [each for each in budget.sampled(*Activity) if is_affected(each) and each.step_kind == budget.scope.kind]
    operations = [each for each in budget.operations("both") if is_affected(each)]
    slope, at_first = np.polyfit(middles, ns, 1)
    share, spread = assumptions.NO_GROWTH.share * (1 - max(at_first, 0) / ns.mean()), assumptions.NO_GROWTH.spread
    # On a GPU the replay has only the early steps' operators, which have yet to grow.
    beyond_ns = max(ns.mean() - total(sampled) - budget.work_ns(operations), 0) if budget.on_gpu else 0
    return Candidate(
        title="Steps grow slower as the run goes on",
        remedy=_DETACH if is_backward else _KEEP_A_TOTAL,
        evidence=[
            f"The code at {at(worst[1])} takes {duration(ns[0])} a step in the run's first third, and "
            f"{duration(ns[2])} in its last.",
            f"Every hundred steps add {duration(100 * slope)}, so a longer run would gain more.",
            *(main_callee(sampled) if sampled and total(sampled) > total(operations) else ()),
        ],
        cuts=cut([*sampled, *operations], share),
        spread=spread,
        side="both",
        place=worst[1],
        extra_ns=beyond_ns,
    )
