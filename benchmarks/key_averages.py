"""From the last profiled step to a printed `key_averages().table()`, with torch.profiler and with the drop-in.

Each profile runs in a fresh process, and the two take turns. Added memory is the process's peak, less its size just
before the profile started. Linux only: it reads /proc.

The clock runs through the profiler's stop. The script fails unless every row has the same count in both tables.
"""

import argparse
import importlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from small_transformer import training_step

PROFILERS = {"torch": "torch.profiler", "stepscope": "stepscope.compat.torch_profiler"}
FIGURES = {"seconds": "wall time", "cpu_seconds": "CPU time", "megabytes": "added memory"}
OPTIONS = ("record_shapes", "profile_memory")


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def profile_once(module: str, steps: int, options: list[str]) -> dict[str, Any]:
    step = training_step()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = megabytes("VmRSS")
    with importlib.import_module(module).profile(**dict.fromkeys(options, True)) as profile:
        for _ in range(steps):
            step()
        started, cpu_started = time.perf_counter(), time.process_time()
    averages = profile.key_averages()
    print(averages.table(), flush=True)
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": time.process_time() - cpu_started,
        "megabytes": megabytes("VmHWM") - before,
        "counts": {row.key: row.count for row in averages},
    }


def in_a_fresh_process(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as runs:
        command = [sys.executable, __file__, *sys.argv[1:], "--only", name]
        finished = subprocess.run(command, env=os.environ | {"STEPSCOPE_RUNS": runs}, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"{name} failed:\n{finished.stderr}")
    return json.loads(finished.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=49, help="the default gives about 200,000 events")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--options", nargs="+", choices=OPTIONS, default=[])
    parser.add_argument("--only", choices=PROFILERS, help="profile once, in this process")
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(profile_once(PROFILERS[arguments.only], arguments.steps, arguments.options)))
        return

    rounds = [{name: in_a_fresh_process(name) for name in PROFILERS} for _ in range(arguments.rounds)]
    for each in rounds:
        if differences := each["torch"]["counts"].items() ^ each["stepscope"]["counts"].items():
            sys.exit(f"the counts differ: {sorted(differences)}")
    counts = rounds[0]["torch"]["counts"]
    print(f"{sum(counts.values()):,} events in {len(counts)} rows, with equal counts; medians of {len(rounds)} rounds")
    for name in PROFILERS:
        seconds, cpu_seconds, added = (statistics.median(each[name][key] for each in rounds) for key in FIGURES)
        print(f"{name:10} {seconds:6.2f} s {cpu_seconds:6.2f} s of CPU {added:6.0f} MB added")
    for key, title in FIGURES.items():
        ratios = sorted(each["torch"][key] / each["stepscope"][key] for each in rounds)
        print(f"{title}: torch takes {statistics.median(ratios):.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})")


if __name__ == "__main__":
    main()
