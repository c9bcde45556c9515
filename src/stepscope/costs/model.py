"""Defines what a formula is and what it returns, and keeps the built-in ones by operator name."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple, TypeVar


class OpCost(NamedTuple):
    """What a formula returns: the fields of the public `stepscope.Cost`, and what only built-in formulas know."""

    flops: float | None
    bytes: float | None = None
    dtype: str | None = None
    sizes: Mapping[str, int] | None = None  # the problem in its usual letters, such as M, N and K
    aligned: bool | None = None  # whether those sizes suit Tensor Cores
    recomputed: int = 0  # the FLOPs that only redo forward work
    assumed: bool = False  # whether it rests on something that was not recorded


class Family(StrEnum):
    MATMUL = "matmul"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    EXPERTS = "mixture_of_experts"
    RECURRENT = "recurrent"
    USER_MATRIX = "user_matrix"
    USER = "user"
    NORMALISATION = "normalisation"
    POOLING = "pooling"
    POINTWISE = "pointwise"
    REDUCTION = "reduction"
    LOSS = "loss"
    EMBEDDING = "embedding"
    OPTIMIZER = "optimizer"
    FUSED = "fused"
    COLLECTIVE = "collective"
    COPY = "copy"
    TRANSFER = "transfer"  # a copy that turned out to cross between devices
    FREE = "free"

    @property
    def is_matrix_work(self) -> bool:
        return self in MATRIX_FAMILIES

    @property
    def weight(self) -> int:
        """An operator can hand its work over only to one of at least its own weight. Lighter ones are its helpers."""
        return 3 if self.is_matrix_work else {Family.FREE: 0, Family.COPY: 1}.get(self, 2)


FUSIBLE_FAMILIES = (Family.POINTWISE, Family.REDUCTION, Family.COPY)
MATRIX_FAMILIES = (
    Family.MATMUL,
    Family.CONVOLUTION,
    Family.ATTENTION,
    Family.EXPERTS,
    Family.RECURRENT,
    Family.USER_MATRIX,
)


class Context(StrEnum):
    """What a formula needs beside its operator's arguments. The value is the keyword by which it gets that."""

    INNER_CALLS = "inner_calls"  # the operators that it called
    LENGTHS = "step"  # those of the sequences that a server works on, where its label of the step gives them


Function = TypeVar("Function", bound=Callable[..., OpCost])


class Formula(NamedTuple):
    """A function from an operator's arguments to its cost, with the way to call it.

    A wrapper is charged only if nothing inside it is. Any other operator includes all that it calls.
    """

    function: Callable[..., OpCost]
    family: Family
    is_wrapper: bool = False
    parameters: tuple[str, ...] | None = None  # names for the arguments; without them they are passed in order
    fixed: Mapping[str, Any] = {}
    context: Context | None = None

    def given(self, context: object) -> "Formula":
        """Return the formula with its context filled in."""
        return self._replace(fixed={**self.fixed, str(self.context): context})

    def __call__(self, positional: list[Any], keywords: dict[str, Any]) -> OpCost:
        if self.parameters is None:
            return self.function(*positional, **self.fixed)
        given = dict(zip(self.parameters, positional, strict=False)) | keywords
        wanted = {name: given[name] for name in self.parameters if name != "_" and name in given}
        return self.function(**wanted, **self.fixed)


class CostedCall(NamedTuple):
    """A formula's result for one call."""

    cost: OpCost
    family: Family
    is_wrapper: bool = False


BUILT_IN: dict[str, Formula] = {}


def qualified(names: str) -> list[str]:
    """Split a list of operators at its spaces, and put those that have no namespace into `aten`."""
    return [name if ":" in name or "." in name else f"aten::{name}" for name in names.split()]


def costs(
    family: Family,
    names: str,
    parameters: str | None = None,
    *,
    wrappers: bool = False,
    context: Context | None = None,
    **fixed: Any,
) -> Callable[[Function], Function]:
    """Register the decorated function as the formula of operators that order their arguments alike.

    `names` and `parameters` are separated by spaces, as a namedtuple's fields are. A parameter named `_` is skipped,
    and `fixed` is passed to every call.
    """

    def register(function: Function) -> Function:
        formula = Formula(function, family, wrappers, tuple(parameters.split()) if parameters else None, fixed, context)
        for name in qualified(names):
            if BUILT_IN.setdefault(name, formula) is not formula:
                raise ValueError(f"{name} already has a formula, in {BUILT_IN[name].function.__module__}")
        return function

    return register
