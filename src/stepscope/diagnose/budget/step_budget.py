"""Cuts one process's mean step into pieces.

Sizes come from steps that were only watched, so the profiler's cost is in none. A window says only what a line's time
consists of: which operators, in what proportion.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from stepscope.analyses.common.scope import Scope
from stepscope.analyses.common.stacks import NO_LINE, Line, StackTable
from stepscope.diagnose.activities import may_be_torch
from stepscope.diagnose.budget.operations import calls_of_operators, load_operations
from stepscope.diagnose.budget.pieces import Activity, Operation, Piece, SampledPiece
from stepscope.diagnose.budget.samples import StepTimes, sampled_pieces, step_times
from stepscope.diagnose.replay.recorded_steps import load_recorded_steps
from stepscope.diagnose.wording import ms, seconds
from stepscope.peaks.peak import Peak, Peaks
from stepscope.store.database import Database, Row
from stepscope.store.intervals import Intervals, containing, reached_before
from stepscope.store.schema import PHASES

CALL_NS = 2_500  # of Python and binding code around each operator, which no event covers

_EVENTS_OF_A_TRACE = 30_000
_EVENTS_OF_A_RUN = 250_000  # all of a default window, since a fault may be in only one of its steps
_MOSTLY_NOT = 0.25
_SAMPLES_WORTH_A_WINDOW = 6
_STEPS_TO_COME_AGAIN = 10
_NEARLY_ALL = 0.9
_LONG_GAP_NS = 1_000_000
_LOADS_DATA = re.compile(
    r"__getitems?__|__next__|__iter__|collate|(get|next|load|read|fetch|make|sample)_?batch|batches$|loader|dataset"
    r"|(data|batch)_?(gen|iter)|stream$",
    re.IGNORECASE,
)
_MAY_LOAD_DATA = (Activity.PYTHON, Activity.NUMPY, Activity.IO, Activity.SLEEP)


class StepBudget:
    def __init__(self, database: Database, scope: Scope, process: Row, peaks: Peaks, ranks: Row | None = None) -> None:
        self.ranks = ranks
        self.late_on_host: dict[str, float] = {}  # by phase: what the straggler's finding has priced
        self.database, self.scope, self.process, self.id = database, scope, process, process["process"]
        events = _EVENTS_OF_A_RUN if process["watched"] else _EVENTS_OF_A_TRACE
        self.stretch = stretch = load_recorded_steps(database, scope, process, events, ())
        self.stacks = StackTable(database, self.id)
        self.peak: Peak | None = next((peak for (owner, _), peak in peaks.of.items() if owner == self.id), None)
        self.on_gpu = stretch.has_device or (process["watched"] and process["device_name"] not in (None, "CPU"))
        self.recorded_steps = float(stretch.steps.share.sum())
        self.call = calls_of_operators(stretch)
        self._operations = load_operations(database, stretch, peaks, self.call)
        if scope.kind:
            self.times = step_times(database, self.id, scope.kind)
        else:
            self.times = StepTimes(1, process["end_ns"] - process["start_ns"], {}, {})
        self.all_sampled = sampled_pieces(database, process, self.times, self.stacks)
        self._tell_python_from_torch()
        if not (process["watched"] or any(each.frames for each in self.all_sampled)) and scope.kind:
            self.all_sampled += self._long_gaps()
        self._find_own_loaders()
        self._size_operations()

    def rows(self, query: str) -> list[Row]:
        """`$1` is the process."""
        return self.database.rows(query, [self.id])

    def sampled(self, *activities: Activity) -> list[SampledPiece]:
        """Those that no finding has claimed."""
        return [each for each in self.all_sampled if each.activity in activities and not each.is_claimed and each.ns]

    def operations(self, *, claimed_too: bool = False) -> list[Operation]:
        """In the order in which they ran, and without those that load data."""
        return [
            each
            for each in self._operations
            if each.phase != "input" and (claimed_too or not (each.is_claimed and each.is_work_claimed))
        ]

    def loading_operations(self) -> list[Operation]:
        return [each for each in self._operations if each.phase == "input"]

    def set_aside(self, phase: str, place: Line, ns: float, *, is_waiting: bool = False) -> None:
        """Takes time that is explained across ranks out of the pieces that hold it, so that no rule prices it again."""
        sampled = [each for each in self.all_sampled if each.kind == self.scope.kind or not self.scope.kind]
        pieces: list[Piece] = [*sampled, *self.operations()]
        if is_waiting and self.process["watched"]:
            pieces = [*(each for each in sampled if each.activity is Activity.TORCH), *self.operations()]
        elif is_waiting:  # a trace's operators have their own lengths
            pieces = [each for each in sampled if each.activity is Activity.PYTHON and not each.frames]
        in_phase = [each for each in pieces if each.phase == phase]
        for chosen in ([each for each in in_phase if each.place == place != NO_LINE], in_phase):
            if (held := sum(each.ns for each in chosen)) > 0:
                for each in chosen:
                    each.ns *= max(1 - ns / held, 0)
                ns = max(ns - held, 0)

    def per_step(self, amounts: Iterable[float]) -> float:
        return sum(amounts) / self.recorded_steps

    def came_once(self, pieces: Sequence[SampledPiece]) -> bool:
        """Whether nearly all of their time lies in one step, of so many that a regular cost would have come again."""
        by_step: Counter[frozenset[int]] = Counter()
        for each in pieces:
            by_step[each.steps] += round(each.ns)
        in_one = max((ns for steps, ns in by_step.items() if len(steps) == 1), default=0)
        return self.times.steps >= _STEPS_TO_COME_AGAIN and in_one > _NEARLY_ALL * by_step.total()

    def cost(self, pieces: Sequence[SampledPiece]) -> str:
        if self.came_once(pieces):
            (step,) = max(pieces, key=lambda each: each.ns * (len(each.steps) == 1)).steps
            return f"{seconds(sum(each.seen_ns for each in pieces))} in step {step} alone"
        return f"{ms(sum(each.ns for each in pieces))} a step on average"

    def work_per_step(self, operations: Iterable[Operation]) -> float:
        return sum(each.work_ns / self.recorded_steps if self.on_gpu else each.ns for each in operations)

    def _tell_python_from_torch(self) -> None:
        """A line is plain Python if a window saw it run, with operators in little of its time."""
        usual: Counter[tuple[str, Line]] = Counter()
        recorded: Counter[tuple[str, Line]] = Counter()
        lengths = (self.stretch.events["end"] - self.stretch.events["start"]).tolist()
        for called in self._operations:
            usual[called.phase, called.place] += round((called.host_ns + CALL_NS) / self.recorded_steps)
            recorded[called.phase, called.place] += round((lengths[called.row] + CALL_NS) / self.recorded_steps)
        traced = {
            (row["phase"], (row["file"], row["line"])): row["ns"] / self.recorded_steps
            for row in self.rows(
                f"""
                SELECT phase, file, line, sum(time_ns) AS ns FROM traced_lines
                WHERE process = $1 AND list_contains({self.stretch.steps.number.tolist()}, step) GROUP BY ALL
                """
            )
        }
        # A window slows the host, so a line may hardly wait there and yet wait for long in ordinary steps.
        syncs = "SELECT DISTINCT phase, file, line FROM events WHERE process = $1 AND name LIKE '%Synchronize'"
        waits = {(row["phase"], (row["file"], row["line"])) for row in self.rows(f"{syncs} AND kind = 'runtime'")}
        undecided = defaultdict(list)
        for piece in self.all_sampled:
            is_seen = (piece.phase, piece.place) in traced or not self.process["watched"]
            piece.comes_in_bursts |= not is_seen and piece.phase != "input"
            if piece.activity is Activity.TORCH and piece.frames:
                undecided[piece.kind, piece.phase, piece.place].append(piece)
        for (kind, phase, place), pieces in undecided.items():
            sampled = sum(each.ns for each in pieces)
            in_window = traced.get((phase, place)) if self.process["watched"] else sampled
            is_known = in_window and self._operations and kind == self.scope.kind and place != NO_LINE
            # The window's time for a line holds every interruption, so it is compared with operators that do too.
            is_plain = is_known and recorded[phase, place] < _MOSTLY_NOT * (in_window or 0)
            is_plain = is_plain and usual[phase, place] < _MOSTLY_NOT * sampled
            is_plain = is_plain and (phase, place) not in waits
            for each in pieces:
                # Compiled code, collectives and autograd work without operators, but under torch's frames.
                is_under_torch = any("torch" in (frame.file or "") for frame in each.frames[-1:] if not frame.is_users)
                is_in_backward = phase == "backward" and may_be_torch(each.frames, each.callee)
                if is_plain if is_known else not may_be_torch(each.frames, each.callee):
                    each.activity = Activity.TORCH if is_under_torch or is_in_backward else Activity.PYTHON

    def _long_gaps(self) -> list[SampledPiece]:
        """A trace without stacks shows Python only as time in which nothing is recorded."""
        stretch, events = self.stretch, self.stretch.events
        rows = np.flatnonzero(events["is_operator"] | events["is_runtime"])
        rows = rows[np.argsort(events["start"][rows], kind="stable")]
        busy = Intervals(events["start"][rows], events["end"][rows])
        gaps = Intervals(reached_before(busy), busy.start) if busy else busy
        phases = Intervals(stretch.phases["start"], stretch.phases["end"])
        lengths: Counter[str] = Counter()
        for gap in np.flatnonzero(gaps.end - gaps.start > _LONG_GAP_NS).tolist():
            within = (np.minimum(phases.end, gaps.end[gap]) - np.maximum(phases.start, gaps.start[gap])).clip(min=0)
            within *= containing(stretch.steps, phases.start) >= 0
            for phase in ("forward", "other"):
                if (length := int(within[stretch.phases["phase"] == PHASES.index(phase)].sum())) > _LONG_GAP_NS:
                    lengths[phase] += length
        pieces = []
        for whole in self.all_sampled:
            if whole.kind == self.scope.kind and (ns := min(lengths[whole.phase] / self.recorded_steps, whole.ns)):
                whole.ns -= ns
                pieces.append(
                    SampledPiece(phase=whole.phase, place=NO_LINE, ns=ns, activity=Activity.PYTHON, kind=whole.kind)
                )
        return pieces

    def _find_own_loaders(self) -> None:
        """Batches that the program makes without a DataLoader are input too, by their functions' names."""
        trains = {
            frame.function
            for each in self.all_sampled
            if each.phase in ("backward", "optimizer")
            for frame in each.frames
        }
        for each in self.sampled(*_MAY_LOAD_DATA):
            functions = {frame.function for frame in each.frames if frame.is_users} - trains
            is_outside_models = not any("torch/nn/modules" in (frame.file or "") for frame in each.frames)
            if is_outside_models and any(_LOADS_DATA.search(name) for name in functions):
                each.activity = Activity.INPUT

    def _size_operations(self) -> None:
        """Operators take the place of the torch time that was sampled on their lines."""
        cells: dict[tuple[str, Line], list[Operation]] = defaultdict(list)
        for each in self.operations():
            each.ns = (each.host_ns + CALL_NS) / self.recorded_steps
            cells[each.phase, each.place].append(each)
        in_python = defaultdict(list)
        for piece in self.sampled(Activity.PYTHON):
            if piece.kind == self.scope.kind:
                in_python[piece.phase, piece.place].append(piece)
        for phase in {phase for phase, _ in cells}:
            own = {place: each for (its_phase, place), each in cells.items() if its_phase == phase}
            is_by_line = phase in ("forward", "other") and self.process["watched"]
            pieces = [
                each
                for each in self.sampled(Activity.TORCH)
                if (each.kind, each.phase) == (self.scope.kind, phase)
                and (not is_by_line or each.place in own or not each.frames)
            ]
            for place in [place for place in own if is_by_line and (phase, place) in in_python]:
                if not any(each.place == place for each in pieces):
                    _take_from(in_python[phase, place], own.pop(place))
            if self.process["watched"]:
                _share_out(pieces, own, is_by_line)
            for piece in pieces:
                piece.ns = 0


def _share_out(pieces: list[SampledPiece], by_line: dict[Line, list[Operation]], is_by_line: bool) -> None:
    """The more samples a line has, or should have, the more they count against the window's proportions."""
    total, samples = sum(each.ns for each in pieces), sum(each.samples for each in pieces)
    recorded = {place: sum(each.ns for each in operations) for place, operations in by_line.items()}
    in_window = sum(recorded.values())
    sampled: Counter[Line] = Counter()
    for each in pieces:
        sampled[each.place] += round(each.ns)
    shares = {}
    for place, ns in recorded.items():
        expected, seen = ns / in_window, sampled[place] / max(total, 1)
        count = samples * max(expected, seen) * is_by_line
        shares[place] = (count * seen + _SAMPLES_WORTH_A_WINDOW * expected) / (count + _SAMPLES_WORTH_A_WINDOW)
    whole = sum(shares.values())
    for place, operations in by_line.items():
        _scale(operations, total * shares[place] / whole)


def _take_from(python: list[SampledPiece], operations: list[Operation]) -> None:
    """A line of plain Python still spends a little of its time in the operators that it calls."""
    whole = sum(each.ns for each in python)
    ns = min(sum(each.ns for each in operations), _MOSTLY_NOT * whole)
    _scale(operations, ns)
    _scale(python, whole - ns)


def _scale(pieces: Sequence[Piece], ns: float) -> None:
    factor = ns / sum(each.ns for each in pieces)
    for each in pieces:
        each.ns *= factor
