"""Reads the size, length and device of a batch, without running any of the program's code."""

from collections import UserDict
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from types import FunctionType, SimpleNamespace
from typing import Any

import torch as _torch

from stepscope.capture.process.weak import WeakObjects
from stepscope.capture.torch_internals.program import Module, Tensor, children, is_jit_tracing

torch: Any = _torch  # much of what follows has no type stubs

_SEQUENCES = (list, tuple)
_CONTAINERS = (dict, *_SEQUENCES)
_TOKEN_ARGUMENTS = ("decoder_input_ids", "input_ids", "inputs_embeds")
_DEFAULT_COLLATE = torch.utils.data.default_collate
_PackedSequence = torch.nn.utils.rnn.PackedSequence
_SEQUENCE_LAYERS = {
    torch.nn.RNN,
    torch.nn.GRU,
    torch.nn.LSTM,
    torch.nn.MultiheadAttention,
    torch.nn.Transformer,
    torch.nn.TransformerEncoder,
    torch.nn.TransformerEncoderLayer,
    torch.nn.TransformerDecoder,
    torch.nn.TransformerDecoderLayer,
}
_ITEMS_LOOKED_AT = 10
_MOST_FIELDS = 3  # a longer tuple of tensors that are alike may as well hold one for each sample

# The outermost modules that have been called, and those of them with a layer that takes time first.
_examined, _time_first = WeakObjects(), WeakObjects()


def device_of(tensors: object) -> int | None:
    tensor = _first_tensor(tensors) if torch.cuda.is_initialized() else None
    return tensor.device.index if tensor is not None and tensor.is_cuda else None


def has_graph(tensors: object) -> bool:
    tensor = _first_tensor(tensors)
    return tensor is not None and not is_jit_tracing() and tensor.requires_grad


def batch_size(tensors: object) -> int:
    """Return the first tensor's first dimension, or -1. Use it where that dimension is known to be the batch."""
    if is_jit_tracing():  # the JIT would write a look at a shape into its graph
        return -1
    try:
        size: int = _first_tensor(tensors).shape[0]
    except (AttributeError, IndexError, RuntimeError):  # no tensor, a scalar, a nested tensor
        return -1
    return size if type(size) is int else -1


def given_batch_size(args: tuple[Any, ...], kwargs: dict[str, Any], is_from_a_loader: bool) -> int:
    """Return the batch size in a call of the model `args[0]`, or -1 if it is unclear or a loader has told it."""
    model = args[0]
    if id(model) not in _examined and issubclass(type(model), Module):
        _examine(model)
    if is_from_a_loader or is_jit_tracing():
        return -1
    first: Any = args[1] if len(args) > 1 else None
    if type(first) is not Tensor:
        for given in (*args[1:], *kwargs.values()):
            if _first_tensor(given) is not None:
                first = given
                break
    if type(model) in _SEQUENCE_LAYERS and type(first) is Tensor and not first.is_nested:
        return _size(first, int(id(model) in _time_first)) if first.ndim == 3 else 1
    return _samples_in(first)


def sequence_length(args: object, kwargs: dict[str, Any]) -> int:
    """Return the length of an input that looks like a batch of token ids or of their embeddings, or else -1."""
    tensor = _first_tensor(([*map(kwargs.get, _TOKEN_ARGUMENTS)], args, kwargs) if kwargs else args)
    if tensor is None or tensor.is_nested or is_jit_tracing():
        return -1
    length = tensor.shape[1] if tensor.ndim == (3 if tensor.dtype.is_floating_point else 2) else -1
    return length if type(length) is int else -1


class LoaderStandIn:
    """Gives another library's iterator over a loader the attributes that are read here from torch's own."""

    def __init__(self, loader: Any, is_split: bool) -> None:
        """`is_split` says that ranks share each batch, so that its declared size is not this rank's."""
        attributes = vars(loader)
        sampler = attributes.get("batch_sampler")
        is_split = is_split or getattr(sampler, "split_batches", False)
        self._dataset, self._collate_fn = attributes.get("dataset"), attributes.get("collate_fn")
        self._index_sampler = SimpleNamespace(batch_size=None if is_split else _declared_size(sampler))


def fetched_batch_size(iterator: Any, batch: object, batch_first: set[int]) -> int:
    """Return the loader's batch size, or a smaller first dimension that is known to be the batch, as in a last one.

    `batch_first` remembers the collate functions that have been seen to put the batch first.
    """
    collate = getattr(iterator, "_collate_fn", None)
    if collate is _DEFAULT_COLLATE and type(batch) is list and batch and type(batch[0]) is Tensor:  # as most are
        return -1 if is_jit_tracing() else batch[0].shape[0]
    if (seen := batch_size(batch)) > 0 and collate is _DEFAULT_COLLATE:
        return seen
    if (declared := _declared_size(getattr(iterator, "_index_sampler", None))) is None:
        if collate is torch.utils.data.default_convert and type(batch) is list and len(batch) <= _MOST_FIELDS:
            batch = tuple(batch)  # as the dataset most likely gave it
        return -1 if is_jit_tracing() else _samples_in(batch)
    if seen == declared:
        batch_first.add(id(collate))
    elif seen > declared:
        batch_first.discard(id(collate))
    return seen if 0 < seen < declared and id(collate) in batch_first else declared


def named_arguments(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield all that a module is called with, each under the name of its parameter or its key."""
    forward = next((vars(kind)["forward"] for kind in type(module).__mro__ if "forward" in vars(kind)), None)
    names = forward.__code__.co_varnames[1 : forward.__code__.co_argcount] if type(forward) is FunctionType else ()
    for name, value in chain(zip(chain(names, repeat("")), args, strict=False), kwargs.items()):
        yield from named_parts(name, value)


def named_parts(name: str, value: Any, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """Yield a value, or the items of a small container. One that is too large or too deep comes whole."""
    held = vars(value).get("data") if UserDict in type(value).__mro__ else value
    kind = next((each for each in _CONTAINERS if issubclass(type(held), each)), None)
    if kind is None or not depth or kind.__len__(held) > _ITEMS_LOOKED_AT:
        yield name, value
        return
    for key, item in zip(list(dict.keys(held)) if kind is dict else repeat(name), list(_items(held)), strict=False):
        yield from named_parts(key if type(key) is str else name, item, depth - 1)


def dataset_of(loader_or_iterator: Any) -> object:
    attributes = loader_or_iterator.__dict__
    return attributes["_dataset"] if "_dataset" in attributes else attributes.get("dataset")


def _first_tensor(value: Any, depth: int = 4) -> Any:
    """Find the first plain tensor. Subclasses and unknown containers are passed over, since reading runs their code."""
    if type(value) is Tensor:
        return value
    if type(value) in _SEQUENCES and value and type(value[0]) is Tensor:  # as most batches and arguments are
        return value[0]
    for item in _items(value) if depth else ():
        if (tensor := _first_tensor(item, depth - 1)) is not None:
            return tensor
    return None


def _items(value: Any) -> Iterable[Any]:
    """Return the first few items of a container, bypassing whatever its class overrides."""
    if type(value) is dict:
        return islice(value.values(), _ITEMS_LOOKED_AT)
    if UserDict in type(value).__mro__:  # as a tokenizer's batches are
        value = vars(value).get("data")
    kind = type(value)
    if not issubclass(kind, _CONTAINERS):
        return ()
    read: Any = dict.values if issubclass(kind, dict) else list.__iter__ if issubclass(kind, list) else tuple.__iter__
    return islice(read(value), _ITEMS_LOOKED_AT)


def _examine(model: Any) -> None:
    """Note whether a model has a layer that takes time as its first dimension."""
    _examined.add(model)
    waiting, seen = [model], {id(model)}
    while waiting:
        module = waiting.pop()
        is_stepped_by_hand = module is not model and issubclass(type(module), torch.nn.RNNCellBase)
        if is_stepped_by_hand or vars(module).get("batch_first") is False:
            _time_first.add(model)
            return
        inside = {id(child): child for _, child in children(module) if id(child) not in seen}
        waiting += inside.values()
        seen.update(inside)


def _size(tensor: Any, dimension: int) -> int:
    size = -1 if tensor.is_nested or tensor.ndim <= dimension else tensor.shape[dimension]
    return size if type(size) is int else -1


def _samples_in(value: Any, depth: int = 4) -> int:
    """Count the samples in a batch whose layout nothing declares, or return -1 if two readings would differ."""
    kind = type(value)
    if kind is Tensor:
        # A model may transpose its input before such a layer, or not.
        is_unsure = _time_first and (value.ndim == 3 or (value.ndim == 2 and not value.dtype.is_floating_point))
        return -1 if is_unsure and _size(value, 0) != _size(value, 1) else _size(value, 0)
    if kind is _PackedSequence:  # its size is otherwise among a tensor's values, which only an operator can read
        return _size(value.sorted_indices, 0) if type(value.sorted_indices) is Tensor else -1
    items = [each for each in _items(value) if _first_tensor(each) is not None] if depth else []
    if not items:
        return -1
    if kind in _SEQUENCES and len(items) == len(value[:_ITEMS_LOOKED_AT]) and len({*map(_form, items)}) == 1:
        # Items that are alike are samples, or else views, scales, time steps or an input with its target.
        if all(map(_starts_with_an_image, items)) and (kind is list or len(value) > _MOST_FIELDS):
            return len(value)
        are_fields = kind is tuple and len(value) <= _MOST_FIELDS and not _starts_with_an_image(items[0])
        if not are_fields or len({_samples_in(each, depth - 1) for each in items} - {-1}) > 1:
            return -1
    return _samples_in(items[0], depth - 1)


def _form(item: Any) -> object:
    """Return what the samples of one batch have in common."""
    if type(item) is Tensor:
        return item.ndim, item.dtype
    return type(item), *(_form(each) if type(each) is Tensor else type(each) for each in _items(item))


def _starts_with_an_image(item: Any) -> bool:
    """Say whether this is one image of three channels, or a sample in which only the first tensor is one."""
    tensors = [item] if type(item) is Tensor else [each for each in _items(item) if type(each) is Tensor]
    is_image = [each.ndim == 3 and _size(each, 0) == 3 for each in tensors]
    return is_image[:1] == [True] and not any(is_image[1:])


def _declared_size(sampler: object) -> int | None:
    """Read a sampler's `batch_size` from its dictionary, since a property would run the program's code."""
    size = getattr(sampler, "__dict__", {}).get("batch_size")
    return size if type(size) is int else None
