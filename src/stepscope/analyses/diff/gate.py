"""The rule of `--fail-above`."""

import math

from stepscope.analyses.diff.verdict import Change
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import GATE_INCONCLUSIVE, warning
from stepscope.store.database import Row


def threshold_of(given: str | float) -> float:
    """Text is a percentage, with or without its sign. A number is a share, like the changes that are returned."""
    try:
        share = float(given.strip().removesuffix("%")) / 100 if isinstance(given, str) else float(given)
    except (TypeError, ValueError):
        share = math.nan
    if not 0 <= share < math.inf:
        raise StepscopeError(f"the threshold must be a percentage of 0 or more, such as 5%, not {given!r}")
    # A bare 0.05 on a command line or 5 in Python is likelier a slip than a gate at 0.05% or 500%.
    if isinstance(given, str) and "%" not in given and 0 < share < 0.01:
        raise StepscopeError(f"the threshold {given} is ambiguous; write {given}% or {share * 10_000:g}%")
    if not isinstance(given, str) and share >= 1:
        raise StepscopeError(f"the threshold {given} is ambiguous; write '{given}%' or '{share * 100:g}%'")
    return share


def gate(change: Change | None, threshold: float) -> Row:
    """It fails only if the whole interval lies above the threshold."""
    status = "not_judged" if change is None else "failed" if change.low > threshold else "passed"
    return {"threshold": threshold, "status": status}


def gate_warnings(change: Change | None, threshold: float) -> list[Row]:
    if change is None or not change.low <= threshold < change.high:
        return []
    message = (
        f"The gate passed, but a slowdown of up to {change.high:.1%} cannot be ruled out. "
        "More runs, with the sides taking turns, narrow the interval."
    )
    return [warning(GATE_INCONCLUSIVE, message)]
