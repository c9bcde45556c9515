"""Finds an operator's formula, and applies it to recorded arguments."""

import math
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
_NUMBERED = re.compile(r"(sglang_profiler::\w+)_\d+")  # SGLang numbers the functions that it wraps for a profile.
_IN_ATEN = {"truediv": "div", "mod": "remainder", "floordiv": "floor_divide", "and": "bitwise_and", "or": "bitwise_or"}
# Arguments of another overload or version than the formula's make it fail in any of these ways.
_NO_ANSWER = (NotRecorded, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
# A tensor without strides is sparse, or in oneDNN's dense layout. These families take only the latter.
_NEVER_SPARSE = (Family.CONVOLUTION, Family.NORMALISATION, Family.POOLING, Family.RECURRENT)
# These backward operators cost a multiple of their forward operator, if that is of the family given.
_MULTIPLES_OF_FORWARD = {
    **dict.fromkeys(qualified("mm bmm"), (Family.MATMUL, 1)),
    **dict.fromkeys(qualified("convolution_backward cudnn_convolution_backward"), (Family.CONVOLUTION, 2)),
    **dict.fromkeys(qualified("_masked_scale native_dropout_backward"), (Family.POINTWISE, 1)),
}
# The arguments of these backward operators are shaped like the forward's arguments at the positions given.
_ARGUMENTS_FROM_FORWARD = {
    **dict.fromkeys(qualified("_softmax_backward_data _log_softmax_backward_data threshold_backward"), (0, 0)),
    **dict.fromkeys(qualified("gelu_backward silu_backward sigmoid_backward tanh_backward"), (0, 0)),
    **dict.fromkeys(qualified("nll_loss_backward mse_loss_backward"), (0, 0, 1)),
    **dict.fromkeys(qualified("cudnn_batch_norm_backward native_batch_norm_backward"), (0, 0, 1)),
    "aten::native_layer_norm_backward": (0, 0, 1, 1, 1, 2),
}
COSTED_FROM_FORWARD = _MULTIPLES_OF_FORWARD.keys() | _ARGUMENTS_FROM_FORWARD.keys()


class TensorInfo(NamedTuple):
    """What is known of a call's tensors from elsewhere: from torch's Python code, or only a type, from its kernel."""

    length: int  # of the call's lists of tensors, or 0 if only a type is known
    elements: int
    dtype: str


def formula_for(name: str) -> Formula | None:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if is_fused(name):
        return FUSED
    if numbered := _NUMBERED.fullmatch(name):
        return BUILT_IN.get(numbered[1])
    found = BUILT_IN.get(aten_name(name))
    return found._replace(is_wrapper=True) if found else None


def aten_name(name: str) -> str:
    """Translate the name of a Python call, as PyProf's markers have it, to that of its operator."""
    if not (call := _PYTHON_CALL.fullmatch(name)):
        return name
    if special := _PYTHON_OPERATOR.fullmatch(call[1]):
        return f"aten::{_IN_ATEN.get(special[2], special[2])}{'_' if special[1] else ''}"
    return f"aten::{call[1]}"


def evaluate(name: str, formula: Formula, recorded: RecordedInputs, info: TensorInfo | None = None) -> OpCost | None:
    """Return the cost of one call, or None if the capture does not tell enough."""
    try:
        if _lacks_strides(recorded.shapes, recorded.strides) and not (formula.family in _NEVER_SPARSE or "mkl" in name):
            return None  # How many values a sparse tensor stores is not recorded.
        positional, keywords = rebuild(recorded)
        if info and info.length:
            positional = _with_lists(name, positional, recorded, info)
        elif info:
            _give_type(positional, info.dtype)
        cost = formula(positional, keywords)
        return _finished(cost._replace(assumed=True) if info and not info.length else cost, positional)
    except _NO_ANSWER:
        return None


def evaluate_arguments(formula: Formula, positional: list[Any]) -> OpCost | None:
    """Return the cost of a call whose arguments are known without a trace, as in a compiled graph."""
    try:
        return _finished(formula(positional, {}), positional)
    except _NO_ANSWER:
        return None


def evaluate_by_inner_calls(
    name: str, formula: Formula, recorded: RecordedInputs, calls: Sequence[tuple[str, RecordedInputs]]
) -> OpCost | None:
    try:
        return evaluate(name, formula.given([(called, rebuild(inputs)[0]) for called, inputs in calls]), recorded)
    except _NO_ANSWER:
        return None


def evaluate_by_result(
    name: str, recorded: RecordedInputs, following: Sequence[RecordedInputs], info: TensorInfo | None
) -> OpCost | None:
    """Cost a forward convolution whose strides were not recorded, from the inputs of the operators that follow it."""
    try:
        positional = rebuild(recorded)[0]
        _give_type(positional, info.dtype if info else None)
        seen = [each for later in following for each in rebuild(later)[0][:1] if isinstance(each, Tensor)]
        return _finished(convolution_with_result(positional[0], positional[1], seen, "transpose" in name), positional)
    except _NO_ANSWER:
        return None


def can_use_result(name: str) -> bool:
    """Say whether `evaluate_by_result` applies: the input and weight come first, and only the name says transposed."""
    formula = BUILT_IN.get(name)
    is_forward = formula and formula.family is Family.CONVOLUTION and "backward" not in name
    return bool(formula and is_forward and "transposed" not in (formula.parameters or ()))


def cost_from_forward(name: str, forward: CostedCall, inputs: RecordedInputs) -> CostedCall | None:
    """Cost a backward operator that has no shapes from its forward, which is all that PyProf's markers describe."""
    if places := _ARGUMENTS_FROM_FORWARD.get(name):
        rearranged = RecordedInputs(*([each[at] for at in places if at < len(each)] for each in inputs))
        cost = evaluate(name, BUILT_IN[name], rearranged)
        return CostedCall(cost._replace(assumed=True), BUILT_IN[name].family) if cost else None
    family, times = _MULTIPLES_OF_FORWARD[name]
    if family is not forward.family:
        return None
    flops, moved = (amount and amount * times for amount in forward.cost[:2])
    return CostedCall(forward.cost._replace(flops=flops, bytes=moved, assumed=True), family)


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


def _with_lists(name: str, positional: list[Any], recorded: RecordedInputs, info: TensorInfo) -> list[Any]:
    """Give the lists their type, and one tensor to stand for each list that was too long to record."""
    # An optimizer also counts its steps with these calls, in lists that hold one float32 for each parameter.
    counts_steps = name == "aten::_foreach_sub_" or (
        name == "aten::_foreach_add_" and recorded.types[1] != "TensorList" and positional[-1] == 1
    )
    elements, dtype = (info.length, "float32") if counts_steps else (info.elements, info.dtype)
    whole = [Tensor((elements,), dtype)] if info.length > _LONGEST_RECORDED_LIST else []
    return [
        ([Tensor(each.shape, dtype) for each in argument] or whole) if kind == "TensorList" else argument
        for argument, kind in zip(positional, recorded.types, strict=True)
    ]


def _finished(cost: OpCost, positional: list[Any]) -> OpCost | None:
    """Round the amounts, turn NaN into None, and refuse amounts that a damaged trace has made absurd."""
    flops, moved = (None if amount is None or math.isnan(amount) else round(amount) for amount in cost[:2])
    if (flops is None and moved is None) or not all(0 <= (amount or 0) < 1 << 62 for amount in (flops, moved)):
        return None
    dtype = cost.dtype or next((each.dtype for each in positional if isinstance(each, Tensor)), None)
    return OpCost(flops, moved, dtype, *cost[3:])
