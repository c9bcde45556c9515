"""Shares the mean step's time among sampled stacks and recorded operators.

Sizes come from steps that were only watched, so the profiler's cost is in none. A window says only what a line's time
consists of: which operators, in what proportion.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from stepscope.analyses.common.scope import Scope
from stepscope.analyses.common.stacks import NO_LINE, Line
from stepscope.diagnose.activities import Activity, is_in_own_loader, is_inside_torch, may_be_torch
from stepscope.diagnose.budget.operations import Cell, OperatorCalls
from stepscope.diagnose.budget.pieces import Operation, SampledPiece
from stepscope.diagnose.replay.recorded_steps import RecordedSteps
from stepscope.store.database import Database
from stepscope.store.intervals import Intervals, containing, reached_before
from stepscope.store.schema import PHASES

_HARDLY_RAN = 0.01  # of a line's time in other steps
_MOSTLY_NOT = 0.25  # A line with less than this share of its time in operators is plain Python.
_SAMPLES_WORTH_A_WINDOW = 6
_LONG_GAP_NS = 1_000_000
_PHASES_WITH_LINES = ("forward", "other")  # The samples of any other phase all show the line that began it.
_MAY_LOAD_DATA = (Activity.PYTHON, Activity.NUMPY, Activity.IO, Activity.SLEEP)


class Sizing:
    """The only place where pieces change. It holds their sizes while those are settled, and then makes the pieces."""

    def __init__(
        self,
        database: Database,
        scope: Scope,
        recorded: RecordedSteps,
        sampled: list[SampledPiece],
        calls: OperatorCalls,
    ) -> None:
        self._database, self._kind, self._recorded, self._calls = database, scope.kind, recorded, calls
        self._is_watched: bool = recorded.process["watched"]
        self._sampled = _with_own_loaders(self._tell_python_from_torch(sampled))
        self._cells = [cell for cell in calls.own_ns if cell.phase != "input"]
        self._sizes: dict[SampledPiece | Cell, float] = {each: each.ns for each in self._sampled}
        self._sizes.update((cell, calls.own_ns[cell]) for cell in self._cells)
        if scope.kind and not self._is_watched and not any(each.frames for each in sampled):
            self._split_off_long_gaps()
        for phase in PHASES:
            self._size_operators(phase)

    def set_aside(self, phase: str, place: Line, ns: float, *, is_waiting: bool = False) -> None:
        """Take time that the comparison of ranks explains out of the pieces that hold it, so that it counts once."""
        sampled = [each for each in self._sampled if each.step_kind == self._kind]
        parts: list[SampledPiece | Cell] = [*sampled, *self._cells]
        if is_waiting and self._is_watched:
            parts = [*(each for each in sampled if each.activity is Activity.TORCH), *self._cells]
        elif is_waiting:  # A trace's operators have their own lengths, so the wait lies between them.
            parts = [each for each in sampled if each.activity is Activity.PYTHON and not each.frames]
        in_phase = [each for each in parts if each.phase == phase]
        for chosen in ([each for each in in_phase if each.place == place != NO_LINE], in_phase):
            if (held := self._total(chosen)) > 0:
                for each in chosen:
                    self._sizes[each] *= max(1 - ns / held, 0)
                ns = max(ns - held, 0)

    def pieces(self) -> tuple[list[SampledPiece], list[Operation]]:
        sampled = [replace(each, ns=self._sizes[each]) for each in self._sampled]
        return sampled, self._calls.pieces({cell: self._sizes[cell] for cell in self._cells})

    def _total(self, parts: Iterable[SampledPiece | Cell]) -> float:
        return sum(self._sizes[each] for each in parts)

    def _tell_python_from_torch(self, sampled: list[SampledPiece]) -> list[SampledPiece]:
        """Settle the stacks that could be either. The window decides for a line that it saw, and else the stack."""
        traced, waiting = self._traced_lines(), self._waiting_lines()
        undecided: dict[tuple[str | None, Cell], float] = defaultdict(float)
        for each in sampled:
            if each.activity is Activity.TORCH and each.frames:
                undecided[each.step_kind, Cell(each.phase, each.place)] += each.ns
        # A line such as `if step == 60: work()` ran in the window too, but without its work.
        traced = {cell: ns for cell, ns in traced.items() if ns >= _HARDLY_RAN * undecided.get((self._kind, cell), 0)}

        def is_python(piece: SampledPiece, cell: Cell) -> bool:
            sampled_ns = undecided[piece.step_kind, cell]
            line_ns = traced.get(cell) if self._is_watched else sampled_ns
            if not (line_ns and self._calls.own_ns and piece.step_kind == self._kind and piece.place != NO_LINE):
                return not may_be_torch(piece.frames, piece.callee)
            # The window's time for a line holds every interruption, so it is compared with operators that do too.
            return (
                self._calls.window_ns.get(cell, 0) < _MOSTLY_NOT * line_ns
                and self._calls.own_ns.get(cell, 0) < _MOSTLY_NOT * sampled_ns
                and cell not in waiting
            )

        settled = []
        for each in sampled:
            cell, activity = Cell(each.phase, each.place), each.activity
            is_undecided = activity is Activity.TORCH and each.frames
            if is_undecided and is_python(each, cell) and not is_inside_torch(each.frames, each.callee, each.phase):
                activity = Activity.PYTHON
            was_missed = self._is_watched and cell not in traced and each.phase != "input"
            settled.append(replace(each, activity=activity, comes_in_bursts=each.comes_in_bursts or was_missed))
        return settled

    def _traced_lines(self) -> dict[Cell, float]:
        """Return each line's time in a recorded step."""
        rows = self._database.rows(
            f"""
            SELECT phase, file, line, sum(time_ns) AS ns FROM traced_lines
            WHERE process = ? AND list_contains({self._recorded.steps.number.tolist()}, step) GROUP BY ALL
            """,
            [self._recorded.process["process"]],
        )
        return {Cell(row["phase"], (row["file"], row["line"])): row["ns"] / self._recorded.count for row in rows}

    def _waiting_lines(self) -> set[Cell]:
        """A window slows the host, so a line may hardly wait for the GPU there and yet wait long in other steps."""
        rows = self._database.rows(
            "SELECT DISTINCT phase, file, line FROM events "
            "WHERE process = ? AND name LIKE '%Synchronize' AND kind = 'runtime'",
            [self._recorded.process["process"]],
        )
        return {Cell(row["phase"], (row["file"], row["line"])) for row in rows}

    def _split_off_long_gaps(self) -> None:
        """A trace without stacks shows Python only as time in which nothing is recorded."""
        gaps = _long_gaps(self._recorded)
        for whole in [
            each for each in self._sampled if each.step_kind == self._kind and each.activity is not Activity.COMPILING
        ]:
            if ns := min(gaps[whole.phase] / self._recorded.count, whole.ns):
                gap = SampledPiece(
                    phase=whole.phase,
                    place=NO_LINE,
                    ns=ns,
                    sampled_ns=ns,
                    activity=Activity.PYTHON,
                    step_kind=self._kind,
                )
                self._sampled.append(gap)
                self._sizes[gap] = ns
                self._sizes[whole] -= ns

    def _size_operators(self, phase: str) -> None:
        """Let a phase's operators take the place of the time that was sampled in torch on their lines."""
        cells = {cell.place: cell for cell in self._cells if cell.phase == phase}
        if not cells:
            return
        has_lines = self._is_watched and phase in _PHASES_WITH_LINES
        in_torch, in_python = [], defaultdict(list)
        for each in self._sampled:
            if (each.step_kind, each.phase) != (self._kind, phase) or not self._sizes[each]:
                continue
            if each.activity is Activity.PYTHON and has_lines:
                in_python[each.place].append(each)
            elif each.activity is Activity.TORCH and (not has_lines or each.place in cells or not each.frames):
                in_torch.append(each)
        for place in (cells.keys() & in_python.keys()) - {each.place for each in in_torch}:
            self._take_from_python(in_python[place], cells.pop(place))
        if self._is_watched:
            self._share_out(in_torch, list(cells.values()), has_lines)
        self._sizes.update((each, 0) for each in in_torch)

    def _take_from_python(self, pieces: list[SampledPiece], cell: Cell) -> None:
        """A line of plain Python still spends a little of its time in the operators that it calls."""
        whole = self._total(pieces)
        self._sizes[cell] = min(self._sizes[cell], _MOSTLY_NOT * whole)
        for each in pieces:
            self._sizes[each] *= (whole - self._sizes[cell]) / whole

    def _share_out(self, pieces: list[SampledPiece], cells: list[Cell], has_lines: bool) -> None:
        """The more samples a line has, or should have, the more they count against the window's proportions."""
        sampled_ns, window_ns = self._total(pieces), self._total(cells)
        samples = sum(each.samples for each in pieces) if has_lines else 0
        by_line: Counter[Line] = Counter()
        for each in pieces:
            by_line[each.place] += round(self._sizes[each])
        shares = {}
        for cell in cells:
            expected, seen = self._sizes[cell] / window_ns, by_line[cell.place] / max(sampled_ns, 1)
            count = samples * max(expected, seen)
            shares[cell] = (count * seen + _SAMPLES_WORTH_A_WINDOW * expected) / (count + _SAMPLES_WORTH_A_WINDOW)
        whole = sum(shares.values())
        self._sizes.update((cell, sampled_ns * share / whole) for cell, share in shares.items())


def _with_own_loaders(sampled: list[SampledPiece]) -> list[SampledPiece]:
    """Count the batches that the program makes without a DataLoader as input too."""
    training = {frame.function for each in sampled if each.phase in ("backward", "optimizer") for frame in each.frames}
    return [
        replace(each, activity=Activity.INPUT)
        if each.activity in _MAY_LOAD_DATA and is_in_own_loader(each.frames, training)
        else each
        for each in sampled
    ]


def _long_gaps(recorded: RecordedSteps) -> Counter[str]:
    """Add up, by phase, the long spans in which the recorded steps run no operator and no runtime call."""
    events = recorded.events
    rows = np.flatnonzero(events["is_operator"] | events["is_runtime"] | recorded.is_compiling)
    rows = rows[np.argsort(events["start"][rows], kind="stable")]
    busy = Intervals(events["start"][rows], events["end"][rows])
    gaps = Intervals(reached_before(busy), busy.start) if busy else busy
    phases = Intervals(recorded.phases["start"], recorded.phases["end"])
    is_in_a_step = containing(recorded.steps, phases.start) >= 0
    lengths: Counter[str] = Counter()
    for gap in np.flatnonzero(gaps.end - gaps.start > _LONG_GAP_NS).tolist():
        overlap = (np.minimum(phases.end, gaps.end[gap]) - np.maximum(phases.start, gaps.start[gap])).clip(min=0)
        for phase in _PHASES_WITH_LINES:
            length = int(overlap[is_in_a_step & (recorded.phases["phase"] == PHASES.index(phase))].sum())
            if length > _LONG_GAP_NS:
                lengths[phase] += length
    return lengths
