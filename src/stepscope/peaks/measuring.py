"""Runs the probe, once for each kind of hardware. Whether now is a good time is for the caller to say."""

import contextlib
import fcntl
import hashlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from stepscope.peaks import measurement
from stepscope.peaks.hardware import Hardware, NoPeak
from stepscope.peaks.measurement import Measurement
from stepscope.store.cache import peaks_folder

_PROBE = Path(__file__).with_name("probe.py")
# Raise this when the probe would give different figures.
_METHOD = 1
# Mostly for importing torch from a cold network disk.
_TIMEOUT_SECONDS = 60.0
_DISTURBED_LASTS_SECONDS = 3600
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

# What this process has tried, so that neither a failure nor an unwritable cache is paid for on every question.
_outcomes: dict[Path, Measurement | str] = {}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cached(hardware: Hardware, torch_version: str) -> Measurement | None:
    """Raises `NoPeak` if this process has already failed to measure it."""
    path = _entry(hardware, torch_version)
    with contextlib.suppress(OSError):
        for found in measurement.read(path):
            if not found.disturbed or time.time() - path.stat().st_mtime < _DISTURBED_LASTS_SECONDS:
                return found
    if isinstance(outcome := _outcomes.get(path), str):
        raise NoPeak(outcome)
    return outcome


def measure(hardware: Hardware, torch_version: str, python: str | None = None, *, afresh: bool = False) -> Measurement:
    """`python` has that version of torch. Without threads or a GPU's name, torch's defaults are measured."""
    path = _entry(hardware, torch_version)
    with _turn():
        if not afresh and (found := cached(hardware, torch_version)):  # another process may have been quicker
            return found
        try:
            _outcomes[path] = found = _probe(hardware, python or sys.executable)
        except NoPeak as failure:
            _outcomes[path] = reason = f"measuring it failed ({failure})"
            raise NoPeak(reason) from None
        for entry in {path, _entry(found.hardware, found.torch_version)}:
            measurement.write(entry, [found])
    return found


def _entry(hardware: Hardware, torch_version: str) -> Path:
    # A package's version lacks the build's suffix that torch itself reports.
    facts: list[object] = [_METHOD, *hardware, torch_version.partition("+")[0]]
    if hardware.kind == "cpu":
        facts.append(min(hardware.threads or usable_cores(), usable_cores()))
    if not hardware.name:
        facts += [os.uname().nodename, *map(os.environ.get, _VISIBLE_GPUS)]
    return peaks_folder() / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json"


@contextlib.contextmanager
def _turn() -> Iterator[None]:
    """Two probes at once would each see half the machine."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a read-only cache, or a file system without locks
            peaks_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context((peaks_folder() / f"{os.uname().nodename}.lock").open("a"))
            deadline = time.monotonic() + _TIMEOUT_SECONDS  # the holder may have been suspended
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)
        yield


def _probe(hardware: Hardware, python: str) -> Measurement:
    command = [python, "-P", str(_PROBE), json.dumps(hardware._asdict())]
    try:
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise NoPeak(f"it took more than {_TIMEOUT_SECONDS:g} s") from None
    except OSError as error:
        raise NoPeak(f"{python}: {error.strerror}") from None
    if ended.returncode:
        complaint = _last_line(ended.stderr).decode(errors="replace")[:120] if ended.returncode > 0 else ""
        raise NoPeak(complaint or f"its process ended with status {ended.returncode}")
    try:
        return msgspec.json.decode(_last_line(ended.stdout), type=Measurement)
    except (ValueError, msgspec.DecodeError):
        raise NoPeak("it gave no figures") from None


def _last_line(output: bytes) -> bytes:
    return output.strip().rpartition(b"\n")[2]
