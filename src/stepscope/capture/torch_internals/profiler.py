"""Reads the state of torch's profiler, and drives its ranges and its execution graph."""

import contextlib
import gc
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch as _torch

from stepscope.capture.process.signals import get_ident
from stepscope.capture.torch_internals.features import PROFILER, RANGES

torch: Any = _torch  # much of what follows has no type stubs

ExperimentalConfig: Any = getattr(getattr(torch._C, "_profiler", None), "_ExperimentalConfig", None)
_starting_on: set[int] = set()


def is_ours_starting() -> bool:
    return get_ident() in _starting_on


@contextlib.contextmanager
def as_our_own() -> Iterator[None]:
    """Keep a profiler that this thread starts meanwhile from being taken for the program's."""
    _starting_on.add(get_ident())
    try:
        yield
    finally:
        _starting_on.discard(get_ident())


@PROFILER.otherwise(False)
def is_on() -> bool:
    """Say whether a profiler is recording or warming up, on any thread."""
    return is_recording() or _is_warming_up()


@PROFILER.otherwise(False)
def is_recording() -> bool:
    return bool(torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)


def activities_among(start_arguments: Sequence[object]) -> set[str]:
    """Name the activities in a call that prepares or starts torch's profiler. Only Kineto's sessions have any."""
    return {activity.name for each in start_arguments if isinstance(each, set) for activity in each}


def _is_warming_up() -> bool:
    """Look for a prepared profile among the objects, since torch keeps no flag for that."""
    if not torch.autograd.profiler.KinetoStepTracker._step_dict.keys() - {"Optimizer"}:
        return False
    kind = torch.autograd.profiler.profile
    profiles = (each for each in gc.get_referrers(kind) if type(each) is kind and hasattr(each, "_stats"))
    return any(each._stats.profiler_prepare_call_duration_us and each.kineto_results is None for each in profiles)


@PROFILER.otherwise(False)
def only_emits_nvtx() -> bool:
    return bool(torch._C._autograd._profiler_type() == torch._C._profiler.ActiveProfilerType.NVTX)


@RANGES.otherwise(None)
def begin_range(label: str, values: Sequence[object]) -> Any:
    try:
        return torch.autograd._record_function_with_args_enter(label, *values)
    except (RuntimeError, TypeError):  # a value that TorchScript has no type for
        return torch.autograd._record_function_with_args_enter(label)


@RANGES.otherwise(None)
def end_range(handle: Any) -> None:
    """End a range. Ending it twice is harmless."""
    torch.autograd._record_function_with_args_exit(handle)


@PROFILER.otherwise(None)
def end_record_function(user_range: Any) -> None:
    if user_range.record is not None:
        with torch._C.DisableTorchFunctionSubclass():
            torch.ops.profiler._record_function_exit._RecordFunction(user_range.record)


@PROFILER.otherwise(None)
def record_operators(on: bool) -> None:
    """Switch every observer of operators on or off, for this thread."""
    torch._C._autograd._enable_record_function(on)


def add_metadata(key: str, value: object) -> None:
    """Add a key to the trace that is being recorded."""
    torch.autograd._add_metadata_json(key, json.dumps(value))


@contextlib.contextmanager
def operators_as_nvtx() -> Iterator[None]:
    emitting = torch.autograd.profiler.emit_nvtx(record_shapes=True)
    with as_our_own():
        emitting.__enter__()
    try:
        yield
    finally:
        emitting.__exit__(None, None, None)


@contextlib.contextmanager
def plain_path(path: str) -> Iterator[str]:
    """Name a file by its folder's descriptor. torch refuses a path that is not UTF-8, and rewrites `\\` and `$pid`."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    finally:
        os.close(folder)


@contextlib.contextmanager
def execution_graph(path: str) -> Iterator[None]:
    with plain_path(path) as plain:  # the file is opened at once
        observer = torch.profiler.ExecutionTraceObserver().register_callback(plain)
    if not os.path.exists(path):
        observer._registered = False  # otherwise it would finish the other one's file
        raise RuntimeError("the program has an ExecutionTraceObserver of its own, and torch allows one")
    observer.start()
    try:
        yield
    finally:
        observer.unregister_callback()
