"""Arithmetic and activations, element by element. Each add, multiply, comparison or library function is 1 FLOP."""

from math import prod
from typing import Any

from stepscope.costs import dtypes
from stepscope.costs.arguments import UNRECORDED, NotRecorded, Tensor, broadcast, bytes_of, item_size
from stepscope.costs.model import Family, OpCost, costs

_FUNCTIONS = (
    "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh erf erfc erfinv lgamma digamma"
)
# Each row has operators, how many of their arguments can be tensors, the FLOPs of an element, and the result's type.
_TABLE: list[tuple[str, int, int, str]] = [
    ("neg abs sign sgn floor ceil round trunc frac square relu threshold bitwise_not", 1, 1, "same"),
    (_FUNCTIONS, 1, 1, "floating"),
    ("add sub rsub mul pow remainder fmod floor_divide maximum minimum fmax fmin copysign", 2, 1, "same"),
    ("clamp_min clamp_max bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", 2, 1, "same"),
    ("div true_divide atan2 hypot", 2, 1, "floating"),
    ("eq ne lt le gt ge logical_and logical_or logical_xor", 2, 1, "bool"),
    ("logical_not isnan isinf isneginf isposinf signbit", 1, 1, "bool"),
    ("clamp clip", 3, 2, "same"),
    ("where masked_fill", 3, 1, "same"),
    ("addcmul addcdiv lerp", 3, 3, "same"),
    ("xlogy _prelu_kernel", 2, 2, "same"),
    ("hardtanh relu6 leaky_relu hardshrink", 1, 2, "same"),
    ("sigmoid logit softshrink nan_to_num", 1, 3, "floating"),
    ("silu hardsigmoid elu celu selu softplus log_sigmoid_forward", 1, 4, "same"),
    ("gelu hardswish mish", 1, 5, "same"),
    ("threshold_backward", 2, 1, "same"),
    ("hardtanh_backward leaky_relu_backward hardshrink_backward softshrink_backward", 2, 2, "same"),
    ("native_dropout_backward _masked_scale", 2, 2, "same"),
    ("sigmoid_backward tanh_backward logit_backward hardsigmoid_backward", 2, 3, "same"),
    ("hardswish_backward softplus_backward log_sigmoid_backward _prelu_kernel_backward", 2, 5, "same"),
    ("silu_backward", 2, 8, "same"),
    ("gelu_backward mish_backward", 2, 11, "same"),
]
OPERATIONS = {name: (operands, each, kind) for names, operands, each, kind in _TABLE for name in names.split()}
# Autograd saves something that these compute. All others save what they need before they compute.
_SAVE_A_RESULT = "relu sigmoid tanh tan exp exp2 expm1 sqrt rsqrt reciprocal sgn hypot copysign log_sigmoid_forward"
SAVE_A_RESULT = frozenset(_SAVE_A_RESULT.split())
_SCALES_ITS_SECOND = ("add", "sub", "rsub")
# These once took their scale first, so PyProf's markers have calls such as `p.add_(-lr, gradient)`.
_ONCE_SCALE_FIRST = ("add", "sub", "addcmul", "addcdiv")


def pointwise(*arguments: Any, name: str, in_place: bool = False) -> OpCost:
    operands, each, kind = OPERATIONS[name]
    if name in _ONCE_SCALE_FIRST and len(arguments) == operands + 1 and isinstance(arguments[1], int | float):
        arguments = (arguments[0], *arguments[2:], arguments[1]) if isinstance(arguments[-1], Tensor) else arguments
    tensors = [argument for argument in arguments[:operands] if isinstance(argument, Tensor)]
    if not tensors:
        raise NotRecorded
    # A number reaches most operators as a tensor without dimensions, which has no say in the result's type.
    sized = [tensor for tensor in tensors if tensor.shape] or tensors[:1]
    elements = prod(broadcast(*(tensor.shape for tensor in sized)))
    dtype = tensors[0].dtype if in_place else dtypes.promoted(tensor.dtype for tensor in sized)
    if kind == "floating" and dtype and not dtypes.is_floating(dtype):
        dtype = "float32"
    if name in _SCALES_ITS_SECOND and len(arguments) > 2 and arguments[2] is not UNRECORDED:
        each += isinstance(arguments[2], int | float) and arguments[2] != 1
    result_size = 1 if kind == "bool" and not in_place else item_size(dtype)
    return OpCost(each * elements, bytes_of(*sized) + elements * result_size, dtype)


for _name in OPERATIONS:
    costs(Family.POINTWISE, _name, wrappers=True, name=_name)(pointwise)
    costs(Family.POINTWISE, f"{_name}_", wrappers=True, name=_name, in_place=True)(pointwise)


@costs(Family.POINTWISE, "glu", "input")
def glu(input: Tensor) -> OpCost:
    return OpCost(2 * input.numel(), input.nbytes + input.dense_bytes / 2)


@costs(Family.POINTWISE, "elu_backward", "gradient _ _ _ _ input")
@costs(Family.POINTWISE, "glu_backward", "gradient input")
def linear_unit_backward(gradient: Tensor, input: Tensor) -> OpCost:
    return OpCost(4 * input.numel(), bytes_of(gradient, input) + input.dense_bytes)


@costs(Family.POINTWISE, "native_dropout _fused_dropout", "input p", wrappers=True)
@costs(Family.POINTWISE, "torch.nn.functional.dropout", "input p training", wrappers=True)
def dropout(input: Tensor, p: Any = 0.5, training: bool = True) -> OpCost:
    """Dropout writes a mask as well as its result. Drawing random numbers is not counted."""
    if not training or (p is not UNRECORDED and p == 0):
        return OpCost(0, 0)
    return OpCost(2 * input.numel(), input.nbytes + input.dense_bytes + input.numel())
