"""PyProf's nested NVTX ranges around a wrapped call: the stack, the module and the arguments."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from types import FrameType
from typing import Any, NamedTuple

import torch

from stepscope.capture.api.wrapping import Wrapping, name_of, wrap_with
from stepscope.capture.process import nvtx_ranges
from stepscope.capture.process.signals import shielded
from stepscope.capture.process.user_code import is_ours
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.torch_internals.program import is_compiling, is_jit_tracing
from stepscope.compat.pyprof import arguments


class Ranges(NamedTuple):
    push: Callable[[str], object]
    pop: Callable[[], object]


def nvtx_in_use() -> Ranges | None:
    """None unless markers can be emitted and a tool listens."""
    # torch's comes first: the package keeps every distinct text for good, and markers hold changing values.
    if torch.version.cuda and nvtx_ranges.is_under_nsight():
        return Ranges(torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop)
    return Ranges(nvtx_ranges.nvtx.push_range, nvtx_ranges.nvtx.pop_range) if nvtx_ranges.nvtx else None


def wrap(owner: Any, name: str, ranges: Ranges) -> None:
    @shielded
    def around(wrapping: Wrapping, args: Sequence[Any], kwargs: dict[str, Any]) -> AbstractContextManager[None]:
        if is_compiling() or is_jit_tracing():  # looking at a tensor would enter the graph
            return nullcontext()
        return _Pushed(ranges, list(map(str, _markers(wrapping, args, kwargs))))

    wrap_with(around, owner, name, keeps_self=True)  # it is the module to describe, or the first tensor


class _Pushed:
    def __init__(self, ranges: Ranges, texts: list[str]) -> None:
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
    # Both run the program's code, or look at tensors that cannot be looked at, and must not fail its call.
    if hasattr(module, "extra_repr") and not isinstance(module, type | torch.jit.ScriptModule):
        with suppress(Exception):
            yield {"mod": name_of(owner), "strRepr": str(module.extra_repr())}
    with suppress(Exception):
        described = arguments.describe(args, kwargs)
    yield {"mod": name_of(owner), "op": wrapping.name, "args": described}


def _stack() -> list[str]:
    places = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if not is_ours(frame.f_code.co_filename):
            places.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
        frame = frame.f_back
    return places[::-1]


for _entry in (_Pushed.__enter__, _Pushed.__exit__):
    hide_from_compiler(_entry, callees_too=True)
