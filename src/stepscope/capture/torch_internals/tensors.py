"""Looks into tensors, autograd's graph, modules and optimizers, without changing any."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch as _torch

torch: Any = _torch  # much of what follows has no type stubs

Dataset = torch.utils.data.Dataset
Optimizer = torch.optim.Optimizer

HOST = -1
_NOT_NUMBERED = 2**63  # the nodes that accumulate gradients have the largest number there is
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


class StorageLocation(NamedTuple):
    storage: Any
    device: int
    address: int


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keep tensor subclasses and modes from hearing of our looks at tensors."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def storages_of(tensor: Any) -> Iterator[StorageLocation]:
    """Yield each storage that holds the tensor's data. Meta, fake and opaque tensors have none."""
    with contextlib.suppress(Exception):
        if hasattr(type(tensor), "__tensor_flatten__"):  # a wrapper, such as a sharded or quantised tensor
            for name in tensor.__tensor_flatten__()[0]:
                yield from storages_of(getattr(tensor, name))
        elif tensor.layout in _SPARSE_PARTS:
            for part in _SPARSE_PARTS[tensor.layout]:
                yield from storages_of(getattr(tensor, part)())
        elif (storage := tensor.untyped_storage()).device.type in ("cpu", "cuda"):
            address = torch._C._data_address(tensor)  # `data_ptr` would make a copy-on-write tensor copy
            if address:
                yield StorageLocation(storage, HOST if storage.device.type == "cpu" else storage.device.index, address)


def gradient_of(tensor: Any) -> Any:
    return tensor.grad if tensor.is_leaf or tensor.retains_grad else None  # torch warns for any other


def node_of(tensor: Any) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view whose base was changed in place
        return None


def node_number(node: Any) -> int | None:
    number: int = node._sequence_nr()
    return number if number < _NOT_NUMBERED else None


def earlier_nodes(node: Any) -> list[Any]:
    try:
        return [earlier for earlier, _ in node.next_functions if earlier is not None]
    except RuntimeError:  # a custom function's node that is gone
        return []


def graph_behind(nodes: Iterable[Any]) -> Iterator[Any]:
    """Yield these nodes and all that come before them, each once."""
    waiting = [node for node in nodes if node is not None]
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        unseen = set(earlier_nodes(node)) - seen
        seen |= unseen
        waiting += unseen


def saved_by(node: Any) -> Iterator[Any]:
    """Yield what a node keeps for backward, as it is stored. Unpacking would run checkpointing's recomputation."""
    for name in _saved_names(node.__class__):
        with contextlib.suppress(RuntimeError, AttributeError):  # backward has released it
            saved = getattr(node, name)
            stored = (each.data for each in (saved if isinstance(saved, tuple) else (saved,)))
            yield from (each for each in stored if isinstance(each, torch.Tensor))


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_dynamos(module: Any) -> bool:
    """Say whether this is a compiled region's graph, which registers all that it uses, even optimizer state."""
    return "_param_name_to_source" in vars(module)


def registered_in(module: Any) -> list[tuple[str, Any]]:
    """List a module's own parameters and buffers."""
    groups = (vars(module).get(group, {}) for group in ("_parameters", "_buffers"))
    return [(name, tensor) for group in groups for name, tensor in group.items() if tensor is not None]


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in vars(optimizer).get("param_groups", ()) for each in group.get("params", ())]


def state_of(optimizer: Any) -> list[tuple[object, dict[Any, Any]]]:
    state = vars(optimizer).get("state")
    return [entry for entry in state.items() if isinstance(entry[1], dict)] if isinstance(state, dict) else []


def updated_by(optimizer: Any) -> list[Any]:
    """List the parameters that an optimizer updates, without the groups whose rate has always been zero."""
    groups = vars(optimizer).get("param_groups", ())
    moving = (group for group in groups if not all(_is_zero(group.get(key, 0)) for key in ("lr", "initial_lr")))
    unrated = (group for group in groups if "lr" not in group)
    return [each for group in (*moving, *unrated) for each in group.get("params", ())]


def _is_zero(rate: object) -> bool:
    return type(rate) in (int, float) and rate == 0  # reading a tensor would wait for its device


def roots_of_plain_backward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """List the roots among the engine's arguments, or none if the program named the gradients that it wants."""
    if not kwargs.get("accumulate_grad") or len(args) < 5 or args[4]:
        return []
    with unobserved():
        return [node for each in args[0] if isinstance(each, torch.Tensor) and (node := node_of(each)) is not None]


def leaf_of(node: Any) -> Any:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def hides_a_graph(node: Any) -> bool:
    """Say whether a node is written in Python, and so can run its own backward, as reentrant checkpointing does."""
    return hasattr(node, "_forward_cls") and type(node).__name__ != "CompiledFunctionBackward"


def version_of(tensor: Any) -> int:
    return int(tensor._version)
