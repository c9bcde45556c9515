"""What the watch adds to a step, beside torch.profiler.

    python benchmarks/watch_overhead.py [--seconds 120] [--device cuda]

The machine's noise is larger than the effect, so one process alternates short blocks with the watch on and off,
in random order, and the result is the median ratio of neighbouring blocks with its 95% interval. A control
compares two bare blocks in the same way, and should cover zero.
"""

import argparse
import contextlib
import math
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepscope.capture import current

STEP_SECONDS = 0.02  # each workload grows until its step takes this long
BLOCK_SECONDS = 0.45  # holds one flush of the log, a little more than its share
WATCH = current.watch

Condition = Callable[[], AbstractContextManager[object]]
bare = contextlib.nullcontext


def transformer(layers: int, width: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


def tiny_modules(count: int) -> nn.Module:
    return nn.Sequential(*(module for _ in range(count // 2) for module in (nn.Linear(16, 16), nn.Tanh())))


# From a size to a model and the shape of its batch; then torch's threads.
WORKLOADS = {
    "cpu": {
        "transformer, 1 thread": (lambda size: (transformer(4, 64), (size, 32, 64)), 1),
        "transformer, all cores": (lambda size: (transformer(4, 64), (size, 32, 64)), torch.get_num_threads()),
        "tiny modules": (lambda size: (tiny_modules(40 * size), (8, 16)), 1),
    },
    "cuda": {
        "transformer, device-bound": (lambda size: (transformer(4, 1024), (size, 256, 1024)), 1),
        "tiny modules, host-bound": (lambda size: (tiny_modules(40 * size), (8, 16)), 1),
    },
}


def training_step(model: nn.Module, shape: tuple[int, ...], device: str) -> Callable[[], None]:
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=1e-6)
    loader = DataLoader(TensorDataset(torch.randn(32 * shape[0], *shape[1:], device=device)), shape[0])
    batches = (batch for _ in iter(int, 1) for (batch,) in loader)

    def step() -> None:
        loss = model(next(batches)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()

    return step


def switch_watch(on: bool) -> None:
    """Off stops the sampler, the collector's callback and every hook. Five wrappers remain, and only pass calls on."""
    current.watch = WATCH if on else None
    WATCH.switch(on)
    WATCH.recorder.sampler.fresh_since = 0  # sample as in a run that is past its first twenty seconds
    if on:
        WATCH.recorder.resume()
    else:
        WATCH.recorder.suspend()


@contextlib.contextmanager
def watched() -> Iterator[None]:
    switch_watch(True)
    yield
    switch_watch(False)


def time_block(step: Callable[[], None], steps: int, condition: Condition) -> float:
    """The sampler's start is counted, because it flushes the log as it starts. Switching off is not."""
    start = time.perf_counter()
    with condition():
        for _ in range(steps):
            step()
        return (time.perf_counter() - start) / steps


def slowdown(step: Callable[[], None], steps: int, condition: Condition, seconds: float) -> str:
    ratios, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline or len(ratios) < 8:
        order = random.sample([0, 1], 2)
        times = {which: time_block(step, steps, (bare, condition)[which]) for which in order}
        ratios.append(times[1] / times[0] - 1)
    ratios.sort()
    middle, reach = (len(ratios) - 1) / 2, 0.98 * math.sqrt(len(ratios))  # the sign test's interval
    low, high = ratios[max(0, math.floor(middle - reach))], ratios[min(len(ratios) - 1, math.ceil(middle + reach))]
    return f"{ratios[round(middle)]:+.2%} ({low:+.2%} to {high:+.2%}, {len(ratios)} pairs)"


def measure(device: str, seconds: float) -> None:
    switch_watch(False)
    prepared = []
    for name, (build, threads) in WORKLOADS[device].items():
        torch.set_num_threads(threads)
        size, length = 3, 0.0
        while length < STEP_SECONDS:
            size += 1 + size // 10
            step = training_step(*build(size), device)
            length = min(time_block(step, 5, bare) for _ in range(4))
        steps = max(1, round(BLOCK_SECONDS / length))
        print(f"{name}: {length * 1000:.1f} ms a step")
        print("  watch    ", slowdown(step, steps, watched, seconds), flush=True)
        print("  control  ", slowdown(step, steps, bare, seconds / 4), flush=True)
        prepared.append((name, step, steps, threads))
    # Last, because on a GPU it leaves CUPTI attached. Its stop and export are not counted.
    for name, step, steps, threads in prepared:
        torch.set_num_threads(threads)
        print(f"torch.profiler, {name}:", slowdown(step, steps, torch.profiler.profile, seconds / 12), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120, help="of alternating blocks, for each workload")
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    options = parser.parse_args()
    if WATCH:
        measure(options.device, options.seconds)
        return
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "stepscope", "run", "-o", folder, "--window-steps", "0", *sys.argv]
        finished = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if finished.returncode or "switched off" in finished.stderr:
        sys.exit(finished.stderr)


if __name__ == "__main__":
    main()
