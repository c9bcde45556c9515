"""The state of the process around a benchmark: the accelerators in use, and what calls change that is put back."""

import functools
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stepscope.contract.errors import StepscopeError

# Programs must not use the same seed, or a dropout mask could be correlated with the input.
_FIRST_SEED = 1_859_775_393


class Accelerators:
    """The accelerators that a timing must wait for, which are found without initialising any."""

    def __init__(self) -> None:
        self._waits: dict[torch.device, Callable[[], object]] = {}

    def find(self, tensors: Iterable[Tensor]) -> None:
        """Add these tensors' devices, and any on which the program holds memory, since a closure shows no tensors."""
        devices = [tensor.device for tensor in tensors if tensor.device.type not in ("cpu", "meta")]
        for kind in ("cuda", "xpu"):
            module = getattr(torch, kind, None)
            if module and module.is_initialized():
                devices += [torch.device(kind, at) for at in range(module.device_count()) if module.memory_reserved(at)]
        for device in devices:
            wait = getattr(getattr(torch, device.type, None), "synchronize", None)
            if wait is None:
                raise StepscopeError(f"{device} cannot be timed, because there is no torch.{device.type}.synchronize")
            self._waits[device] = wait if device.type == "mps" else functools.partial(wait, device)

    def synchronize(self) -> None:
        for wait in self._waits.values():
            wait()

    @property
    def modules(self) -> set[Any]:
        """The modules of torch that control them, such as `torch.cuda`."""
        return {getattr(torch, device.type) for device in self._waits}

    @property
    def names(self) -> list[str]:
        getters = {device: getattr(getattr(torch, device.type), "get_device_name", None) for device in self._waits}
        return [f"{device} ({name(device)})" if name else str(device) for device, name in getters.items()]


class RandomState:
    """The global generators of torch, Python, NumPy and the accelerators in use."""

    def __init__(self) -> None:
        self._kept: dict[object, tuple[Callable[[int], object], Callable[[Any], object], object]] = {
            torch: (torch.default_generator.manual_seed, torch.set_rng_state, torch.get_rng_state()),
            random: (random.seed, random.setstate, random.getstate()),
            np: (np.random.seed, np.random.set_state, np.random.get_state(legacy=False)),
        }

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


class TensorBackup:
    """Copies of plain tensors, kept on the host so that they take none of an accelerator's memory."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        plain = {id(each): each for each in tensors if _is_plain(each)}
        self._kept = [(each, each.detach().to("cpu", copy=True)) for each in plain.values()]

    def restore(self) -> set[int]:
        """Put the values back, and return the `id` of each tensor that had changed."""
        changed = [(tensor, kept) for tensor, kept in self._kept if not _holds(tensor, kept)]
        # This is the only mode in which every kind of tensor can be written.
        with torch.inference_mode():
            for tensor, kept in changed:
                if tensor.shape == kept.shape:
                    tensor.data.copy_(kept)
        return {id(tensor) for tensor, _ in changed}


def _is_plain(tensor: Tensor) -> bool:
    is_special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not is_special


def _holds(tensor: Tensor, kept: Tensor) -> bool:
    """Compare by bytes, since NaN equals nothing."""

    def as_bytes(values: Tensor) -> Tensor:
        return torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values).view(-1).view(torch.uint8)

    return tensor.shape == kept.shape and torch.equal(as_bytes(tensor.detach()), as_bytes(kept))
