"""Times `stepscope memory` on ever larger allocator snapshots, beside torch's `_memory_viz`.

Each tool is a whole process with nothing cached. torch's script is run by its path, so that it is not charged for
importing torch.

Neither of its commands gives a peak: `stats` reads only the segments, and `trace_plot` leaves the replay to a browser.
"""

import argparse
import importlib.util
import pickle
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from measuring import Cost, measure, median

_LAYERS = 500
_DEPTH = 24
_SLOT = 4 << 20


def write_snapshot(path: Path, events: int) -> None:
    """Steps of a forward pass and its backward. As in torch's files, frames are shared and their lists are not."""
    chance = random.Random(0)
    library = [{"filename": "/env/site-packages/torch/nn/modules/module.py", "line": 1, "name": "_call_impl"}]
    lines = [{"filename": "/app/model.py", "line": line, "name": "forward"} for line in range(200)]
    stacks = [[each for line in chance.sample(lines, _DEPTH // 2) for each in (line, *library)] for _ in range(_LAYERS)]
    sizes = [512 * chance.randrange(1, _SLOT // 512) for _ in range(_LAYERS)]
    step = [("alloc", layer) for layer in range(_LAYERS)]
    step += [(action, layer) for layer in reversed(range(_LAYERS)) for action in ("free_requested", "free_completed")]
    trace = [
        {
            "action": action,
            "addr": layer * _SLOT,
            "size": sizes[layer],
            "stream": 0,
            "time_us": 1_700_000_000_000_000 + 10 * number,
            "frames": list(stacks[layer]) if action == "alloc" else [],
        }
        for number, (action, layer) in enumerate(step * -(-events // len(step)))
    ]
    block = {"size": _SLOT, "requested_size": 0, "state": "inactive", "frames": []}
    common: dict[str, Any] = {"device": 0, "total_size": _SLOT, "allocated_size": 0, "stream": 0, "blocks": [block]}
    segments = [common | {"address": layer * _SLOT} for layer in range(_LAYERS)]
    path.write_bytes(pickle.dumps({"segments": segments, "device_traces": [trace]}, 4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--events", type=int, nargs="+", default=[250_000, 500_000, 1_000_000, 2_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    viz = [sys.executable, "-P", str(Path(importlib.util.find_spec("torch").origin).parent / "cuda" / "_memory_viz.py")]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "snapshot.pickle")
        commands = {
            "stepscope memory": [sys.executable, "-m", "stepscope", "memory", path],
            "_memory_viz stats": [*viz, "stats", path],
            "_memory_viz trace_plot": [*viz, "trace_plot", path, "-o", Path(folder, "plot.html")],
        }
        for events in options.events:
            write_snapshot(path, events)
            costs: dict[str, list[Cost]] = {name: [] for name in commands}
            for _ in range(options.rounds):
                for name, command in commands.items():
                    with tempfile.TemporaryDirectory() as cache:
                        costs[name].append(measure(command, STEPSCOPE_CACHE=cache))
            ours = median(costs["stepscope memory"])
            print(f"{events:,} events, {path.stat().st_size / 1e6:,.0f} MB")
            for name, cost in zip(costs, map(median, costs.values()), strict=True):
                print(f"  {name:24}{cost.seconds:7.2f} s{cost.seconds / ours.seconds:6.2f}x{cost.megabytes:7,.0f} MB")


if __name__ == "__main__":
    main()
