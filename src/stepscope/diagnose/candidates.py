"""What a rule returns: a cause, and how much of which pieces its fix would remove."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from stepscope.analyses.common.stacks import NO_LINE, Line, StackFrame
from stepscope.diagnose.budget.pieces import Operation, Piece, SampledPiece

Some = TypeVar("Some", bound=Piece)


@dataclass(eq=False)
class Candidate:
    """`cuts` are shares of the pieces' time. On a GPU they are of the host's time or of the kernels', by `of`."""

    kind: str
    title: str
    fix: str
    evidence: list[str]
    cuts: Mapping[Piece, float]
    spread: tuple[float, float]  # how much less and more than that a real fix may save
    of: Literal["host", "work", "both"] = "host"
    place: Line | None = None  # if not the line with the most to save
    extra_ns: float = 0  # a step, of a cause that is in no piece
    extra_share: float = 1  # of that, what the fix removes
    warmup_ns: float = 0  # in all, in steps that the quoted step time leaves out
    is_one_off: bool = False  # its pieces do not come again, so they are no cost per step
    waits: list[int] = field(default_factory=list)  # the replay's waits that the fix removes
    is_host_bound_verdict: bool = False


def cut(pieces: Iterable[Some], share: float | Callable[[Some], float]) -> dict[Piece, float]:
    return {each: min(max(share(each) if callable(share) else share, 0), 1) for each in pieces}


def total(pieces: Iterable[Piece]) -> float:
    return sum(each.ns for each in pieces)


def sample_count(suspect: Candidate) -> float:
    """That its size rests on. A whole phase is timed exactly."""
    sampled = [piece for piece in suspect.cuts if piece.phase != "input"]
    # One sample at the edge of that phase must not make all of it uncertain.
    is_mostly_timed = 2 * total(sampled) < total(suspect.cuts)
    counts = [piece.samples for piece in sampled]
    return sum(counts) if all(counts) and not (suspect.extra_ns or suspect.warmup_ns or is_mostly_timed) else 0


def heaviest(amounts: Iterable[tuple[Line, float]]) -> list[tuple[Line, int]]:
    """Known lines, the largest total first."""
    totals: Counter[Line] = Counter()
    for place, amount in amounts:
        totals[place] += amount  # type: ignore[assignment]
    return [(place, round(amount)) for place, amount in totals.most_common() if place != NO_LINE and amount]


def with_backward(forward: Iterable[Operation], operations: Iterable[Operation]) -> list[Operation]:
    chosen = set(forward)
    return [each for each in operations if each in chosen or each.forward in chosen]


# MERGED Gathers pieces into the places that one fix would touch.

_NEIGHBOURING_LINES = 4
_MOSTLY = 0.8


def by_line(pieces: Iterable[Some]) -> dict[Line, list[Some]]:
    groups = defaultdict(list)
    for each in pieces:
        groups[each.place].append(each)
    return groups


def by_cause(pieces: list[SampledPiece], everything: Iterable[SampledPiece]) -> list[list[SampledPiece]]:
    """A loop spans neighbouring lines and the helpers that they call, up to a caller that does other work too."""
    ours: dict[Line, float] = defaultdict(float)
    whole: dict[Line, float] = defaultdict(float)
    for totals, summed in ((ours, pieces), (whole, everything)):
        for each in summed:
            for place in {frame.place for frame in each.frames if frame.is_users}:
                totals[place] += each.sampled_ns

    by_entry = defaultdict(list)
    for each in pieces:
        users = [frame for frame in each.frames if frame.is_users] or [StackFrame("", is_users=True)]
        entry = next((frame for frame in users if ours[frame.place] >= _MOSTLY * whole[frame.place]), users[-1])
        by_entry[(entry.file or "", entry.function.partition(".<locals>.<")[0]), entry.line or 0].append(each)
    groups: list[list[SampledPiece]] = []
    last_function, last_line = None, 0
    for function, line in sorted(by_entry):
        if function != last_function or line - last_line > _NEIGHBOURING_LINES:
            groups.append([])
        groups[-1] += by_entry[function, line]
        last_function, last_line = function, line
    return groups
