"""Looks at the GPU without waking it, and mostly without waiting for it."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import torch as _torch

torch: Any = _torch  # much of what follows has no type stubs

IS_BUILT = bool(torch.version.cuda or torch.version.hip)
is_in_use: Callable[[], bool] = torch.cuda.is_initialized


def is_available() -> bool:
    return bool(torch.cuda.is_available())


def device_in_use() -> int | None:
    """The current device, if the program holds memory there. Using another would create a context on it."""
    if not is_in_use():
        return None
    device = int(torch.cuda.current_device())
    memory = device_memory(device)
    return device if memory is None or memory[1] else None


def is_capturing_a_graph() -> bool:
    try:
        return is_in_use() and bool(torch.cuda.is_current_stream_capturing())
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


def device_memory(device: int) -> tuple[int, int] | None:
    """Allocated and reserved bytes."""
    try:
        statistics = torch.cuda.memory_stats_as_nested_dict(device)
        return statistics["allocated_bytes"]["all"]["current"], statistics["reserved_bytes"]["all"]["current"]
    except (RuntimeError, KeyError):  # an allocator of the program's own keeps no figures
        return None


def device_comes_to_rest(device: int | None, seconds: float) -> bool:
    """Not a sync, which could last for ever: on a hung kernel, or on a peer that is waiting for this rank."""
    if is_capturing_a_graph():  # which a query would spoil
        return False
    deadline = time.monotonic() + seconds
    with contextlib.suppress(RuntimeError):  # a device that has failed is at rest
        device = device_in_use() if device is None else device
        while device is not None and not torch.cuda.current_stream(device).query():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
    return True


def synchronize(device: int | None) -> None:
    """Wait for every stream of the device that the program uses, if it uses one."""
    with contextlib.suppress(RuntimeError):  # the program will meet the failure itself
        device = device_in_use() if device is None else device
        if device is not None:
            torch.cuda.synchronize(device)


def set_nsight_capture(on: bool) -> None:
    (torch.cuda.profiler.start if on else torch.cuda.profiler.stop)()


def profiler_would_wake_a_device() -> bool:
    """Starting the profiler loads the GPU's driver. After that, forks and CUDA_VISIBLE_DEVICES stop working."""
    if is_in_use():
        return False
    if IS_BUILT:
        return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
    return bool(getattr(torch.version, "xpu", None))
