"""Times the demo from the exit of its process to the end of its summary, on a first run and on a later one.

A machine's first run also measures the CPU's peak. A job that a shell script starts waits longer, because the launcher
then does its imports only afterwards.
"""

import argparse
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import add_against_argument, sources

_DEMO = Path(__file__).parent.parent / "examples" / "train.py"
_PROGRAM = f"""
import os, runpy, sys
print("pid", os.getpid(), file=sys.stderr, flush=True)
runpy.run_path({str(_DEMO)!r}, run_name="__main__")
"""
_AFTER_THE_SUMMARY = "Saved in "


def _seconds(folder: Path, environment: dict[str, str]) -> float:
    """Run the demo. The clock starts when the job's process has ended."""
    command = [sys.executable, "-m", "stepscope", "run", "--no-report", "-o", "run", "--force", "job.py"]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as launcher:
        job = os.pidfd_open(next(int(line.split()[1]) for line in launcher.stderr if line.startswith("pid ")))
        select.select([job], [], [])
        ended = time.perf_counter()
        os.close(job)
        next(line for line in launcher.stderr if line.startswith(_AFTER_THE_SUMMARY))
        seconds = time.perf_counter() - ended
        launcher.communicate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    add_against_argument(parser)
    options = parser.parse_args()
    times: dict[tuple[str, str], list[float]] = {}
    for _ in range(options.rounds):
        for name, source in sources(options).items():
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "job.py").write_text(_PROGRAM)
                environment = os.environ | {"STEPSCOPE_CACHE": f"{folder}/cache", "PYTHONPATH": source}
                for run in ("first", "later"):
                    times.setdefault((run, name), []).append(_seconds(Path(folder), environment))
    for (run, name), seconds in sorted(times.items()):
        print(f"{run} run, {name}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")


if __name__ == "__main__":
    main()
