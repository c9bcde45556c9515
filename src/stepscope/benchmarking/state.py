"""What calling a function can change, and putting it back."""

import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

# Not a seed that programs use, or a dropout mask could be correlated with the input.
_FIRST_SEED = 1_859_775_393


class Randomness:
    """The global generators of torch, Python, NumPy and the accelerators in use."""

    def __init__(self) -> None:
        self._kept: dict[object, tuple[Callable[[int], object], Callable[[Any], object], object]] = {
            torch: (torch.default_generator.manual_seed, torch.set_rng_state, torch.get_rng_state()),
            random: (random.seed, random.setstate, random.getstate()),
        }
        if numpy := sys.modules.get("numpy"):
            self._kept[numpy] = (numpy.random.seed, numpy.random.set_state, numpy.random.get_state(legacy=False))

    def include(self, accelerator_modules: Iterable[Any]) -> None:
        for module in accelerator_modules:
            seed, restore, read = (
                getattr(module, f"{name}_all", None) or getattr(module, name, None)
                for name in ("manual_seed", "set_rng_state", "get_rng_state")
            )
            if seed and restore and read and module not in self._kept:
                self._kept[module] = (seed, restore, read())

    def seed(self, number: int) -> None:
        for seed, _, _ in self._kept.values():
            seed(_FIRST_SEED + number)

    def restore(self) -> None:
        for _, restore, state in self._kept.values():
            restore(state)


class Contents:
    """Copies of plain tensors, kept on the host so that they take none of an accelerator's memory."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        plain = {id(each): each for each in tensors if _is_plain(each)}
        self._kept = [(each, each.detach().to("cpu", copy=True)) for each in plain.values()]

    def restore(self) -> set[int]:
        """Returns the `id` of each tensor that had changed."""
        changed = [(tensor, kept) for tensor, kept in self._kept if not _holds(tensor, kept)]
        with torch.inference_mode():  # the only mode in which every kind of tensor can be written
            for tensor, kept in changed:
                if tensor.shape == kept.shape:
                    tensor.data.copy_(kept)
        return {id(tensor) for tensor, _ in changed}


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not is_special


def _holds(tensor: Tensor, kept: Tensor) -> bool:
    """By bytes, since NaN equals nothing."""

    def as_bytes(values: Tensor) -> Tensor:
        return torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values).view(-1).view(torch.uint8)

    return tensor.shape == kept.shape and torch.equal(as_bytes(tensor.detach()), as_bytes(kept))
