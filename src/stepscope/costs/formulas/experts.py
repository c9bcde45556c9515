"""Mixtures of experts: the products of each token with the experts that it is sent to.

Which experts those are is known only on the device. The router is taken to choose evenly, so every cost is assumed.
"""

from functools import partial
from typing import Any

from stepscope.costs import dtypes
from stepscope.costs.arguments import InnerCalls, NotRecorded, Tensor, bytes_of
from stepscope.costs.formulas.matmul import stated_columns
from stepscope.costs.model import Context, Family, OpCost, costs

_experts = partial(costs, Family.EXPERTS)
_MX_BLOCK = 32  # So many values share a scale of one byte.
_MXFP4_BYTES = 1 / 2 + 1 / _MX_BLOCK
_FP8 = "float8_e4m3fn"


def share_of_experts_used(tokens: int, chosen: int, experts: int) -> float:
    """Return the expected share of the experts that get a token. Only their weights are read."""
    return 1 - (1 - min(chosen / experts, 1)) ** tokens


def _layer(
    input: Tensor, chosen: int, experts: int, held: int, raised: int, inner: int, weight_bytes: float, dtype: str | None
) -> OpCost:
    """A token is raised to `raised` values, which the activation turns into `inner`, and lowered again.

    This device holds `held` of the experts, in `weight_bytes`.
    """
    tokens, width = input.shape
    flops = 2 * tokens * chosen * width * (raised + inner) * held / experts
    moved = input.nbytes + input.dense_bytes + weight_bytes * share_of_experts_used(tokens, chosen, experts)
    sizes = {"tokens": tokens, "top_k": chosen, "experts": held, "hidden": width, "intermediate": inner}
    return OpCost(flops, moved, dtype, sizes, assumed=True)


@_experts("vllm::inplace_fused_experts vllm::outplace_fused_experts vllm::fused_experts")
@_experts("sglang::inplace_fused_experts sglang::outplace_fused_experts")
def fused_experts(input: Tensor, up: Tensor, down: Tensor, _: Any, choices: Tensor, *options: Any) -> OpCost:
    """The options move between versions, so they are told by their shapes."""
    (held, raised, stored_width), width = up.shape, input.shape[1]
    tensors = [each for each in options if isinstance(each, Tensor) and each.shape]
    # A map from all experts to this device's is the only list of integers.
    experts = next((each.numel() for each in tensors if each.ndim == 1 and each.dtype == "int32"), held)
    scales_and_biases = [each for each in tensors if each.shape[0] == held and each.dtype != "int32"]
    packing = round(width / stored_width)
    inner = (down.shape[2] - stored_width) * packing + width  # Both weights can be padded, and by as much.
    if raised not in (inner, 2 * inner):
        raise NotRecorded
    dtype = up.dtype if dtypes.precision(up.dtype, True) == "fp8" or up.dtype == "int8" else input.dtype
    return _layer(input, choices.shape[1], experts, held, raised, inner, bytes_of(up, down, *scales_and_biases), dtype)


@_experts("_moe_C::moe_wna16_marlin_gemm")
def marlin_experts(input: Tensor, _: Any, weight: Tensor, *options: Any) -> OpCost:
    """This is one of a layer's two products. Its first two integers are a block's size and the experts a token has."""
    (tokens, inner), columns, experts = input.shape, stated_columns(input, options), weight.shape[0]
    chosen = [each for each in options if type(each) is int][1]
    scales = [each for each in options if isinstance(each, Tensor) and each.ndim == weight.ndim]
    rows, used = tokens * chosen, share_of_experts_used(tokens, chosen, experts)
    moved = input.nbytes + rows * columns * input.itemsize + used * bytes_of(weight, *scales)
    sizes = {"experts": experts, "M": rows, "N": columns, "K": inner}
    return OpCost(2 * rows * columns * inner, moved, input.dtype, sizes, assumed=True)


@_experts("vllm::moe_forward", "input scores", wrappers=True, context=Context.INNER_CALLS)
def whole_layer(input: Tensor, scores: Tensor, inner_calls: InnerCalls) -> OpCost:
    """The weights are not among the arguments, but the tensors that a backend makes and views give their sizes."""
    made = [
        Tensor(tuple(arguments[0]), dtypes.numbered(arguments[1]))
        for name, arguments in inner_calls
        if name == "aten::empty"
    ]
    viewed = [arguments[0] for name, arguments in inner_calls if name == "aten::view"]
    if weights := {each.shape for each in viewed if each.dtype == "uint8" and each.ndim == 3}:
        return _in_triton(input, scores.shape[1], weights, made)
    return _in_flashinfer(input, scores.shape[1], made)


def _in_triton(input: Tensor, experts: int, weights: set[tuple[int, ...]], made: list[Tensor]) -> OpCost:
    """Triton's `matmul_ogs` views both MXFP4 weights, and has a row between them for each token and chosen expert."""
    tokens, width = input.shape
    ((held, _, raised),) = (
        up for up in weights if 2 * up[1] == width and weights == {up, (up[0], up[2] // 4, width)} and len(weights) == 2
    )
    inner = raised // 2
    rows = max(each.shape[1] for each in made if each.ndim == 3 and each.shape[::2] == (1, inner))
    if rows % tokens:
        raise NotRecorded
    weight_bytes = held * width * (raised + inner) * _MXFP4_BYTES
    return _layer(input, rows // tokens, experts, held, raised, inner, weight_bytes, input.dtype)


def _in_flashinfer(input: Tensor, experts: int, made: list[Tensor]) -> OpCost:
    """FlashInfer's MXFP4 layer turns its input into MXFP8, and makes the results of both products with padded rows.

    It does not show how many experts are on this device, so all are taken to be.
    """
    tokens, width = input.shape
    if Tensor(input.shape, _FP8) not in made or Tensor((input.numel() // _MX_BLOCK,), "uint8") not in made:
        raise NotRecorded
    matrices = [each for each in made if each.ndim == 2]
    (chosen,) = {each.shape[1] for each in matrices if each.dtype == "int32" and each.shape[0] == tokens}
    ((rows, inner),) = {each.shape for each in matrices if each.dtype == "uint8"}
    if rows < tokens * chosen or Tensor((rows, width), input.dtype) not in made:
        raise NotRecorded
    return _layer(input, chosen, experts, experts, 2 * inner, inner, experts * width * 3 * inner * _MXFP4_BYTES, _FP8)


@costs(Family.REDUCTION, "_moe_C::topk_softmax", "weights choices _ scores")
@costs(Family.REDUCTION, "sgl_kernel::topk_softmax", "weights choices scores")
def route(weights: Tensor, choices: Tensor, scores: Tensor) -> OpCost:
    """A softmax is followed by a pass over the scores for each expert that is chosen."""
    return OpCost((5 + choices.shape[-1]) * scores.numel(), bytes_of(weights, choices, scores), scores.dtype)


@costs(Family.COPY, "_moe_C::moe_align_block_size sgl_kernel::moe_align_block_size", "choices")
def sort_tokens(choices: Tensor) -> OpCost:
    return OpCost(0, 2 * choices.nbytes)


@costs(Family.REDUCTION, "_moe_C::moe_sum sgl_kernel::moe_sum sgl_kernel::moe_sum_reduce", "input result")
def combine(input: Tensor, result: Tensor) -> OpCost:
    return OpCost(input.numel(), bytes_of(input, result))
