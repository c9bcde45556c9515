"""Checks each variant's outputs and gradients against a reference."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepscope.benchmarking.answers import Answer, Gradient, answer_of, given_gradients, numpy_answer_of
from stepscope.benchmarking.closeness import Tolerances, compare, default_rtol, typical_size, unlike
from stepscope.benchmarking.result import Row, Warn
from stepscope.benchmarking.variants import Variant
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import GRADIENTS_UNCHECKED


@dataclass
class Checker:
    reference: Variant
    reference_backward: Callable[..., Any] | None
    numpy: bool
    tolerances: Tolerances
    start_afresh: Callable[[], None]
    warn: Warn

    def expected(self, variants: Sequence[Variant]) -> Answer:
        reference, needs_gradients = self.reference, any(each.runs_backward for each in variants)
        if reference not in variants and not self.numpy:
            remedy = "if it takes NumPy arrays, pass numpy=True"
            reference.try_out(None if needs_gradients and not self.reference_backward else False, remedy)
            reference.find_older_graph()
        self.start_afresh()
        answer = numpy_answer_of(reference) if self.numpy else answer_of(reference)
        if not answer.outputs:
            raise StepscopeError(f"{reference.name!r} returned no tensor, array or number to check against")
        if self.reference_backward:
            self.start_afresh()
            answer.gradients = given_gradients(self.reference_backward, reference, answer, variants[0], self.numpy)
        return answer

    def check(self, variant: Variant, expected: Answer) -> Row:
        self.start_afresh()
        actual = answer_of(variant, list(expected.outputs))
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

    def _outputs(self, actual: Answer, expected: Answer) -> Iterator[Row]:
        types = actual.input_types + expected.input_types
        for (name, value), wanted in zip(actual.outputs.items(), expected.outputs.values(), strict=True):
            yield compare(name, value, wanted, self.tolerances, types, typical_size(wanted))

    def _gradients(self, variant: Variant, actual: Answer, expected: Answer) -> Iterator[Row]:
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
