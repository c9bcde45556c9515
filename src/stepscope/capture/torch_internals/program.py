"""What the program is doing: its tensors, loaders, modules and autograd."""

from collections import UserDict
from collections.abc import Callable, Iterable
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch as _torch

from stepscope.capture.torch_internals.features import LINES, PROFILER

torch: Any = _torch  # much of what follows has no type stubs

VERSION = str(torch.__version__)
Module = torch.nn.Module
Tensor = torch.Tensor
Parameter = torch.nn.Parameter
ScriptFunction = torch.jit.ScriptFunction
is_compiling: Callable[[], bool] = torch.compiler.is_compiling
is_dynamo_compiling: Callable[[], bool] = torch.compiler.is_dynamo_compiling
is_grad_enabled: Callable[[], bool] = torch.is_grad_enabled
is_jit_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)

_SEQUENCES = (list, tuple)
_CONTAINERS = (dict, *_SEQUENCES)
_TOKEN_ARGUMENTS = ("decoder_input_ids", "input_ids", "inputs_embeds")


def facts(device: int | None) -> dict[str, Any]:
    found = {"torch_version": VERSION, "threads": torch.get_num_threads(), "device_name": "CPU"}
    if torch.cuda.is_initialized():
        found["device_name"] = torch.cuda.get_device_name(device)
    elif torch.xpu.is_initialized():
        found["device_name"] = torch.xpu.get_device_name()
    return found | place_among_ranks()


def place_among_ranks() -> dict[str, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
    return {}


def group_sizes() -> list[int]:
    """Of the process groups that this rank is in."""
    groups = getattr(getattr(torch.distributed.distributed_c10d, "_world", None), "pg_group_ranks", {})
    return sorted({len(ranks) for ranks in list(groups.values())})


def _first_tensor(value: Any, depth: int = 4) -> Any:
    """Subclasses and unknown containers are passed over, since looking into them runs their code."""
    if type(value) is Tensor:
        return value
    if type(value) in _SEQUENCES and value and type(value[0]) is Tensor:  # as most batches and arguments are
        return value[0]
    if UserDict in type(value).__mro__:  # as a tokenizer's batches are
        value = vars(value).get("data")
    if depth and isinstance(value, _CONTAINERS):
        for item in islice(dict.values(value) if isinstance(value, dict) else value, 10):
            if (tensor := _first_tensor(item, depth - 1)) is not None:
                return tensor
    return None


def device_of(tensors: object) -> int | None:
    tensor = _first_tensor(tensors) if torch.cuda.is_initialized() else None
    return tensor.device.index if tensor is not None and tensor.is_cuda else None


def has_graph(tensors: object) -> bool:
    tensor = _first_tensor(tensors)
    return tensor is not None and not is_jit_tracing() and tensor.requires_grad


def batch_size(tensors: object) -> int:
    if is_jit_tracing():  # which would write the look at a shape into its graph
        return -1
    try:
        size: int = _first_tensor(tensors).shape[0]
    except (AttributeError, IndexError, RuntimeError):  # no tensor, a scalar, a nested tensor
        return -1
    return size if type(size) is int else -1


def sequence_length(args: object, kwargs: dict[str, Any]) -> int:
    """Of an input like a batch of token ids, or of their embeddings; otherwise -1."""
    tensor = _first_tensor(([*map(kwargs.get, _TOKEN_ARGUMENTS)], args, kwargs) if kwargs else args)
    if tensor is None or tensor.is_nested or is_jit_tracing():
        return -1
    length = tensor.shape[1] if tensor.ndim == (3 if tensor.dtype.is_floating_point else 2) else -1
    return length if type(length) is int else -1


class LoaderStandIn:
    """Has what is read here of a loader's iterator, for another library's iterator over that loader."""

    def __init__(self, loader: Any, is_split: bool) -> None:
        """`is_split` says that ranks share each batch, so that its declared size is not this rank's."""
        attributes = vars(loader)
        sampler = attributes.get("batch_sampler")
        is_split = is_split or getattr(sampler, "split_batches", False)
        self._dataset, self._collate_fn = attributes.get("dataset"), attributes.get("collate_fn")
        self._index_sampler = SimpleNamespace(batch_size=None if is_split else getattr(sampler, "batch_size", None))


def fetched_batch_size(iterator: Any, batch: object, batch_first: set[int]) -> int:
    """The loader's size, or a smaller first dimension where that is known to be the batch, as in a last one.

    `batch_first` remembers the collate functions that have been seen to put the batch first.
    """
    seen = batch_size(batch)
    declared = getattr(getattr(iterator, "_index_sampler", None), "batch_size", None)
    if type(declared) is not int:
        return seen
    collate = getattr(iterator, "_collate_fn", None)
    if seen == declared or collate is torch.utils.data.default_collate:
        batch_first.add(id(collate))
    return seen if 0 < seen < declared and id(collate) in batch_first else declared


def dataset_of(loader_or_iterator: Any) -> object:
    attributes = loader_or_iterator.__dict__
    return attributes["_dataset"] if "_dataset" in attributes else attributes.get("dataset")


def compiled_region_of(module: Any) -> object:
    """What Dynamo's hooks know a compiled module by, or else the module."""
    return vars(module).get("dynamo_ctx", module)


def is_tracing_a_graph() -> bool:
    return torch._guards.TracingContext.try_get() is not None


@LINES.otherwise(0)
def autograd_nodes_made() -> int:
    return int(torch._C._autograd._get_sequence_nr())


@PROFILER.otherwise(False)
def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def family_of(kind: type) -> set[type]:
    children: list[type] = type.__subclasses__(kind)
    return {kind}.union(*map(family_of, children))


def children(module: Any) -> Iterable[tuple[str, Any]]:
    return [(name, child) for name, child in vars(module).get("_modules", {}).items() if child is not None]


def script_method_of(owner: Any, name: str) -> Callable[..., Any] | None:
    """A plain method in place of a class's `script_method`, which only its instances have."""
    if not (isinstance(owner, type) and issubclass(owner, torch.jit.ScriptModule)) or hasattr(owner, name):
        return None

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__(name)(*args, **kwargs)

    return method if name in vars(owner).get("_methods", ()) else None


def class_name(module: Any) -> str:
    wrapped = vars(module).get("_modules", {})
    return type(wrapped["_orig_mod"] if "_orig_mod" in wrapped else module).__name__  # noqa: SIM401
