"""Normalisations, by the operations that each element takes part in."""

from functools import partial
from typing import Any

from stepscope.costs.arguments import UNRECORDED, Tensor, bytes_of
from stepscope.costs.model import Family, OpCost, costs

_normalisation = partial(costs, Family.NORMALISATION)
_WITH_STATISTICS = "input weight bias mean variance"

_STATISTICS = 3  # a sum, a square and its sum
_CENTRE_AND_SCALE = 2
RMS = 3  # a square, its sum and the scaling
_GRADIENT = 10  # normalising again 2, the weight 1, two sums 3, and 4 to combine them
_RMS_GRADIENT = 7


@_normalisation("native_layer_norm", "input _ weight bias")
@_normalisation("layer_norm group_norm", "input _ weight bias", wrappers=True)
@_normalisation("native_group_norm", "input weight bias")
@_normalisation("_fused_rms_norm rms_norm", "input _ weight", wrappers=True, each=RMS)
@_normalisation("_weight_norm_interface", "input weight", each=RMS)
def layer_norm(
    input: Tensor, weight: Any = None, bias: Any = None, each: int = _STATISTICS + _CENTRE_AND_SCALE
) -> OpCost:
    each += isinstance(weight, Tensor) + isinstance(bias, Tensor)
    return OpCost(each * input.numel(), bytes_of(input, weight, bias) + input.dense_bytes)


@_normalisation("native_batch_norm cudnn_batch_norm miopen_batch_norm", f"{_WITH_STATISTICS} training")
@_normalisation("batch_norm instance_norm", f"{_WITH_STATISTICS} training", wrappers=True)
@_normalisation("_native_batch_norm_legit _batch_norm_with_update", _WITH_STATISTICS, wrappers=True, training=True)
@_normalisation("_native_batch_norm_legit_no_training _batch_norm_no_update", _WITH_STATISTICS, wrappers=True)
@_normalisation("batch_norm_elemt", _WITH_STATISTICS)
def batch_norm(input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: Any = False) -> OpCost:
    """With stored statistics, everything folds into one multiply-add an element."""
    moved = bytes_of(input, weight, bias, mean, variance) + input.dense_bytes
    if training is UNRECORDED or training:
        return layer_norm(input, weight, bias)._replace(bytes=moved, assumed=training is UNRECORDED)
    return OpCost(2 * input.numel(), moved)


@_normalisation("batch_norm_stats", "input")
def statistics(input: Tensor) -> OpCost:
    return OpCost(_STATISTICS * input.numel(), input.nbytes)


@_normalisation("batch_norm_backward_reduce", "gradient input")
def gradient_sums(gradient: Tensor, input: Tensor) -> OpCost:
    return OpCost(4 * input.numel(), bytes_of(gradient, input))


@_normalisation("native_layer_norm_backward", "gradient input _ _ _ weight")
@_normalisation("native_group_norm_backward", "gradient input _ _ weight")
@_normalisation("native_batch_norm_backward batch_norm_backward", "gradient input weight")
@_normalisation("cudnn_batch_norm_backward miopen_batch_norm_backward", "input gradient weight")
@_normalisation("batch_norm_backward_elemt", "gradient input", each=6)
@_normalisation("_fused_rms_norm_backward", "gradient input _ _ weight", each=_RMS_GRADIENT, has_bias=False)
@_normalisation("_weight_norm_interface_backward", "gradient input weight", each=_RMS_GRADIENT, has_bias=False)
def backward(
    gradient: Tensor, input: Tensor, weight: Any = None, each: int = _GRADIENT, has_bias: bool = True
) -> OpCost:
    # The weight is read, and its gradient and the bias's are summed and written.
    affine = 3 if has_bias else 2
    if isinstance(weight, Tensor):
        each += affine
    return OpCost(each * input.numel(), bytes_of(gradient, input) + input.dense_bytes + affine * bytes_of(weight))
