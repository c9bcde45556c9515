"""Wall time and peak memory of a command and all its child processes. Linux only: it reads /proc."""

import argparse
import compileall
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

import stepscope

_SAMPLE_SECONDS = 0.05


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    own_megabytes: float  # without its children


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def measure(command: Sequence[str | Path], may_fail: bool = False, **environment: str) -> Cost:
    """Memory is the largest sum, over the processes alive at one moment, of each one's peak resident size."""
    peak, own_peak, finished = 0, 0, threading.Event()

    def sample() -> None:
        nonlocal peak, own_peak
        while not finished.wait(_SAMPLE_SECONDS):
            peaks = list(_peak_kibibytes(process.pid)) or [0]
            peak, own_peak = max(peak, sum(peaks)), max(own_peak, peaks[0])

    before, started = os.times(), time.perf_counter()
    process = subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    threading.Thread(target=sample, daemon=True).start()
    errors = process.communicate()[1]
    seconds, after = time.perf_counter() - started, os.times()
    finished.set()
    if process.returncode and not may_fail:
        sys.exit(f"{command[0]} failed:\n{errors.decode(errors='replace')}")
    if process.returncode:
        print(f"It failed after {seconds:.1f} s: {errors.decode(errors='replace').splitlines()[-1]}", flush=True)
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(seconds, cpu_seconds, peak * 1024 / 1e6, own_peak * 1024 / 1e6)


def add_against_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="also time another version, turn by turn")


def sources(options: argparse.Namespace) -> dict[str, str]:
    """Return the folder to put on PYTHONPATH for this version, and for the one that it is compared with."""
    folders = {"stepscope": Path(stepscope.__path__[0]).parent}
    folders |= {"the other version": options.against.absolute() / "src"} if options.against else {}
    for folder in folders.values():  # pip compiles what it installs, the peers included, but not a checkout.
        compileall.compile_dir(folder / "stepscope", quiet=1)
    return {name: str(folder) for name, folder in folders.items()}


def first_summary(trace: Path, source: str | None = None) -> Cost:
    source = source or sources(argparse.Namespace(against=None))["stepscope"]
    with tempfile.TemporaryDirectory() as cache:
        return measure([sys.executable, "-m", "stepscope", "summary", trace], STEPSCOPE_CACHE=cache, PYTHONPATH=source)


def _peak_kibibytes(pid: int) -> Iterator[int]:
    with contextlib.suppress(psutil.Error):  # any of them may end at any moment
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            with contextlib.suppress(OSError):
                yield from map(int, re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()))
