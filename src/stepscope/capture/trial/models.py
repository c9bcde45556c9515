"""Keeps track of the models that a trial calls, and of the precision that they compute in."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from stepscope.capture.process.patch_table import PatchScope
from stepscope.capture.process.patches import Patches
from stepscope.capture.process.weak import WeakObjects
from stepscope.capture.torch_internals import cuda
from stepscope.contract.trials import Precision

_TF32_EPSILON = 2.0**-10
_MOST_TENSORS = 4
_MOST_MODELS = 64


class Models:
    """The outermost modules that have weights, numbered in the order of their first calls."""

    def __init__(self, patches: Patches) -> None:
        self._references: list[weakref.ref[nn.Module]] = []
        self._numbers: dict[int, int] = {}
        self._autocast = self._weights = self._convolution = 0.0
        self._most_elements = 0
        self._all = WeakObjects()
        patches.apply(PatchScope.TRIAL, {"autocast_begins": self._autocast_begins})

    def number_of(self, called: object) -> tuple[int | None, bool]:
        """Return the number of a module that is being called, if it is a model, and whether this is its first call."""
        if not isinstance(called, nn.Module):
            return None, False
        model = unwrapped(called)
        if (number := self._numbers.get(id(model))) is not None and self._references[number]() is model:
            return number, False
        if len(self._references) >= _MOST_MODELS or next(model.parameters(), None) is None:
            return None, False
        self._numbers[id(model)] = len(self._references)
        self._references.append(weakref.ref(model))
        return len(self._references) - 1, True

    def living(self) -> dict[int, nn.Module]:
        return {number: model for number, each in enumerate(self._references) if (model := each()) is not None}

    def follow_twins(self, patches: Patches) -> None:
        listeners = dict.fromkeys(("module_made", "module_copied"), lambda args, _: self._all.add(args[0]))
        patches.apply(PatchScope.TRIAL, listeners)

    def with_twins(self) -> list[nn.Module]:
        """Add to the models the other modules of their classes, such as a moving average that is never called."""
        models = list(self.living().values())
        classes = {type(model) for model in models}
        return [*models, *(each for each in self._all.living() if type(each) in classes and "_modules" in vars(each))]

    def precision(self) -> Precision:
        """Describe the largest model so far. The answer is kept, since the models may be gone when the program ends."""
        for model in self.living().values():
            if (found := main_dtype(model)) and found[1] >= self._most_elements:
                self._weights, self._most_elements = torch.finfo(found[0]).eps, found[1]
            uses_cudnn = any(isinstance(each, nn.modules.conv._ConvNd | nn.RNNBase) for each in model.modules())
            if uses_cudnn and cuda.is_in_use() and _cudnn.conv.fp32_precision == "tf32":
                self._convolution = _TF32_EPSILON
        is_tf32 = cuda.is_in_use() and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return Precision(self._weights, self._autocast, _TF32_EPSILON if is_tf32 else 0, self._convolution)

    def _autocast_begins(self, args: tuple[Any, ...], _: object) -> None:
        if args[0]._enabled:
            self._autocast = max(self._autocast, torch.finfo(args[0].fast_dtype).eps)


_cudnn: Any = torch.backends.cudnn  # Its stubs lack the settings of precision.


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the user's own module from inside the compiler's and the data-parallel wrappers."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod") if "_orig_mod" in module._modules else None
    return module if inner is None else unwrapped(inner)


def main_dtype(model: nn.Module) -> tuple[torch.dtype, int] | None:
    """Return the floating-point type that most of the weights have, and how many have it."""
    counts: Counter[torch.dtype] = Counter()
    for weight in model.parameters():
        if weight.is_floating_point() and not nn.parameter.is_lazy(weight):
            counts[weight.dtype] += weight.numel()
    return next(iter(counts.most_common(1)), None)


def tensors_in(result: object, depth: int = 2, most: int | None = _MOST_TENSORS) -> list[torch.Tensor]:
    """Return the first few tensors of what a model returned."""
    if isinstance(result, torch.Tensor):
        return [result]
    parts = result.values() if isinstance(result, Mapping) else result if isinstance(result, list | tuple) else ()
    return [tensor for part in (parts if depth else ()) for tensor in tensors_in(part, depth - 1, most)][:most]


def weights_of(optimizer: Any) -> Iterator[torch.Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def is_lightning(model: nn.Module) -> bool:
    packages = (sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning"))
    return any(isinstance(model, package.LightningModule) for package in packages if package)
