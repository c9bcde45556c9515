"""What limits a comparison of runs that are otherwise alike."""

from collections import Counter

from stepscope.analyses.contention import kept_from_running
from stepscope.analyses.diff.runs import SIDES, Run
from stepscope.analyses.diff.verdict import Change
from stepscope.contract.warnings import (
    BUSY_MACHINE,
    BUSY_RUN_LEFT_OUT,
    FEW_STEPS_CHANGED,
    NO_STEPS,
    NOTHING_TO_COMPARE,
    RUN_LEFT_OUT,
    TOO_FEW_STEPS,
    WarningRow,
    code_for,
    warning,
)
from stepscope.store.database import Row

_NOUNS = {"modules": "modules", "ops": "operators", "lines": "lines"}


def missing_steps(change: Change | None, stepless: list[str], per_step: bool) -> list[Row]:
    names = ", ".join(dict.fromkeys(stepless))
    if not per_step:
        message = (
            f"No steps were found in {names}. Figures are totals over each whole capture, and nothing tells a change "
            "from noise or from a longer capture. Mark steps with stepscope.step(), or the profiler's step()."
        )
        return [warning(NO_STEPS, message)]
    found = [warning(RUN_LEFT_OUT, f"Left out, for having no steps: {names}.", len(stepless))] if stepless else []
    if change is None:
        message = "A side has one step, which does not show how much steps vary. Record more steps, or more runs."
        found.append(warning(TOO_FEW_STEPS, message))
    return found


def busy_runs(shares: dict[str, float], is_judged: bool) -> list[Row]:
    """`shares` has, by the name of each run on a busy machine, how much of its computing time was taken."""
    if not shares:
        return []
    names, reason = ", ".join(shares), kept_from_running(max(shares.values()))
    if is_judged:
        return [warning(BUSY_RUN_LEFT_OUT, f"Left out, for a busy machine: {names}. {reason}", len(shares))]
    message = f"The machine was busy during {names}. {reason} Record again when it is quiet."
    return [warning(BUSY_MACHINE, message, len(shares))]


def uneven_steps(change: Change | None, before: Row, after: Row) -> list[Row]:
    if change is None or change.verdict == "no_change":
        return []
    if (after["step_ns"] / before["step_ns"] - 1) / change.measured > 0.5:
        return []
    message = (
        "The mean moved much more than the median, so the change is in a few steps, as with a cost that comes every "
        "Nth. A window may have missed those."
    )
    return [warning(FEW_STEPS_CHANGED, message)]


def one_sided(before: list[Run], after: list[Run]) -> list[Row]:
    found = []
    for table, noun in _NOUNS.items():
        had, has = (any(getattr(run, table) for run in side) for side in (before, after))
        if had != has:
            message = f"Only the runs {SIDES[has]} recorded {noun}, so those are not compared."
            found.append(warning(code_for(NOTHING_TO_COMPARE, table), message))
    return found


def of_the_runs(before: list[Run], after: list[Run]) -> list[Row]:
    counts: Counter[tuple[str, str]] = Counter()
    for name, side in zip(SIDES, (before, after), strict=True):
        for row in (row for run in side for row in run.warnings):
            counts[row["code"], f"{name.title()}: {row['message']}"] += row["count"]
    return [WarningRow(code=code, count=count, message=message) for (code, message), count in counts.items()]
