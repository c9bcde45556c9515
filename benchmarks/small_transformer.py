"""A small transformer that trains on the CPU, for benchmarks that need torch's own events.

    python benchmarks/small_transformer.py trace.json --megabytes 180

As a program, it saves torch.profiler's trace with stacks, shapes and memory.
"""

import argparse
import math
import os
from collections.abc import Callable


def training_step() -> Callable[[], None]:
    """Return a function that takes one step, of a model that has warmed up."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=256, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(1000, 64), nn.TransformerEncoder(layer, 4), nn.Linear(64, 1000))
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(1000, (4, 32))

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    for _ in range(3):
        step()
    return step


def _save_trace(step: Callable[[], None], steps: int, output: str) -> int:
    """Return the file's size."""
    from torch.profiler import profile, schedule

    once = schedule(wait=0, warmup=1, active=steps, repeat=1)
    with profile(schedule=once, with_stack=True, record_shapes=True, profile_memory=True) as profiler:
        for _ in range(1 + steps):
            step()
            profiler.step()
    profiler.export_chrome_trace(output)
    return os.path.getsize(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", help="NAME.json")
    parser.add_argument("--megabytes", type=float, default=180)
    options = parser.parse_args()
    step = training_step()
    bytes_a_step = _save_trace(step, 1, options.output)
    _save_trace(step, math.ceil(options.megabytes * 1e6 / bytes_a_step), options.output)


if __name__ == "__main__":
    main()
