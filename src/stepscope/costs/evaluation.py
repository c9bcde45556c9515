"""Finds an operator's formula, and applies it to recorded arguments."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepscope.costs import formulas  # noqa: F401  (registers them)
from stepscope.costs.arguments import NotRecorded, RecordedInputs, Tensor, rebuild
from stepscope.costs.formulas.convolution import convolution_with_result
from stepscope.costs.formulas.fused import FUSED, is_fused
from stepscope.costs.model import BUILT_IN, CostedCall, Family, Formula, OpCost, qualified

_LONGEST_RECORDED_LIST = 30
_PYTHON_CALL = re.compile(r"(?:torch(?:\.nn\.functional)?|Tensor)\.(\w+)")
_PYTHON_OPERATOR = re.compile(r"__(?:r(?=add|sub|mul|truediv|pow)|(i))?(\w+)__")
_IN_ATEN = {"truediv": "div", "mod": "remainder", "floordiv": "floor_divide", "and": "bitwise_and", "or": "bitwise_or"}
# Arguments of another overload or version than the formula's make it fail in any of these ways.
_NO_ANSWER = (NotRecorded, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
# A tensor without strides is sparse, or in oneDNN's dense layout. These take only the latter.
_NEVER_SPARSE = (Family.CONVOLUTION, Family.NORMALISATION, Family.POOLING, Family.RECURRENT)


class TensorInfo(NamedTuple):
    """What is known of a call's tensors from elsewhere: from torch's Python code, or only a type, from its kernel."""

    length: int  # of its lists of tensors
    elements: int
    dtype: str


def formula_for(name: str) -> Formula | None:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if is_fused(name):
        return FUSED
    found = BUILT_IN.get(aten_name(name))
    return found and found._replace(is_wrapper=True)


def aten_name(name: str) -> str:
    """PyProf's markers name the Python call."""
    if not (call := _PYTHON_CALL.fullmatch(name)):
        return name
    if special := _PYTHON_OPERATOR.fullmatch(call[1]):
        return f"aten::{_IN_ATEN.get(special[2], special[2])}{'_' if special[1] else ''}"
    return f"aten::{call[1]}"


def evaluate(name: str, formula: Formula, recorded: RecordedInputs, hint: TensorInfo | None = None) -> OpCost | None:
    try:
        if _lacks_strides(recorded.shapes, recorded.strides) and not (formula.family in _NEVER_SPARSE or "mkl" in name):
            return None  # how many values a sparse tensor stores is not recorded
        positional, keywords = rebuild(recorded)
        if hint and hint.length:
            positional = _with_lists(name, positional, recorded, hint)
        elif hint:
            _give_type(positional, hint.dtype)
        cost = formula(positional, keywords)
        return _finished(cost._replace(assumed=True) if hint and not hint.length else cost, positional)
    except _NO_ANSWER:
        return None


def evaluate_by_result(
    name: str, recorded: RecordedInputs, following: Sequence[RecordedInputs], hint: TensorInfo | None
) -> OpCost | None:
    """A forward convolution whose strides were not recorded, from the inputs of the operators that follow it."""
    try:
        positional = rebuild(recorded)[0]
        _give_type(positional, hint and hint.dtype)
        seen = [each for later in following for each in rebuild(later)[0][:1] if isinstance(each, Tensor)]
        return _finished(convolution_with_result(positional[0], positional[1], seen, "transpose" in name), positional)
    except _NO_ANSWER:
        return None


def can_use_result(name: str) -> bool:
    """These take the input and the weight first, and are transposed only if their name says so."""
    formula = BUILT_IN.get(name)
    is_forward = formula and formula.family is Family.CONVOLUTION and "backward" not in name
    return bool(formula and is_forward and "transposed" not in (formula.parameters or ()))


def _lacks_strides(shapes: list[Any], strides: list[Any]) -> bool:
    return any(
        shape and (_lacks_strides(shape, gaps) if isinstance(shape[0], list) else gaps == [])
        for shape, gaps in zip(shapes, strides, strict=False)
    )


def _give_type(arguments: list[Any], dtype: str | None) -> None:
    for argument in arguments:
        if isinstance(argument, Tensor):
            argument.dtype = argument.dtype or dtype
        elif isinstance(argument, list):
            _give_type(argument, dtype)


def _with_lists(name: str, positional: list[Any], recorded: RecordedInputs, hint: TensorInfo) -> list[Any]:
    """Give the lists their type, and one tensor to stand for each list that was too long to record."""
    counts_steps = name == "aten::_foreach_sub_" or (
        name == "aten::_foreach_add_" and recorded.types[1] != "TensorList" and positional[-1] == 1
    )
    elements, dtype = (hint.length, "float32") if counts_steps else (hint.elements, hint.dtype)
    whole = [Tensor((elements,), dtype)] if hint.length > _LONGEST_RECORDED_LIST else []
    return [
        ([Tensor(each.shape, dtype) for each in argument] or whole) if kind == "TensorList" else argument
        for argument, kind in zip(positional, recorded.types, strict=True)
    ]


def _finished(cost: OpCost, positional: list[Any]) -> OpCost | None:
    flops, moved = (None if amount is None or amount != amount else round(amount) for amount in cost[:2])
    if (flops is None and moved is None) or not all(0 <= (amount or 0) < 1 << 62 for amount in (flops, moved)):
        return None
    dtype = cost.dtype or next((each.dtype for each in positional if isinstance(each, Tensor)), None)
    return OpCost(flops, moved, dtype, *cost[3:])


# MERGED The cost of a backward operator that has no shapes, from its forward. PyProf's markers describe only the forward.

# These cost a multiple of a forward operator of that family.
_MULTIPLES = {
    **dict.fromkeys(qualified("mm bmm"), (Family.MATMUL, 1)),
    **dict.fromkeys(qualified("convolution_backward cudnn_convolution_backward"), (Family.CONVOLUTION, 2)),
    **dict.fromkeys(qualified("_masked_scale native_dropout_backward"), (Family.POINTWISE, 1)),
}
# The arguments of these are shaped like the forward's arguments at those places.
_PLACES = {
    **dict.fromkeys(qualified("_softmax_backward_data _log_softmax_backward_data threshold_backward"), (0, 0)),
    **dict.fromkeys(qualified("gelu_backward silu_backward sigmoid_backward tanh_backward"), (0, 0)),
    **dict.fromkeys(qualified("nll_loss_backward mse_loss_backward"), (0, 0, 1)),
    **dict.fromkeys(qualified("cudnn_batch_norm_backward native_batch_norm_backward"), (0, 0, 1)),
    "aten::native_layer_norm_backward": (0, 0, 1, 1, 1, 2),
}
COSTED_FROM_FORWARD = _MULTIPLES.keys() | _PLACES.keys()


def cost_from_forward(name: str, forward: CostedCall, inputs: RecordedInputs) -> CostedCall | None:
    if places := _PLACES.get(name):
        rearranged = RecordedInputs(*([each[at] for at in places if at < len(each)] for each in inputs))
        cost = evaluate(name, BUILT_IN[name], rearranged)
        return cost and CostedCall(cost._replace(assumed=True), BUILT_IN[name].family)
    family, times = _MULTIPLES[name]
    if family is not forward.family:
        return None
    flops, moved = (amount and amount * times for amount in forward.cost[:2])
    return CostedCall(forward.cost._replace(flops=flops, bytes=moved, assumed=True), family)
