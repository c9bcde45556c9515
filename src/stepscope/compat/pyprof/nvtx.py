"""PyProf's `init` and `wrap`.

Under Nsight a wrapped call emits PyProf's markers, which are nested NVTX ranges whose texts give the stack, the module
and the arguments. Otherwise the call is an ordinary range of ours.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch

import stepscope.capture.torch_internals  # noqa: F401  (torch must load before the rest of capture.)
from stepscope.capture.api.wrapping import Wrapping, name_of, wrap_with
from stepscope.capture.api.wrapping import wrap as wrap_in_range
from stepscope.capture.process import nvtx_ranges
from stepscope.capture.process.signals import shielded
from stepscope.capture.process.user_code import is_ours
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.torch_internals.program import is_compiling, is_jit_tracing

__all__ = ["init", "wrap"]

_SCALARS = (int, float, bool, str, type(None))
_number_in = torch.Tensor.tolist  # The program may wrap this later, and that wrapper would call itself.
_APEX_EXTENSIONS = (
    "amp_C", "fused_adam_cuda", "fused_lamb_cuda", "fused_layer_norm_cuda", "distributed_lamb_cuda", "xentropy_cuda",
    "mlp_cuda",
)  # fmt: skip
_APEX_SUBPACKAGES = (
    "amp", "contrib.groupbn", "contrib.multihead_attn", "contrib.optimizers", "contrib.sparsity", "contrib.xentropy",
    "fp16_utils", "mlp", "multi_tensor_apply", "optimizers", "parallel",
)  # fmt: skip
_APEX_METHODS = ("forward", "backward", "step")


def init(*args: object, **kwargs: object) -> None:
    """Wrap apex, if it is installed. torch is left alone, since its profiler names every operator."""
    print("Initializing NVTX monkey patches")
    for owner, name in _apex_targets():
        wrap(owner, name)
    print("Done with NVTX monkey patching")


def wrap(mod: Any, fn_name: str) -> None:
    """Put a range around each call of `mod.fn_name`, or PyProf's markers under Nsight."""
    if ranges := _nvtx_in_use():
        _wrap_with_markers(mod, fn_name, ranges)
    else:
        wrap_in_range(mod, fn_name)


class _Nvtx(NamedTuple):
    push: Callable[[str], object]
    pop: Callable[[], object]


def _nvtx_in_use() -> _Nvtx | None:
    """Return the functions that emit markers, or None if there are none or no tool listens."""
    # torch's NVTX comes first: the nvtx package keeps every distinct text for good, and markers hold changing values.
    if torch.version.cuda and nvtx_ranges.is_under_nsight():
        return _Nvtx(torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop)
    return _Nvtx(nvtx_ranges.nvtx.push_range, nvtx_ranges.nvtx.pop_range) if nvtx_ranges.nvtx else None


def _wrap_with_markers(owner: Any, name: str, ranges: _Nvtx) -> None:
    @shielded
    def around(wrapping: Wrapping, args: Sequence[Any], kwargs: dict[str, Any]) -> AbstractContextManager[None]:
        if is_compiling() or is_jit_tracing():  # Looking at a tensor would enter the graph.
            return nullcontext()
        return _PushedMarkers(ranges, list(map(str, _markers(wrapping, args, kwargs))))

    wrap_with(around, owner, name, keeps_self=True)  # `self` is the module to describe, or the first tensor.


class _PushedMarkers:
    def __init__(self, ranges: _Nvtx, texts: list[str]) -> None:
        self._ranges, self._texts = ranges, texts

    def __enter__(self) -> None:
        for text in self._texts:
            self._ranges.push(text)

    def __exit__(self, *_: object) -> None:
        for _text in self._texts:
            self._ranges.pop()


def _markers(wrapping: Wrapping, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[dict[str, object]]:
    owner = wrapping.owner
    yield {"traceMarker": _stack()}
    module = args[0] if isinstance(owner, type) and args and isinstance(args[0], owner) else owner
    described: list[dict[str, object]] = []
    # `extra_repr` is the program's code, and some tensors cannot be described. Neither may fail the program's call.
    if hasattr(module, "extra_repr") and not isinstance(module, type | torch.jit.ScriptModule):
        with suppress(Exception):
            yield {"mod": name_of(owner), "strRepr": str(module.extra_repr())}
    with suppress(Exception):
        described = _describe_arguments(args, kwargs)
    yield {"mod": name_of(owner), "op": wrapping.name, "args": described}


def _stack() -> list[str]:
    places = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if not is_ours(frame.f_code.co_filename):
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return places[::-1]


def _describe_arguments(args: Sequence[object], kwargs: Mapping[str, object]) -> list[dict[str, object]]:
    """Describe a call's arguments as PyProf does, in nothing but Python literals."""
    named = [*(("", value) for value in args), *kwargs.items()]
    return [{"name": name, **entry} for name, value in named for entry in _describe(value)]


def _describe(value: Any) -> Iterator[dict[str, object]]:
    if isinstance(value, torch.Tensor):
        yield _describe_tensor(value)
    elif any(kind.__name__ == "ndarray" for kind in type(value).__mro__):
        yield {"type": "ndarray", "shape": value.shape, "dtype": str(value.dtype)}
    elif type(value) in _SCALARS:
        yield _describe_scalar(value)
    elif isinstance(value, list | tuple):
        if not value or type(value[0]) in _SCALARS:
            yield {"type": "list" if isinstance(value, list) else "tuple", "value": _literal(value)}
        else:
            for item in value:
                yield from _describe(item)


def _describe_tensor(tensor: torch.Tensor) -> dict[str, object]:
    shape = () if tensor.is_nested else tuple(map(int, tensor.shape))
    # On a GPU, reading the value would wait for the device.
    if not shape and tensor.is_cpu and not (tensor.is_nested or tensor.is_complex()):
        return _describe_scalar(_number_in(tensor))
    return {"type": "tensor", "shape": shape, "dtype": str(tensor.dtype).removeprefix("torch.")}


def _describe_scalar(value: object) -> dict[str, object]:
    return {"type": type(value).__name__, "value": _literal(value)}


def _literal(value: object) -> object:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_literal, value))
    if type(value) is float and not math.isfinite(value):
        return repr(value)
    return value if type(value) in _SCALARS else None


def _apex_targets() -> Iterator[tuple[object, str]]:
    """Yield the parts of apex that PyProf wraps. Their kernels belong to no operator, so nothing else names them."""
    for extension in filter(None, map(_imported, _APEX_EXTENSIONS)):
        for name, _ in inspect.getmembers(extension, inspect.isroutine):
            if not name.startswith("_"):
                yield extension, name
    if _imported("apex"):
        for package in filter(None, (_imported(f"apex.{name}") for name in _APEX_SUBPACKAGES)):
            for _, member in inspect.getmembers(package, inspect.isclass):
                if f"{member.__module__}.".startswith(f"{package.__name__}."):
                    yield from ((member, name) for name in _APEX_METHODS if inspect.isfunction(vars(member).get(name)))


def _imported(name: str) -> ModuleType | None:
    try:
        return import_module(name)
    except Exception:  # Old builds fail in many ways on a newer torch, and the program may never use them.
        return None


for _entry in (_PushedMarkers.__enter__, _PushedMarkers.__exit__):
    hide_from_compiler(_entry, callees_too=True)
