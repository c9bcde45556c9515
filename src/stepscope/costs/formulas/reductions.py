"""Reductions, scans, softmax, and the losses that have kernels of their own."""

from functools import partial
from math import prod
from typing import Any

from stepscope.costs.arguments import UNRECORDED, NotRecorded, Tensor, bytes_of, per_dimension
from stepscope.costs.dtypes import INDEX_BYTES
from stepscope.costs.model import Family, OpCost, costs

_reduction = partial(costs, Family.REDUCTION, wrappers=True)
_loss = partial(costs, Family.LOSS)


@_reduction("sum nansum mean prod amax amin any all count_nonzero", "input dim")
@_reduction("max min", "input dim", with_indices=True)
@_reduction("argmax argmin", "input dim", values=0, with_indices=True)
@_reduction("aminmax", "input dim", each=2, values=2)
@_reduction("norm linalg_vector_norm", "input _ dim", each=2)
@_reduction("var std", "input dim", each=3, wrappers=False)  # A CPU can call `mean` for a part of the work.
@_reduction("var_mean std_mean", "input dim", each=3, values=2, wrappers=False)
@_reduction("logsumexp", "input dim", each=4)
def reduce(input: Tensor, dim: Any = None, each: int = 1, values: int = 1, with_indices: bool = False) -> OpCost:
    if isinstance(dim, Tensor):
        if with_indices:  # This is the larger of two tensors, which another operator computes.
            raise NotRecorded
        dim = None  # The tensor is there to take the result.
    results = 1
    if dim is not UNRECORDED and not isinstance(dim, bool) and dim not in (None, []) and input.shape:
        reduced = {dimension % input.ndim for dimension in per_dimension(dim, 1)}
        results = prod(size for dimension, size in enumerate(input.shape) if dimension not in reduced)
    has_indices = with_indices and (dim is not None or not values)
    moved = input.nbytes + results * (values * input.itemsize + (INDEX_BYTES if has_indices else 0))
    return OpCost(each * input.numel(), moved)


@_reduction("cumsum cumsum_ cumprod cumprod_", "input", each=1)
@_reduction("softmax _softmax log_softmax _log_softmax _safe_softmax _masked_softmax", "input", each=5)
def along_rows(input: Tensor, each: int) -> OpCost:
    """A softmax finds the largest, subtracts it, exponentiates, sums and divides."""
    return OpCost(each * input.numel(), input.nbytes + input.dense_bytes)


@_reduction("_softmax_backward_data _log_softmax_backward_data _masked_softmax_backward", "gradient output")
def softmax_backward(gradient: Tensor, output: Tensor) -> OpCost:
    return OpCost(4 * output.numel(), bytes_of(gradient, output) + output.dense_bytes)


@_loss("mse_loss l1_loss", "input target reduction", each=2)
@_loss("smooth_l1_loss huber_loss soft_margin_loss", "input target reduction", each=4)
@_loss("binary_cross_entropy", "input target _ reduction", each=7)
@_loss("binary_cross_entropy_with_logits", "input target _ _ reduction", wrappers=True, each=7)
def elementwise_loss(input: Tensor, target: Tensor, each: int, reduction: Any = 1) -> OpCost:
    is_reduced = reduction is UNRECORDED or reduction not in (0, "none")
    result = input.itemsize if is_reduced else input.dense_bytes
    return OpCost((each + is_reduced) * input.numel(), bytes_of(input, target) + result)


@_loss("mse_loss_backward", "gradient input target", each=3)
@_loss("smooth_l1_loss_backward huber_loss_backward", "gradient input target", each=4)
@_loss("binary_cross_entropy_backward soft_margin_loss_backward", "gradient input target", each=6)
def elementwise_loss_backward(gradient: Any, input: Tensor, target: Tensor, each: int) -> OpCost:
    return OpCost(each * input.numel(), bytes_of(gradient, input, target) + input.dense_bytes)


@_loss("nll_loss_forward nll_loss2d_forward", "input target")
@_loss("nll_loss", "input target", wrappers=True)
def negative_log_likelihood(input: Tensor, target: Tensor) -> OpCost:
    """Only the target's own score is read."""
    return OpCost(target.numel(), target.nbytes + target.numel() * input.itemsize)


@_loss("nll_loss_backward nll_loss2d_backward", "_ input target")
def negative_log_likelihood_backward(input: Tensor, target: Tensor) -> OpCost:
    return OpCost(target.numel(), target.nbytes + input.dense_bytes)
