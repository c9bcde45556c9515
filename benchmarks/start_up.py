"""Times commands that have little to do, as ratios to an interpreter that does nothing.

The commands take turns, and each is compared with the bare interpreter of its own round.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import stepscope
from tiling import add_tile_argument, write_tiled

_BARE = "python -c pass"


def _seconds(arguments: list[str | Path], cache: Path) -> float:
    environment = os.environ | {"STEPSCOPE_CACHE": str(cache)}
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=15)
    add_tile_argument(parser)
    options = parser.parse_args()
    compileall.compile_dir(stepscope.__path__[0], quiet=1)  # as pip would have

    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        tiled = write_tiled(trace, 1, options.tile)
        summary: list[str | Path] = ["-m", "stepscope", "summary", trace]
        commands: dict[str, list[str | Path]] = {
            _BARE: ["-c", "pass"],
            "stepscope --help": ["-m", "stepscope", "--help"],
            "summary, first": summary,
            "summary, cached": summary,
        }
        rounds = [
            {name: _seconds(arguments, Path(folder, f"cache-{number}")) for name, arguments in commands.items()}
            for number in range(options.rounds)
        ]
    print(f"A trace of {tiled.bytes / 1e6:.1f} MB and {tiled.events:,} events; medians of {options.rounds} rounds")
    for name in commands:
        ratios = sorted(each[name] / each[_BARE] for each in rounds)
        milliseconds = 1000 * statistics.median(each[name] for each in rounds)
        print(f"{name:18}{milliseconds:7.0f} ms{statistics.median(ratios):7.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})")


if __name__ == "__main__":
    main()
