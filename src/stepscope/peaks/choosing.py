"""Decides which peaks a source is measured against."""

import contextlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from stepscope.contract.machine import cpu_name
from stepscope.contract.run_folder import is_run_folder
from stepscope.contract.warnings import UNKNOWN_PEAK, warning
from stepscope.peaks.hardware import Hardware, NoPeak
from stepscope.peaks.local import measurement_here
from stepscope.peaks.of_run import RunPeaks
from stepscope.peaks.override import LOCAL, parse
from stepscope.peaks.peak import Peak, Peaks
from stepscope.peaks.recognition import published
from stepscope.peaks.table import MODELS
from stepscope.store.database import Database, Row

_CPU_FIGURES = "fp32=FLOPS,bandwidth=BYTES"


class _Use(NamedTuple):
    """A device that a process computed on."""

    process: Row
    device: int | None
    hardware: Hardware
    has_work: bool
    doubt: str | None = None  # why `hardware` cannot be gone by


def peaks_of(source: Path, database: Database, given: str | None) -> Peaks:
    """`given` is the text of `--peak`. A process with no work to rate gets neither a measurement nor a warning."""
    override = parse(given)
    run = RunPeaks(source, database) if is_run_folder(source) else None
    peaks, reasons = Peaks(), Counter[str]()
    for use in _uses(database):
        try:
            peak = _peak(use, override.device, run)
        except NoPeak as failure:
            peak = None
            if use.has_work and (override.device or not override.figures):
                reasons[_explain(use, failure, override.device)] += 1
        if peak := override.amend(peak):
            peaks.of[use.process["process"], use.device] = peak
    peaks.warnings = [warning(UNKNOWN_PEAK, reason, count) for reason, count in reasons.items()]
    return peaks


def measure_after_job(run: Path, database: Database) -> None:
    """Keep in the run folder the peaks that the table lacks. `peaks_of` reports what failed."""
    peaks = RunPeaks(run, database)
    for use in _uses(database):
        if use.has_work and use.process["has_operators"] and not use.doubt and not _in_table(use.hardware):
            with contextlib.suppress(NoPeak):
                peaks.measure(use.hardware, use.process)


def _in_table(hardware: Hardware) -> Peak | None:
    with contextlib.suppress(NoPeak):
        return published(hardware) if hardware.kind == "gpu" else None
    return None


def _peak(use: _Use, given: str | None, run: RunPeaks | None) -> Peak:
    hardware = use.hardware
    if given == LOCAL:
        here = Hardware("cpu", cpu_name(), hardware.threads) if hardware.kind == "cpu" else Hardware("gpu")
        return measurement_here(here, may_measure=run is None or run.has_ended()).peak
    if given:
        return MODELS[given].peak
    if use.doubt:
        raise NoPeak(use.doubt)
    if hardware.kind == "cpu":
        if not run:
            raise NoPeak("the capture does not name its machine", LOCAL, _CPU_FIGURES)
        return run.find(hardware, use.process, is_needed=use.has_work)
    try:
        return published(hardware)
    except NoPeak as unlisted:
        if not run:
            raise
        try:
            return run.find(hardware, use.process, is_needed=use.has_work)
        except NoPeak as unmeasured:
            raise NoPeak(f"{unlisted}, and {unmeasured}", *unlisted.choices, *unmeasured.choices) from None


def _explain(use: _Use, failure: NoPeak, given: str | None) -> str:
    kind = use.hardware.kind.upper()
    name = f"the {kind}" if kind == "CPU" or not use.hardware.name else use.hardware.name[:60]
    subject = f"this machine's {kind}" if given == LOCAL else name
    if failure.choices:
        remedy = " or ".join(f"--peak {choice}" for choice in failure.choices)
    elif kind == "CPU":
        remedy = f"--peak {_CPU_FIGURES}"
    else:
        remedy = "--peak with a device from `stepscope peaks`, or bf16=FLOPS,bandwidth=BYTES"
    return f"No peak for {subject}: {failure}. Give {remedy}."


def _uses(database: Database) -> list[_Use]:
    processes = database.rows(
        "SELECT *, process IN (SELECT process FROM events WHERE kind = 'operator') AS has_operators "
        "FROM processes ORDER BY process"
    )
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
    return [
        use
        for process in processes
        for use in [_gpu(process, device, listed[process["process"]]) for device in busy.get(process["process"], ())]
        or [_host(process)]
    ]


def _host(process: Row) -> _Use:
    has_work = bool(process["has_operators"])
    if process["watched"] and process["device_name"] not in (None, "CPU"):
        gpu = Hardware("gpu", process["device_name"])
        return _Use(process, None, gpu, has_work, "none of its work was recorded")
    doubt = "the job may have used its GPU" if (process["cpu_name"] or "").startswith("Apple") else None
    return _Use(process, None, Hardware("cpu", process["cpu_name"], process["threads"]), has_work, doubt)


def _gpu(process: Row, device: int | None, listed: dict[int | None, Hardware]) -> _Use:
    if device in listed:
        return _Use(process, device, listed[device], True)
    if not listed:
        name = process["device_name"] if process["watched"] and process["device_name"] != "CPU" else None
        return _Use(process, device, Hardware("gpu", name), True, None if name else "the capture does not describe it")
    # ROCm numbers a device in a way that matches no entry of the list, which is harmless if all are alike.
    if len({(gpu.name, gpu.multiprocessors, round((gpu.memory_bytes or 0) / 2**30)) for gpu in listed.values()}) == 1:
        return _Use(process, device, next(iter(listed.values())), True)
    return _Use(process, device, Hardware("gpu"), True, "its number matches none of the different GPUs listed")
