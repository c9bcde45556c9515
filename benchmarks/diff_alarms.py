"""How often `diff --fail-above 5%` fails identical programs, and how often it catches a layer that costs 20%.

    python benchmarks/diff_alarms.py FOLDER

Records 72 runs into FOLDER, in about ten minutes. Runs that are already there are only compared again.

Each of two programs is recorded in nine plain blocks of three runs and three slowed ones. Plain runs are compared
block with block, dealt alternately from sixes, and in single pairs. A slowed block is compared with the block on each
side of it. The comparisons share runs, so they are not independent.

A fault is sized without stepscope, with slowed and plain steps taking turns. That understates a sleep, which slows the
next step too. A miss with one run a side is usually drift, which a single run cannot tell from a change.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import stepscope

SLOWED_LAYER = {"mlp": "2", "convnet": "3"}
FAULTS = {"sleep": 0.002, "python": 50_000, "operators": 20}  # the amounts that calibration starts from
# Blocks of three runs, in the order in which they are recorded.
BLOCKS = ["none", "none", "sleep", "none", "none", "python", "none", "none", "operators", "none", "none", "none"]
GROWTH = 0.2
STEPS = 60


def training(program: str) -> tuple[Any, Iterator[None]]:
    """The layer that can be slowed, and a loop that yields after each step."""
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    class Block(nn.Module):
        fault, amount = "none", 0.0

        def __init__(self, *layers: nn.Module) -> None:
            super().__init__()
            self.body = nn.Sequential(*layers)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            if self.fault == "sleep":
                time.sleep(self.amount)
            elif self.fault == "python":
                sum(number * number for number in range(round(self.amount)))
            elif self.fault == "operators":  # which cost time in backward too
                for _ in range(round(self.amount)):
                    x = x * 1.0
            return x + self.body(x).relu()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    if program == "mlp":
        blocks = (Block(nn.Linear(384, 384), nn.LayerNorm(384)) for _ in range(4))
        model = nn.Sequential(*blocks, nn.Linear(384, 10))
        optimizer, inputs, size = torch.optim.Adam(model.parameters()), torch.randn(1280, 384), 128
    else:
        blocks = (Block(nn.Conv2d(24, 24, 3, padding=1), nn.BatchNorm2d(24)) for _ in range(4))
        head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10))
        model = nn.Sequential(nn.Conv2d(3, 24, 3, padding=1), *blocks, *head)
        optimizer, inputs, size = torch.optim.SGD(model.parameters(), 0.01), torch.randn(160, 3, 16, 16), 16
    loader = DataLoader(TensorDataset(inputs, torch.randint(10, (len(inputs),))), batch_size=size)

    def steps() -> Iterator[None]:
        while True:
            for batch, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(batch), labels).backward()
                optimizer.step()
                yield

    return model.get_submodule(SLOWED_LAYER[program]), steps()


def train(program: str, fault: str, amount: str) -> None:
    layer, steps = training(program)
    layer.fault, layer.amount = fault, float(amount)
    for _ in range(STEPS):
        next(steps)


def calibrate(program: str) -> None:
    """Without stepscope. Slowed and plain steps take turns in one process, so drift cancels."""
    layer, steps = training(program)

    def timed(fault: str) -> float:
        layer.fault, started = fault, time.perf_counter()
        next(steps)
        return time.perf_counter() - started

    def growth(fault: str, amount: float) -> float:
        layer.amount = amount
        return statistics.median(timed(fault) / timed("none") for _ in range(30)) - 1

    found = {}
    for fault, amount in FAULTS.items():
        for _ in range(3):
            amount *= GROWTH / max(growth(fault, amount), GROWTH / 4)
        found[fault] = {"amount": amount, "growth": growth(fault, amount)}
    print(json.dumps(found))


def record(folder: Path, program: str) -> tuple[dict[str, Any], list[list[stepscope.Profile]]]:
    folder.mkdir(parents=True, exist_ok=True)
    if not (saved := folder / "faults.json").exists():
        saved.write_bytes(subprocess.check_output([sys.executable, __file__, "--calibrate", program], timeout=120))
    faults, blocks = json.loads(saved.read_text()), []
    for number, fault in enumerate(BLOCKS):
        runs = [folder / f"{number:02}-{fault}" / str(repeat) for repeat in range(3)]
        for run in (run for run in runs if not run.exists()):
            job = [__file__, "--train", program, fault, str(faults.get(fault, {"amount": 0})["amount"])]
            command = [sys.executable, "-m", "stepscope", "run", "-o", run, *job]
            subprocess.run(command, check=True, capture_output=True, timeout=120)
        blocks.append([stepscope.load(run) for run in runs])
    return faults, blocks


def compare(program: str, faults: dict[str, Any], blocks: list[list[stepscope.Profile]]) -> Iterator[tuple[str, Any]]:
    plain = [block for block, fault in zip(blocks, BLOCKS, strict=True) if fault == "none"]
    runs = [run for block in plain for run in block]
    sixes = [runs[first : first + 6] for first in range(0, len(runs) - 5, 6)]
    slowed = [(number, fault) for number, fault in enumerate(BLOCKS) if fault != "none"]
    pairs = [
        *(("identical, one side after the other", "", before, after) for before, after in pairwise(plain)),
        *(("identical, sides taking turns", "", six[::2], six[1::2]) for six in sixes),
        *(("identical, one run a side", "", *pair) for pair in zip(runs[::2], runs[1::2], strict=False)),
        *(("slowed", fault, blocks[at + side], blocks[at]) for at, fault in slowed for side in (-1, 1)),
        *(("slowed, one run a side", fault, blocks[at - 1][-1], blocks[at][0]) for at, fault in slowed),
    ]
    for group, fault, before, after in pairs:
        result = stepscope.diff(before, after, fail_above="5%")
        cause = result.causes["modules"]
        result["named"] = bool(cause) and cause["path"] == SLOWED_LAYER[program]
        truth = f"{fault} {faults[fault]['growth']:+.0%}" if fault else ""
        print(
            f"{program:8}{group:37}{truth:15} mean {result.measured_change:+6.1%}  interval {result.change_low:+6.1%} "
            f"to {result.change_high:+6.1%}  {result.gate['status']}  {cause['name'] if cause else ''}"
        )
        yield group, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    results = [each for program in SLOWED_LAYER for each in compare(program, *record(folder / program, program))]
    tallies: dict[str, Callable[[Any], bool]] = {
        "failed the gate": lambda result: result.gate["status"] == "failed",
        "failed it and named the layer": lambda result: result.gate["status"] == "failed" and result.named,
        "said slower or faster": lambda result: result.verdict != "no_change",
        "had a mean over 5% higher": lambda result: result.measured_change > 0.05,
    }
    for group in dict.fromkeys(group for group, _ in results):
        own = [result for each, result in results if each == group]
        print(f"\n{group}: of {len(own)},", ", ".join(f"{sum(map(t, own))} {text}" for text, t in tallies.items()))


if __name__ == "__main__":
    if job := {"--train": train, "--calibrate": calibrate}.get("".join(sys.argv[1:2])):
        job(*sys.argv[2:])
    else:
        main()
