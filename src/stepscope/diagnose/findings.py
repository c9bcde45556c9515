"""Runs the rules over a step's budget, estimates what their candidates would save, and keeps what is worth fixing."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple, TypedDict

from stepscope.analyses.common.scope import ORDINARY, Scope, main_scope
from stepscope.analyses.common.stacks import FUNCTION_OF_LINE, NO_LINE, SAMPLES_WITH_LINES, Line
from stepscope.analyses.contention import kept_from_running
from stepscope.analyses.ranks.comparison import RanksResult
from stepscope.contract.results import Located, Warnings
from stepscope.contract.units import duration
from stepscope.contract.warnings import BUSY_MACHINE, HOST_BOUND_BY_PROFILING, WORK_OUTSIDE_WINDOW, WarningRow, warning
from stepscope.diagnose.activities import Activity
from stepscope.diagnose.budget.pieces import Operation, Piece, SampledPiece
from stepscope.diagnose.budget.step_budget import StepBudget, load_budget
from stepscope.diagnose.candidates import Candidate, Rule, framework_of, heaviest
from stepscope.diagnose.frameworks import fix_under
from stepscope.diagnose.headroom import Gap, Headroom, largest_gaps, unchecked
from stepscope.diagnose.remedies import Remedy
from stepscope.diagnose.replay.recorded_steps import WHOLE_STEP
from stepscope.diagnose.rules import RULES
from stepscope.diagnose.savings import Saving, SavingEstimator
from stepscope.diagnose.source import ProgramSource
from stepscope.diagnose.stalls import Stall, explain_stalls
from stepscope.diagnose.wording import at
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database, Row

_WORTH_FIXING = 0.05  # of the step
_WORTH_A_NOTE = 0.1  # of the step
_FEWEST_SAMPLES = 4
_NOTICEABLE = 0.1  # A rank's step is quoted if it differs by this share from the mean of all ranks.
_A_LARGE_PART = 0.25
_MOST_LINES = 5


class FindingLine(Located):
    """A line that has a part in a finding's saving."""

    time_ns: Annotated[int, "The line's part of the time that the fix removes from a step"]


class Finding(Located):
    """A cause that is worth fixing, at the line of your own code with the most to save."""

    kind: Annotated[str, "The [rule](rules.md) that found it"]
    title: Annotated[str, "The cause, in a few words"]
    fix: Annotated[str, "What to change"]
    evidence: Annotated[list[str], "Sentences that bear it out"]
    saving_ns: Annotated[int, "The estimated saving in a mean step, or 0 for a cost that came only once"]
    saving_low_ns: Annotated[int, "The low end of that estimate's range"]
    saving_high_ns: Annotated[int, "The high end of that estimate's range"]
    one_off_ns: Annotated[int, "What the fix saves once in the run, or 0"]
    one_off_low_ns: Annotated[int, "The low end of that saving's range"]
    one_off_high_ns: Annotated[int, "The high end of that saving's range"]
    basis: Annotated[Literal["estimated"], "How the savings were found: the fix was not tried"]
    share: Annotated[float, "Both savings as a share of all steps' time"]
    lines: Annotated[list[FindingLine], "Up to five lines that share the saving"]
    lines_to_change: Annotated[
        list[Located], "Where [the fix](savings.md#the-line-to-change) goes, if that is elsewhere"
    ]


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
    headroom: Annotated[
        list[Gap],
        "[The largest gaps](savings.md#where-the-most-room-is-left) to the hardware's limit that findings leave",
    ]
    unchecked: Annotated[list[str], "What the rules could not look at"]
    stalls: Annotated[list[Stall], "Steps that were far slower than their neighbours, each with its cause"]
    warnings: Warnings


class Proposal(NamedTuple):
    """A candidate that is worth fixing. Unlike the `Finding` that is made from it, it has the typed remedy."""

    rule: Rule
    candidate: Candidate
    saving: Saving


def diagnose(database: Database, peaks: Peaks, ranks: RanksResult | None = None) -> Diagnosis:
    """Diagnose the process that sets the pace. `ranks` is the comparison of the job's ranks, if it has several."""
    scope = main_scope(database)
    process = _slowest_process(database, scope, ranks["straggler"] if ranks else None)
    stalls, stall_warnings = explain_stalls(database, scope)
    if process is None:
        return {
            "findings": [],
            "findings_basis": None,
            "headroom": [],
            "unchecked": [],
            "stalls": stalls,
            "warnings": stall_warnings,
        }
    budget = load_budget(database, scope, process, peaks, ranks)
    estimator, source = SavingEstimator(budget), ProgramSource(budget)
    proposals, left, warnings = propose(budget, estimator)
    if (taken := budget.contention.taken_by_others) is not None:
        effect = "The times and savings include that delay, and operators' speed was not judged."
        warnings.append(warning(BUSY_MACHINE, f"{kept_from_running(taken)} {effect}"))
    return {
        "findings": [_finding(budget, source, each) for each in proposals],
        "findings_basis": {
            "rank": process["rank"],
            "step_ns": round(budget.times.step_ns),
            "has_operators": bool(budget.all_operations),
            "window_slowdown": _window_slowdown(budget),
        },
        "headroom": [_gap(budget, each) for each in largest_gaps(left, estimator)],
        "unchecked": list(unchecked(budget)),
        "stalls": stalls,
        "warnings": warnings + stall_warnings,
    }


def remedies_with_shares(database: Database, peaks: Peaks) -> Iterator[tuple[Remedy, float]]:
    """Yield each finding's typed remedy, with the share of all steps' time that it is estimated to save."""
    scope = main_scope(database)
    if process := _slowest_process(database, scope, None):
        budget = load_budget(database, scope, process, peaks, None)
        for proposal in propose(budget, SavingEstimator(budget))[0]:
            yield proposal.candidate.remedy, _share(budget, proposal)


def propose(budget: StepBudget, estimator: SavingEstimator) -> tuple[list[Proposal], StepBudget, list[WarningRow]]:
    """Ask each rule in turn about what earlier findings have left, and return that too. The best proposal is first."""
    if not (step_ns := budget.times.step_ns):  # A step of no length has nothing to save.
        return [], budget, []
    least_ns = _WORTH_FIXING * step_ns
    left, warnings = budget, []
    accepted: dict[Candidate, Rule] = {}
    for each_rule in RULES.values():
        for found in each_rule.find(left):
            candidate = _unclaimed_part(found, left)
            if candidate is None or 0 < candidate.samples < _FEWEST_SAMPLES:
                continue
            if estimator.over_the_run(candidate, estimator.together([candidate])) >= least_ns:
                accepted[candidate] = each_rule
                left = left.without(candidate.cuts.keys() if candidate.is_exclusive else (), candidate.side)
            elif candidate.is_host_bound_verdict and estimator.while_profiled(candidate) >= _WORTH_A_NOTE * step_ns:
                message = (
                    "In the profiled steps the GPU waits for the host, but only because the profiler slows the host."
                )
                warnings.append(warning(HOST_BOUND_BY_PROFILING, message))
    savings = estimator.savings(list(accepted), least_ns)
    ranked = sorted(savings, key=lambda each: -estimator.over_the_run(each, savings[each].saving_ns))
    return (
        [Proposal(accepted[each], each, savings[each]) for each in ranked],
        left,
        warnings + _work_outside_window(left),
    )


def without_quotes(finding: Finding) -> Finding:
    """Drop the evidence that can quote the program's source."""
    quotes = RULES[finding["kind"]].quotes
    return {**finding, "evidence": [text for text in finding["evidence"] if not text.startswith(quotes)]}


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


def _unclaimed_part(candidate: Candidate, left: StepBudget) -> Candidate | None:
    """Drop the pieces that an earlier finding has, or return None if that leaves the candidate nothing to save."""
    claimed = left.claimed(candidate.side)
    cuts = {piece: share for piece, share in candidate.cuts.items() if piece not in claimed}
    has_cause = cuts or candidate.extra_ns or candidate.warmup_ns or candidate.waits
    return replace(candidate, cuts=cuts) if has_cause else None


def _share(budget: StepBudget, proposal: Proposal) -> float:
    saving, times = proposal.saving, budget.times
    in_all = times.step_ns * times.steps + proposal.candidate.warmup_ns
    return min((saving.saving_ns * times.steps + saving.one_off_ns) / in_all, 1)


def _gap(budget: StepBudget, gap: Headroom) -> Gap:
    return {
        **_located(budget, gap.place),
        "name": gap.name,
        "time_ns": round(gap.time_ns),
        "efficiency": gap.efficiency and float(gap.efficiency),
        "saving_ns": round(gap.saving_ns),
        "share": float(gap.saving_ns / budget.times.step_ns),
        "hint": gap.hint,
    }


def _finding(budget: StepBudget, source: ProgramSource, proposal: Proposal) -> Finding:
    candidate, saving = proposal.candidate, proposal.saving

    def size(piece: Piece) -> float:
        if not (budget.on_gpu and isinstance(piece, Operation)) or candidate.side == "host":
            return piece.ns
        work_ns = budget.per_step(piece.work_ns)
        return work_ns if candidate.side == "work" else max(work_ns, piece.ns)

    lines = heaviest((piece.place, size(piece) * share) for piece, share in candidate.cuts.items())
    place = candidate.place or (lines[0][0] if lines else NO_LINE)
    to_change = [_located(budget, line) for line in candidate.to_change[:_MOST_LINES]] or source.lines_to_change(
        candidate
    )
    return {
        "kind": proposal.rule.kind,
        "title": candidate.title,
        "fix": fix_under(framework_of(budget.all_sampled), candidate.remedy),
        "evidence": [*candidate.evidence, *_remarks(budget, place, lines)],
        **_located(budget, place),
        "saving_ns": int(saving.saving_ns),
        "saving_low_ns": int(saving.low_ns),
        "saving_high_ns": int(saving.high_ns),
        "one_off_ns": int(saving.one_off_ns),
        "one_off_low_ns": int(saving.one_off_low_ns),
        "one_off_high_ns": int(saving.one_off_high_ns),
        "basis": "estimated",
        "share": _share(budget, proposal),
        "lines": [{**_located(budget, line), "time_ns": ns} for line, ns in lines[:_MOST_LINES]],
        "lines_to_change": [each for each in to_change if (each["file"], each["line"]) != place],
    }


def _remarks(budget: StepBudget, place: Line, lines: list[tuple[Line, int]]) -> Iterator[str]:
    """Say what a reader needs in order to square the finding with the tables below it."""
    in_all = sum(ns for _, ns in lines)
    if others := [at(line) for line, ns in lines if line != place and ns > _A_LARGE_PART * in_all]:
        yield f"Much of it is at {' and '.join(others)}."
    if not budget.scope.kind:
        return
    phases, step_ns = budget.times.phases, budget.times.step_ns
    own_ns = sum(ns for (kind, _), ns in phases.items() if kind == budget.scope.kind)
    if sum(phases.values()) - own_ns > _A_LARGE_PART * own_ns:
        yield f"A step here is {duration(step_ns)}, with evaluation and other kinds of step averaged in."
    elif budget.ranks:
        of_all_ranks = budget.database.value(f"SELECT avg(duration_ns) FROM steps WHERE {budget.scope.steady}") or 1
        if abs(step_ns / of_all_ranks - 1) > _NOTICEABLE:
            yield f"A step of rank {budget.process['rank']} is {duration(step_ns)}."


def _located(budget: StepBudget, place: Line) -> Located:
    query = f"""
        SELECT {FUNCTION_OF_LINE} FROM (
            SELECT process, file, line, function FROM stacks UNION ALL SELECT process, file, line, function FROM events
        ) WHERE process = ? AND file = ? AND line = ?
    """
    function = None if place == NO_LINE else budget.database.value(query, [budget.process["process"], *place])
    return {"file": place[0], "line": place[1], "function": function or None}


def _window_slowdown(budget: StepBudget) -> float | None:
    slowdown: float | None = budget.database.value(
        f"""
        SELECT median(duration_ns) FILTER (list_contains(?, step) AND recorded > {WHOLE_STEP} AND NOT warmup)
               / nullif(median(duration_ns) FILTER (steady AND recorded = 0), 0)
        FROM steps WHERE process = ? AND kind = ?
        """,
        [budget.recorded.steps.number.tolist(), budget.process["process"], budget.scope.kind],
    )
    return slowdown


def _work_outside_window(left: StepBudget) -> list[WarningRow]:
    """Warn of operators that run only in steps which the window missed, and so can be neither blamed nor cleared."""

    def was_missed(piece: SampledPiece) -> bool:
        # The lines of a compiled graph do not run, so they are not traced.
        is_compiled = any("torch/_dynamo/" in (frame.file or "") for frame in piece.frames)
        return piece.comes_in_bursts and piece.step_kind == left.scope.kind and not is_compiled

    lines = heaviest((each.place, each.ns) for each in left.sampled(Activity.TORCH) if was_missed(each))
    is_large = lines and lines[0][1] >= _WORTH_A_NOTE * left.times.step_ns
    if not (is_large and left.rows("FROM traced_lines WHERE process = $1 LIMIT 1")):
        return []
    place, ns = lines[0]
    step = left.database.value(
        f"""
        SELECT min(step) FROM {SAMPLES_WITH_LINES} JOIN steps USING (process, step)
        WHERE process = ? AND file = ? AND line = ? AND {ORDINARY} AND kind = ?
        """,
        [left.process["process"], *place, left.scope.kind],
    )
    window = f"--window-start {step}" if left.process["command"] else f"a window over step {step}"
    message = (
        f"{at(place)} takes {duration(ns)} a step on average, in steps that were not profiled. To learn whether "
        f"that can be saved, record again with {window}."
    )
    return [warning(WORK_OUTSIDE_WINDOW, message)]
