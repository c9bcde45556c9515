"""Compares short blocks of steps that take turns in one process, since the machine's noise exceeds the effects."""

import contextlib
import math
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from stepscope.capture import current
from stepscope.capture.watching.watch import Watch

Condition = Callable[[], AbstractContextManager[object]]
bare = contextlib.nullcontext


def under_stepscope(*arguments: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "stepscope", "run", "-o", folder, "--no-report", "--window-steps", "0"]
        finished = subprocess.run([*command, *arguments], stderr=subprocess.PIPE, text=True)
    if finished.returncode or "switched off" in finished.stderr or "is off" in finished.stderr:
        sys.exit(finished.stderr)


def switch_watch(watch: Watch, on: bool) -> None:
    """Off stops the sampler, the collector's callback and every hook. The wrappers remain, and only pass calls on."""
    current.watch = watch if on else None
    watch.switch(on)
    watch.recorder.sampler.fresh_since = 0  # sample as in a run that is past its first twenty seconds
    if on:
        watch.recorder.resume()
    else:
        watch.recorder.suspend()


def time_block(step: Callable[[], None], steps: int, condition: Condition) -> float:
    """The sampler's start is counted, because it flushes the log as it starts. Switching off is not."""
    start = time.perf_counter()
    with condition():
        for _ in range(steps):
            step()
        return (time.perf_counter() - start) / steps


def slowdown(step: Callable[[], None], steps: int, condition: Condition, seconds: float) -> str:
    return median_slowdown(lambda: time_block(step, steps, bare), lambda: time_block(step, steps, condition), seconds)


def median_slowdown(time_base: Callable[[], float], time_other: Callable[[], float], seconds: float) -> str:
    ratios, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline or len(ratios) < 8:
        order = random.sample([0, 1], 2)
        times = {which: (time_base, time_other)[which]() for which in order}
        ratios.append(times[1] / times[0] - 1)
    ratios.sort()
    middle, reach = (len(ratios) - 1) / 2, 0.98 * math.sqrt(len(ratios))  # the sign test's interval
    low, high = ratios[max(0, math.floor(middle - reach))], ratios[min(len(ratios) - 1, math.ceil(middle + reach))]
    return f"{ratios[round(middle)]:+.2%} ({low:+.2%} to {high:+.2%}, {len(ratios)} pairs)"
