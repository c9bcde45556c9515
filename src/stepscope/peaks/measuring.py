"""A measured peak, and the files that keep such peaks."""

import contextlib
import fcntl
import hashlib
import json
import os
import subprocess
import sys
import time
import uuid
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from stepscope.capture import current
from stepscope.contract import layout
from stepscope.contract.errors import StepscopeWarning
from stepscope.contract.machine import cpu_name
from stepscope.peaks.peak import PRECISIONS, Hardware, NoPeak, Peak
from stepscope.peaks.published import published_peak
from stepscope.store.cache import peaks_folder

_Rate = Annotated[float, msgspec.Meta(gt=0)]


class MeasuredPeak(msgspec.Struct, frozen=True, kw_only=True):
    kind: Literal["cpu", "gpu"]
    name: str | None = None
    threads: int | None = None
    memory_bytes: int | None = None
    multiprocessors: int | None = None
    torch_version: str
    flops: Annotated[dict[str, _Rate], msgspec.Meta(min_length=1)]
    bandwidth: _Rate | None = None
    disturbed: bool = False  # other processes were using the cores, so the figures are estimates

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.kind, self.name, self.threads, self.memory_bytes, self.multiprocessors)

    @property
    def peak(self) -> Peak:
        flops = {precision: self.flops[precision] for precision in PRECISIONS if precision in self.flops}
        name = self.hardware.title + (", estimated while busy" if self.disturbed else "")
        return Peak(name, "measured", flops, self.bandwidth)


def read_measurements(path: Path) -> list[MeasuredPeak]:
    """A missing or damaged file holds nothing, and is replaced by the next measurement."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[MeasuredPeak])
    except (OSError, ValueError, msgspec.DecodeError):
        return []


def write_measurements(path: Path, measurements: list[MeasuredPeak]) -> None:
    """Moved into place, because others may be reading. A read-only or full disk costs only the keeping."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(measurements)) + b"\n")
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


# MERGED Runs the probe, once for each kind of hardware. Whether now is a good time is for the caller to say.

_PROBE = Path(__file__).with_name("probe.py")
# Raise this when the probe would give different figures.
_METHOD = 1
# Mostly for importing torch from a cold network disk.
_TIMEOUT_SECONDS = 60.0
_DISTURBED_LASTS_SECONDS = 3600
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

# What this process has tried, so that neither a failure nor an unwritable cache is paid for on every question.
_outcomes: dict[Path, MeasuredPeak | str] = {}


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cached(hardware: Hardware, torch_version: str) -> MeasuredPeak | None:
    """Raises `NoPeak` if this process has already failed to measure it."""
    path = _entry(hardware, torch_version)
    with contextlib.suppress(OSError):
        for found in read_measurements(path):
            if not found.disturbed or time.time() - path.stat().st_mtime < _DISTURBED_LASTS_SECONDS:
                return found
    if isinstance(outcome := _outcomes.get(path), str):
        raise NoPeak(outcome)
    return outcome


def measure(hardware: Hardware, torch_version: str, python: str | None = None, *, afresh: bool = False) -> MeasuredPeak:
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
            write_measurements(entry, [found])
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


def _probe(hardware: Hardware, python: str) -> MeasuredPeak:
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
        return msgspec.json.decode(_last_line(ended.stdout), type=MeasuredPeak)
    except (ValueError, msgspec.DecodeError):
        raise NoPeak("it gave no figures") from None


def _last_line(output: bytes) -> bytes:
    return output.strip().rpartition(b"\n")[2]


# MERGED The peaks of the machine that this process is on, and when it may be measured.

JOB_IS_RUNNING = "nothing is measured while the job runs"


def known_peak(device: int | None) -> Peak | None:
    """Of a CUDA device, or of the CPU for None, from the table or the cache. Safe to call while the job runs."""
    with contextlib.suppress(NoPeak):
        return _own_peak(device, may_measure=False)
    return None


def measured_peak(device: int | None) -> Peak | None:
    """As `known_peak`, but measures if need be. Warns and gives None if that fails, or a recording is under way."""
    try:
        return _own_peak(device, may_measure=True)
    except NoPeak as failure:
        warnings.warn(f"this device's peak is unknown: {failure}", StepscopeWarning, stacklevel=2)
        return None


def measurement_here(hardware: Hardware, *, may_measure: bool = True, afresh: bool = False) -> MeasuredPeak:
    """With this interpreter's torch. Raises `NoPeak`."""
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise NoPeak("measuring it needs torch") from None
    if not afresh and (found := cached(hardware, version)):
        return found
    if not may_measure or current.watch or current.session or os.environ.get(layout.RUN_FOLDER_VARIABLE):
        raise NoPeak(JOB_IS_RUNNING)
    return measure(hardware, version, afresh=afresh)


def _own_peak(device: int | None, may_measure: bool) -> Peak:
    from stepscope.capture.torch_internals.program import torch

    if device is None:
        hardware = Hardware("cpu", cpu_name(), torch.get_num_threads())
    else:
        gpu = torch.cuda.get_device_properties(device)
        hardware = Hardware("gpu", gpu.name or None, None, gpu.total_memory, gpu.multi_processor_count)
        with contextlib.suppress(NoPeak):
            return published_peak(hardware)
    return measurement_here(hardware, may_measure=may_measure).peak
