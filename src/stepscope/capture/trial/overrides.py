"""Makes a change inside the running program. `contract/trials.py` lists the kinds."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from stepscope.capture.process.patch_table import PatchScope
from stepscope.capture.process.patches import CustomPatch, Instead, Listener, Patches
from stepscope.capture.trial.seeds import replaced_by
from stepscope.capture.trial.sites import CallRegister
from stepscope.contract.trials import CHECKPOINT_OPTIONS, Override, Scalar


class Overrides:
    def __init__(self, overrides: Sequence[Override], patches: Patches) -> None:
        self._all, self._register = overrides, CallRegister()
        self._has_met_a_model = False
        targets = {each.target for each in overrides if each.kind in ("keywords", "skip")}
        patches.apply(PatchScope.SETTINGS, {name: self._listener(name) for name in targets})
        self._make_settings()

    def meet(self, number: int, called: torch.nn.Module, model: torch.nn.Module) -> None:
        """Change a model just before its first call. `called` is the model, or a wrapper around it."""
        if not self._has_met_a_model:
            self._has_met_a_model = True
            self._make_settings()  # The program may have undone them while it set itself up.
        for each in self._all:
            values = {key: _decoded(value) for key, value in each.values.items()}
            if each.kind == "method" and each.number == number:
                getattr(model.get_submodule(each.path), each.target)(*each.arguments, **values)
            elif each.kind == "around" and each.number == number:
                _AROUND[each.target](called, model.get_submodule(each.path), *each.arguments, **values)

    def _make_settings(self) -> None:
        for each in self._all:
            if each.kind in ("call", "assign"):
                module, *owners, name = each.target.split(".")
                owner = functools.reduce(getattr, owners, importlib.import_module(module))
                if each.kind == "call":
                    getattr(owner, name)(*each.arguments)
                else:
                    setattr(owner, name, *each.arguments)

    def _listener(self, name: str) -> Listener | CustomPatch:
        if name in _WITHOUT_CHECKPOINTS:
            return replaced_by(lambda _: _WITHOUT_CHECKPOINTS[name])

        def listen(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Instead | None:
            number = self._register.note(name).number
            for each in self._all:
                if each.target == name and each.number in (None, number):
                    if each.kind == "skip":
                        return Instead(0 if name == "collect" else None)
                    _options_of(name, args, kwargs).update(each.values)
            return None

        return listen


def _options_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An optimizer is heard in its base class, and Trainer's arguments once they have become attributes."""
    if name == "optimizer":
        return args[2] if len(args) > 2 else kwargs["defaults"]
    return vars(args[0]) if name == "training_arguments" else kwargs


def _decoded(value: Scalar) -> object:
    return (
        getattr(torch, value.removeprefix("torch.")) if isinstance(value, str) and value.startswith("torch.") else value
    )


def _call_directly(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **{key: value for key, value in kwargs.items() if key not in CHECKPOINT_OPTIONS})


def _call_in_turn(functions: Any, segments: int, input: Any, *_: Any, **__: Any) -> Any:
    return functools.reduce(lambda value, function: function(value), functions, input)


_WITHOUT_CHECKPOINTS: dict[str, Callable[..., Any]] = {
    "checkpoint": _call_directly,
    "checkpoint_sequential": _call_in_turn,
}


def _wrap_forward(model: Any, context: Callable[[], Any], inputs: Any = None, outputs: Any = None) -> None:
    """Run the model inside a context. `inputs` and `outputs` are each a type of tensor and the type to give it."""
    forward = model.forward

    def cast(tree: Any, types: Any) -> Any:
        return (
            tree_map_only(torch.Tensor, lambda x: x.to(types[1]) if x.dtype is types[0] else x, tree) if types else tree
        )

    @functools.wraps(forward)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with context():
            return cast(forward(*cast(args, inputs), **cast(kwargs, inputs)), outputs)

    model.forward = wrapped


def _in_autocast(_: Any, model: Any, device_type: str, dtype: torch.dtype) -> None:
    _wrap_forward(model, lambda: torch.autocast(device_type, dtype), outputs=(dtype, torch.float32))


def _in_float32(_: Any, model: Any) -> None:
    wide, narrow = torch.float64, torch.float32
    _wrap_forward(model.float(), contextlib.nullcontext, inputs=(wide, narrow), outputs=(narrow, wide))


def _without_graph(_: Any, model: Any, even_in_training: bool) -> None:
    _wrap_forward(
        model, lambda: torch.no_grad() if even_in_training or not model.training else contextlib.nullcontext()
    )


def _compiled(_: Any, model: Any, mode: str | None) -> None:
    model.forward = torch.compile(model.forward, mode=mode)


def _without_sync(wrapper: Any, _: Any, batches: int) -> None:
    """DistributedDataParallel decides during forward whether the next backward reduces the gradients."""
    numbers = count(1)

    @contextlib.contextmanager
    def unless_last() -> Iterator[None]:
        with wrapper.no_sync() if torch.is_grad_enabled() and next(numbers) % batches else contextlib.nullcontext():
            yield

    _wrap_forward(wrapper, unless_last)


_AROUND: dict[str, Callable[..., None]] = {
    "autocast": _in_autocast,
    "compile": _compiled,
    "float32": _in_float32,
    "no_grad": _without_graph,
    "no_sync": _without_sync,
}
