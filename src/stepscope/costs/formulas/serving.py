"""The small fused operators of vLLM, SGLang and AMD's AITER. Most are given the tensor that takes their result."""

from functools import partial
from typing import Any

from stepscope.costs.arguments import Tensor, bytes_of
from stepscope.costs.formulas.normalisation import RMS
from stepscope.costs.formulas.pointwise import OPERATIONS
from stepscope.costs.model import Family, OpCost, costs

_normalisation = partial(costs, Family.NORMALISATION)
_pointwise = partial(costs, Family.POINTWISE)
_SILU, _GELU = (OPERATIONS[name][1] for name in ("silu", "gelu"))
_ROTATION = 3  # two multiplies and an add


@_normalisation("_C::rms_norm aiter::rmsnorm sgl_kernel::rmsnorm sgl_kernel::gemma_rmsnorm", "result input weight")
@_normalisation("aiter::rms_norm", "input weight")
@_normalisation(
    "_C::fused_add_rms_norm sgl_kernel::fused_add_rmsnorm sgl_kernel::gemma_fused_add_rmsnorm", "input residual weight"
)
@_normalisation("aiter::add_rmsnorm aiter::rmsnorm2d_fwd_with_add_ck", "result input residual _ weight")
@_normalisation("_C::rms_norm_static_fp8_quant", "result input weight", scales=1)
@_normalisation("_C::fused_add_rms_norm_static_fp8_quant", "result input residual weight", scales=1)
def rms_norm(input: Tensor, weight: Any, result: Any = None, residual: Any = None, scales: int = 0) -> OpCost:
    """A residual is added to the input first, and that sum is written as well."""
    each = RMS + isinstance(weight, Tensor) + isinstance(residual, Tensor) + scales
    moved = bytes_of(input, weight) + (result or input).dense_bytes + 2 * bytes_of(residual)
    return OpCost(each * input.numel(), moved, input.dtype)


@_pointwise("_C::silu_and_mul _C::mul_and_silu sgl_kernel::silu_and_mul", "result input", each=_SILU + 1)
@_pointwise("_C::silu_and_mul_quant", "result input", each=_SILU + 2)
@_pointwise("_C::gelu_and_mul _C::gelu_tanh_and_mul", "result input", each=_GELU + 1)
@_pointwise("sgl_kernel::gelu_and_mul sgl_kernel::gelu_tanh_and_mul", "result input", each=_GELU + 1)
@_pointwise("_C::gelu_new _C::gelu_fast", "result input", each=_GELU)
def activation(result: Tensor, input: Tensor, each: int) -> OpCost:
    return OpCost(each * result.numel(), input.nbytes + result.dense_bytes, input.dtype)


@_pointwise("_C::static_scaled_fp8_quant _C::static_scaled_int8_quant", "result input scales", each=1)
@_pointwise("_C::dynamic_scaled_fp8_quant _C::dynamic_scaled_int8_quant", "result input scales")
@_pointwise("_C::dynamic_per_token_scaled_fp8_quant", "result input scales")
@_pointwise("_C::per_token_group_fp8_quant _C::per_token_group_quant_int8", "input result scales")
@_pointwise("sgl_kernel::sgl_per_token_quant_fp8 sgl_kernel::sgl_per_token_group_quant_8bit", "input result scales")
def quantise(input: Tensor, result: Tensor, scales: Tensor, each: int = 3) -> OpCost:
    """Finding a scale takes an absolute value and a comparison, and applying it a multiply."""
    return OpCost(each * input.numel(), bytes_of(input, scales) + result.dense_bytes, input.dtype)


@_pointwise("_C::rotary_embedding sgl_kernel::rotary_embedding", "positions query key head_width angles")
def rotate(positions: Tensor, query: Tensor, key: Any, head_width: int, angles: Tensor) -> OpCost:
    """Each head is rotated in place, as far as the table of angles is wide. A token reads one row of that table."""
    width = angles.shape[-1]
    rotated = sum(each.numel() for each in (query, key) if isinstance(each, Tensor)) // head_width * width
    moved = positions.nbytes + positions.numel() * width * angles.itemsize + 2 * rotated * query.itemsize
    return OpCost(_ROTATION * rotated, moved, query.dtype)


@costs(Family.COPY, "_C_cache_ops::reshape_and_cache _C_cache_ops::reshape_and_cache_flash", "key value cache _ slots")
@costs(Family.COPY, "sglang::store_cache", "key value cache _ slots")
def store_in_cache(key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> OpCost:
    """Only the new tokens' slots are written. Keys and values can be padded beyond those."""
    elements = (key.numel() + value.numel()) // key.shape[0] * slots.numel()
    return OpCost(0, slots.nbytes + elements * (key.itemsize + cache.itemsize))
