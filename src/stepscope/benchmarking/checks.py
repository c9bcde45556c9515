"""Whether one tensor is close to another."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepscope.benchmarking.evaluation import Evaluation, Gradient, evaluate, evaluate_with_numpy, given_gradients
from stepscope.benchmarking.result import Row, Warn
from stepscope.benchmarking.variants import Variant
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import GRADIENTS_UNCHECKED

# By the bits of precision that a type has at least. Wide enough for sums taken in another order.
_RTOL = ((52, 1e-7), (23, 1e-4), (10, 1e-2), (7, 5e-2), (0, 0.25))
# Masks fill in -1e4, -1e9 or the type's least value, beside which any error would look small.
_MASK_SIZE = 2**13


class Tolerances(NamedTuple):
    """The user's; None stands for the default."""

    rtol: float | None
    atol: float | None


def default_rtol(types: Iterable[torch.dtype]) -> float:
    """That of the coarsest type."""
    bits = [-math.log2(torch.finfo(each).eps) for each in types if _is_inexact(each)]
    return next(rtol for least, rtol in _RTOL if min(bits) >= least) if bits else 0.0


def typical_size(values: Tensor) -> float:
    """The root mean square."""
    sizes = _widened(values).abs()
    ordinary = sizes[sizes < _MASK_SIZE]
    sizes = ordinary if ordinary.any() else sizes[sizes.isfinite()]
    return math.sqrt(sizes.square().mean()) if len(sizes) else 0.0


def unlike(name: str, problem: str) -> dict[str, Any]:
    unknown = dict.fromkeys(("max_error", "mismatched", "elements", "rtol", "atol"))
    return {"name": name, "passed": False, "problem": problem, **unknown}


def compare(
    name: str, actual: Tensor, expected: Tensor, given: Tolerances, types: Iterable[torch.dtype], size: float
) -> dict[str, Any]:
    """`types` are others that the values have been through, and `size` is what the default `atol` is a share of.

    A fixed `atol` would pass any small gradient, and fail any large sum.
    """
    if actual.shape != expected.shape:
        return unlike(name, f"shape {list(actual.shape)}, but the reference has {list(expected.shape)}")
    is_exact = not (_is_inexact(actual.dtype) or _is_inexact(expected.dtype))
    given = Tolerances(0, 0) if is_exact else given
    rtol = float(default_rtol([actual.dtype, expected.dtype, *types]) if given.rtol is None else given.rtol)
    atol = float(rtol * size if given.atol is None else given.atol)
    wide, wide_expected = _widened(actual), _widened(expected)
    errors = torch.where(wide == wide_expected, 0, (wide - wide_expected).abs())
    close = (errors == 0) | (errors.isfinite() & (errors <= atol + rtol * wide_expected.abs()))
    if is_exact:  # float64 cannot tell large integers apart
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


# MERGED Checks each variant's outputs and gradients against a reference.


@dataclass
class ReferenceChecker:
    reference: Variant
    reference_backward: Callable[..., Any] | None
    numpy: bool
    tolerances: Tolerances
    start_afresh: Callable[[], None]
    warn: Warn

    def expected(self, variants: Sequence[Variant]) -> Evaluation:
        reference, needs_gradients = self.reference, any(each.runs_backward for each in variants)
        if reference not in variants and not self.numpy:
            remedy = "if it takes NumPy arrays, pass numpy=True"
            reference.try_out(None if needs_gradients and not self.reference_backward else False, remedy)
            reference.find_older_graph()
        self.start_afresh()
        answer = evaluate_with_numpy(reference) if self.numpy else evaluate(reference)
        if not answer.outputs:
            raise StepscopeError(f"{reference.name!r} returned no tensor, array or number to check against")
        if self.reference_backward:
            self.start_afresh()
            answer.gradients = given_gradients(self.reference_backward, reference, answer, variants[0], self.numpy)
        return answer

    def check(self, variant: Variant, expected: Evaluation) -> Row:
        self.start_afresh()
        actual = evaluate(variant, list(expected.outputs))
        if len(actual.outputs) != len(expected.outputs):
            problem = f"{len(actual.outputs)} values, but the reference has {len(expected.outputs)}"
            outputs, gradients = [unlike("output", problem)], []
        else:
            outputs, gradients = list(self._outputs(actual, expected)), list(self._gradients(variant, actual, expected))
        return {
            "passed": all(row["passed"] for row in outputs + gradients),
            "max_output_error": _largest_error(outputs),
            "max_gradient_error": _largest_error(gradients),
            "outputs": outputs,
            "gradients": gradients,
        }

    def _outputs(self, actual: Evaluation, expected: Evaluation) -> Iterator[Row]:
        types = actual.input_types + expected.input_types
        for (name, value), wanted in zip(actual.outputs.items(), expected.outputs.values(), strict=True):
            yield compare(name, value, wanted, self.tolerances, types, typical_size(wanted))

    def _gradients(self, variant: Variant, actual: Evaluation, expected: Evaluation) -> Iterator[Row]:
        pairs, unmatched = _paired(actual.gradients, expected.gradients)
        if unmatched:
            if not expected.gradients:
                reason = "the reference has none; reference_backward can give them"
            elif not actual.gradients:
                reason = "its output does not require grad"
            else:
                reason = "only it or only the reference has them: " + ", ".join(map(_label, unmatched[:3]))
                reason += f" and {len(unmatched) - 3} more" if len(unmatched) > 3 else ""
            self.warn(GRADIENTS_UNCHECKED, f"Gradients of {variant.name!r} were not checked, as {reason}.")
        # Under autocast, only the outputs show how coarse the arithmetic was.
        types = [each.dtype for answer in (actual, expected) for each in answer.outputs.values()]
        types += actual.input_types + expected.input_types
        largest = max((typical_size(each.value) for each in expected.gradients if each.value is not None), default=0)
        for own, other in pairs:
            if (present := other.value if own.value is None else own.value) is not None:
                value, wanted = (
                    torch.zeros_like(present) if each is None else each for each in (own.value, other.value)
                )
                name = _label(own if own.name else other)
                yield compare(name, value, wanted, self.tolerances, types, _gradient_size(wanted, largest))


def _gradient_size(gradient: Tensor, largest: float) -> float:
    """Some are zero but for rounding, such as that of a bias before a batch norm, and have no size of their own."""
    size = typical_size(gradient)
    return largest if size < largest * default_rtol([gradient.dtype]) / 5 else size


def _paired(own: list[Gradient], others: list[Gradient]) -> tuple[list[tuple[Gradient, Gradient]], list[Gradient]]:
    """By being of the same tensor, or else by name. Also returns the gradients that are left over."""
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


def _largest_error(rows: list[Row]) -> float | None:
    errors = [row["max_error"] for row in rows]
    return None if None in errors else max(errors, default=None)
