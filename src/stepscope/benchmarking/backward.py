"""Backward through one call's graph, which leaves `.grad` and the program's own graphs alone."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

# Programs must not use the same seed: an upstream gradient equal to the input makes a normalisation's gradient vanish.
_SEED = 1_518_500_249

Edge = tuple[Any, int]  # an autograd node, and which of its inputs


def upstream_gradient(position: int, like: Tensor) -> Tensor:
    """Return the same random values for each variant's output at this position, whatever its type and layout."""
    if like.is_nested:
        return torch.randn_like(like)
    generator = torch.Generator().manual_seed(_SEED + position)
    shape = (*like.shape, 2) if like.is_complex() else like.shape
    # The values are rounded to the coarsest type, so that every type holds them exactly.
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").bfloat16().float()
    values = torch.view_as_complex(values) if like.is_complex() else values
    if like.is_mkldnn:
        return values.to(like.dtype).to_mkldnn()
    if like.layout != torch.strided:
        return values.to(like.device, like.dtype)
    return torch.empty_like(like).copy_(values)


def is_differentiable(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class BackwardPass:
    """Runs one variant's backward, again and again, with the same upstream gradients."""

    def __init__(self) -> None:
        self._older_nodes: set[Any] = set()
        self._upstream: dict[int, Tensor] = {}

    def find_older_graph(self, forward: Callable[[], Sequence[object]]) -> None:
        """Find the nodes of captured tensors that have a history, which are those that two calls have in common.

        The first call's nodes are marked, not kept, since two graphs at once may not fit in memory.
        """

        def nodes() -> Iterator[Any]:
            # On torch 2.9 a custom function's node lives only as long as the outputs.
            outputs = list(filter(is_differentiable, forward()))
            yield from {node for node, _ in _edges(outputs) if not hasattr(node, "variable")}

        def mark_all() -> None:
            for node in nodes():
                node.metadata[mark] = True

        mark = object()
        mark_all()
        self._older_nodes = {node for node in nodes() if node.metadata.pop(mark, False)}

    def prepare(self, outputs: Sequence[object]) -> tuple[list[Any], Callable[[], Sequence[Tensor | None]]]:
        """Return what the outputs depend on, and a call that does nothing but compute the gradients of those."""
        roots = {at: each for at, each in enumerate(outputs) if isinstance(each, Tensor) and each.requires_grad}
        # The sources are found anew for each graph: a function can make its own leaves, or take another branch.
        sources = [
            GradientEdge(node, slot) if node in self._older_nodes else node.variable
            for node, slot in _edges(list(roots.values()), self._older_nodes)
            if node in self._older_nodes or hasattr(node, "variable")
        ]
        if not sources:
            return [], tuple
        upstream = [self._upstream_for(at, root) for at, root in roots.items()]
        options: dict[str, Any] = {"allow_unused": True, "retain_graph": bool(self._older_nodes)}
        return sources, functools.partial(torch.autograd.grad, list(roots.values()), sources, upstream, **options)

    def _upstream_for(self, position: int, output: Tensor) -> Tensor:
        kept = self._upstream.get(position)
        if kept is None or output.is_nested or (kept.shape, kept.dtype) != (output.shape, output.dtype):
            kept = self._upstream[position] = upstream_gradient(position, output)
        return kept


def _edges(outputs: Sequence[object], ends: Collection[Any] = ()) -> Iterator[Edge]:
    waiting: list[Edge] = [get_gradient_edge(each)[:2] for each in outputs if isinstance(each, Tensor)]
    seen = set()
    while waiting:
        edge = waiting.pop()
        if edge[0] is not None and edge not in seen:
            seen.add(edge)
            yield edge
            if edge[0] not in ends:
                waiting += edge[0].next_functions
