"""Registers and applies the formulas that users write for their own operators."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from stepscope.costs import dtypes
from stepscope.costs.arguments import NotRecorded, RecordedInputs, Tensor, rebuild
from stepscope.costs.model import Family, Formula, Function, OpCost

REGISTERED: dict[str, Formula] = {}


class Cost(NamedTuple):
    """The least work that one call needs. A multiply-add is 2 FLOPs, and None is unknown.

    `bytes` counts each input read once and each result written once. `dtype` is what the arithmetic runs in, if not
    the first tensor's.
    """

    flops: float | None
    bytes: float | None = None
    dtype: str | None = None


def formula(*names: str, matrix: bool = False) -> Callable[[Function], Function]:
    """Register the decorated function as the cost of these operators or ranges, in place of any built-in formula.

    It gets a call's arguments, each tensor as its `shape`, `dtype`, `numel()` and `nbytes`, and returns a `Cost`.
    `matrix` work is measured against the matrix peak of its type, and counts towards MFU.
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError('name the operator as `stepscope ops` shows it, as in @stepscope.formula("my::operator")')

    def register(function: Function) -> Function:
        REGISTERED.update(dict.fromkeys(names, Formula(function, Family.USER_MATRIX if matrix else Family.USER)))
        return function

    return register


def apply(own: Formula, recorded: RecordedInputs) -> OpCost | str | None:
    """Return the cost, or a text that says what went wrong, or None if the capture lacks what the formula needs."""
    try:
        positional, keywords = rebuild(recorded)
        cost: Any = own.function(*positional, **keywords)
        if cost is None:
            return None
        if not isinstance(cost, tuple):
            return f"it returned {type(cost).__name__}, not a stepscope.Cost"
        flops, moved, dtype = Cost(*cost)
        first = next((each.dtype for each in positional if isinstance(each, Tensor)), None)
        named = dtypes.named(str(dtype).removeprefix("torch.")) if dtype else first
        return OpCost(_amount(flops), _amount(moved), named)
    except NotRecorded:
        return None
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _amount(value: Any) -> float | None:
    if value is None or math.isnan(value):
        return None
    if not 0 <= value < 2**62:
        raise ValueError(f"{value} is not an amount of work")
    return round(float(value))
