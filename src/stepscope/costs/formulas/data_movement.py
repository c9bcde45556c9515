"""Operators that mostly move or fill memory: copies, indexing, embeddings and collectives.

Where the amount depends on data, the bytes are unknown.
"""

from functools import partial
from math import prod
from typing import Any

from stepscope.costs.arguments import UNRECORDED, Tensor, bytes_of
from stepscope.costs.model import Family, OpCost, costs

_copy = partial(costs, Family.COPY)
_embedding = partial(costs, Family.EMBEDDING)
_REDUCING = ("all_reduce", "allreduce_coalesced", "reduce", "reduce_scatter", "_reduce_scatter_base")
_MOVING = ("all_gather", "_all_gather_base", "all_to_all", "broadcast", "gather", "scatter", "send", "recv")


@_copy("copy_", "to source")
def copy(to: Tensor, source: Tensor) -> OpCost:
    return OpCost(0, source.nbytes + to.dense_bytes)


@_copy("clone", "input", wrappers=True)
@_copy("flip roll tril triu tril_ triu_ pixel_shuffle pixel_unshuffle channel_shuffle to_mkldnn", "input")
@_copy("fbgemm::permute_pooled_embs_auto_grad fbgemm::recat_embedding_grad_output_mixed_D_batch", "input")
def rearrange(input: Tensor) -> OpCost:
    return OpCost(0, input.nbytes + input.dense_bytes)


@_copy("fill_ zero_ bernoulli_ normal_ uniform_ random_ exponential_", "input")
def fill(input: Tensor) -> OpCost:
    return OpCost(0, input.dense_bytes)


@_copy("cat _cat", "tensors")
def concatenate(tensors: Any = None) -> OpCost:
    """torch records no type for a list, so the bytes are known only if another source gave it."""
    return OpCost(0, 2 * bytes_of(*tensors) if isinstance(tensors, list) and tensors else None)


@_copy("index_select", "input dim index")
def select_rows(input: Tensor, dim: int, index: Tensor) -> OpCost:
    if dim is UNRECORDED or not input.numel():
        return OpCost(0, None)
    return OpCost(0, index.nbytes + 2 * input.dense_bytes / input.shape[dim] * index.numel())


@_copy("gather", "input _ index")
def gather(input: Tensor, index: Tensor) -> OpCost:
    return OpCost(0, index.nbytes + 2 * index.numel() * input.itemsize)


@_copy("scatter_", "input _ index")
@_copy("scatter", "input _ index", copies=1)
@costs(Family.REDUCTION, "scatter_add_ scatter_reduce_", "input _ index", adds=1)
@costs(Family.REDUCTION, "scatter_add scatter_reduce", "input _ index", adds=1, copies=1)
def scatter(input: Tensor, index: Tensor, adds: int = 0, copies: int = 0) -> OpCost:
    """An addition reads its target as well, and a call that is not in place copies the input first."""
    moved = index.nbytes + (2 + adds) * index.numel() * input.itemsize + copies * 2 * input.dense_bytes
    return OpCost(adds * index.numel(), moved)


@_copy("index_copy_", "_ _ index source")
@costs(Family.REDUCTION, "index_add_", "_ _ index source", adds=1)
def place_rows(index: Tensor, source: Tensor, adds: int = 0) -> OpCost:
    return OpCost(adds * source.numel(), index.nbytes + (2 + adds) * source.dense_bytes)


@_copy("_index_put_impl_", "_ _ values accumulate")
def put(values: Tensor, accumulate: bool) -> OpCost:
    """The indices are not recorded. In backward, where this adds, there is a value for each."""
    return OpCost(values.numel() if accumulate else 0, None)


@_copy(" ".join(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)), "input padding")
def pad(input: Tensor, padding: list[int]) -> OpCost:
    grown = [size + sum(padding[2 * at : 2 * at + 2]) for at, size in enumerate(reversed(input.shape))]
    return OpCost(0, input.nbytes + prod(grown) * input.itemsize)


@_copy("_local_scalar_dense", "input")
def read_one(input: Tensor) -> OpCost:
    return OpCost(0, input.itemsize)


@_copy("index _unsafe_index masked_select masked_scatter_ nonzero arange randperm eye im2col take index_fill_")
@_copy("fbgemm::permute_sparse_features fbgemm::permute_2D_sparse_data")
def unknown_amount(*_: object) -> OpCost:
    return OpCost(0, None)


@costs(Family.COPY, "embedding", "weight indices", wrappers=True)
@costs(Family.COPY, "torch.nn.functional.embedding", "indices weight", wrappers=True)
def look_up(weight: Tensor, indices: Tensor) -> OpCost:
    """Only the rows that are looked up are read."""
    return OpCost(0, indices.nbytes + 2 * indices.numel() * weight.shape[1] * weight.itemsize, weight.dtype)


@_embedding("_embedding_bag _embedding_bag_forward_only", "weight indices offsets _ _ _ scales")
def sum_bags(weight: Tensor, indices: Tensor, offsets: Tensor, scales: object = None) -> OpCost:
    width = weight.shape[1]
    moved = bytes_of(indices, offsets, scales) + (indices.numel() + offsets.numel()) * width * weight.itemsize
    return OpCost((2 if isinstance(scales, Tensor) else 1) * indices.numel() * width, moved)


@_embedding("embedding_dense_backward", "gradient indices rows")
@_embedding("_embedding_bag_dense_backward", "gradient indices _ _ _ rows")
def dense_gradient(gradient: Tensor, indices: Tensor, rows: int) -> OpCost:
    """A dense gradient is written whole."""
    width = gradient.shape[-1]
    moved = None if rows is UNRECORDED else bytes_of(gradient, indices) + rows * width * gradient.itemsize
    return OpCost(indices.numel() * width, moved)


def _on_each_backend(names: tuple[str, ...]) -> str:
    return " ".join(f"{backend}:{name}" for backend in ("nccl", "gloo", "xccl", "mpi") for name in names)


@costs(Family.COLLECTIVE, _on_each_backend(_MOVING))
@costs(Family.COLLECTIVE, _on_each_backend(_REDUCING), reduces=True)
@costs(Family.COLLECTIVE, "symm_mem::multimem_all_reduce_ symm_mem::one_shot_all_reduce", reduces=True)
@costs(Family.COLLECTIVE, "symm_mem::two_shot_all_reduce_", reduces=True)
@costs(Family.COLLECTIVE, "_C_custom_ar::all_reduce sgl_kernel::all_reduce", "_ first", reduces=True)
def collective(first: Tensor, *others: object, reduces: bool = False) -> OpCost:
    """The bytes are this rank's input, since the size of the group is not among the arguments.

    In a ring, a rank adds just under one value for each that it holds.
    """
    elements = first.numel() + sum(each.numel() for each in others if isinstance(each, Tensor))
    return OpCost(elements if reduces else 0, bytes_of(first, *others))
