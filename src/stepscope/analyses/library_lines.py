"""Follows the time of a line of the user's code on into the library that it called.

A line's time is only divided further, so the parts add up to what that line has. What is spent in torch goes to the
library's line that called torch, and what cannot be followed stays with the user's line.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from stepscope.analyses.common.provenance import has_stacks
from stepscope.analyses.common.stacks import SAMPLES_WITH_LINES, Line, StackFrame, StackTable, library_line
from stepscope.store.database import Database

ByPhase = dict[str, Counter[Line]]
Parts = dict[tuple[str, Line], Counter[Line]]  # For a phase and a user's line, these are the weights of inner lines.

_START_BACKWARD = ("backward", "grad", "_engine_run_backward")


def divided(amounts: ByPhase, parts: Parts) -> ByPhase:
    """Share each line's amount among its parts. What rounding leaves over goes to the largest."""
    result: ByPhase = defaultdict(Counter)
    for phase, of_lines in amounts.items():
        for line, amount in of_lines.items():
            weights = +parts.get((phase, line), Counter()) or Counter({line: 1})
            total = weights.total()
            shares = Counter({inner: amount * weight // total for inner, weight in weights.items()})
            shares[weights.most_common(1)[0][0]] += amount - shares.total()
            result[phase].update(shares)
    return result


def calls_libraries(database: Database, where: str) -> bool:
    """Whether any sample that meets a condition in SQL is in a library's line, which is quicker than timing them."""
    found = LibraryLines(database)
    found.of_samples(f"worker IS NULL AND {where}")
    return bool(found.libraries)


class LibraryLines:
    """Finds the libraries' lines below the user's. Operators have stacks only where torch's profiler recorded them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._tables: dict[int, StackTable] = {}
        self._classes: dict[Line, set[str]] = defaultdict(set)
        self.knows_operators = has_stacks(database)
        self.libraries: dict[Line, str] = {}  # It grows by each line that is found.

    def of_samples(self, where: str) -> Parts:
        parts: Parts = defaultdict(Counter)
        for row in self._database.rows(
            f"""
            SELECT process, phase, file, line, stack, sum(weight_ns)::BIGINT AS amount
            FROM {SAMPLES_WITH_LINES} WHERE {where} GROUP BY ALL ORDER BY ALL
            """
        ):
            own = row["file"], row["line"]
            parts[row["phase"], own][self._line(self._frames(row["process"], row["stack"])) or own] += row["amount"]
        return parts

    def of_operators(self, events: str) -> Parts:
        return self._of_events(f"SELECT *, self_ns AS amount FROM {events} WHERE kind != 'annotation'")

    def of_device_work(self, device_events: str) -> Parts:
        # A gradient all-reduce has no module, since the node that happens to launch it did not cause it.
        is_all_reduce = "work.role = 'communication' AND work.module IS NULL"
        return self._of_events(
            f"""
            SELECT work.process, work.phase, work.file, work.line, work.duration_ns AS amount,
                   caller.stack, caller.module, if({is_all_reduce}, NULL, caller.forward) AS forward
            FROM {device_events} work LEFT JOIN events caller
            ON caller.process = work.process AND caller.id = coalesce(work.launch, work.operator)
            """
        )

    def function_at(self, line: Line, function: str | None) -> str | None:
        """A trace calls every module's method just `forward`. Its class is added where its operators tell it."""
        classes = self._classes.get(line, ())
        return f"{next(iter(classes))}.{function}" if len(classes) == 1 else function

    def _of_events(self, query: str) -> Parts:
        parts: Parts = defaultdict(Counter)
        if not self.knows_operators:
            return parts
        for row in self._database.rows(
            f"""
            SELECT own.process, own.phase, own.file, own.line, own.stack, cause.stack AS forward_stack, modules.type,
                   sum(amount)::BIGINT AS amount
            FROM ({query}) own
            LEFT JOIN events cause ON cause.process = own.process AND cause.id = own.forward
            LEFT JOIN modules ON modules.process = own.process AND modules.module = own.module
            GROUP BY ALL ORDER BY ALL
            """
        ):
            own, frames = (row["file"], row["line"]), self._frames(row["process"], row["stack"])
            if row["phase"] == "backward":
                frames = _called_by_autograd(frames) or self._frames(row["process"], row["forward_stack"])
            elif row["type"] and (method := _modules_forward(frames)) and not method.is_users:
                self._classes[method.place].add(row["type"])
            parts[row["phase"], own][self._line(frames) or own] += row["amount"]
        return parts

    def _frames(self, process: int, stack: int | None) -> Sequence[StackFrame]:
        if process not in self._tables:
            self._tables[process] = StackTable(self._database, process)
        return self._tables[process][stack]

    def _line(self, frames: Sequence[StackFrame]) -> Line | None:
        if not (frame := library_line(frames)):
            return None
        self.libraries[frame.place] = frame.library
        return frame.place


def _called_by_autograd(frames: Sequence[StackFrame]) -> Sequence[StackFrame]:
    """The frames of a hook, a custom backward or a recomputation. There are none where only torch is at work."""
    starts = (
        at + 1
        for at, frame in enumerate(frames)
        if frame.function in _START_BACKWARD and "torch/autograd/" in (frame.file or "")
    )
    inner = frames[max(starts, default=0) :]
    return inner if library_line(inner) or any(frame.is_users for frame in inner) else ()


def _modules_forward(frames: Sequence[StackFrame]) -> StackFrame | None:
    """The `forward` of the innermost module that is being called."""
    method = None
    for frame in reversed(frames):
        if frame.function == "_call_impl":
            return method
        if frame.function == "forward":
            method = frame
    return None
