"""Describes a model for the survey: where it was made, and which remedies its parts allow."""

import inspect
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from stepscope.capture.trial.models import is_lightning, main_dtype, weights_of
from stepscope.capture.trial.sites import user_stack
from stepscope.contract.trials import ModelCall, ModelPart, SeenModel, Site

_LARGE_EMBEDDING = 500_000  # elements
_MOST_PARTS = 16
_SPATIAL_CONVOLUTIONS = nn.Conv2d | nn.ConvTranspose2d | nn.Conv3d | nn.ConvTranspose3d


class Origins:
    """Remembers the user's stack at the making of each module."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[weakref.ref[nn.Module], list[Site]]] = {}

    def module_made(self, args: tuple[Any, ...], _: object) -> None:
        self._made[id(args[0])] = weakref.ref(args[0]), list(user_stack(constructing=args[0]))

    def of(self, module: nn.Module) -> list[Site]:
        """Return the module's stack, from the first call that made no other module of its class."""
        reference, stack = self._made.get(id(module), (None, []))
        if reference is None or reference() is not module:  # A copy is made without its constructor.
            return []
        inside = set(map(id, module.modules()))
        alike = [
            other for key, (each, other) in self._made.items() if type(each()) is type(module) and key not in inside
        ]
        own = (depth for depth in range(len(stack)) if all(other[: depth + 1] != stack[: depth + 1] for other in alike))
        return stack[next(own, len(stack)) :]


def describe(
    number: int,
    model: nn.Module,
    calls: list[ModelCall],
    is_parallel: bool,
    origins: Origins,
    optimizers: Sequence[Any],
) -> SeenModel:
    def parts(paths: Iterator[str]) -> list[ModelPart]:
        found = {path: model.get_submodule(path) for path in paths}
        if len(found) > _MOST_PARTS:
            return []
        return [
            ModelPart(path, origins.of(each), type(each).__module__.startswith("torch."))
            for path, each in found.items()
        ]

    trained = {id(weight) for optimizer in optimizers for weight in weights_of(optimizer)}
    kernels = [each.weight for each in model.modules() if isinstance(each, _SPATIAL_CONVOLUTIONS)]
    kernels = [each for each in kernels if isinstance(each, torch.Tensor) and not nn.parameter.is_lazy(each)]
    children = (name for name, child in model.named_children() if any(True for _ in child.parameters()))
    is_differentiated = optimizers and any(call.differentiated for call in calls)
    return SeenModel(
        number=number,
        parts=parts(children if is_lightning(model) else iter([""])),
        made=origins.of(model),
        calls=calls,
        dtype=str(found[0]).removeprefix("torch.") if (found := main_dtype(model)) else "",
        kernel_ranks=sorted({each.dim() for each in kernels}),
        is_channels_last=any(not each.is_contiguous() for each in kernels),
        is_data_parallel=is_parallel,
        attention=getattr(getattr(model, "config", None), "_attn_implementation", None),
        logits_option=_logits_option(model),
        untrained=parts(_untrained(model, trained)) if is_differentiated else [],
        sparse_candidates=parts(_sparse_candidates(model, optimizers)),
    )


def _logits_option(model: nn.Module) -> str | None:
    """peft's wrapper hands on the keywords that it does not know."""
    inner: Any = model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]
    parameters = inspect.signature(type(inner).forward).parameters if hasattr(inner, "config") else ()
    return next((name for name in ("logits_to_keep", "num_logits_to_keep") if name in parameters), None)


def _untrained(module: nn.Module, trained: set[int], path: str = "") -> Iterator[str]:
    """Yield the largest parts of which no weight is in an optimizer, though some require gradients."""
    weights = list(module.parameters())
    if any(id(weight) in trained for weight in weights):
        for name, child in module.named_children():
            yield from _untrained(child, trained, f"{path}.{name}" if path else name)
    elif any(weight.requires_grad for weight in weights):
        yield path


def _sparse_candidates(model: nn.Module, optimizers: Sequence[Any]) -> Iterator[str]:
    """Momentum and weight decay move the rows that a batch did not touch, so sparse updates would be other updates."""
    alike = {
        id(weight)
        for optimizer in optimizers
        if type(optimizer) in (torch.optim.SGD, torch.optim.Adagrad)
        for group in optimizer.param_groups
        if not (group.get("momentum") or group.get("weight_decay") or group.get("fused"))
        for weight in group["params"]
    }
    for path, module in model.named_modules():
        is_dense = isinstance(module, nn.Embedding | nn.EmbeddingBag) and not module.sparse
        if is_dense and id(module.weight) in alike and module.weight.numel() >= _LARGE_EMBEDDING:
            yield path
