"""What the watch adds to a step, beside torch.profiler.

    python benchmarks/watch_overhead.py [--seconds 120] [--device cuda]

The machine's noise is larger than the effect, so one process alternates short blocks with the watch on and off,
in random order, and the result is the median ratio of neighbouring blocks with its 95% interval. A control
compares two bare blocks in the same way, and should cover zero.
"""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from alternating import bare, slowdown, switch_watch, time_block, under_stepscope
from stepscope.capture import current

STEP_SECONDS = 0.02  # each workload grows until its step takes this long
BLOCK_SECONDS = 0.45  # holds one flush of the log, a little more than its share
WATCH = current.watch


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


@contextlib.contextmanager
def watched() -> Iterator[None]:
    switch_watch(WATCH, True)
    yield
    switch_watch(WATCH, False)


def measure(device: str, seconds: float) -> None:
    switch_watch(WATCH, False)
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
    else:
        under_stepscope(*sys.argv)


if __name__ == "__main__":
    main()
