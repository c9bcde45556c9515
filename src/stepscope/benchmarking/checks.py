"""Checks each variant's outputs and gradients against those of a reference."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from stepscope.benchmarking.evaluation import Evaluation, Gradient, evaluate, evaluate_with_numpy, given_gradients
from stepscope.benchmarking.variants import Variant
from stepscope.contract.errors import StepscopeError
from stepscope.contract.results import all_null
from stepscope.contract.warnings import GRADIENTS_UNCHECKED, WarningRow, warning

# The default `rtol` goes by the bits of precision that a type has at least. It allows for sums in another order.
_RTOL = ((52, 1e-7), (23, 1e-4), (10, 1e-2), (7, 5e-2), (0, 0.25))
# Masks fill in -1e4, -1e9 or the type's least value, beside which any error would look small.
_MASK_SIZE = 2**13


class TensorCheck(TypedDict):
    """One output or gradient, against the reference's."""

    name: Annotated[str, "The output, or the input or parameter whose gradient it is"]
    passed: Annotated[bool, "Whether every value is within the tolerances"]
    problem: Annotated[str | None, "What differs"]
    max_error: Annotated[float | None, "The largest absolute error, unless one is NaN or infinite"]
    mismatched: Annotated[int | None, "How many values are outside the tolerances"]
    elements: Annotated[int | None, "How many were compared"]
    rtol: Annotated[float | None, "The relative tolerance that was used"]
    atol: Annotated[float | None, "The absolute tolerance that was used"]


class VariantCheck(TypedDict):
    """A variant, against the reference."""

    passed: Annotated[bool, "Whether all outputs and gradients passed"]
    max_output_error: Annotated[float | None, "The largest absolute error of any output"]
    max_gradient_error: Annotated[float | None, "The largest absolute error of any gradient"]
    outputs: Annotated[list[TensorCheck], "Each output"]
    gradients: Annotated[list[TensorCheck], "Each gradient that both have"]


class Tolerances(NamedTuple):
    """The user's tolerances, where None stands for the default."""

    rtol: float | None
    atol: float | None


@dataclass
class ReferenceChecker:
    """Evaluates the reference and the variants, each after `start_afresh` has restored the inputs and the seed."""

    reference: Variant
    reference_backward: Callable[..., Any] | None
    numpy: bool
    tolerances: Tolerances
    start_afresh: Callable[[], None]
    warnings: list[WarningRow]

    def expected(self, variants: Sequence[Variant]) -> Evaluation:
        reference, needs_gradients = self.reference, any(each.runs_backward for each in variants)
        if reference not in variants and not self.numpy:
            remedy = "if it takes NumPy arrays, pass numpy=True"
            reference.try_out(None if needs_gradients and not self.reference_backward else False, remedy)
            reference.find_older_graph()
        self.start_afresh()
        evaluation = evaluate_with_numpy(reference) if self.numpy else evaluate(reference)
        if not evaluation.outputs:
            raise StepscopeError(f"{reference.name!r} returned no tensor, array or number to check against")
        if self.reference_backward:
            self.start_afresh()
            evaluation.gradients = given_gradients(
                self.reference_backward, reference, evaluation, variants[0], self.numpy
            )
        return evaluation

    def check(self, variant: Variant, expected: Evaluation) -> VariantCheck:
        self.start_afresh()
        actual = evaluate(variant, list(expected.outputs))
        if len(actual.outputs) != len(expected.outputs):
            problem = f"{len(actual.outputs)} values, but the reference has {len(expected.outputs)}"
            outputs, gradients = [_incomparable("output", problem)], []
        else:
            outputs, gradients = list(self._outputs(actual, expected)), list(self._gradients(variant, actual, expected))
        return {
            "passed": all(row["passed"] for row in outputs + gradients),
            "max_output_error": _largest_error(outputs),
            "max_gradient_error": _largest_error(gradients),
            "outputs": outputs,
            "gradients": gradients,
        }

    def _outputs(self, actual: Evaluation, expected: Evaluation) -> Iterator[TensorCheck]:
        types = actual.input_types + expected.input_types
        for (name, value), wanted in zip(actual.outputs.items(), expected.outputs.values(), strict=True):
            yield _compare(name, value, wanted, self.tolerances, types, _typical_size(wanted))

    def _gradients(self, variant: Variant, actual: Evaluation, expected: Evaluation) -> Iterator[TensorCheck]:
        pairs, unmatched = _paired(actual.gradients, expected.gradients)
        if unmatched:
            if not expected.gradients:
                reason = "the reference has none; reference_backward can give them"
            elif not actual.gradients:
                reason = "its output does not require grad"
            else:
                reason = "only it or only the reference has them: " + ", ".join(map(_label, unmatched[:3]))
                reason += f" and {len(unmatched) - 3} more" if len(unmatched) > 3 else ""
            message = f"Gradients of {variant.name!r} were not checked, as {reason}."
            self.warnings.append(warning(GRADIENTS_UNCHECKED, message))
        # Under autocast, only the outputs show how coarse the arithmetic was.
        types = [each.dtype for evaluation in (actual, expected) for each in evaluation.outputs.values()]
        types += actual.input_types + expected.input_types
        largest = max((_typical_size(each.value) for each in expected.gradients if each.value is not None), default=0)
        for own, other in pairs:
            if (present := other.value if own.value is None else own.value) is not None:
                value, wanted = (
                    torch.zeros_like(present) if each is None else each for each in (own.value, other.value)
                )
                name = _label(own if own.name else other)
                yield _compare(name, value, wanted, self.tolerances, types, _gradient_size(wanted, largest))


def _gradient_size(gradient: Tensor, largest: float) -> float:
    """A gradient that is zero but for rounding, such as a bias's before a batch norm, takes the largest one's size."""
    size = _typical_size(gradient)
    return largest if size < largest * _default_rtol([gradient.dtype]) / 5 else size


def _paired(own: list[Gradient], others: list[Gradient]) -> tuple[list[tuple[Gradient, Gradient]], list[Gradient]]:
    """Pair gradients of the same tensor, or else of the same name. Also return those that are left over."""
    left = {each.identity: each for each in others}
    partners = [left.pop(each.identity, None) for each in own]
    named = {each.name: each.identity for each in left.values() if each.name}
    partners = [
        partner or left.pop(named.get(each.name or ""), None) for each, partner in zip(own, partners, strict=True)
    ]
    pairs = [(each, partner) for each, partner in zip(own, partners, strict=True) if partner]
    alone = [each for each, partner in zip(own, partners, strict=True) if not partner] + list(left.values())
    return pairs, [each for each in alone if each.value is not None]


def _label(gradient: Gradient) -> str:
    shape = "" if gradient.value is None else f" {list(gradient.value.shape)}"
    return gradient.name or f"captured tensor{shape}"


def _largest_error(rows: list[TensorCheck]) -> float | None:
    errors = [row["max_error"] for row in rows if row["max_error"] is not None]
    return max(errors, default=None) if len(errors) == len(rows) else None


def _default_rtol(types: Iterable[torch.dtype]) -> float:
    """Return the default for the coarsest of these types."""
    bits = [-math.log2(torch.finfo(each).eps) for each in types if _is_inexact(each)]
    return next(rtol for least, rtol in _RTOL if min(bits) >= least) if bits else 0.0


def _typical_size(values: Tensor) -> float:
    """Return the root mean square, without a mask's values."""
    sizes = _widened(values).abs()
    ordinary = sizes[sizes < _MASK_SIZE]
    sizes = ordinary if ordinary.any() else sizes[sizes.isfinite()]
    return math.sqrt(sizes.square().mean()) if len(sizes) else 0.0


def _incomparable(name: str, problem: str) -> TensorCheck:
    return {**all_null(TensorCheck), "name": name, "passed": False, "problem": problem}


def _compare(
    name: str, actual: Tensor, expected: Tensor, given: Tolerances, types: Iterable[torch.dtype], size: float
) -> TensorCheck:
    """`types` are others that the values have been through, and `size` is what the default `atol` is a share of.

    A fixed `atol` would pass any small gradient, and fail any large sum.
    """
    if actual.shape != expected.shape:
        return _incomparable(name, f"shape {list(actual.shape)}, but the reference has {list(expected.shape)}")
    is_exact = not (_is_inexact(actual.dtype) or _is_inexact(expected.dtype))
    given = Tolerances(0, 0) if is_exact else given
    rtol = float(_default_rtol([actual.dtype, expected.dtype, *types]) if given.rtol is None else given.rtol)
    atol = float(rtol * size if given.atol is None else given.atol)
    wide, wide_expected = _widened(actual), _widened(expected)
    errors = torch.where(wide == wide_expected, 0, (wide - wide_expected).abs())
    close = (errors == 0) | (errors.isfinite() & (errors <= atol + rtol * wide_expected.abs()))
    if is_exact:
        # float64 cannot tell large integers apart.
        close = actual.long() == expected.long()
    mismatched, not_finite = int((~close).sum()), int((~errors.isfinite()).sum())
    problem = f"{mismatched:,} of {close.numel():,} values differ" if mismatched else None
    return {
        "name": name,
        "passed": not mismatched,
        "problem": f"{problem}, {not_finite:,} by NaN or infinity" if not_finite else problem,
        "max_error": None if not_finite else float(errors.max()) if errors.numel() else 0.0,
        "mismatched": mismatched,
        "elements": close.numel(),
        "rtol": rtol,
        "atol": atol,
    }


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)
