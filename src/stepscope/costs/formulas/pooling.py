"""Pooling and resampling."""

from functools import partial
from math import prod
from typing import Any

from stepscope.costs.arguments import Tensor, bytes_of, per_dimension
from stepscope.costs.dtypes import INDEX_BYTES
from stepscope.costs.model import Family, OpCost, costs

_pooling = partial(costs, Family.POOLING)
# Each operator has its number of spatial dimensions, and the number of inputs that are blended into one output.
_RESAMPLINGS = {
    **{f"{kind}{d}d": (d, 0) for kind in ("upsample_nearest", "_upsample_nearest_exact") for d in (1, 2, 3)},
    "upsample_linear1d": (1, 2),
    "upsample_bilinear2d": (2, 4),
    "upsample_trilinear3d": (3, 8),
    "upsample_bicubic2d": (2, 16),
}


def pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    *,
    dimensions: int,
    index_bytes: int = 0,
) -> OpCost:
    settings = [per_dimension(each, dimensions) for each in (kernel_size, stride or kernel_size, padding, dilation)]
    results = prod(input.shape[:-dimensions])
    for size, window, step, pad, gap in zip(input.shape[-dimensions:], *settings, strict=True):
        last = (size + 2 * pad - gap * (window - 1) - 1 + (step - 1 if ceil_mode else 0)) // step
        results *= last + 1 if last * step < size + pad else last  # A window may not start in the padding.
    return OpCost(results * prod(settings[0]), input.nbytes + results * (input.itemsize + index_bytes))


def adaptive_pool(input: Tensor, output_size: Any, *, dimensions: int, index_bytes: int = 0) -> OpCost:
    results = prod(input.shape[:-dimensions]) * prod(per_dimension(output_size, dimensions))
    return OpCost(max(input.numel(), results), input.nbytes + results * (input.itemsize + index_bytes))


def max_pool_backward(gradient: Tensor, input: Tensor, indices: Tensor) -> OpCost:
    return OpCost(gradient.numel(), bytes_of(gradient, indices) + input.dense_bytes)


def average_pool_backward(gradient: Tensor, input: Tensor, kernel_size: Any = None, *, dimensions: int) -> OpCost:
    spread = input.numel() if kernel_size is None else gradient.numel() * prod(per_dimension(kernel_size, dimensions))
    return OpCost(spread, gradient.nbytes + input.dense_bytes)


def resample(input: Tensor, output_size: list[int], *, dimensions: int, blended: int) -> OpCost:
    results = prod(input.shape[:-dimensions]) * prod(output_size)
    return OpCost(2 * blended * results, input.nbytes + results * input.itemsize)


def resample_backward(gradient: Tensor, input_size: list[int], *, blended: int) -> OpCost:
    return OpCost(max(2 * blended, 1) * gradient.numel(), gradient.nbytes + prod(input_size) * gradient.itemsize)


for _n in (1, 2, 3):
    _sized = partial(_pooling, dimensions=_n)
    _MAX = "input kernel_size stride padding dilation ceil_mode"
    _sized(f"max_pool{_n}d mkldnn_max_pool{_n}d", _MAX, wrappers=True)(pool)
    _sized(f"max_pool{_n}d_with_indices", _MAX, wrappers=True, index_bytes=INDEX_BYTES)(pool)
    _sized(f"avg_pool{_n}d", "input kernel_size stride padding ceil_mode", wrappers=True)(pool)
    _sized(f"adaptive_avg_pool{_n}d _adaptive_avg_pool{_n}d", "input output_size", wrappers=True)(adaptive_pool)
    _sized(f"adaptive_max_pool{_n}d", "input output_size", wrappers=True, index_bytes=INDEX_BYTES)(adaptive_pool)
    _pooling(f"max_pool{_n}d_with_indices_backward", "gradient input _ _ _ _ _ indices")(max_pool_backward)
    _pooling(f"adaptive_max_pool{_n}d_backward", "gradient input indices")(max_pool_backward)
    _sized(f"avg_pool{_n}d_backward", "gradient input kernel_size")(average_pool_backward)
    _sized(f"_adaptive_avg_pool{_n}d_backward", "gradient input")(average_pool_backward)

for _name, (_n, _blended) in _RESAMPLINGS.items():
    _pooling(_name, "input output_size", dimensions=_n, blended=_blended)(resample)
    _pooling(f"{_name}_backward", "gradient _ input_size", blended=_blended)(resample_backward)
