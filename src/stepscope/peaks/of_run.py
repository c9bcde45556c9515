"""The measured peaks that a run folder keeps, so that it has them on any machine."""

import os
from pathlib import Path

import msgspec

from stepscope.contract import layout
from stepscope.contract.machine import cpu_name
from stepscope.contract.run_folder import read_ending, read_interpreter, read_manifest
from stepscope.contract.warnings import UNFINISHED
from stepscope.launch.liveness import is_alive
from stepscope.peaks import measurement, measuring
from stepscope.peaks.hardware import Hardware, NoPeak
from stepscope.peaks.local import JOB_IS_RUNNING, measurement_here
from stepscope.peaks.measurement import Measurement
from stepscope.peaks.override import LOCAL
from stepscope.peaks.peak import Peak
from stepscope.store.database import Database, Row


class RunPeaks:
    """Each method takes a row of `processes`, and raises `NoPeak`."""

    def __init__(self, run: Path, database: Database) -> None:
        self._run, self._database = run, database

    def find(self, hardware: Hardware, process: Row, *, is_needed: bool) -> Peak:
        """For a reader. It never measures a GPU, which the program that asks may be using."""
        if found := self._stored(hardware):
            return found.peak
        if hardware.kind == "cpu":
            _check_is_alike(hardware, process)
        found = measuring.cached(hardware, process["torch_version"] or "")
        if not found:
            # The launcher measures before it summarises, or has a reason not to.
            is_launcher = layout.is_launcher(str(self._run), read_manifest(self._run), os.getpid())
            if hardware.kind == "gpu" or not is_needed or is_launcher:
                raise NoPeak("it has not been measured", LOCAL)
            found = measurement_here(hardware, may_measure=self.has_ended())
        return self._keep(hardware, found)

    def measure(self, hardware: Hardware, process: Row) -> Peak:
        """For the launcher. It uses the job's own interpreter, which only it knows to be safe to start."""
        if os.environ.get(layout.RUN_FOLDER_VARIABLE) or not self.has_ended():
            raise NoPeak(JOB_IS_RUNNING)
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

    def _stored(self, hardware: Hardware) -> Measurement | None:
        return next((each for each in measurement.read(self._run / layout.PEAKS) if each.hardware == hardware), None)

    def _keep(self, hardware: Hardware, found: Measurement) -> Peak:
        found = msgspec.structs.replace(found, **hardware._asdict())
        if not self._stored(hardware):
            measurement.write(self._run / layout.PEAKS, [*measurement.read(self._run / layout.PEAKS), found])
        return found.peak


def _check_is_alike(cpu: Hardware, process: Row) -> None:
    if not cpu.name or not cpu.threads:
        raise NoPeak("the run does not say which processor it had", LOCAL)
    if cpu.name != cpu_name() or (cpu.threads > measuring.usable_cores() and not _ran_here(process)):
        raise NoPeak("it was not measured, and this machine differs")


def _ran_here(process: Row) -> bool:
    return f"{process['origin']}-".startswith(layout.process_name(process["pid"]) + "-")
