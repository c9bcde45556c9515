"""How long `stepscope top` takes over a job of many ranks: its first frame, a refresh, and `--once` as a process.

    python benchmarks/top_refresh.py [--ranks 256] [--rounds 9]

The logs are made up, with the rows and sizes of real ones. Each rank takes a second of 20 ms steps between refreshes.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from made_long_logs import MS, LongLog
from stepscope.analyses.live.frame import LiveRun


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(run, ranks, rounds):
    logs = [LongLog(run, rank=rank, world_size=ranks) for rank in range(ranks)]
    for log in logs:
        log.add([20 * MS] * 1000)
    live, once = LiveRun(run), [sys.executable, "-m", "stepscope", "top", run, "--once"]
    times = {"first frame": [seconds(live.frame)], "refresh": [], "--once": [], "importing NumPy": []}
    for _ in range(rounds):
        for log in logs:
            log.add([20 * MS] * 50)
        times["refresh"].append(seconds(live.frame))
        times["--once"].append(seconds(lambda: subprocess.check_output(once)))
        times["importing NumPy"].append(seconds(lambda: subprocess.check_call([sys.executable, "-c", "import numpy"])))
    for name, each in times.items():
        print(f"{name}: {statistics.median(each):.3f} s ({min(each):.3f} to {max(each):.3f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), options.ranks, options.rounds)
