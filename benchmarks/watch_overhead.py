"""What the watch adds to a step, beside torch.profiler.

    python benchmarks/watch_overhead.py [--seconds 120] [--device cuda]

The machine's noise is larger than the effect, so one process takes single steps with and without the watch's hooks,
in random order, and the result is the median ratio of neighbours with its 95% interval. A control compares two bare
steps in the same way, and should cover zero. The sampler runs too rarely to move a median, so all of its thread's CPU
time is added, as if the job stood still meanwhile.

The hooks cost more than their code suggests, because each runs on caches that the model has just emptied. The figure
for torch.profiler is with its default options, and leaves out its stop and export.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from alternating import bare, median_slowdown, slowdown, switch_watch, time_block, under_stepscope
from stepscope.capture import current
from stepscope.capture.process.patches import patch_of

STEP_SECONDS = 0.02  # each workload grows until its step takes this long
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


def hooks_switch() -> Callable[[bool], None]:
    """Off puts torch's own functions back. Either way sets them all, since that costs the next step something."""
    places = [
        (torch.utils.data.DataLoader, "__iter__"),
        (torch.utils.data.dataloader._BaseDataLoaderIter, "__next__"),
        (torch.autograd, "_engine_run_backward"),
        (torch.optim.Optimizer, "zero_grad"),
        (torch.optim.SGD, "step"),
    ]
    wrappers = [getattr(*place) for place in places]
    assert all(map(patch_of, wrappers))

    def switch(on: bool) -> None:
        WATCH.switch(on)
        for place, wrapper in zip(places, wrappers, strict=True):
            setattr(*place, wrapper if on else wrapper.__wrapped__)

    return switch


def time_step(step: Callable[[], None], switch: Callable[[bool], None], on: bool) -> float:
    switch(on)
    return time_block(step, 1, bare)


def samplers_share(step: Callable[[], None], seconds: float) -> float:
    """torch's other threads sleep while it has one, so the rest of the process's CPU time is the sampler's."""

    def others() -> float:
        process, thread = (resource.getrusage(whose) for whose in (resource.RUSAGE_SELF, resource.RUSAGE_THREAD))
        return process.ru_utime + process.ru_stime - thread.ru_utime - thread.ru_stime

    WATCH.recorder.log.flush()  # what has gathered while the sampler was off
    switch_watch(WATCH, True)
    start, before = time.monotonic(), others()
    while time.monotonic() < start + seconds:
        step()
    share = (others() - before) / (time.monotonic() - start)
    switch_watch(WATCH, False)
    current.watch = WATCH
    return share


def measure(device: str, seconds: float) -> None:
    WATCH.recorder.suspend()
    prepared, switch = [], None
    for name, (build, threads) in WORKLOADS[device].items():
        torch.set_num_threads(threads)
        size, length = 3, 0.0
        while length < STEP_SECONDS:
            size += 1 + size // 10
            step = training_step(*build(size), device)
            length = min(time_block(step, 5, bare) for _ in range(4))
        switch = switch or hooks_switch()
        watched, unwatched = (partial(time_step, step, switch, on) for on in (True, False))
        print(f"{name}: {length * 1000:.1f} ms a step")
        print("  hooks    ", median_slowdown(unwatched, watched, seconds), flush=True)
        print("  control  ", median_slowdown(unwatched, unwatched, seconds / 4), flush=True)
        switch(True)
        if threads == 1 and device == "cpu":
            print(f"  sampler   {samplers_share(step, seconds / 6):+.2%}", flush=True)
        WATCH.switch(True)
        prepared.append((name, step, threads))
    switch(False)
    # Last, because on a GPU it leaves CUPTI attached. Its stop and export are not counted.
    for name, step, threads in prepared:
        torch.set_num_threads(threads)
        print(f"torch.profiler, {name}:", slowdown(step, 10, torch.profiler.profile, seconds / 12), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120, help="of alternating steps, for each workload")
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    options = parser.parse_args()
    if WATCH:
        measure(options.device, options.seconds)
    else:
        under_stepscope(*sys.argv)


if __name__ == "__main__":
    main()
