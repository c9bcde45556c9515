"""Times the questions that follow the first, as ratios to `python -c "import numpy"`.

The commands take turns as whole processes, and each is compared with the others of its own round. Each one is asked
for the first time, of a capture that has been read, and then the summary is asked again.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import add_against_argument, sources
from tiling import add_tile_argument, write_tiled

_OTHERS = ("steps", "ops", "modules", "kernels", "lines", "device", "memory", "whatif")


def _seconds(arguments: list[str | Path], **environment: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, check=True)
    return time.perf_counter() - started


def _round(trace: Path, versions: list[str]) -> dict[str, list[float]]:
    """Return each command's time in each version."""
    commands = {
        "import numpy": ["-c", "import numpy"],
        "--help": ["-m", "stepscope", "--help"],
        "summary, first": ["-m", "stepscope", "summary", trace],
        **{name: ["-m", "stepscope", name, trace] for name in _OTHERS},
        "summary, again": ["-m", "stepscope", "summary", trace],
    }
    with tempfile.TemporaryDirectory() as cache:
        return {
            name: [_seconds(words, PYTHONPATH=it, STEPSCOPE_CACHE=f"{cache}/{at}") for at, it in enumerate(versions)]
            for name, words in commands.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--megabytes", type=float, default=1)
    add_tile_argument(parser)
    add_against_argument(parser)
    options = parser.parse_args()
    versions = list(sources(options).values())
    with tempfile.TemporaryDirectory() as folder:
        tiled = write_tiled(trace := Path(folder, "trace.json"), options.megabytes, options.tile)
        rounds = [_round(trace, versions) for _ in range(options.rounds)]
    print(f"A trace of {tiled.bytes / 1e6:.1f} MB and {tiled.events:,} events; medians of {options.rounds} rounds")
    for name in rounds[0]:
        milliseconds = 1000 * statistics.median(each[name][0] for each in rounds)
        of_numpy = statistics.median(each[name][0] / each["import numpy"][0] for each in rounds)
        gain = statistics.median(each[name][-1] / each[name][0] for each in rounds)
        against = f", {gain:.1f} times as fast as the other version" if options.against else ""
        print(f"{name:16}{milliseconds:6.0f} ms{of_numpy:6.1f}x{against}")


if __name__ == "__main__":
    main()
