"""Fused attention: the matrix products over the cells that the mask keeps. The softmax is not counted."""

from functools import partial
from math import prod
from typing import Any

from stepscope.costs.arguments import NotRecorded, Tensor, broadcast, bytes_of
from stepscope.costs.formulas.matmul import suit_tensor_cores
from stepscope.costs.model import Family, OpCost, costs

_attention = partial(costs, Family.ATTENTION)
_backward = partial(_attention, is_backward=True)
_SDPA = "_scaled_dot_product"
_FLASH: dict[str, Any] = {"heads_first": False, "from_the_end": True}


def visible_cells(queries: int, keys: int, shift: int, before: int | None, after: int | None) -> int:
    """Count the pairs of a query and a key that a causal or sliding mask keeps.

    Query i sees the keys from `before` ahead of key i + shift to `after` past it. None is no limit.
    """

    def running_total(row: int) -> int:
        rising = min(max(row, 0), keys)
        return rising * (rising + 1) // 2 + max(row - keys, 0) * keys

    def up_to(diagonal: int) -> int:
        return running_total(queries + diagonal) - running_total(diagonal)

    cells = queries * keys if after is None else up_to(shift + after)
    return cells if before is None else cells - up_to(shift - before - 1)


@_attention("scaled_dot_product_attention", "query key value attn_mask _ is_causal", wrappers=True)
@_attention(f"{_SDPA}_flash_attention_for_cpu", "query key value _ is_causal attn_mask")
@_backward(f"{_SDPA}_flash_attention_for_cpu_backward", "_ query key value _ _ _ is_causal attn_mask")
@_attention(f"{_SDPA}_flash_attention", "query key value _ is_causal", wrappers=True, from_the_end=True)
@_backward(
    f"{_SDPA}_flash_attention_backward", "_ query key value _ _ _ _ _ _ _ is_causal", wrappers=True, from_the_end=True
)
@_attention(
    f"{_SDPA}_efficient_attention {_SDPA}_cudnn_attention", "query key value attn_mask _ _ is_causal", wrappers=True
)
@_backward(f"{_SDPA}_efficient_attention_backward", "_ query key value attn_mask _ _ _ _ _ _ is_causal", wrappers=True)
@_backward(f"{_SDPA}_cudnn_attention_backward", "_ query key value _ _ _ _ attn_mask _ _ _ _ _ is_causal")
@_attention(f"{_SDPA}_fused_attention_overrideable", "query key value attn_mask _ is_causal")
@_backward(f"{_SDPA}_fused_attention_overrideable_backward", "_ query key value attn_mask _ _ _ _ _ _ _ _ is_causal")
@_attention("flash_attn::_flash_attn_forward", "query key value _ _ is_causal before after", **_FLASH)
@_backward("flash_attn::_flash_attn_backward", "_ query key value _ _ _ _ _ _ _ is_causal before after", **_FLASH)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    is_causal: Any = False,
    before: int | None = None,
    after: int | None = None,
    heads_first: bool = True,
    from_the_end: bool = False,
    is_backward: bool = False,
) -> OpCost:
    """torch aligns a causal mask with the first key, and FlashAttention with the last. A mask tensor saves nothing."""
    if not isinstance(is_causal, bool):  # It was not recorded, or this version orders its arguments otherwise.
        raise NotRecorded
    *batch, heads, queries, width = _by_head(query, heads_first)
    *key_batch, key_heads, keys, _ = _by_head(key, heads_first)
    sequences, value_width = prod(broadcast(tuple(batch), tuple(key_batch))), value.shape[-1]
    before, after = (None if limit is None or limit < 0 else limit for limit in (before, after))
    shift = keys - queries if from_the_end else 0
    cells = sequences * heads * visible_cells(queries, keys, shift, before, 0 if is_causal else after)
    scores, mixing = 2 * cells * width, 2 * cells * value_width
    tensors = bytes_of(query, key, value) + sequences * heads * queries * value_width * query.itemsize
    sizes = {"B": sequences, "H": heads, "Hkv": key_heads, "L": queries, "S": keys, "D": width, "Dv": value_width}
    sizes["causal"] = int(is_causal)
    aligned = suit_tensor_cores(query, width, value_width)
    cost = OpCost(scores + mixing, tensors + bytes_of(attn_mask), query.dtype, sizes, aligned)
    if is_backward:  # The scores were not kept, so they are computed again.
        return cost._replace(flops=3 * scores + 2 * mixing, bytes=2 * tensors + bytes_of(attn_mask), recomputed=scores)
    return cost


def _by_head(tensor: Tensor, heads_first: bool) -> tuple[int, ...]:
    *batch, outer, inner, width = (1, *tensor.shape)
    return (*batch, outer, inner, width) if heads_first else (*batch, inner, outer, width)


@_attention(
    "_flash_attention_forward", "query key value starts _ longest longest_key _ is_causal _ _ before after used"
)
@_backward(
    "_flash_attention_backward", "_ query key value _ _ starts _ longest longest_key _ is_causal _ _ _ before after"
)
@_attention(
    "flash_attn::_flash_attn_varlen_forward",
    "query key value starts _ longest longest_key _ _ is_causal before after _ _ _ _ _ used",
)
@_backward(
    "flash_attn::_flash_attn_varlen_backward",
    "_ query key value _ _ _ _ _ starts _ longest longest_key _ _ is_causal before after",
)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Any,
    longest: Any,
    longest_key: Any,
    used: Any = None,
    **rest: Any,
) -> OpCost:
    if isinstance(used, Tensor):
        raise NotRecorded
    query, key, value = _unpacked(starts, (query, longest), (key, longest_key), (value, longest_key))
    return attention(query, key, value, heads_first=False, from_the_end=True, **rest)


@_attention(
    "_efficient_attention_forward", "query key value attn_mask starts _ longest longest_key dropout mask _ _ _ window"
)
@_backward(
    "_efficient_attention_backward",
    "_ query key value attn_mask _ starts _ longest longest_key _ dropout _ _ mask _ _ _ window",
)
def efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Any,
    longest: Any,
    longest_key: Any,
    dropout: Any,
    mask: Any,
    window: int | None = None,
    **rest: Any,
) -> OpCost:
    """`mask` is 0 for none, 1 for causal from the first key, and 2 for causal from the last."""
    if not (isinstance(dropout, float) and type(mask) is int):
        raise NotRecorded
    query, key, value = _unpacked(starts, (query, longest), (key, longest_key), (value, longest_key))
    before = window - 1 if window else None
    return attention(
        query, key, value, is_causal=mask > 0, before=before, heads_first=False, from_the_end=mask == 2, **rest
    )


def _unpacked(starts: Any, *packed: tuple[Tensor, int]) -> list[Tensor]:
    """The lengths of packed sequences are data, known only when all are as long as the longest."""
    if not isinstance(starts, Tensor) or starts.numel() < 2:
        return [tensor for tensor, _ in packed]
    unpacked = [Tensor((starts.numel() - 1, longest, *tensor.shape[-2:]), tensor.dtype) for tensor, longest in packed]
    if any(each.numel() != tensor.numel() for each, (tensor, _) in zip(unpacked, packed, strict=True)):
        raise NotRecorded
    return unpacked
