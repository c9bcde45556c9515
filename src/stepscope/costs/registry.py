"""Formulas by operator name."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from stepscope.costs.cost import Cost, Family

Function = TypeVar("Function", bound=Callable[..., Cost])


class Formula(NamedTuple):
    """A wrapper is charged only if nothing inside it is. Any other operator includes all that it calls."""

    function: Callable[..., Cost]
    family: Family
    is_wrapper: bool = False
    parameters: tuple[str, ...] | None = None  # names for the arguments; without them they are passed in order
    fixed: Mapping[str, Any] = {}

    def __call__(self, positional: list[Any], keywords: dict[str, Any]) -> Cost:
        if self.parameters is None:
            return self.function(*positional, **self.fixed)
        given = dict(zip(self.parameters, positional, strict=False)) | keywords
        return self.function(
            **{name: given[name] for name in self.parameters if name != "_" and name in given}, **self.fixed
        )


class Price(NamedTuple):
    """A formula's result for one call."""

    cost: Cost
    family: Family
    is_wrapper: bool = False


BUILT_IN: dict[str, Formula] = {}


def qualified(names: str) -> list[str]:
    return [name if ":" in name or "." in name else f"aten::{name}" for name in names.split()]


def costs(
    family: Family, names: str, parameters: str | None = None, *, wrappers: bool = False, **fixed: Any
) -> Callable[[Function], Function]:
    """Register a formula for operators that order their arguments alike. A parameter named `_` is skipped."""

    def register(function: Function) -> Function:
        formula = Formula(function, family, wrappers, tuple(parameters.split()) if parameters else None, fixed)
        for name in qualified(names):
            if BUILT_IN.setdefault(name, formula) is not formula:
                raise ValueError(f"{name} already has a formula, in {BUILT_IN[name].function.__module__}")
        return function

    return register
