"""Decides which peaks a source is measured against. The rest of this text opens docs/reference/peaks.md.

A peak that [`--peak`](#giving-a-peak) gives comes first. Without one, the peak depends on the device:

- A GPU in [the table](#published-peaks) has its published peak.
- Any other GPU under `stepscope run` is [measured](#the-measurement) after the job.
- The CPU of a run or a profile is measured after the job, with the job's thread count.
- In another tool's capture, the CPU and any GPU that is not in the table have no peak.

Where the peak is unknown, MFU and the roofline are null, and the warning `unknown_peak` says why.
"""

import contextlib
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import msgspec

from stepscope.contract import layout
from stepscope.contract.machine import cpu_name, usable_cores
from stepscope.contract.run_folder import is_run_folder, read_ending, read_interpreter, read_manifest
from stepscope.contract.warnings import UNFINISHED, UNKNOWN_PEAK, warning
from stepscope.launch.liveness import is_alive
from stepscope.peaks import measuring
from stepscope.peaks.override import LOCAL, parse
from stepscope.peaks.peak import Hardware, NoPeak, Peak, Peaks
from stepscope.peaks.published import MODELS, published_peak
from stepscope.store.database import Database, Row
from stepscope.store.memo import may_change

_CPU_FIGURES = "fp32=FLOPS,bandwidth=BYTES"


class _UsedDevice(NamedTuple):
    """A device that a process computed on."""

    process: Row
    device: int | None
    hardware: Hardware
    has_work: bool
    problem: str | None = None  # why `hardware` does not tell its peak


def peaks_of(source: Path, database: Database, given: str | None) -> Peaks:
    """Choose a peak for each device that the source used. `given` is the text of `--peak`.

    A process with no work to rate gets neither a measurement nor a warning.
    """
    override = parse(given)
    run = _RunPeaks(source, database) if is_run_folder(source) else None
    peaks, reasons = Peaks(), Counter[str]()
    for used in _used_devices(database):
        try:
            peak = _peak(used, override.device, run)
        except NoPeak as failure:
            peak = None
            if used.has_work and (override.device or not override.figures):
                reasons[_explain(used, failure, override.device)] += 1
        if peak := override.amend(peak):
            peaks.of[used.process["process"], used.device] = peak
    peaks.warnings = [warning(UNKNOWN_PEAK, reason, count) for reason, count in reasons.items()]
    return peaks


def measure_after_job(run: Path, database: Database) -> None:
    """Keep in the run folder the peaks that the table lacks. `peaks_of` reports what failed."""
    peaks = _RunPeaks(run, database)
    for used in _used_devices(database):
        if used.has_work and used.process["has_operators"] and not used.problem and not _in_table(used.hardware):
            with contextlib.suppress(NoPeak):
                peaks.measure(used.hardware, used.process)


class _RunPeaks:
    """The measurements that a run folder keeps. Each `process` is a row of `processes`, and failures raise `NoPeak`."""

    def __init__(self, run: Path, database: Database) -> None:
        self._run, self._database, self._file = run, database, run / layout.PEAKS

    def find(self, hardware: Hardware, process: Row, *, is_needed: bool) -> Peak:
        """Find a peak for a reader. It never measures a GPU, which the program that asks may be using."""
        if found := self._stored(hardware):
            return found.peak
        may_change()
        if hardware.kind == "cpu":
            _check_is_alike(hardware, process)
        found = measuring.cached(hardware, process["torch_version"] or "")
        if not found:
            # The launcher measures before it summarises, or has a reason not to.
            is_launcher = layout.is_launcher(str(self._run), read_manifest(self._run), os.getpid())
            if hardware.kind == "gpu" or not is_needed or is_launcher:
                raise NoPeak("it has not been measured", LOCAL)
            found = measuring.measurement_here(hardware, may_measure=self.has_ended())
        return self._keep(hardware, found)

    def measure(self, hardware: Hardware, process: Row) -> Peak:
        """Measure with the job's own interpreter. This is for the launcher, which alone knows that to be safe."""
        if os.environ.get(layout.RUN_FOLDER_VARIABLE) or not self.has_ended():
            raise NoPeak(measuring.JOB_IS_RUNNING)
        if hardware.kind == "cpu":
            _check_is_alike(hardware, process)
        version, python = process["torch_version"] or "", read_interpreter(self._run, process["origin"])
        return self._keep(hardware, measuring.cached(hardware, version) or measuring.measure(hardware, version, python))

    def has_ended(self) -> bool:
        if "command" in read_manifest(self._run):
            return read_ending(self._run) is not None
        # One rank's profile can stop while the others still compute.
        ranks = self._database.rows("SELECT pid, origin FROM processes WHERE world_size > 1")
        is_unfinished = self._database.value(f"SELECT count(*) FROM warnings WHERE code = '{UNFINISHED}'")
        return not is_unfinished and not any(_ran_here(rank) and is_alive(rank["pid"]) for rank in ranks)

    def _stored(self, hardware: Hardware) -> measuring.MeasuredPeak | None:
        return next((each for each in measuring.read_measurements(self._file) if each.hardware == hardware), None)

    def _keep(self, hardware: Hardware, found: measuring.MeasuredPeak) -> Peak:
        found = msgspec.structs.replace(found, **hardware._asdict())
        if not self._stored(hardware):
            measuring.write_measurements(self._file, [*measuring.read_measurements(self._file), found])
        return found.peak


def _peak(used: _UsedDevice, given: str | None, run: _RunPeaks | None) -> Peak:
    hardware = used.hardware
    if given == LOCAL:
        may_change()
        here = Hardware("cpu", cpu_name(), hardware.threads) if hardware.kind == "cpu" else Hardware("gpu")
        return measuring.measurement_here(here, may_measure=run is None or run.has_ended()).peak
    if given:
        return MODELS[given].peak
    if used.problem:
        raise NoPeak(used.problem)
    if hardware.kind == "cpu":
        if not run:
            raise NoPeak("the capture does not name its machine", LOCAL, _CPU_FIGURES)
        return run.find(hardware, used.process, is_needed=used.has_work)
    try:
        return published_peak(hardware)
    except NoPeak as unlisted:
        if not run:
            raise
        try:
            return run.find(hardware, used.process, is_needed=used.has_work)
        except NoPeak as unmeasured:
            raise NoPeak(f"{unlisted}, and {unmeasured}", *unlisted.choices, *unmeasured.choices) from None


def _explain(used: _UsedDevice, failure: NoPeak, given: str | None) -> str:
    kind = used.hardware.kind.upper()
    name = f"the {kind}" if kind == "CPU" or not used.hardware.name else used.hardware.name[:60]
    subject = f"this machine's {kind}" if given == LOCAL else name
    if failure.choices:
        remedy = " or ".join(f"--peak {choice}" for choice in failure.choices)
    elif kind == "CPU":
        remedy = f"--peak {_CPU_FIGURES}"
    else:
        remedy = "--peak with a device from `stepscope peaks`, or bf16=FLOPS,bandwidth=BYTES"
    return f"No peak for {subject}: {failure}. Give {remedy}."


def _in_table(hardware: Hardware) -> Peak | None:
    with contextlib.suppress(NoPeak):
        return published_peak(hardware) if hardware.kind == "gpu" else None
    return None


def _check_is_alike(cpu: Hardware, process: Row) -> None:
    if not cpu.name or not cpu.threads:
        raise NoPeak("the run does not say which processor it had", LOCAL)
    if cpu.name != cpu_name() or (cpu.threads > usable_cores() and not _ran_here(process)):
        raise NoPeak("it was not measured, and this machine differs")


def _ran_here(process: Row) -> bool:
    return f"{process['origin']}-".startswith(layout.process_name(process["pid"]) + "-")


def _used_devices(database: Database) -> list[_UsedDevice]:
    # With one process, the search can end at the first operator.
    operators, only = "events WHERE kind = 'operator'", database.value("SELECT count(*) = 1 FROM processes")
    has_operators = database.has_rows(operators) if only else f"process IN (SELECT process FROM {operators})"
    processes = database.rows(f"SELECT *, {has_operators} AS has_operators FROM processes ORDER BY process")
    listed: dict[int, dict[int | None, Hardware]] = {row["process"]: {} for row in processes}
    for row in database.rows("FROM devices"):
        described = Hardware("gpu", row["name"], None, row["memory_bytes"], row["multiprocessors"])
        listed[row["process"]][row["device"]] = described
    busy = {
        row["process"]: row["devices"]
        for row in database.rows(
            "SELECT process, list(device ORDER BY device) AS devices "
            "FROM (SELECT DISTINCT process, device FROM device_events) GROUP BY process"
        )
    }
    used = []
    for process in processes:
        gpus = [_gpu(process, device, listed[process["process"]]) for device in busy.get(process["process"], ())]
        used += gpus or [_host(process)]
    return used


def _host(process: Row) -> _UsedDevice:
    has_work = bool(process["has_operators"])
    if process["watched"] and process["device_name"] not in (None, "CPU"):
        gpu = Hardware("gpu", process["device_name"])
        return _UsedDevice(process, None, gpu, has_work, "none of its work was recorded")
    return _UsedDevice(process, None, Hardware("cpu", process["cpu_name"], process["threads"]), has_work)


def _gpu(process: Row, device: int | None, listed: dict[int | None, Hardware]) -> _UsedDevice:
    if device in listed:
        return _UsedDevice(process, device, listed[device], True)
    if not listed:
        name = process["device_name"] if process["watched"] and process["device_name"] != "CPU" else None
        problem = None if name else "the capture does not describe it"
        return _UsedDevice(process, device, Hardware("gpu", name), True, problem)
    # ROCm numbers a device in a way that matches no entry of the list, which is harmless if all are alike.
    if len({(gpu.name, gpu.multiprocessors, round((gpu.memory_bytes or 0) / 2**30)) for gpu in listed.values()}) == 1:
        return _UsedDevice(process, device, next(iter(listed.values())), True)
    return _UsedDevice(process, device, Hardware("gpu"), True, "its number matches none of the different GPUs listed")
