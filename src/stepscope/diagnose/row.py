"""A priced suspect as the row that users get: its lines, its range and its remarks."""

import re
from collections.abc import Iterator

from stepscope.analyses.lines import FUNCTION_OF_A_LINE, NO_LINE, Line
from stepscope.diagnose.ledger import Ledger
from stepscope.diagnose.pieces import Operation, Piece
from stepscope.diagnose.pricing import Price
from stepscope.diagnose.suspect import Suspect, heaviest
from stepscope.diagnose.wording import at, ms
from stepscope.store.database import Row

_NOTICEABLE = 0.1
_A_LARGE_PART = 0.25
_MOST_LINES = 5
FINDING_KEYS = (
    *("kind", "title", "fix", "evidence", "file", "line", "function"),
    *("saving_ns", "saving_low_ns", "saving_high_ns", "one_off_ns", "share", "lines"),
)


def finding_row(ledger: Ledger, suspect: Suspect, price: Price) -> Row:
    def size(piece: Piece) -> float:
        if not (ledger.on_gpu and suspect.of != "host" and isinstance(piece, Operation)):
            return piece.ns
        return max(piece.work_ns / ledger.recorded_steps, piece.ns * (suspect.of == "both"))

    lines = heaviest((piece.place, size(piece) * share) for piece, share in suspect.cuts.items())
    place = suspect.place or (lines[0][0] if lines else NO_LINE)
    steps = ledger.times.steps
    share = (price.saving_ns * steps + price.one_off_ns) / (ledger.times.step_ns * steps + suspect.warmup_ns)
    return {
        "kind": suspect.kind,
        "title": suspect.title,
        "fix": suspect.fix,
        "evidence": [
            *(suspect.evidence if ledger.scope.kind else map(_without_steps, suspect.evidence)),
            *_remarks(ledger, place, lines),
        ],
        **_site(ledger, place),
        "saving_ns": int(price.saving_ns),
        "saving_low_ns": int(price.low_ns),
        "saving_high_ns": int(price.high_ns),
        "one_off_ns": int(price.one_off_ns),
        "share": min(share, 1),
        "lines": [_site(ledger, line) | {"time_ns": ns} for line, ns in lines[:_MOST_LINES]],
    }


def _without_steps(sentence: str) -> str:
    """Rules speak of a step, and a capture that has none stands as one."""
    return re.sub(r"^A step ", "The capture ", sentence).replace(" a step", "")


def _remarks(ledger: Ledger, place: Line, lines: list[tuple[Line, int]]) -> Iterator[str]:
    """What a reader needs in order to square the finding with the tables below it."""
    total = sum(ns for _, ns in lines)
    if others := [at(line) for line, ns in lines if line not in (place, NO_LINE) and ns > _A_LARGE_PART * total]:
        yield f"Much of it is at {' and '.join(others)}."
    own_ns = sum(ns for (kind, _), ns in ledger.times.phases.items() if kind == ledger.scope.kind)
    others_ns = sum(ledger.times.phases.values()) - own_ns
    if ledger.scope.kind and others_ns > _A_LARGE_PART * own_ns:
        yield f"A step here is {ms(ledger.times.step_ns)}, with the steps of other kinds averaged in."
    elif (
        ledger.ranks and ledger.scope.kind and abs(ledger.times.step_ns / _mean_of_all_ranks(ledger) - 1) > _NOTICEABLE
    ):
        yield f"A step of rank {ledger.process['rank']} is {ms(ledger.times.step_ns)}."


def _mean_of_all_ranks(ledger: Ledger) -> float:
    return float(ledger.database.value(f"SELECT avg(duration_ns) FROM steps WHERE {ledger.scope.steady}") or 1)


def _site(ledger: Ledger, place: Line) -> Row:
    function = place != NO_LINE and ledger.database.value(
        f"""
        SELECT {FUNCTION_OF_A_LINE} FROM (
            SELECT process, file, line, function FROM stacks UNION ALL SELECT process, file, line, function FROM events
        ) WHERE process = ? AND file = ? AND line = ?
        """,
        [ledger.id, *place],
    )
    return {"file": place[0], "line": place[1], "function": function or None}
