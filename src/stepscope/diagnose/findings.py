"""Runs the rules, prices what they suspect, and keeps what is worth fixing."""

import re
from collections.abc import Iterator
from typing import Annotated, TypedDict

from stepscope.analyses.common.scope import ORDINARY, Scope, main_scope
from stepscope.analyses.common.stacks import FUNCTION_OF_LINE, NO_LINE, SAMPLES_WITH_LINES, Line
from stepscope.analyses.table import Data
from stepscope.contract.results import Located, SourceFile, SourceFunction, SourceLine, Warnings
from stepscope.contract.warnings import HOST_BOUND_BY_PROFILING, WORK_OUTSIDE_WINDOW, warning
from stepscope.diagnose.budget.pieces import Activity, Operation, Piece, SampledPiece
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, heaviest, sample_count
from stepscope.diagnose.contention import busy_machine
from stepscope.diagnose.rules import RULES
from stepscope.diagnose.rules.recompile import QUOTING_SOURCE
from stepscope.diagnose.savings import Saving, SavingEstimator
from stepscope.diagnose.stalls import Stall, stalls
from stepscope.diagnose.wording import at, ms
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database, Row

_WORTH_FIXING = 0.05  # of the step
_FEWEST_SAMPLES = 4


class FindingLine(Located):
    """A line that has a part in a finding's saving."""

    time_ns: Annotated[int, "The line's part of the time that the fix removes from a step"]


class Finding(TypedDict):
    """A cause that is worth fixing, at the line of your own code with the most to save."""

    kind: Annotated[str, "The [rule](findings.md#rules) that found it"]
    title: Annotated[str, "The cause, in a few words"]
    fix: Annotated[str, "What to change"]
    evidence: Annotated[list[str], "Sentences that bear it out"]
    file: SourceFile
    line: SourceLine
    function: SourceFunction
    saving_ns: Annotated[int, "The estimated saving in a mean step, or 0 for a cost that came only once"]
    saving_low_ns: Annotated[int, "The low end of that estimate's range"]
    saving_high_ns: Annotated[int, "The high end of that estimate's range"]
    one_off_ns: Annotated[int, "What the fix saves once in the run, or 0"]
    share: Annotated[float, "Both savings as a share of all steps' time"]
    lines: Annotated[list[FindingLine], "Up to five lines that share the saving"]


class FindingsBasis(TypedDict):
    """The process and the step that the findings are about."""

    rank: Annotated[int, "The rank that was examined"]
    step_ns: Annotated[int, "Its mean step, with steps of other kinds averaged in"]
    has_operators: Annotated[bool, "Whether any operators were recorded to look into"]
    window_slowdown: Annotated[float | None, "How many times slower the recorded steps ran than the others"]


class Diagnosis(TypedDict):
    """The part of a summary that says what to fix."""

    findings: Annotated[list[Finding], "What is worth fixing, the largest saving first"]
    findings_basis: Annotated[FindingsBasis | None, "What the findings are about, or null if nothing can be examined"]
    stalls: Annotated[list[Stall], "Steps that were far slower than their neighbours, each with its cause"]
    warnings: Warnings


def without_quotes(finding: Finding) -> Finding:
    """Drop the evidence that can quote the program's source."""
    return {**finding, "evidence": [text for text in finding["evidence"] if not text.startswith(QUOTING_SOURCE)]}


def diagnose(database: Database, peaks: Peaks, ranks: Data | None = None) -> Diagnosis:
    """`ranks` is the comparison of the job's ranks, if it has several."""
    priced, stalled = _priced(database, peaks, ranks), stalls(database)
    return {
        "findings": priced["findings"],
        "findings_basis": priced["findings_basis"],
        "stalls": stalled["stalls"],
        "warnings": priced["warnings"] + stalled["warnings"],
    }


def _priced(database: Database, peaks: Peaks, ranks: Data | None) -> Data:
    scope = main_scope(database)
    process = _slowest_process(database, scope, ranks["straggler"] if ranks else None)
    if process is None:
        return {"findings": [], "findings_basis": None, "warnings": []}
    ledger = StepBudget(database, scope, process, peaks, ranks)
    pricing, least, warnings = SavingEstimator(ledger), _WORTH_FIXING * ledger.times.step_ns, []
    worth_it: list[Candidate] = []
    for rule in RULES if least else ():  # a step of no length has nothing to save
        for suspect in list(rule(ledger, pricing)):
            if _is_claimed(suspect, ledger) or 0 < sample_count(suspect) < _FEWEST_SAMPLES:
                continue
            if pricing.over_the_run(suspect, pricing.saving([suspect])) >= least:
                _claim(suspect, ledger)
                worth_it.append(suspect)
            elif suspect.is_host_bound_verdict and pricing.saving([suspect], as_recorded=True) >= 2 * least:
                message = "The recorded steps wait for the host, but without the profiler's cost they would not."
                warnings.append(warning(HOST_BOUND_BY_PROFILING, message))

    prices = pricing.prices(worth_it, least) if worth_it else {}
    ranked = sorted(prices, key=lambda each: -pricing.over_the_run(each, prices[each].saving_ns))
    rows = [finding_row(ledger, each, prices[each]) for each in ranked]
    warnings += unexamined(ledger) + busy_machine(ledger)
    basis = {
        "rank": process["rank"],
        "step_ns": round(ledger.times.step_ns),
        "has_operators": bool(ledger.operations(claimed_too=True)),
        "window_slowdown": _window_slowdown(ledger),
    }
    return {"findings": rows, "findings_basis": basis, "warnings": warnings}


def _slowest_process(database: Database, scope: Scope, straggler: int | None) -> Row | None:
    """Ranks wait for each other in backward, so the one that takes longest outside it sets the pace."""
    rows = database.rows(
        f"""
        SELECT processes.* FROM processes LEFT JOIN (
            SELECT process, avg(duration_ns - backward_ns) AS own_ns FROM steps WHERE {scope.steady} GROUP BY process
        ) USING (process)
        WHERE coalesce(tool, '') NOT IN ('mxnet', 'allocator', 'ring') AND end_ns > start_ns
        AND {"own_ns IS NOT NULL" if scope.kind else "NOT watched"}
        ORDER BY rank IS DISTINCT FROM ?, own_ns DESC, rank LIMIT 1
        """,
        [straggler],
    )
    return rows[0] if rows else None


def _sides(suspect: Candidate, ledger: StepBudget) -> list[str]:
    """On a GPU an operator's time on the host and its kernels' are two pieces."""
    sides = {"host": ["is_claimed"], "work": ["is_work_claimed"]}
    return sides[suspect.of] if ledger.on_gpu and suspect.of in sides else ["is_claimed", "is_work_claimed"]


def _is_claimed(suspect: Candidate, ledger: StepBudget) -> bool:
    """Drops what an earlier finding has, and says whether that leaves nothing."""
    sides = _sides(suspect, ledger)
    suspect.cuts = {
        piece: share
        for piece, share in suspect.cuts.items()
        if not any(getattr(piece, side, piece.is_claimed) for side in sides)
    }
    return not (suspect.cuts or suspect.extra_ns or suspect.warmup_ns or suspect.waits)


def _claim(suspect: Candidate, ledger: StepBudget) -> None:
    for piece in suspect.cuts:
        for side in _sides(suspect, ledger) if isinstance(piece, Operation) else ["is_claimed"]:
            setattr(piece, side, True)


def _window_slowdown(ledger: StepBudget) -> float | None:
    slowdown: float | None = ledger.database.value(
        """
        SELECT median(duration_ns) FILTER (list_contains(?, step) AND recorded > 0.99 AND NOT warmup)
               / nullif(median(duration_ns) FILTER (steady AND recorded = 0), 0)
        FROM steps WHERE process = ? AND kind = ?
        """,
        [ledger.stretch.steps.number.tolist(), ledger.id, ledger.scope.kind],
    )
    return slowdown


# MERGED A priced suspect as the row that users get: its lines, its range and its remarks.

_NOTICEABLE = 0.1
_A_LARGE_PART = 0.25
_MOST_LINES = 5
FINDING_KEYS = (
    *("kind", "title", "fix", "evidence", "file", "line", "function"),
    *("saving_ns", "saving_low_ns", "saving_high_ns", "one_off_ns", "share", "lines"),
)


def finding_row(ledger: StepBudget, suspect: Candidate, price: Saving) -> Row:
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


def _remarks(ledger: StepBudget, place: Line, lines: list[tuple[Line, int]]) -> Iterator[str]:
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


def _mean_of_all_ranks(ledger: StepBudget) -> float:
    return float(ledger.database.value(f"SELECT avg(duration_ns) FROM steps WHERE {ledger.scope.steady}") or 1)


def _site(ledger: StepBudget, place: Line) -> Row:
    function = place != NO_LINE and ledger.database.value(
        f"""
        SELECT {FUNCTION_OF_LINE} FROM (
            SELECT process, file, line, function FROM stacks UNION ALL SELECT process, file, line, function FROM events
        ) WHERE process = ? AND file = ? AND line = ?
        """,
        [ledger.id, *place],
    )
    return {"file": place[0], "line": place[1], "function": function or None}


# MERGED Operators that run only in steps which the window missed can be neither blamed nor cleared.

_WORTH_A_NOTE = 0.1  # of the step


def unexamined(ledger: StepBudget) -> list[Row]:
    def was_missed(piece: SampledPiece) -> bool:
        is_compiled = any("torch/_dynamo/" in (frame.file or "") for frame in piece.frames)  # its lines are not traced
        return piece.comes_in_bursts and piece.kind == ledger.scope.kind and not is_compiled

    lines = heaviest((each.place, each.ns) for each in ledger.sampled(Activity.TORCH) if was_missed(each))
    is_large = lines and lines[0][1] >= _WORTH_A_NOTE * ledger.times.step_ns
    if not (is_large and ledger.rows("FROM traced_lines WHERE process = $1 LIMIT 1")):
        return []
    place, ns = lines[0]
    step = ledger.database.value(
        f"""
        SELECT min(step) FROM {SAMPLES_WITH_LINES} JOIN steps USING (process, step)
        WHERE process = ? AND file = ? AND line = ? AND {ORDINARY} AND kind = ?
        """,
        [ledger.id, *place, ledger.scope.kind],
    )
    remedy = f"--window-start {step}" if ledger.process["command"] else f"a window over step {step}"
    message = (
        f"{at(place)} takes {ms(ns)} a step on average, in steps that the window missed. To learn whether that can "
        f"be saved, record again with {remedy}."
    )
    return [warning(WORK_OUTSIDE_WINDOW, message)]
