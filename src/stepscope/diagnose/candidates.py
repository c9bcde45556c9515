"""What a rule is and what it returns, with the ways of grouping pieces that rules share."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, NamedTuple, TypeVar

from stepscope.analyses.common.stacks import NO_LINE, Line, StackFrame
from stepscope.diagnose.assumptions import Spread
from stepscope.diagnose.budget.pieces import Operation, Piece, SampledPiece, Side, total
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.remedies import Remedy

Some = TypeVar("Some", bound=Piece)
Item = TypeVar("Item")
# The views of the report that can bear a finding out.
View = Literal["stacks", "operators", "steps", "roofline", "ranks", "collectives", "compile"]

_NEIGHBOURING_LINES = 4
_NEARLY_ALL = 0.8
_MODULE_NAME = "rtrim(model || '.' || path, '.')"
_FRAMEWORKS = {"transformers/trainer.py": "Trainer", "/trainer/trainer.py": "Lightning"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate:
    """A possible finding: a cause, and how much of which pieces its fix would remove. It holds no saving."""

    title: str
    remedy: Remedy
    evidence: Sequence[str]
    spread: Spread
    cuts: Mapping[Piece, float] = field(default_factory=dict)  # The share of each piece that the fix removes.
    side: Side = "host"  # On a GPU, the time that those are shares of.
    waits: Sequence[int] = ()  # The waits that the fix removes, by their places in `graph.dependencies.waits`.
    place: Line | None = None  # The line to name, if not the one with the most to save.
    to_change: Sequence[Line] = ()  # The lines to edit, if the recording shows them. Otherwise the source is searched.
    clue: str = ""  # A name or number by which that search can tell the right line.
    extra_ns: float = 0  # The time in each step of a cause that lies in no piece. It is added to the replay's saving.
    extra_share: float = 1  # The share of `extra_ns` that the fix removes.
    warmup_ns: float = 0  # What it costs in all in warm-up, which the quoted step time leaves out.
    is_one_off: bool = False  # Its pieces do not come again, so they are no cost per step.
    is_exclusive: bool = True  # Otherwise it only scales its pieces, and later rules may take a share of what is left.
    is_host_bound_verdict: bool = False  # The profiler's own cost could be all that makes it true.

    @property
    def recurring_cuts(self) -> Mapping[Piece, float]:
        return {} if self.is_one_off else self.cuts

    @property
    def samples(self) -> float:
        """The number of stack samples that its size rests on, or 0 if it was timed, as the whole of input is."""
        sampled = [piece for piece in self.cuts if piece.phase != "input"]
        # One sample at the edge of input must not make all of that phase uncertain.
        is_mostly_timed = is_most_of(total(self.cuts) - total(sampled), total(self.cuts))
        if is_mostly_timed or self.extra_ns or self.warmup_ns or not all(piece.samples for piece in sampled):
            return 0
        return sum(piece.samples for piece in sampled)


Finder = Callable[[StepBudget], Iterable[Candidate]]


class Rule(NamedTuple):
    """A pure function from what is left of the budget to candidates, with all that others need to know about it."""

    find: Finder
    kind: str
    finds: str
    leaves: str
    seen_in: tuple[View, ...]
    quotes: tuple[str, ...]

    @property
    def is_about_all_ranks(self) -> bool:
        return "ranks" in self.seen_in or "collectives" in self.seen_in


def rule(
    kind: str, *, finds: str, leaves: str, seen_in: tuple[View, ...] = ("operators",), quotes: tuple[str, ...] = ()
) -> Callable[[Finder], Rule]:
    """Declare a rule.

    `finds` and `leaves` are its row in the reference: what it looks for, and what it assumes that the fix leaves.
    `seen_in` chooses the links on its card in the report. `quotes` are the openings of those sentences of its evidence
    that can quote the program, which a shared report leaves out.
    """
    return lambda find: Rule(find, kind, finds, leaves, seen_in, quotes)


def cut(pieces: Iterable[Some], share: float | Callable[[Some], float]) -> dict[Piece, float]:
    """Make a candidate's `cuts`, from one share or from a function that gives each piece's."""
    return {each: min(max(share(each) if callable(share) else share, 0), 1) for each in pieces}


def is_most_of(part: float, whole: float) -> bool:
    return part > whole / 2


def heaviest(amounts: Iterable[tuple[Line, float]]) -> list[tuple[Line, int]]:
    """Add up the amounts by line, and return the known lines with the largest total first."""
    totals: dict[Line, float] = defaultdict(float)
    for place, amount in amounts:
        totals[place] += amount
    ranked = sorted(totals.items(), key=lambda item: -item[1])
    return [(place, round(amount)) for place, amount in ranked if place != NO_LINE and amount]


def heaviest_line(amounts: Iterable[tuple[Line, float]]) -> Line | None:
    return next((place for place, _ in heaviest(amounts)), None)


def with_backward(forward: Iterable[Operation], operations: Iterable[Operation]) -> list[Operation]:
    """Pick from `operations` those of `forward` and the backward work that they cause."""
    chosen = set(forward)
    return [each for each in operations if each in chosen or each.forward in chosen]


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for each in items:
        groups[key(each)].append(each)
    return list(groups.values())


def by_line(pieces: Iterable[Some]) -> list[list[Some]]:
    return grouped(pieces, lambda each: each.place)


def by_cause(pieces: list[SampledPiece], everything: Iterable[SampledPiece]) -> list[list[SampledPiece]]:
    """Group the pieces that one fix would touch.

    A loop spans neighbouring lines and the helpers that they call, up to a caller that does other work too.
    """
    ours, whole = _time_under_lines(pieces), _time_under_lines(everything)
    by_entry = defaultdict(list)
    for each in pieces:
        users = [frame for frame in each.frames if frame.is_users] or [StackFrame("", is_users=True)]
        entry = next((frame for frame in users if ours[frame.place] >= _NEARLY_ALL * whole[frame.place]), users[-1])
        by_entry[(entry.file or "", entry.function.partition(".<locals>.<")[0]), entry.line or 0].append(each)
    groups: list[list[SampledPiece]] = []
    last_function, last_line = None, 0
    for function, line in sorted(by_entry):
        if function != last_function or line - last_line > _NEIGHBOURING_LINES:
            groups.append([])
        groups[-1] += by_entry[function, line]
        last_function, last_line = function, line
    return groups


def enclosing_module(budget: StepBudget, modules: set[int]) -> str | None:
    """Name the innermost module that holds all of these."""
    rows = budget.rows(f"SELECT module, {_MODULE_NAME} AS name FROM modules WHERE process = $1")
    paths = [row["name"].split(".") for row in rows if row["module"] in modules]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return ".".join(parts[0] for parts in shared) or None


def line_that_calls(budget: StepBudget, module: str | None) -> Line | None:
    """Find the line that calls a module, or its largest part if it is only a container."""
    rows = budget.database.rows(
        f"""
        SELECT file, line FROM module_calls JOIN modules USING (process, module)
        WHERE process = ? AND file IS NOT NULL AND starts_with({_MODULE_NAME} || '.', ? || '.')
        GROUP BY module, file, line ORDER BY sum(duration_ns) DESC LIMIT 1
        """,
        [budget.process["process"], module or ""],
    )
    return (rows[0]["file"], rows[0]["line"]) if rows else None


def framework_of(pieces: Iterable[SampledPiece]) -> str | None:
    """Name the framework that runs the loop, since a fix is then one of its settings."""
    files = {frame.file or "" for each in pieces for frame in each.frames if not frame.is_users}
    return next((name for path, name in _FRAMEWORKS.items() if any(file.endswith(path) for file in files)), None)


def _time_under_lines(pieces: Iterable[SampledPiece]) -> dict[Line, float]:
    totals: dict[Line, float] = defaultdict(float)
    for each in pieces:
        for place in {frame.place for frame in each.frames if frame.is_users}:
            totals[place] += each.sampled_ns
    return totals
