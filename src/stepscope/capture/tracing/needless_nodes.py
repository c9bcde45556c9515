"""Finds the nodes of autograd's graph that work only for weights which no optimizer updates."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from typing import Any

from stepscope.capture.torch_internals import tensors
from stepscope.capture.torch_internals.program import Parameter

_MOST_NODES = 100_000


class NeedlessNodes:
    """Examines each backward's graph. It keeps only numbers, so that no tensor lives longer."""

    def __init__(self) -> None:
        self._wholly: list[int] = []
        self._partly: list[int] = []
        self._unowned: dict[int, tuple[int, int]] = {}  # by id: elements, and version when first seen
        self._owned: dict[int, int] = {}
        self._reached: set[int] = set()
        self._is_updated_by_hand = False
        self._nodes = 0

    def backward_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any], optimizers: Iterable[object]) -> None:
        roots, optimizers = tensors.roots_of_plain_backward(args, kwargs), list(optimizers)
        if not (roots and optimizers) or self._nodes > _MOST_NODES:
            return
        with tensors.unobserved():
            owned = {id(each): each.numel() for one in optimizers for each in tensors.updated_by(one)}
            self._owned |= owned
            nodes = list(islice(tensors.graph_behind(roots), _MOST_NODES + 1))
            self._nodes += len(nodes)
            if self._nodes <= _MOST_NODES:
                self._judge(nodes, owned)

    def result(self) -> dict[str, list[int]]:
        # Master weights and shards are updated in the place of the weights that the model computes with.
        unreached = sum(elements for key, elements in self._owned.items() if key not in self._reached)
        has_stand_ins = 2 * unreached >= sum(elements for elements, _ in self._unowned.values())
        if has_stand_ins or self._is_updated_by_hand:
            return {}
        return {"needless_nodes": self._wholly, "partly_needless_nodes": self._partly}

    def _judge(self, nodes: list[Any], owned: dict[int, int]) -> None:
        feeds = defaultdict(list)
        for node in nodes:
            for earlier in tensors.earlier_nodes(node):
                feeds[earlier].append(node)
        waiting = [node for node in nodes if self._is_wanted(node, owned)]
        needed = set(waiting)
        while waiting:
            later = set(feeds[waiting.pop()]) - needed
            needed |= later
            waiting += later
        for node in set(nodes) - needed if needed else ():
            weight = tensors.leaf_of(node)
            if weight is None:
                self._wholly.append(tensors.node_number(node) or 0)
            if weight is None or weight.dim() > 1:  # a bias's gradient costs next to nothing
                self._partly += (tensors.node_number(later) or 0 for later in feeds[node] if later in needed)

    def _is_wanted(self, node: Any, owned: dict[int, int]) -> bool:
        leaf = tensors.leaf_of(node)
        if leaf is None:
            return tensors.hides_a_graph(node)
        if id(leaf) in owned or not isinstance(leaf, Parameter):  # the program may read an input's gradient
            self._reached.add(id(leaf))
            return True
        version = tensors.version_of(leaf)
        self._is_updated_by_hand |= self._unowned.setdefault(id(leaf), (leaf.numel(), version))[1] != version
        return False
