"""What a variant or a reference computes, copied to the host before anything can overwrite it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepscope.benchmarking.backward import is_differentiable, upstream_gradient
from stepscope.benchmarking.variants import Variant, leaves, with_tensors
from stepscope.contract.errors import StepscopeError


@dataclass
class Gradient:
    name: str | None  # None for a tensor that is neither an input nor a module's parameter
    source: Any  # a leaf tensor, or the edge into an older graph
    value: Tensor | None  # None if backward does not reach it

    @property
    def identity(self) -> Hashable:
        return _identity(self.source)


@dataclass
class Evaluation:
    outputs: dict[str, Tensor]
    input_types: list[torch.dtype]
    gradients: list[Gradient] = field(default_factory=list)


def evaluate(variant: Variant, order: Sequence[str] = ()) -> Evaluation:
    """Call a variant once. Outputs with the names in `order` take that order, which decides their upstream gradient."""
    with variant.blamed():
        outputs = _values(variant.call())
        outputs = {path: outputs[path] for path in order} if set(order) == set(outputs) else outputs
        evaluation = _evaluation(variant, outputs)
        if variant.runs_backward:
            sources, backward = variant.backward.prepare(list(outputs.values()))
            found = {
                _identity(source): Gradient(None, source, None if value is None else _on_host(value))
                for source, value in zip(sources, backward(), strict=True)
            }
            for name, source in _named_sources(variant).items():
                reached = found.pop(id(source), None)
                evaluation.gradients.append(Gradient(name, source, reached.value if reached else None))
            evaluation.gradients += found.values()
    return evaluation


def evaluate_with_numpy(reference: Variant) -> Evaluation:
    args, kwargs = with_tensors((reference.args, reference.kwargs), _as_array)
    with reference.blamed():
        return _evaluation(reference, _values(reference.function(*args, **kwargs)))


def given_gradients(
    backward: Callable[..., Any], reference: Variant, evaluation: Evaluation, owner: Variant, numpy: bool
) -> list[Gradient]:
    """Call the user's `reference_backward`, whose gradients may go on with the parameters of `owner`."""
    upstream = [upstream_gradient(at, each) for at, each in enumerate(evaluation.outputs.values())]
    if not numpy:
        device = next((each.device for each in reference.inputs.values()), None)
        upstream = [each.to(device) for each in upstream]
    arguments = (upstream[0] if len(upstream) == 1 else tuple(upstream), *reference.args), reference.kwargs
    args, kwargs = with_tensors(arguments, _as_array if numpy else Tensor.detach)
    call = Variant("reference_backward", backward, args, kwargs)
    with call.blamed():
        returned = call.call()
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    inputs = {name: each for name, each in reference.inputs.items() if each.requires_grad}
    sources = inputs | {name: each for name, each in owner.parameters.items() if each.requires_grad}
    if len(values) not in (len(inputs), len(sources)):
        raise StepscopeError(
            f"reference_backward returned {len(values)} gradients; it must return one, or None, for each input "
            f"that requires grad, and may go on with each parameter: {', '.join(sources) or 'there are none'}"
        )
    gradients: dict[int, Gradient] = {}
    for (name, source), value in zip(sources.items(), values, strict=False):
        if value is not None:
            # A tensor that was given twice gets the sum.
            earlier = gradients.get(id(source))
            total = _on_host(value) if earlier is None else _on_host(value) + _on_host(earlier.value)
            gradients[id(source)] = Gradient(earlier.name if earlier else name, source, total)
    return list(gradients.values())


def _on_host(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.from_numpy(np.array(value, order="C"))
    value = value.detach()
    if value.is_nested:
        return torch.cat([_on_host(each).flatten() for each in value.unbind()])
    dense = value.dequantize() if value.is_quantized else value.to_dense()
    return dense.to("cpu", copy=True).resolve_conj().resolve_neg()  # type: ignore[no-any-return]


def _evaluation(variant: Variant, outputs: dict[str, Any]) -> Evaluation:
    types = [each.dtype for each in variant.inputs.values()]
    return Evaluation({path: _on_host(value) for path, value in outputs.items()}, types)


def _values(output: object) -> dict[str, Any]:
    return {path: leaf for path, leaf in leaves(output, "output") if isinstance(leaf, Number) or hasattr(leaf, "dtype")}


def _named_sources(variant: Variant) -> dict[str, Tensor]:
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, source in (variant.inputs | variant.parameters).items():
        if is_differentiable(source):
            first_names.setdefault(id(source), (name, source))
    return dict(first_names.values())


def _identity(source: Any) -> Hashable:
    return id(source) if isinstance(source, Tensor) else tuple(source[:2])


def _as_array(tensor: Tensor) -> Any:
    values = _on_host(tensor)
    numpy_lacks_it = values.is_floating_point() and values.dtype not in (torch.float16, torch.float64)
    return (values.float() if numpy_lacks_it else values).numpy()
