"""What a rule returns: a cause, and how much of which pieces its fix would remove."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from stepscope.analyses.lines import NO_LINE, Line
from stepscope.diagnose.pieces import Operation, Piece

Some = TypeVar("Some", bound=Piece)


@dataclass(eq=False)
class Suspect:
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


def sample_count(suspect: Suspect) -> float:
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
