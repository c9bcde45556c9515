"""torch's profiler, its ranges, and its execution graph."""

import contextlib
import ctypes
import functools
import gc
import json
import os
from _thread import get_ident
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch as _torch

from stepscope.capture.patches import Patches
from stepscope.capture.torch_internals.entry_points import MODULE_CALL, MODULE_CALL_CODE
from stepscope.capture.torch_internals.features import PROFILER, RANGES

torch: Any = _torch  # much of what follows has no type stubs

_ExperimentalConfig: Any = getattr(getattr(torch._C, "_profiler", None), "_ExperimentalConfig", None)
_starting_on: set[int] = set()


def is_ours_starting() -> bool:
    return get_ident() in _starting_on


@PROFILER.otherwise(False)
def is_on() -> bool:
    """On any thread."""
    return is_recording() or _is_warming_up()


@PROFILER.otherwise(False)
def is_recording() -> bool:
    return bool(torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)


def _is_warming_up() -> bool:
    """torch keeps no flag for this, so its profile objects are sought, in a program that has made one."""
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
    """Ending a range twice is harmless."""
    torch.autograd._record_function_with_args_exit(handle)


@PROFILER.otherwise(None)
def end_record_function(user_range: Any) -> None:
    if user_range.record is not None:
        with torch._C.DisableTorchFunctionSubclass():
            torch.ops.profiler._record_function_exit._RecordFunction(user_range.record)


@PROFILER.otherwise(None)
def stop_recording_operators() -> None:
    """For a forked child, which inherits a profiler that it cannot safely stop."""
    torch._C._autograd._enable_record_function(False)
    torch.autograd.profiler._set_is_profiler_enabled(False)


@functools.cache
def _spare_forks_kinetos_teardown() -> None:
    """At exit Kineto waits for a thread of its own, which a forked child lacks: the child would hang for ever.

    So once Python has shut down there, C's buffers are flushed and the process leaves, with its own status.
    """
    libc = ctypes.CDLL(None)

    def leave_before_destructors() -> None:
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)  # handlers run last to first

    if hasattr(libc, "on_exit"):
        os.register_at_fork(after_in_child=leave_before_destructors)


def _kineto_settings() -> dict[str, str]:
    # Kineto reads its log level once, on first use, and would otherwise print on the program's stderr.
    settings = {"KINETO_LOG_LEVEL": "6"}
    # Before CUDA 12.6, detaching and attaching CUPTI can crash CUDA graphs. torch.profiler guards against it too.
    if torch.version.cuda and tuple(map(int, torch.version.cuda.split(".")[:2])) < (12, 6):
        settings |= {"DISABLE_CUPTI_LAZY_REINIT": "1", "TEARDOWN_CUPTI": "0"}
    return {name: value for name, value in settings.items() if name not in os.environ}


@contextlib.contextmanager
def _as_our_own() -> Iterator[None]:
    settings = _kineto_settings()
    for name, value in settings.items():
        os.putenv(name, value)
    _starting_on.add(get_ident())
    try:
        yield
    finally:
        _starting_on.discard(get_ident())
        for name in settings:
            os.unsetenv(name)


def _dispatch_custom_operators(patches: Patches) -> None:
    """From 2.14 on, torch calls what `custom_op` made past its dispatcher, where the profiler cannot see it."""
    with contextlib.suppress(AttributeError):  # before 2.14
        enable_shortcut = torch._ops.OpOverload._enable_pyobj_dispatch

        def put_off(operator: Any, enabled: bool = True) -> None:
            enable_shortcut(operator, False)
            if enabled:
                patches.on_undo(lambda: enable_shortcut(operator, True))

        for each in list(torch._library.custom_ops.OPDEFS.values()):
            put_off(each._opoverload, each._opoverload._is_pyobj_dispatcher_enabled())
        patches.set(torch._ops.OpOverload, "_enable_pyobj_dispatch", put_off)


class Kineto:
    """Prepared on creation. It must be stopped on the thread that starts it, and never builds Python events."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        """`options` are those of `torch.autograd.profiler.profile`."""
        options = {"use_kineto": True, **options}
        if not (options.get("with_stack") or options.get("experimental_config")):
            with contextlib.suppress(TypeError):  # before torch 2.13, which stops a third sooner this way
                options["experimental_config"] = _ExperimentalConfig(trace_only=True)
        self._profile = torch.autograd.profiler.profile(**options)
        self._patches = Patches()
        _spare_forks_kinetos_teardown()
        with _as_our_own():
            self._profile._prepare_trace()

    def start(self) -> None:
        # torch's Python tracer looks up the code of Module.__call__ once in a process, and finds modules by it.
        watched, MODULE_CALL.__code__ = MODULE_CALL.__code__, MODULE_CALL_CODE
        try:
            with _as_our_own():
                self._profile._start_trace()
        finally:
            MODULE_CALL.__code__ = watched
        _dispatch_custom_operators(self._patches)

    def stop(self) -> None:
        # Or it would sync the default device, and create a context there if the program uses another.
        self._profile.use_device = None
        self._patches.undo()
        with _as_our_own():
            self._profile.__exit__(None, None, None)

    def save(self, path: str) -> None:
        self._profile.export_chrome_trace(path)


def add_metadata(key: str, value: object) -> None:
    """To the trace that is being recorded."""
    torch.autograd._add_metadata_json(key, json.dumps(value))


@contextlib.contextmanager
def operators_as_nvtx() -> Iterator[None]:
    emitting = torch.autograd.profiler.emit_nvtx(record_shapes=True)
    with _as_our_own():
        emitting.__enter__()
    try:
        yield
    finally:
        emitting.__exit__(None, None, None)


@contextlib.contextmanager
def execution_graph(path: str) -> Iterator[None]:
    observer = torch.profiler.ExecutionTraceObserver().register_callback(path)
    if not os.path.exists(path):
        observer._registered = False  # or it would finish the other one's file
        raise RuntimeError("the program has an ExecutionTraceObserver of its own, and torch allows one")
    observer.start()
    try:
        yield
    finally:
        observer.unregister_callback()
