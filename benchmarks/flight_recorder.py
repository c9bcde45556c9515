"""What the flight recorder costs, beside bare steps and torch.profiler.

    python benchmarks/flight_recorder.py slowdown [--seconds 120] [--only NAME]
    python benchmarks/flight_recorder.py pause [--rounds 7]
    python benchmarks/flight_recorder.py memory [--steps 100000]

Each runs under `stepscope run --flight-recorder`, so "on" is the callback, the watch and the sampler together.

The slowdown is measured as in watch_overhead.py, but on blocks of steps. An empty callback shows what torch spends on
having any, and two bare blocks show the noise. The pause is the start of a save plus the most that a step then exceeds
the usual. It needs transformers and a C++ compiler.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

from alternating import bare, slowdown, switch_watch, time_block, under_stepscope
from stepscope.capture import current
from stepscope.capture.process.footprint import heap_bytes, resident_bytes
from watch_overhead import training_step

BLOCK_SECONDS = 0.45
WATCH = current.watch

Step = Callable[[], None]


def language_model(batch: int, tokens: int, **sizes: int) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **sizes))
    optimizer, text = torch.optim.AdamW(model.parameters(), lr=1e-6), torch.randint(256, (batch, tokens))

    def step() -> None:
        optimizer.zero_grad()
        model(text, labels=text).loss.backward()
        optimizer.step()

    return step


def resnet18() -> Step:
    from transformers import ResNetConfig, ResNetForImageClassification

    class Logits(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
            self.model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))

        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return self.model(images).logits

    return training_step(Logits(), (2, 3, 224, 224), "cpu")


WORKLOADS: dict[str, Callable[[], Step]] = {
    "tiny": lambda: language_model(2, 16, n_layer=4, n_embd=64, n_head=4, vocab_size=256),
    "resnet18": resnet18,
    "gpt2": lambda: language_model(1, 64),
}


def switch(on: bool) -> None:
    """Off, torch has no callback, as in a program that runs alone."""
    native, _ = WATCH.flight._running
    WATCH.flight.restart(None)
    native.start() if on else native.stop()
    switch_watch(WATCH, on)


@contextlib.contextmanager
def recorded() -> Iterator[None]:
    switch(True)
    yield
    switch(False)


@contextlib.contextmanager
def only_called() -> Iterator[None]:
    """Without a ring the callback returns at once, which leaves what torch spends on calling any."""
    native, _ = WATCH.flight._running
    native._start(0)
    yield
    native.stop()


def operators_in(step: Step) -> int:
    """The recorder must be on."""
    native, _ = WATCH.flight._running
    before = native.begun()
    step()
    return native.begun() - before


def measure_slowdown(options: argparse.Namespace) -> None:
    for name in options.only or WORKLOADS:
        step = WORKLOADS[name]()
        step()  # the first of all starts the recorder
        switch(False)
        length = min(time_block(step, 1, bare) for _ in range(3))
        steps = max(1, round(BLOCK_SECONDS / length))
        with recorded():
            print(f"{name}: {length * 1000:.1f} ms and {operators_in(step):,} operators a step")
        print("  flight recorder", slowdown(step, steps, recorded, options.seconds), flush=True)
        print("  empty callback ", slowdown(step, steps, only_called, options.seconds / 3), flush=True)
        print("  control        ", slowdown(step, steps, bare, options.seconds / 6), flush=True)
        print("  torch.profiler ", slowdown(step, steps, torch.profiler.profile, options.seconds / 4), flush=True)


def longest_pause(step: Step, steps: int) -> float:
    """How much longer than usual the slowest of these steps takes."""
    lengths = [time_block(step, 1, bare) for _ in range(steps)]
    return max(lengths) - statistics.median(lengths)


def measure_pause(options: argparse.Namespace) -> None:
    """A save begins as the stalled step ends, and then competes with the next steps for the GIL and the cores."""
    step, folder = WORKLOADS[(options.only or ["tiny"])[0]](), Path(WATCH.recorder.log.folder)
    on_stall, starting = WATCH.flight._on_stall, []

    def timed_on_stall(stall: object) -> None:
        start = time.perf_counter()
        on_stall(stall)
        starting.append(time.perf_counter() - start)

    WATCH.flight._on_stall = timed_on_stall
    figures: dict[str, list[float]] = {"starting a save": [], "while saving": [], "control": [], "torch.profiler": []}
    usual = time_block(step, 8, bare)
    per_step = operators_in(step)
    steps, after = max(round(2 / usual), 4), max(round(0.15 / usual), 5)
    for _ in range(options.rounds):
        time_block(step, steps, bare)
        figures["control"].append(longest_pause(step, after))
        time.sleep(max(0.3, 3 * usual))
        step()
        figures["while saving"].append(starting[-1] + longest_pause(step, after))
        figures["starting a save"].append(starting[-1])
        time.sleep(0.5)
        operators = max(folder.glob("ring-*"), key=os.path.getmtime).stat().st_size // 48
        switch(False)
        with tempfile.TemporaryDirectory() as scratch:
            (profile := torch.profiler.profile()).start()
            time_block(step, max(round(operators / per_step), 1), bare)
            start = time.perf_counter()
            profile.stop()
            profile.export_chrome_trace(os.path.join(scratch, "trace.json"))
            figures["torch.profiler"].append(time.perf_counter() - start)
        switch(True)
    print(f"about {operators:,} operators a save; medians of {options.rounds} rounds, with their range")
    for name, times in figures.items():
        ratio = statistics.median(figures["torch.profiler"]) / statistics.median(times)
        low, middle, high = (1000 * each(times) for each in (min, statistics.median, max))
        print(f"  {name:16}{middle:9.2f} ms ({low:.2f} to {high:.2f})   1/{ratio:,.0f} of torch.profiler's")


def measure_memory(options: argparse.Namespace) -> None:
    step = WORKLOADS[(options.only or ["tiny"])[0]]()
    print(f"{'steps':>8}{'resident MB':>13}{'heap MB':>9}")
    for done in range(1, options.steps + 1):
        if done % 5000 == 2500:  # so that saves are part of it
            time.sleep(0.3)
        step()
        if done == 1000 or done % (options.steps // 10) == 0:
            print(f"{done:8,}{resident_bytes() / 1e6:13.1f}{heap_bytes() / 1e6:9.1f}", flush=True)


def main() -> None:
    measures = {"slowdown": measure_slowdown, "pause": measure_pause, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--only", action="append", choices=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=120, help="of alternating blocks, for each workload")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args()
    if WATCH:
        torch.set_num_threads(1)
        measures[options.measure](options)
    else:
        saves = ["--flight-saves", str(4 * options.rounds)] * (options.measure == "pause")
        under_stepscope("--flight-recorder", *saves, *sys.argv)


if __name__ == "__main__":
    main()
