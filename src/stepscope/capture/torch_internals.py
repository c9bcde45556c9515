"""Every use of torch, so that what a new torch can break is in one place. Imported only after torch is."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

import torch as _torch

# Much of what follows is private and has no type stubs.
torch: Any = _torch

VERSION = str(torch.__version__)
HAS_CUDA = bool(torch.version.cuda or torch.version.hip)
Module = torch.nn.Module
is_compiling: Callable[[], bool] = torch.compiler.is_compiling
is_grad_enabled: Callable[[], bool] = torch.is_grad_enabled
cuda_is_in_use: Callable[[], bool] = torch.cuda.is_initialized

Wrap = Callable[[Any], Any]

_Tensor = torch.Tensor
_is_jit_tracing = torch._C._is_tracing
_GradScaler = torch.amp.GradScaler
_CONTAINERS = (dict, list, tuple)


# What the program is


def facts(device: int | None) -> dict[str, Any]:
    found = {"torch_version": VERSION, "threads": torch.get_num_threads(), "device_name": "CPU"}
    if cuda_is_in_use():
        found["device_name"] = torch.cuda.get_device_name(device)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found |= {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
    return found


def _first_tensor(value: object, depth: int = 4) -> Any:
    """Subclasses and unknown containers are passed over, since looking into them runs their code."""
    if type(value) is _Tensor:
        return value
    if depth and isinstance(value, _CONTAINERS):
        for item in islice(dict.values(value) if isinstance(value, dict) else value, 10):
            if (tensor := _first_tensor(item, depth - 1)) is not None:
                return tensor
    return None


def device_of(tensors: object) -> int | None:
    tensor = _first_tensor(tensors)
    return tensor.device.index if tensor is not None and tensor.is_cuda else None


def batch_size(tensors: object) -> int:
    if _is_jit_tracing():  # which would write the look at a shape into its graph
        return -1
    try:
        size: int = _first_tensor(tensors).shape[0]
    except (AttributeError, IndexError, RuntimeError):  # no tensor, a scalar, a nested tensor
        return -1
    return size if type(size) is int else -1


def fetched_batch_size(iterator: Any, batch: object, batch_first: set[int]) -> int:
    """The loader's size, or a smaller first dimension where that is known to be the batch, as in a last one.

    `batch_first` remembers the collate functions that have been seen to put the batch first.
    """
    seen = batch_size(batch)
    declared = getattr(getattr(iterator, "_index_sampler", None), "batch_size", None)
    if type(declared) is not int:
        return seen
    if seen == declared or iterator._collate_fn is torch.utils.data.default_collate:
        batch_first.add(id(iterator._collate_fn))
    return seen if 0 < seen < declared and id(iterator._collate_fn) in batch_first else declared


def dataset_of(loader_or_iterator: Any) -> object:
    attributes = loader_or_iterator.__dict__
    return attributes["_dataset"] if "_dataset" in attributes else attributes.get("dataset")


def is_tracing_a_graph() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def autograd_nodes_made() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def children(module: Any) -> Iterable[tuple[str, Any]]:
    return [(name, child) for name, child in vars(module).get("_modules", {}).items() if child is not None]


def class_name(module: Any) -> str:
    wrapped = vars(module).get("_modules", {})
    return type(wrapped["_orig_mod"] if "_orig_mod" in wrapped else module).__name__  # noqa: SIM401


# Where the program can be watched


def _replace(owner: Any, name: str, wrap: Wrap) -> None:
    setattr(owner, name, wrap(getattr(owner, name)))


def wrap_loaders(start: Wrap, fetch: Wrap, worker: Wrap) -> None:
    _replace(torch.utils.data.DataLoader, "__iter__", start)
    _replace(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", fetch)
    _replace(torch.utils.data._utils.worker, "_worker_loop", worker)


def wrap_backward(backward: Wrap) -> None:
    _replace(torch.autograd, "_engine_run_backward", backward)


def wrap_optimizers(made: Wrap, step: Wrap, zero_grad: Wrap) -> None:
    optimizer = torch.optim.Optimizer
    add_hooks = optimizer.profile_hook_step  # torch applies this to each optimizer class's own step
    optimizer.profile_hook_step = staticmethod(lambda own_step: step(add_hooks(own_step)))
    _replace(optimizer, "_patch_step_function", made)
    _replace(optimizer, "zero_grad", zero_grad)
    _replace(torch.amp.GradScaler, "step", step)  # which skips the optimizer after an overflow


def optimizer_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    if isinstance(args[0], _GradScaler):
        return args[1] if len(args) > 1 else kwargs.get("optimizer")
    return args[0]


def wrap_profiler_starts(start: Wrap) -> None:
    for owner in (torch.autograd, torch.autograd.profiler, sys.modules.get("torch.autograd.profiler_legacy")):
        for name in ("_run_on_profiler_start", "_prepare_profiler", "_enable_profiler", "_enable_profiler_legacy"):
            if hasattr(owner, name):
                _replace(owner, name, start)


COMPILER_MODULE = "torch._dynamo.eval_frame"


def on_compiled_call(enter: Callable[[object], Callable[[], None]]) -> None:
    """`enter(region)` runs before each call of compiled code, and what it returns runs after, unseen by Dynamo."""
    context = sys.modules[COMPILER_MODULE].OptimizeContext
    initialise = context.__init__

    def initialise_and_hook(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        self.enter_exit_hooks.append(lambda: enter(self))

    context.__init__ = initialise_and_hook


def compiled_call_arguments() -> object:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame and (frame.f_locals.get("args"), frame.f_locals.get("kwargs"))


def hide_from_compiler(function: Any, *, callees_too: bool) -> None:
    frames = torch._C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if callees_too else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))


def _announced_module_call(self: Any, *args: Any, **kwargs: Any) -> Any:
    # Runs with the globals of torch.nn.modules.module.
    try:
        return _stepscope_module_call(self, *args, **kwargs)  # type: ignore[name-defined]  # noqa: F821
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        raise


MODULE_CALL: FunctionType = Module.__call__
MODULE_CALL_CODE: CodeType = MODULE_CALL.__code__
ANNOUNCED_MODULE_CALL_CODE: CodeType = _announced_module_call.__code__
RANGE_ENTRY_CODE: CodeType = torch.autograd.profiler.record_function.__enter__.__code__


def wrap_module_calls(forward: Wrap) -> None:
    """Prepare `MODULE_CALL` to have its code swapped for `ANNOUNCED_MODULE_CALL_CODE` and back.

    Swapping costs nothing for the modules inside a model, and Dynamo only ever meets torch's own code. Hooks
    would slow every module, be pickled with it, and turn off fused paths.
    """
    plain = FunctionType(MODULE_CALL_CODE, MODULE_CALL.__globals__)
    MODULE_CALL.__globals__["_stepscope_module_call"] = forward(plain)
    hide_from_compiler(_announced_module_call, callees_too=False)


# CUDA


def device_in_use() -> int | None:
    """The current device, if the program holds memory there. Using another would create a context on it."""
    if cuda_is_in_use() and torch.cuda.memory_reserved():
        return int(torch.cuda.current_device())
    return None


def is_capturing_a_graph() -> bool:
    try:
        return cuda_is_in_use() and bool(torch._C._cuda_isCurrentStreamCapturing())
    except RuntimeError:  # the device has failed; a profiler left running would then crash the exit
        return False


def is_device_failure(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and str(error).startswith(("CUDA error", "HIP error"))


def new_timing_event() -> Any:
    return torch._C._CudaEventBase(enable_timing=True)


def stream_getter(device: int) -> Callable[[], Any]:
    """Like `torch.cuda.current_stream`, without building a new object on every call."""
    streams: dict[int, Any] = {}
    handle_of = torch._C._cuda_getCurrentRawStream

    def current() -> Any:
        handle = handle_of(device)
        return streams.get(handle) or streams.setdefault(handle, torch.cuda.current_stream(device))

    return current


def device_memory(device: int) -> tuple[int, int]:
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    return statistics["allocated_bytes"]["all"]["current"], statistics["reserved_bytes"]["all"]["current"]


def device_comes_to_rest(device: int | None, seconds: float) -> bool:
    """Not a sync, which could last for ever: on a hung kernel, or on a peer that is waiting for this rank."""
    deadline = time.monotonic() + seconds
    device = device_in_use() if device is None else device
    with contextlib.suppress(RuntimeError):  # a device that has failed is at rest
        while device is not None and not torch.cuda.current_stream(device).query():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
    return True


# torch's profiler


def profiler_would_wake_a_device() -> bool:
    """Starting the profiler loads the GPU's driver. After that, forks and CUDA_VISIBLE_DEVICES stop working."""
    if cuda_is_in_use():
        return False
    if HAS_CUDA:
        return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
    return bool(getattr(torch.version, "xpu", None))


def another_profiler_is_on() -> bool:
    return bool(torch.autograd._profiler_enabled() or os.environ.get("CUDA_INJECTION64_PATH"))  # as under Nsight


def end_range(user_range: Any) -> None:
    """Ending a range twice is harmless, so the program's own exit from it still works."""
    if user_range.record is not None:
        user_range.__exit__(None, None, None)


def stop_recording_operators() -> None:
    """For a forked child, which inherits a profiler that it cannot safely stop."""
    torch._C._autograd._enable_record_function(False)
    torch.autograd.profiler._set_is_profiler_enabled(False)


def _kineto_settings() -> dict[str, str]:
    # Kineto reads its log level once, on first use, and would otherwise print on the program's stderr.
    settings = {"KINETO_LOG_LEVEL": "6"}
    # Before CUDA 12.6, detaching and attaching CUPTI can crash CUDA graphs. torch.profiler guards against it too.
    if torch.version.cuda and tuple(map(int, torch.version.cuda.split(".")[:2])) < (12, 6):
        settings |= {"DISABLE_CUPTI_LAZY_REINIT": "1", "TEARDOWN_CUPTI": "0"}
    return {name: value for name, value in settings.items() if name not in os.environ}


@contextlib.contextmanager
def _kineto_configured() -> Iterator[None]:
    settings = _kineto_settings()
    for name, value in settings.items():
        os.putenv(name, value)
    try:
        yield
    finally:
        for name in settings:
            os.unsetenv(name)


class OperatorProfiler:
    """Starts on creation. It must be stopped on the same thread, and never builds torch's Python events."""

    def __init__(self, cuda_may_start: bool) -> None:
        on_gpu = cuda_is_in_use() or (cuda_may_start and torch.cuda.is_available())
        self._profile = torch.autograd.profiler.profile(
            use_kineto=True, record_shapes=True, use_device="cuda" if on_gpu else None
        )
        with _kineto_configured():
            self._profile.__enter__()

    def stop(self) -> None:
        # Or it would sync the default device, and create a context there if the program uses another.
        self._profile.use_device = None
        with _kineto_configured():
            self._profile.__exit__(None, None, None)

    def save(self, path: str) -> None:
        self._profile.export_chrome_trace(path)
