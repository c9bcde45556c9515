"""Measures this machine's peaks by running `probe.py`. The rest of this text is a part of docs/reference/peaks.md.

Nothing is measured while a job runs, since each would slow the other. That rules out measuring inside `stepscope run`,
under a running profile, and for a run that has not ended, even with `--peak local`. Only the cache is used then.
Otherwise these take a measurement:

- `stepscope run` measures after the job, with the job's own Python, if operators were recorded on a CPU or on a GPU
  that is not in the table. It does not measure after an interrupt. For a CPU, the measuring process already imports
  torch while the job exits, and then waits.
- A command that reads a run folder without peaks measures the CPU, if this machine has the same processor and enough
  cores, and no recorded rank is still alive on it. It never measures a GPU.
- `--peak local` measures if the cache has nothing.
- `stepscope peaks --measure` always measures, and replaces what the cache holds.

The first two keep the result in the run's [`peaks.json`](run-folder.md#peaksjson), so the run reads the same on any
machine. Delete that file to use a newer measurement.

Measurements are kept in the folder `peaks` of [the cache](sources.md#the-cache), by device, thread count and version of
torch. One that was estimated on a busy machine is kept for only an hour. Processes that need a measurement at the same
time take turns and share it. If measuring fails, there is a warning and the peak stays unknown.
"""

import atexit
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
from subprocess import PIPE
from typing import Annotated, Literal

import msgspec

from stepscope.capture import current
from stepscope.contract import layout
from stepscope.contract.errors import StepscopeWarning
from stepscope.contract.machine import cpu_name, usable_cores
from stepscope.contract.run_folder import read_facts
from stepscope.launch.companions import end_process
from stepscope.peaks.peak import PRECISIONS, Hardware, NoPeak, Peak
from stepscope.peaks.published import published_peak
from stepscope.store.cache import peaks_folder

_Rate = Annotated[float, msgspec.Meta(gt=0)]
_PROBE = Path(__file__).with_name("probe.py")
# Raise this when the probe would give different figures.
_METHOD = 1
# Most of this is for importing torch from a cold network disk.
_TIMEOUT_SECONDS = 60.0
_DISTURBED_LASTS_SECONDS = 3600
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
JOB_IS_RUNNING = "nothing is measured while the job runs"


class MeasuredPeak(msgspec.Struct, frozen=True, kw_only=True):
    """A run's `peaks.json` is a list of [measurements](peaks.md#the-measurement).

    It has one for each processor and thread count that the run computed on, and one for each such GPU without a
    published peak. A damaged file counts as missing.
    """

    kind: Annotated[Literal["cpu", "gpu"], "The kind of device"]
    name: Annotated[str | None, "Its name, as the job recorded it"] = None
    threads: Annotated[int | None, "The number of threads, for a CPU"] = None
    memory_bytes: Annotated[int | None, "The size of the memory, for a GPU"] = None
    multiprocessors: Annotated[int | None, "The number of multiprocessors, for a GPU"] = None
    torch_version: Annotated[str, "The version of torch that was timed"]
    flops: Annotated[dict[str, _Rate], msgspec.Meta(min_length=1), "FLOPs a second, by precision"]
    bandwidth: Annotated[_Rate | None, "Bytes a second to and from memory"] = None
    disturbed: Annotated[bool, "Whether other processes were using the cores, which makes the figures estimates"] = (
        False
    )

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.kind, self.name, self.threads, self.memory_bytes, self.multiprocessors)

    @property
    def peak(self) -> Peak:
        flops: dict[str, float] = {
            precision: self.flops[precision] for precision in PRECISIONS if precision in self.flops
        }
        name = self.hardware.title + (", estimated while busy" if self.disturbed else "")
        return Peak(name, "measured", flops, self.bandwidth)


# This holds what the process has tried, so that it pays for a failure or an unwritable cache only once.
_outcomes: dict[Path, MeasuredPeak | str] = {}
_prepared: dict[str, subprocess.Popen[bytes]] = {}  # probes that wait to be asked, by their interpreter


def known_peak(device: int | None) -> Peak | None:
    """Return the peak of a CUDA device, or of the CPU for None, if that needs no measuring. A job may call this."""
    with contextlib.suppress(NoPeak):
        return _own_peak(device, may_measure=False)
    return None


def measured_peak(device: int | None) -> Peak | None:
    """Do as `known_peak`, but measure if need be. Warn and return None if that fails, or a recording is under way."""
    try:
        return _own_peak(device, may_measure=True)
    except NoPeak as failure:
        warnings.warn(f"this device's peak is unknown: {failure}", StepscopeWarning, stacklevel=2)
        return None


def measurement_here(hardware: Hardware, *, may_measure: bool = True, afresh: bool = False) -> MeasuredPeak:
    """Return a measurement by this interpreter's torch, from the cache if it has one, or raise `NoPeak`."""
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise NoPeak("measuring it needs torch") from None
    if not afresh and (found := cached(hardware, version)):
        return found
    if not may_measure or current.watch or current.session or os.environ.get(layout.RUN_FOLDER_VARIABLE):
        raise NoPeak(JOB_IS_RUNNING)
    return measure(hardware, version, afresh=afresh)


def cached(hardware: Hardware, torch_version: str) -> MeasuredPeak | None:
    """Return an earlier measurement if there is one. Raise `NoPeak` if this process has already failed to make it."""
    path = _cache_file(hardware, torch_version)
    with contextlib.suppress(OSError):
        for found in read_measurements(path):
            if not found.disturbed or time.time() - path.stat().st_mtime < _DISTURBED_LASTS_SECONDS:
                return found
    if isinstance(outcome := _outcomes.get(path), str):
        raise NoPeak(outcome)
    return outcome


def measure(hardware: Hardware, torch_version: str, python: str | None = None, *, afresh: bool = False) -> MeasuredPeak:
    """Run the probe with `python`, which has that version of torch. The caller must know that no job is running.

    If the hardware has no thread count or no GPU's name, torch's defaults are measured.
    """
    path = _cache_file(hardware, torch_version)
    with _exclusive_use():
        if not afresh and (found := cached(hardware, torch_version)):  # Another process may have been quicker.
            return found
        try:
            _outcomes[path] = found = _probe(hardware, python or sys.executable)
        except NoPeak as failure:
            _outcomes[path] = reason = f"measuring it failed ({failure})"
            raise NoPeak(reason) from None
        for entry in {path, _cache_file(found.hardware, found.torch_version)}:
            write_measurements(entry, [found])
    return found


def read_measurements(path: Path) -> list[MeasuredPeak]:
    """A missing or damaged file holds nothing, and is replaced by the next measurement."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[MeasuredPeak])
    except (OSError, ValueError, msgspec.DecodeError):
        return []


def write_measurements(path: Path, measurements: list[MeasuredPeak]) -> None:
    """Replace the file at once, since others may be reading it. On a read-only or full disk nothing is kept."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(measurements)) + b"\n")
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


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


def _cache_file(hardware: Hardware, torch_version: str) -> Path:
    # A package's version lacks the build's suffix that torch itself reports.
    facts: list[object] = [_METHOD, *hardware, torch_version.partition("+")[0]]
    if hardware.kind == "cpu":
        facts.append(min(hardware.threads or usable_cores(), usable_cores()))
    if not hardware.name:
        facts += [os.uname().nodename, *map(os.environ.get, _VISIBLE_GPUS)]
    return peaks_folder() / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.json"


@contextlib.contextmanager
def _exclusive_use() -> Iterator[None]:
    """Wait for other processes' probes to end, since two at once would each see half the machine."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The cache may be read-only, or its file system may have no locks.
            peaks_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context((peaks_folder() / f"{os.uname().nodename}.lock").open("a"))
            deadline = time.monotonic() + _TIMEOUT_SECONDS  # The lock's holder may have been suspended.
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.05)
        yield


def prepare_probe(process: Path) -> None:
    """If the CPU of a process that has ended lacks a peak, let a probe import torch, which takes most of its time.

    It measures nothing until `measure` asks it to.
    """
    facts = read_facts(process)
    hardware = Hardware("cpu", facts["cpu_name"], facts["threads"])
    has_window = any(process.glob("*.trace.json"))
    if facts["device_name"] == "CPU" and has_window and not cached(hardware, facts["torch_version"]):
        _prepared[facts["executable"]] = probe = _start_probe(facts["executable"])
        atexit.register(end_process, probe)


def _start_probe(python: str) -> subprocess.Popen[bytes]:
    """It has a session of its own, so that signals that are meant for the job pass it by. Its caller ends it."""
    # Without `env`, it would inherit the limit on threads that a command sets for itself.
    command = [python, "-P", str(_PROBE)]
    return subprocess.Popen(command, env=os.environ, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True)


def _probe(hardware: Hardware, python: str) -> MeasuredPeak:
    try:
        with _prepared.pop(python, None) or _start_probe(python) as ended:
            try:
                output, complaints = ended.communicate(json.dumps(hardware._asdict()).encode(), _TIMEOUT_SECONDS)
            finally:
                ended.kill()
    except subprocess.TimeoutExpired:
        raise NoPeak(f"it took more than {_TIMEOUT_SECONDS:g} s") from None
    except OSError as error:
        raise NoPeak(f"{python}: {error.strerror}") from None
    if ended.returncode:
        complaint = _last_line(complaints).decode(errors="replace")[:120] if ended.returncode > 0 else ""
        raise NoPeak(complaint or f"its process ended with status {ended.returncode}")
    try:
        return msgspec.json.decode(_last_line(output), type=MeasuredPeak)
    except (ValueError, msgspec.DecodeError):
        raise NoPeak("it gave no figures") from None


def _last_line(output: bytes) -> bytes:
    return output.strip().rpartition(b"\n")[2]
