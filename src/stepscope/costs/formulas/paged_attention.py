"""Attention over a server's cache. The cache's shape is its capacity, so the work depends on the sequences' lengths."""

from functools import partial
from math import prod
from typing import Any

from stepscope.costs.arguments import NotRecorded, Tensor
from stepscope.costs.formulas.attention import flash_attention
from stepscope.costs.formulas.matmul import suit_tensor_cores
from stepscope.costs.lengths import Lengths, StepLengths
from stepscope.costs.model import Context, Family, OpCost, costs

_paged = partial(costs, Family.ATTENTION, context=Context.LENGTHS)
_FLASH_3 = "query key value _ _ latent _ starts _ _ _ used longest longest_key pages _ _ _ _ _ _ _ _ _ is_causal"


@_paged(
    "_vllm_fa2_C::varlen_fwd",
    "query key value _ starts _ used _ pages _ longest longest_key _ _ _ is_causal before after",
)
@_paged("_vllm_fa3_C::fwd", f"{_FLASH_3} before after")
@_paged("sgl_kernel::fwd", f"{_FLASH_3} before after chunk")
@_paged("aiter::mha_batch_prefill", "query key value starts _ pages longest longest_key _ _ _ _ is_causal before after")
def flash_with_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Any,
    pages: Any,
    longest: Any,
    longest_key: Any,
    is_causal: Any,
    before: Any,
    after: Any,
    used: Any = None,
    latent: Any = None,
    chunk: Any = None,
    step: StepLengths | None = None,
) -> OpCost:
    is_other_kind = isinstance(latent, Tensor) or (type(chunk) is int and chunk > 0)  # latent or chunked attention
    if is_other_kind or not isinstance(is_causal, bool) or type(before) is not int:
        raise NotRecorded
    mask = {"is_causal": is_causal, "before": before, "after": after}
    if not isinstance(pages, Tensor):
        return flash_attention(query, key, value, starts, longest, longest_key, used, **mask)
    sequences, queries = starts.numel() - 1, query.shape[0]
    if step is None:
        if not (longest == longest_key and queries == sequences * longest):
            raise NotRecorded
        # These are prompts of one length with nothing cached before them, so there is a key for each query.
        key, value = (Tensor((queries, *each.shape[-2:]), each.dtype) for each in (key, value))
        return flash_attention(query, key, value, starts, longest, longest_key, **mask)
    lengths = _of_call(step, queries)
    is_other_batch = sequences < lengths.sequences or (longest_key and sequences * longest_key < lengths.keys)
    # Sums do not tell how much of each sequence a window cuts off.
    is_cut = before >= 0 and not (longest_key and longest_key <= before + 1)
    if is_other_batch or is_cut or not (is_causal or lengths.queries == lengths.sequences):
        raise NotRecorded
    return _over_cache(query, lengths, key.shape[-2], value.shape[-1], key.itemsize)


@_paged("_C::paged_attention_v1", "_ query cache", heads_at=1)
@_paged("_C::paged_attention_v2", "_ _ _ _ query cache", heads_at=1)
@_paged("sglang_profiler::attention_paged_attention_ragged", "_ _ query cache", heads_at=2)
def decode(query: Tensor, cache: Tensor, heads_at: int, step: StepLengths | None = None) -> OpCost:
    lengths = _of_call(step, query.shape[0])
    if lengths.queries != lengths.sequences:
        raise NotRecorded
    return _over_cache(query, lengths, cache.shape[heads_at], query.shape[-1], cache.itemsize)


@costs(Family.ATTENTION, "vllm::unified_attention vllm::unified_attention_with_output", wrappers=True)
def whole_layer(*_: object) -> OpCost:
    """The layer's sliding window is not among its arguments, and can spare nearly all of the work."""
    raise NotRecorded


def _of_call(step: StepLengths | None, queries: int) -> Lengths:
    if not (lengths := step and step.of_call(queries)):
        raise NotRecorded
    return lengths


def _over_cache(query: Tensor, lengths: Lengths, key_heads: int, value_width: int, cache_itemsize: float) -> OpCost:
    """The step's lengths are taken to be this call's. Each cached key and value is read once, whatever the heads."""
    heads, width = prod(query.shape[1:-1]), query.shape[-1]
    moved = (width + value_width) * (
        lengths.queries * heads * query.itemsize + lengths.keys * key_heads * cache_itemsize
    )
    sizes = {"B": lengths.sequences, "H": heads, "Hkv": key_heads, "queries": lengths.queries, "keys": lengths.keys}
    flops, aligned = 2 * lengths.causal_cells * heads * (width + value_width), suit_tensor_cores(query, width)
    return OpCost(flops, moved, query.dtype, {**sizes, "D": width, "Dv": value_width}, aligned, assumed=True)
