"""The accelerators in use, found without initialising any."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from stepscope.contract.errors import StepscopeError


class Accelerators:
    def __init__(self) -> None:
        self._waits: dict[torch.device, Callable[[], object]] = {}

    def find(self, tensors: Iterable[Tensor]) -> None:
        """Those of these tensors, and any on which the program holds memory: a closure shows no tensors."""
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
        """Such as `torch.cuda`."""
        return {getattr(torch, device.type) for device in self._waits}

    @property
    def names(self) -> list[str]:
        getters = {device: getattr(getattr(torch, device.type), "get_device_name", None) for device in self._waits}
        return [f"{device} ({name(device)})" if name else str(device) for device, name in getters.items()]
