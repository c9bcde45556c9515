"""A script for the Python that is being checked. It prints one line of JSON.

With no argument it describes that environment. Given a device, it runs a tiny job there whose answers are known.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import platform
import statistics
import sys
import time
from typing import NamedTuple, TypedDict

import torch

_STEPS, _WIDTH, _WAIT_SECONDS = 14, 1024, 0.02
_FIRST_STEP_AFTER_WINDOWS = 9
_CALLS, _ATTEMPTS = 200, 6
_CHILDS_STATUS = 7
_CALIBRATION_CYCLES = 50_000_000
# A loop of calls slows by more than this only if a profiler still observes them.
_TOLERATED_SLOWDOWN = 1.1


class EnvironmentVersions(TypedDict):
    python: str
    torch: str
    cuda: str | None
    driver: str | None
    rocm: str | None


class JobEnvironment(TypedDict):
    """What the script prints when it is given no device."""

    versions: EnvironmentVersions
    gpus: dict[str, str]  # This maps each model of GPU to one device of that model.
    others: list[str]  # These kinds of device are available, and stepscope does not trace them.


class KnownAnswers(TypedDict):
    """What the job measured of itself, for its recording to be compared with."""

    steps: int
    step_ns: int
    line: int  # The job's only `sin` is on this line.
    parameter_bytes: int
    child_status: int
    expected_status: int
    call_ns: list[int]  # A tiny operator took this long before the windows, and after them.
    is_slower: bool


class _Speed(NamedTuple):
    """The host's seconds for a tiny operator, and for some plain Python that calls nothing of torch's."""

    call: float
    python: float


def _describe() -> JobEnvironment:
    gpus: dict[str, str] = {}
    for number in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpus.setdefault(torch.cuda.get_device_name(number), f"cuda:{number}")
    driver = ctypes.c_int()
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    versions: EnvironmentVersions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "driver": f"{driver.value // 1000}.{driver.value % 1000 // 10}" if driver.value else None,
        "rocm": torch.version.hip,
    }
    others = [name for name in ("xpu", "mps") if getattr(torch, name).is_available()]
    return {"versions": versions, "gpus": gpus, "others": others}


class Waiting(torch.nn.Module):
    """Keeps its device busy for a known time, and then runs the job's only `sin`."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.cycles = 0
        if device.type == "cuda":
            torch.cuda._sleep(1)  # type: ignore[no-untyped-call]
            start = _time_when_idle(device)
            torch.cuda._sleep(_CALIBRATION_CYCLES)  # type: ignore[no-untyped-call]
            self.cycles = round(_CALIBRATION_CYCLES * _WAIT_SECONDS / (_time_when_idle(device) - start))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.cycles:
            torch.cuda._sleep(self.cycles)  # type: ignore[no-untyped-call]
        else:
            time.sleep(_WAIT_SECONDS)
        self.line = sys._getframe().f_lineno + 1
        return x.sin()


def _run(device: torch.device) -> KnownAnswers:
    import stepscope

    stepscope.pause()  # No window may have touched the job when its speed is first taken.
    if device.type == "cuda":
        torch.cuda.set_device(device)
    waiting = Waiting(device)
    before = _speed(device)
    stepscope.resume()

    model = torch.nn.Sequential(torch.nn.Linear(_WIDTH, _WIDTH, bias=False), waiting).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    lengths = []
    for _ in range(_STEPS):
        start = _time_when_idle(device)
        optimizer.zero_grad()
        model(torch.ones(8, _WIDTH, device=device)).sum().backward()
        optimizer.step()
        lengths.append(_time_when_idle(device) - start)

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
        "steps": _STEPS,
        "step_ns": round(statistics.median(lengths[_FIRST_STEP_AFTER_WINDOWS:]) * 1e9),
        "line": waiting.line,
        "parameter_bytes": 4 * _WIDTH * _WIDTH,
        "child_status": childs_status,
        "expected_status": _CHILDS_STATUS,
        "call_ns": [round(before.call * 1e9), round(after.call * 1e9)],
        "is_slower": slowdown > _TOLERATED_SLOWDOWN,
    }


def _time_when_idle(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _speed(device: torch.device) -> _Speed:
    """Take the best of a second's rounds, since a busy machine only ever adds time."""
    x, rounds, deadline = torch.ones(1, device=device), [], time.monotonic() + 1
    while time.monotonic() < deadline:
        start = _time_when_idle(device)
        for _ in range(_CALLS):
            x.neg_()
        middle = time.perf_counter()
        sum(range(50 * _CALLS))
        rounds.append(((middle - start) / _CALLS, time.perf_counter() - middle))
    return _Speed(*map(min, zip(*rounds, strict=True)))


def _status_of_a_forked_child() -> int:
    if not (child := os.fork()):
        gc.collect()
        os._exit(_CHILDS_STATUS)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    _answer = _run(torch.device(sys.argv[1])) if sys.argv[1:] else _describe()
    print(f"\n{json.dumps(_answer)}")
