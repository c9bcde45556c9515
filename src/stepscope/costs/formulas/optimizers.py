"""Operators on lists of tensors: the steps of a foreach optimizer, and fused updates."""

from collections.abc import Callable
from functools import partial
from typing import Any

from stepscope.costs.arguments import NotRecorded, Tensor
from stepscope.costs.formulas import data_movement, pointwise, reductions
from stepscope.costs.model import Family, OpCost, costs

_optimizer = partial(costs, Family.OPTIMIZER)
_each = partial(_optimizer, wrappers=True)


def _is_tensor_list(argument: object) -> bool:
    return isinstance(argument, list) and all(isinstance(item, Tensor) for item in argument)


@_each("_foreach_norm", single=lambda tensor, *_: reductions.reduce(tensor, each=2))
@_each("_foreach_max", single=reductions.reduce)
@_each(
    "_amp_foreach_non_finite_check_and_unscale_",
    single=lambda tensor, *_: OpCost(2 * tensor.numel(), 2 * tensor.dense_bytes),
)
@costs(Family.COPY, "_foreach_copy_", wrappers=True, single=lambda to, source, *_: data_movement.copy(to, source))
@costs(Family.COPY, "_foreach_zero_", wrappers=True, single=data_movement.fill)
def for_each(*arguments: Any, single: Callable[..., OpCost]) -> OpCost:
    # torch records a list of over 30 tensors as empty.
    count = max(len(argument) for argument in arguments if _is_tensor_list(argument))
    if not count:
        raise NotRecorded
    columns = [argument if _is_tensor_list(argument) and argument else [argument] * count for argument in arguments]
    parts = [single(*row) for row in zip(*columns, strict=True)]
    return OpCost(sum(part.flops or 0 for part in parts), sum(part.bytes or 0 for part in parts), parts[0].dtype)


for _name in pointwise.OPERATIONS:
    _each(f"_foreach_{_name}", single=partial(pointwise.pointwise, name=_name))(for_each)
    _each(f"_foreach_{_name}_", single=partial(pointwise.pointwise, name=_name, in_place=True))(for_each)


def _update(parameters: list[Tensor], each: int, states: int) -> OpCost:
    """Parameters and states are read and written, and gradients read."""
    if not parameters:
        raise NotRecorded
    elements = sum(tensor.numel() for tensor in parameters)
    return OpCost(each * elements, (3 + 2 * states) * elements * parameters[0].itemsize, parameters[0].dtype)


@_optimizer("_fused_adam_ _fused_adamw_", "parameters _ _ _ _ _ _ _ _ weight_decay _ amsgrad")
def adam(parameters: list[Tensor], weight_decay: float, amsgrad: bool) -> OpCost:
    """An element takes 3 FLOPs for the first moment, 4 for the second, 3 for the denominator and 3 for the step."""
    return _update(parameters, (15 if weight_decay else 13) + amsgrad, 2 + amsgrad)


@_optimizer("_fused_sgd_", "parameters _ _ weight_decay momentum _ _ nesterov")
def sgd(parameters: list[Tensor], weight_decay: float, momentum: float, nesterov: bool) -> OpCost:
    return _update(parameters, 2 * (1 + bool(weight_decay) + bool(momentum) + nesterov), bool(momentum))


@_optimizer("_fused_adagrad_", "parameters _ _ _ _ _ weight_decay")
def adagrad(parameters: list[Tensor], weight_decay: float) -> OpCost:
    return _update(parameters, 9 if weight_decay else 7, 1)
