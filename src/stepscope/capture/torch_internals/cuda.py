"""Looks at the GPU without waking it, and never waits for it without a limit."""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch as _torch

from stepscope.capture.process import signals
from stepscope.capture.torch_internals import graph_captures, native

torch: Any = _torch  # much of what follows has no type stubs

IS_BUILT = bool(torch.version.cuda or torch.version.hip)
is_in_use: Callable[[], bool] = torch.cuda.is_initialized

_WAIT_SECONDS = 10
# A side stream may never fall idle: it can hold a receive from a peer that is waiting for this rank.
_WAIT_FOR_SIDE_STREAMS_SECONDS = 2
_STREAMS_PER_POOL = 32
_POOLS = 4
_WARM_UP_LAUNCHES = 16


def is_available() -> bool:
    return bool(torch.cuda.is_available())


def version() -> tuple[int, ...]:
    """Return the version of CUDA that torch was built for, which is empty for any other build."""
    return tuple(map(int, torch.version.cuda.split(".")[:2])) if torch.version.cuda else ()


def device_in_use() -> int | None:
    """Return the current device, if the program holds memory there. Using another would create a context on it."""
    if not is_in_use():
        return None
    device = int(torch.cuda.current_device())
    memory = device_memory(device)
    return device if memory is None or memory[1] else None


def devices_in_use() -> list[int]:
    """List the devices that have a context."""
    has_context = getattr(torch._C, "_cuda_hasPrimaryContext", lambda device: device == device_in_use())
    return list(filter(has_context, range(torch.cuda.device_count()))) if is_in_use() else []


def is_device_failure(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and str(error).startswith(("CUDA error", "HIP error"))


def new_timing_event() -> Any:
    """Make an event that is never destroyed, since that aborts a forked child, and warns on a failed device."""
    event = torch._C._CudaEventBase(enable_timing=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(event))
    return event


def stream_getter(device: int) -> Callable[[], Any]:
    """Return a function like `torch.cuda.current_stream` that builds no new object on every call."""
    streams: dict[int, Any] = {}
    handle_of = torch._C._cuda_getCurrentRawStream

    def current() -> Any:
        handle = handle_of(device)
        return streams.get(handle) or streams.setdefault(handle, torch.cuda.current_stream(device))

    return current


def device_memory(device: int) -> tuple[int, int] | None:
    """Return the allocated and the reserved bytes."""
    try:
        statistics = torch.cuda.memory_stats_as_nested_dict(device)
        return statistics["allocated_bytes"]["all"]["current"], statistics["reserved_bytes"]["all"]["current"]
    except (RuntimeError, KeyError):  # an allocator of the program's own keeps no figures
        return None


def comes_to_rest(may_wait: bool = True) -> bool:
    """Wait for every device's streams to run out of work, and say whether they did. Hold graph captures off first.

    This polls. A sync could last for ever on a hung kernel, and spoils every capture that is under way.
    """
    if graph_captures.is_on_this_stream():
        return False
    with contextlib.suppress(RuntimeError), graph_captures.left_unspoiled():  # a device that has failed is at rest
        current = [torch.cuda.current_stream(device) for device in devices_in_use()]
        if not _fall_idle(current, _WAIT_SECONDS if may_wait else 0):
            return False
        if graph_captures.is_any_under_way():  # a side stream is being captured, and must not be queried
            return True
        return _fall_idle(list(_streams_beside(current)), _WAIT_FOR_SIDE_STREAMS_SECONDS if may_wait else 0)
    return True


def is_any_capture_under_way() -> bool:
    """Look at every stream for a graph capture, which is slow, but also finds one that an extension has begun."""
    with contextlib.suppress(RuntimeError):
        current = [torch.cuda.current_stream(device) for device in devices_in_use()]
        return graph_captures.is_any_under_way() or any(map(graph_captures.is_on, _streams_beside(current)))
    return False


def launch_empty_kernels() -> None:
    """Warm CUPTI up on each device, if all are idle. It sets its buffers up at the first launch, and can lose a few."""
    if is_any_capture_under_way() or not comes_to_rest(may_wait=False):
        return
    with contextlib.suppress(RuntimeError, AttributeError), graph_captures.left_unspoiled():
        for device in devices_in_use():
            with torch.cuda.device(device):
                for _ in range(_WARM_UP_LAUNCHES):
                    torch.cuda._sleep(1)
    comes_to_rest()


def set_nsight_capture(on: bool) -> None:
    (torch.cuda.profiler.start if on else torch.cuda.profiler.stop)()


def on_first_use(action: Callable[[], None]) -> None:
    """Run `action` inside the call with which the program starts to use CUDA."""
    with contextlib.suppress(AttributeError):
        torch.cuda._lazy_call(action)


def driver_is_awake() -> bool:
    """Say whether the driver is initialised. Asking whether there is a GPU does that, and so does any backward pass."""
    if is_in_use():
        return True
    count_devices = native.driver_function("cuDeviceGetCount")
    return bool(count_devices) and not _is_lost_to_a_fork() and count_devices(ctypes.byref(ctypes.c_int())) == 0


def may_have_a_sleeping_device() -> bool:
    """Say whether the profiler could wake a driver, after which forks and CUDA_VISIBLE_DEVICES stop working."""
    if IS_BUILT:
        return not driver_is_awake() and any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
    return bool(getattr(torch.version, "xpu", None))


def could_be_used_later() -> bool:
    """Say whether the program has a GPU of NVIDIA's that it has not touched."""
    return bool(version()) and not (is_hidden() or _is_lost_to_a_fork()) and may_have_a_sleeping_device()


def is_hidden() -> bool:
    return IS_BUILT and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _is_lost_to_a_fork() -> bool:
    return bool(getattr(torch.cuda, "_is_in_bad_fork", bool)())


def _fall_idle(streams: list[Any], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while streams := [each for each in streams if not (graph_captures.is_on(each) or each.query())]:
        if time.monotonic() >= deadline or (signals.held and time.monotonic() > deadline - seconds + 1):
            return False
        time.sleep(0.001)
    return True


def _streams_beside(current: list[Any]) -> Iterator[Any]:
    """Yield the default streams, and those of torch's pools, from which side streams and NCCL's come.

    A pool's streams are null until the program asks for one, except on ROCm, where looking would create them.
    """
    for stream in current:
        yield torch.cuda.default_stream(stream.device)
        place = {"device_index": stream.device_index, "device_type": stream.device_type}
        for number, pool in product(range(_STREAMS_PER_POOL if version() else 0), range(1, _POOLS + 1)):
            with contextlib.suppress(RuntimeError):  # the device has fewer priorities
                if (pooled := torch.cuda.Stream(stream_id=number << 5 | pool << 1 | 1, **place)).cuda_stream:
                    yield pooled
