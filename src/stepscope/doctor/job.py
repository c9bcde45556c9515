"""A script for the Python that is being checked. It prints one line of JSON.

With no argument it describes that environment. Given a device, it runs a tiny job there whose answers are known.
"""

import contextlib
import ctypes
import gc
import json
import os
import platform
import statistics
import sys
import time
from typing import Any, NamedTuple

import torch

STEPS, WIDTH, WAIT_SECONDS = 14, 1024, 0.02
_FIRST_STEP_AFTER_WINDOWS = 9
_CALLS, _ATTEMPTS = 200, 6
_CHILDS_STATUS = 7
# A loop of calls is slower by more than this only if something hears them.
_TOLERATED_SLOWDOWN = 1.1


class Speed(NamedTuple):
    """Seconds of the host's time."""

    call: float  # of a tiny operator
    python: float  # of some work that calls nothing of torch's


def describe() -> dict[str, Any]:
    gpus: dict[str, str] = {}
    for number in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpus.setdefault(torch.cuda.get_device_name(number), f"cuda:{number}")
    driver = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "cuda": torch.version.cuda}
    versions |= {"driver": f"{driver.value // 1000}.{driver.value % 1000 // 10}" if driver.value else None}
    others = [name for name in ("xpu", "mps") if getattr(torch, name).is_available()]
    return {"versions": versions | {"rocm": torch.version.hip}, "gpus": gpus, "others": others}


class Waiting(torch.nn.Module):
    """Keeps its device busy for a known time, and then runs the job's only `sin`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.cycles = 0
        if device.type == "cuda":
            torch.cuda._sleep(1)  # type: ignore[no-untyped-call]
            start = _when_idle(device)
            torch.cuda._sleep(50_000_000)  # type: ignore[no-untyped-call]
            self.cycles = round(50_000_000 * WAIT_SECONDS / (_when_idle(device) - start))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        torch.cuda._sleep(self.cycles) if self.cycles else time.sleep(WAIT_SECONDS)  # type: ignore[no-untyped-call]
        self.line = sys._getframe().f_lineno + 1
        return x.sin()


def run(device: torch.device) -> dict[str, Any]:
    import stepscope

    stepscope.pause()  # so that no window has touched the job when its speed is first taken
    if device.type == "cuda":
        torch.cuda.set_device(device)
    waiting = Waiting(device)
    before = _speed(device)
    stepscope.resume()

    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH, bias=False), waiting).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    lengths = []
    for _ in range(STEPS):
        start = _when_idle(device)
        optimizer.zero_grad()
        model(torch.ones(8, WIDTH, device=device)).sum().backward()
        optimizer.step()
        lengths.append(_when_idle(device) - start)

    stepscope.pause()
    for _ in range(_ATTEMPTS):
        after = _speed(device)
        # Where plain Python has slowed as much, it is the machine's doing.
        slowdown = after.call / before.call / max(after.python / before.python, 1)
        if slowdown <= _TOLERATED_SLOWDOWN:
            break
    childs_status = _status_of_a_forked_child()
    with stepscope.profile(os.path.join(os.path.dirname(__file__), str(os.getpid()))):
        torch.ones(8, device=device).tanh()
    return {
        "steps": STEPS,
        "step_ns": round(statistics.median(lengths[_FIRST_STEP_AFTER_WINDOWS:]) * 1e9),
        "line": waiting.line,
        "parameter_bytes": 4 * WIDTH * WIDTH,
        "child_status": childs_status,
        "expected_status": _CHILDS_STATUS,
        "call_ns": [round(before.call * 1e9), round(after.call * 1e9)],
        "is_slower": slowdown > _TOLERATED_SLOWDOWN,
    }


def _when_idle(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _speed(device: torch.device) -> Speed:
    """The best of a second's rounds, since a busy machine only ever adds time."""
    x, rounds, deadline = torch.ones(1, device=device), [], time.monotonic() + 1
    while time.monotonic() < deadline:
        start = _when_idle(device)
        for _ in range(_CALLS):
            x.neg_()
        middle = time.perf_counter()
        sum(range(50 * _CALLS))
        rounds.append(((middle - start) / _CALLS, time.perf_counter() - middle))
    return Speed(*map(min, zip(*rounds, strict=True)))


def _status_of_a_forked_child() -> int:
    if not (child := os.fork()):
        gc.collect()
        os._exit(_CHILDS_STATUS)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    print(f"\n{json.dumps(run(torch.device(sys.argv[1])) if sys.argv[1:] else describe())}")
