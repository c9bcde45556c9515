"""Matrix products: 2MNK. A bias is where the sums start from, so it adds bytes but no FLOPs."""

from collections.abc import Sequence
from functools import partial
from math import isnan, prod
from typing import Any

from stepscope.costs import dtypes
from stepscope.costs.arguments import UNRECORDED, NotRecorded, Tensor, broadcast, bytes_of, item_size
from stepscope.costs.model import Family, OpCost, costs

_matmul = partial(costs, Family.MATMUL)
_ALIGNMENT_BYTES = 16


def suit_tensor_cores(like: Tensor, *sizes: int) -> bool | None:
    return None if isnan(like.itemsize) else all(size * like.itemsize % _ALIGNMENT_BYTES == 0 for size in sizes)


def multiply_adds(count: int, like: Tensor) -> int:
    return count * (8 if "complex" in (like.dtype or "") else 2)


def _product(left: Tensor, batch: int, rows: int, columns: int, inner: int, moved: float) -> OpCost:
    aligned = suit_tensor_cores(left, columns, inner)
    inner *= 2 if left.dtype == dtypes.FLOAT4_PAIR else 1
    sizes = ({"B": batch} if batch != 1 else {}) | {"M": rows, "N": columns, "K": inner}
    return OpCost(multiply_adds(batch * rows * columns * inner, left), moved, left.dtype, sizes, aligned)


@_matmul("mm bmm", "left right result_type")
@_matmul("mv dot vdot", "left right")
@_matmul("matmul", "left right", wrappers=True)
@_matmul("addmm addmm_ baddbmm baddbmm_ addmv addmv_ _addmm_activation", "bias left right beta")
@_matmul("addbmm addbmm_", "bias left right beta", sums_batch=True)
@_matmul("_int_mm", "left right", result_type=3)
@_matmul("_scaled_mm", "left right left_scale right_scale bias _ result_type")
@_matmul("_scaled_mm_v2", "left right _ _ _ _ _ _ bias result_type")
@_matmul("sgl_kernel::fp8_scaled_mm sgl_kernel::int8_scaled_mm", "left right left_scale right_scale result_type bias")
@_matmul("sgl_kernel::fp8_blockwise_scaled_mm", "left right left_scale right_scale result_type")
def product(
    left: Tensor,
    right: Tensor,
    bias: Any = None,
    beta: Any = 1,
    left_scale: Any = None,
    right_scale: Any = None,
    result_type: Any = None,
    sums_batch: bool = False,
) -> OpCost:
    *left_batch, rows, inner = left.shape if left.ndim > 1 else (1, *left.shape)
    *right_batch, also_inner, columns = right.shape if right.ndim > 1 else (*right.shape, 1)
    if inner != also_inner:
        raise NotRecorded
    batch = prod(broadcast(tuple(left_batch), tuple(right_batch)))
    result = (1 if sums_batch else batch) * rows * columns * item_size(dtypes.numbered(result_type) or left.dtype)
    is_bias_read = beta is UNRECORDED or beta != 0
    moved = bytes_of(left, right, left_scale, right_scale, bias if is_bias_read else None) + result
    return _product(left, batch, rows, columns, inner, moved)


@_matmul("_C::cutlass_scaled_mm", "result left right left_scale right_scale bias")
@_matmul("_C::cutlass_scaled_mm_azp", "result left right left_scale right_scale _ _ bias")
def product_into(result: Tensor, left: Tensor, right: Tensor, **others: Any) -> OpCost:
    return product(left, right)._replace(bytes=bytes_of(left, right, *others.values()) + result.dense_bytes)


@_matmul("linear", "input weight bias", wrappers=True)
@_matmul("mkldnn_linear mkldnn::_linear_pointwise _weight_int8pack_mm", "input weight bias")
@_matmul("mkl::_mkl_linear", "input _ weight bias")
def linear(input: Tensor, weight: Tensor, bias: Any = None) -> OpCost:
    return _linear_product(input, prod(weight.shape[:-1]), bytes_of(weight, bias))


@_matmul("_weight_int4pack_mm _weight_int4pack_mm_for_cpu", "input weight _ scales")
def packed_linear(input: Tensor, weight: Tensor, scales: Tensor) -> OpCost:
    """The weight's shape is that of its packing, but there is a scale for each output."""
    return _linear_product(input, scales.shape[1], bytes_of(weight, scales))


@_matmul("_C::gptq_marlin_gemm _C::marlin_gemm")
def marlin_linear(input: Tensor, *others: Any) -> OpCost:
    """The weight, its scales and its zeros are the matrices among the others. A place for the result may be one too."""
    columns = stated_columns(input, others)
    result = others[0] if isinstance(others[0], Tensor) and others[0].dtype != "int32" else None
    weights = [each for each in others if isinstance(each, Tensor) and each.ndim == 2 and each is not result]
    return _linear_product(input, columns, bytes_of(*weights))


def stated_columns(input: Tensor, arguments: Sequence[Any]) -> int:
    """Marlin's weights are tiled, so it is told M, N and K. Their place among the arguments varies with the version."""
    numbers = [each for each in arguments if type(each) is int]
    triples = zip(numbers, numbers[1:], numbers[2:], strict=False)
    return [columns for rows, columns, inner in triples if (rows, inner) == input.shape][-1]


@_matmul("mkldnn_linear_backward", "input gradient weight wanted")
def linear_backward(input: Tensor, gradient: Tensor, weight: Tensor, wanted: list[bool]) -> OpCost:
    forward, products = linear(input, weight), sum(wanted[:2])
    moved = gradient.nbytes + products * bytes_of(input, weight)
    return forward._replace(flops=products * (forward.flops or 0), bytes=moved)


def _linear_product(input: Tensor, columns: int, weight_bytes: float) -> OpCost:
    rows = prod(input.shape[:-1])
    moved = input.nbytes + weight_bytes + rows * columns * input.itemsize
    return _product(input, 1, rows, columns, input.shape[-1], moved)


@_matmul("_grouped_mm", "left right offsets bias result_type")
@_matmul("_scaled_grouped_mm", "left right left_scale right_scale offsets bias _ result_type")
@_matmul("_scaled_grouped_mm_v2", "left right _ _ _ _ _ _ offsets bias result_type")
def grouped_product(left: Tensor, right: Tensor, offsets: Any = None, result_type: Any = None, **others: Any) -> OpCost:
    """Offsets cut a two-dimensional operand into groups. They are taken to reach its end."""
    if left.ndim == right.ndim == 3:
        return product(left, right, result_type=result_type, **others)
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    results = offsets.numel() if left.ndim == right.ndim else 1
    result_size = item_size(dtypes.numbered(result_type) or ("bfloat16" if left.itemsize == 1 else left.dtype))
    moved = bytes_of(left, right, *others.values()) + results * rows * columns * result_size
    return _product(left, 1, rows, columns, inner, moved)._replace(assumed=True)
