"""Convolutions: each weight meets each position of the output once, or of the input if it is transposed."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

from stepscope.costs.arguments import UNRECORDED, NotRecorded, Tensor, bytes_of, per_dimension
from stepscope.costs.formulas.matmul import multiply_adds, suit_tensor_cores
from stepscope.costs.model import Family, OpCost, costs

_convolution = partial(costs, Family.CONVOLUTION)
_GENERAL = "input weight bias stride padding dilation transposed output_padding groups"
_PADDING_FIRST = "input weight bias padding stride dilation groups"


@_convolution("convolution _convolution", _GENERAL, wrappers=True)
@_convolution("convolution_overrideable", _GENERAL)
@_convolution("conv1d conv2d conv3d", "input weight bias stride padding dilation groups", wrappers=True)
@_convolution(
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    "input weight bias stride padding output_padding groups dilation",
    wrappers=True,
    transposed=True,
)
@_convolution("cudnn_convolution", "input weight padding stride dilation groups")
@_convolution(
    "cudnn_convolution_transpose", "input weight padding output_padding stride dilation groups", transposed=True
)
@_convolution("cudnn_convolution_relu miopen_convolution_relu", "input weight bias stride padding dilation groups")
@_convolution(
    "cudnn_convolution_add_relu miopen_convolution_add_relu", "input weight _ _ bias stride padding dilation groups"
)
@_convolution("miopen_convolution miopen_depthwise_convolution", _PADDING_FIRST)
@_convolution("mkldnn_convolution mkldnn::_convolution_pointwise", _PADDING_FIRST)
@_convolution(
    "miopen_convolution_transpose", "input weight bias padding output_padding stride dilation groups", transposed=True
)
@_convolution("_nnpack_spatial_convolution", "input weight bias padding stride")
@_convolution("_slow_conv2d_forward slow_conv3d_forward", "input weight _ bias stride padding")
@_convolution(
    "_conv_depthwise2d conv_depthwise3d slow_conv_dilated2d slow_conv_dilated3d",
    "input weight _ bias stride padding dilation",
)
@_convolution(
    "slow_conv_transpose2d slow_conv_transpose3d",
    "input weight _ bias stride padding output_padding dilation",
    transposed=True,
)
def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    transposed: bool = False,
    output_padding: Any = 0,
    groups: int = 1,
) -> OpCost:
    dimensions = weight.ndim - 2
    batch, (channels, *image) = prod(input.shape[: -dimensions - 1]), input.shape[-dimensions - 1 :]
    steps, pads, gaps, extras = (
        per_dimension(each, dimensions) for each in (stride, padding, dilation, output_padding)
    )
    reaches = [gap * (size - 1) + 1 for size, gap in zip(weight.shape[2:], gaps, strict=True)]
    sides = zip(image, reaches, steps, pads, extras if transposed else pads, strict=True)
    if transposed:
        grown = ((n - 1) * step - 2 * pad + reach + more for n, reach, step, pad, more in sides)
        result = weight.shape[1] * groups, *grown
    else:
        result = weight.shape[0], *((n + 2 * pad - reach) // step + 1 for n, reach, step, pad, _ in sides)
    cost = _between(Tensor((batch, channels, *image), input.dtype), weight, (batch, *result), transposed)
    settings = _lettered(("pd", "ph", "pw"), pads) | _lettered("ZUV", steps) | _lettered(("dd", "dh", "dw"), gaps)
    sizes = {**(cost.sizes or {}), **settings, "g": channels // weight.shape[1] if not transposed else groups}
    return cost._replace(bytes=bytes_of(input, weight, bias) + batch * prod(result) * input.itemsize, sizes=sizes)


def convolution_with_result(input: Tensor, weight: Tensor, seen_next: Sequence[Tensor], transposed: bool) -> OpCost:
    """Cost a convolution without its strides and padding, taking as its result the next tensor seen that can be."""
    channels = weight.shape[1] if transposed else weight.shape[0]
    for result in seen_next:
        if result.ndim == input.ndim == weight.ndim and result.shape[:2] == (input.shape[0], channels):
            return _between(input, weight, result.shape, transposed)._replace(assumed=True)
    raise NotRecorded


@_convolution("convolution_backward", "gradient input weight _ _ _ _ transposed _ _ wanted", wrappers=True)
@_convolution("convolution_backward_overrideable", "gradient input weight _ _ _ transposed _ _ wanted")
@_convolution("cudnn_convolution_backward miopen_convolution_backward", "input gradient weight", transposed=False)
@_convolution("cudnn_convolution_transpose_backward", "input gradient weight", transposed=True)
def convolution_backward(
    gradient: Tensor, input: Tensor, weight: Tensor, transposed: bool, wanted: Any = UNRECORDED
) -> OpCost:
    """The gradients of the input and of the weight each take as much as the forward."""
    if transposed is UNRECORDED:
        fits_only_transposed = weight.shape[0] != gradient.shape[1]
        transposed = fits_only_transposed or (weight.shape[0] == input.shape[1] and gradient.numel() > input.numel())
    products = 2 if wanted is UNRECORDED else sum(wanted[:2])
    forward = _between(input, weight, gradient.shape, transposed)
    moved = gradient.nbytes + products * (input.dense_bytes + weight.dense_bytes)
    return forward._replace(flops=products * (forward.flops or 0), bytes=moved, assumed=wanted is UNRECORDED)


def _between(input: Tensor, weight: Tensor, result: tuple[int, ...], transposed: bool) -> OpCost:
    batch, channels, *image = input.shape
    if min(result) < 0:
        raise NotRecorded
    positions = batch * prod(image if transposed else result[2:])
    sizes = {"N": batch, "C": channels, **_lettered("DHW", image), "K": result[1]}
    sizes |= _lettered("OPQ", result[2:]) | _lettered("TRS", weight.shape[2:])
    moved = bytes_of(input, weight) + prod(result) * input.itemsize
    aligned = suit_tensor_cores(input, weight.shape[0], weight.shape[1])
    return OpCost(multiply_adds(positions * weight.numel(), input), moved, input.dtype, sizes, aligned)


def _lettered(letters: Sequence[str], values: Sequence[int]) -> dict[str, int]:
    """Name a size for each spatial dimension. The letters are for depth, height and width."""
    return dict(zip(letters[-len(values) :], values, strict=True))
