"""Keeps stepscope's calls of CUDA out of the way of graph captures, on whichever thread those are."""

import contextlib
import ctypes
import gc
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import torch as _torch

from stepscope.capture.process.forks import after_fork
from stepscope.capture.process.patches import End
from stepscope.capture.process.signals import get_ident
from stepscope.capture.torch_internals import native

torch: Any = _torch  # much of what follows has no type stubs

_RELAXED_MODE = 2
_LONGEST_AWAITED_SECONDS = 1

_gate = threading.RLock()
_begun_at: dict[int, tuple[int, float, weakref.ref[Any]]] = {}  # the thread, the time and the graph, by its id
_has_seen_one = False
_holders = 0


def is_on_this_stream() -> bool:
    try:
        return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    except RuntimeError:  # the device has failed; a profiler left running would then crash the exit
        return False


def is_on(stream: Any) -> bool:
    """Say whether a stream is being captured. A query of such a stream spoils its capture, in any mode."""
    ask, status = native.driver_function("cuStreamIsCapturing"), ctypes.c_int()
    if ask and stream.cuda_stream:
        ask(ctypes.c_void_p(stream.cuda_stream), ctypes.byref(status))
    return bool(status.value)


def is_any_under_way() -> bool:
    return any(graph() is not None for *_, graph in list(_begun_at.values())) or is_on_this_stream()


def has_any_been_made() -> bool:
    """Say whether the program has a CUDA graph. Those from before the patches are sought among the objects, slowly."""
    global _has_seen_one
    kinds = _kinds_of_graph()
    _has_seen_one = _has_seen_one or any(type(each) in kinds for each in gc.get_referrers(*kinds))
    return _has_seen_one


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    """Keep any capture from beginning, after letting one that has just begun end. One thread at a time can do so."""
    global _holders
    with _gate:
        _holders += 1
        try:
            while any(map(_is_worth_awaiting, list(_begun_at.values()))):
                time.sleep(0.001)
            yield
        finally:
            _holders -= 1


def is_held_off() -> bool:
    return _holders > 0


@contextlib.contextmanager
def left_unspoiled() -> Iterator[None]:
    """Put this thread in the relaxed mode. By default any query spoils a capture, even one that torch does not know."""
    exchange = native.driver_function("cuThreadExchangeStreamCaptureMode")
    mode = ctypes.c_int(_RELAXED_MODE)
    is_relaxed = exchange and exchange(ctypes.byref(mode)) == 0
    try:
        yield
    finally:
        if is_relaxed:
            exchange(ctypes.byref(mode))


def begins(args: tuple[Any, ...], _: object) -> End:
    global _has_seen_one
    with _gate:
        _begun_at[id(args[0])], _has_seen_one = (get_ident(), time.monotonic(), weakref.ref(args[0])), True
    return lambda _, error: error and _begun_at.pop(id(args[0]), None)


def ends(args: tuple[Any, ...], _: object) -> End:
    return lambda *_: _begun_at.pop(id(args[0]), None)


def forget_all() -> None:
    _begun_at.clear()


def _is_worth_awaiting(capture: tuple[int, float, object]) -> bool:
    thread, begun, _ = capture
    return thread != get_ident() and time.monotonic() < begun + _LONGEST_AWAITED_SECONDS


def _kinds_of_graph() -> list[type]:
    return [kind for kind in (torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)) if kind]


def _forget_other_threads() -> None:
    global _gate, _holders
    _gate, _holders = threading.RLock(), 0
    _begun_at.clear()


after_fork.append(_forget_other_threads)
