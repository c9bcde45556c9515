"""A week of 20 ms steps: the size of its run folder, the time of its summary, and whether its figures are right.

    python benchmarks/long_job.py [--hours 168] [--folder DIR]

The log is made up, with the rows and sizes of a real one. It is folded by the real code as it grows, as the launcher
would have it done. The expected figures come from the list of all step times, which only this script keeps.
"""

import argparse
import gc
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from made_long_logs import MS, LongLog

STEPS_BETWEEN_STALLS = 50_000


def timed(*arguments):
    began = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-m", "stepscope", *map(str, arguments), "--format", "json"])
    return json.loads(printed), time.perf_counter() - began


def measure(run, hours):
    random = np.random.default_rng(0)
    times = np.rint(random.lognormal(np.log(20 * MS), 0.05, round(hours * 3600 / 0.02))).astype(np.int64)
    times[STEPS_BETWEEN_STALLS::STEPS_BETWEEN_STALLS] += 2_000 * MS
    log, largest = LongLog(run), 0
    for part in np.array_split(times, max(len(times) // 10_000, 1)):
        log.add(part)
        largest = max(largest, sum(file.stat().st_size for file in run.rglob("*.*")))
    log.end()
    summary, summary_seconds = timed("summary", run)
    steady = times[1:]
    print(f"{len(times):,} steps wrote {log.written / 1e6:,.0f} MB; the folder was at most {largest / 1e6:.0f} MB")
    print(
        f"folding took {log.folding_seconds / (hours * 3600):.2%} of a core; the summary took {summary_seconds:.1f} s"
    )
    expected = {
        "steps": len(times),
        "step_mean_ns": steady.mean(),
        "step_ns": np.median(steady),
        "step_p95_ns": np.quantile(steady, 0.95),
        "step_p99_ns": np.quantile(steady, 0.99),
    }
    for key, value in expected.items():
        print(f"{key}: {summary[key]:,} against {value:,.0f}")
    planted = list(range(STEPS_BETWEEN_STALLS, len(times), STEPS_BETWEEN_STALLS))
    found = [each["step"] for each in summary["stalls"]]
    print(f"stalls: {len(set(found) & set(planted))} of {len(planted)} at their steps, and {len(found)} in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=168)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    gc.set_threshold(1_000_000)  # as in the process that folds
    with tempfile.TemporaryDirectory() as scratch:
        measure(options.folder or Path(scratch, "run"), options.hours)
