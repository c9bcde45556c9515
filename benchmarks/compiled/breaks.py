"""How near is the price of a graph break to what mending it saves?

    python benchmarks/compiled/breaks.py

Each model is recorded with its breaks. Then it and its mended twin take turns in one bare process.

The scaling of `cost_ns` was chosen on these same cases, so they flatter it.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
from torch import nn

import stepscope

# Each case has a break, whether it lies in a loop, the width, and whether the model trains.
CASES = {
    "branch in a loop": ("branch", True, 64, True),
    "branch in a loop, wide": ("branch", True, 256, True),
    "print": ("print", False, 64, True),
    "print, inference": ("print", False, 64, False),
    "item, wide": ("item", False, 256, True),
}


class Layer(nn.Module):
    def __init__(self, width: int, fault: str | None) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, width), nn.Linear(width, width)
        self.fault = fault

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.up(self.norm(x)).relu()
        if self.fault == "branch" and hidden.max() > 1e4:
            hidden = hidden.clamp(max=1e4)
        if self.fault == "print":
            print(end="")
        if self.fault == "item":
            self.seen = hidden[0, 0].item() is None
        return x + self.down(hidden)


class Model(nn.Module):
    def __init__(self, width: int, fault: str | None, loops: bool) -> None:
        super().__init__()
        self.layers, self.loops = nn.ModuleList(Layer(width, fault) for _ in range(3)), loops

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.loops:
            return self.layers[2](self.layers[1](self.layers[0](x))).sum()
        for layer in self.layers:
            x = layer(x)
        return x.sum()


def step_of(case: str, is_mended: bool) -> Callable[[], None]:
    fault, loops, width, trains = CASES[case]
    model, batch = Model(width, None if is_mended else fault, loops), torch.randn(64, width)
    compiled = torch.compile(model)

    def step() -> None:
        model.zero_grad()
        with torch.set_grad_enabled(trains):
            loss = compiled(batch)
        if trains:
            loss.backward()

    return step


def true_saving_ns(case: str) -> tuple[float, float]:
    torch.compiler.reset()
    steps, times = [step_of(case, is_mended) for is_mended in (True, False)], ([], [])
    for _ in range(40):
        for step, own in zip(steps, times, strict=True):
            for _ in range(10):
                start = time.perf_counter_ns()
                step()
                own.append(time.perf_counter_ns() - start)
    mended, broken = map(statistics.median, times)
    return broken, broken - mended


def main() -> None:
    print("| Case | Step, us | Saved by mending | `cost_ns` | Finding |\n|---|--:|--:|--:|--:|")
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "stepscope", "run", "--no-report", "-o", f"{folder}/run", __file__, case]
            subprocess.run(command, check=True, capture_output=True, timeout=900)
            run = stepscope.load(f"{folder}/run")
            cost = sum(each["cost_ns"] for each in run.compile().breaks)
            finding = next((each for each in run.summary().findings if each["kind"] == "graph_break"), None)
        step, saved = true_saving_ns(case)
        claim = (
            "{:.0f} ({:.0f} to {:.0f})".format(*(finding[f"saving{key}_ns"] / 1e3 for key in ("", "_low", "_high")))
            if finding
            else "none"
        )
        print(f"| {case} | {step / 1e3:.0f} | {saved / 1e3:.0f} | {cost / 1e3:.0f} | {claim} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if len(sys.argv) == 1:
        main()
    else:
        broken_step = step_of(sys.argv[1], is_mended=False)
        for _ in range(600):
            broken_step()
