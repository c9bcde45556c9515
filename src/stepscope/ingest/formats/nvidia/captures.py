"""Reads each process of an Nsight Systems report or database, or of an nvprof database."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import NO_KERNELS, NO_OPERATORS
from stepscope.ingest.files import Progress
from stepscope.ingest.formats.nvidia import nsight, nvprof
from stepscope.ingest.formats.nvidia.staging import database_of
from stepscope.ingest.recording import DeviceKind, EventKind, Recording


def read_capture(path: Path, progress: Progress | None = None) -> Iterator[Recording]:
    with database_of(path) as database:
        tool = nvprof if nvprof.wrote(database) else nsight if nsight.wrote(database) else None
        if tool is None:
            raise StepscopeError(f"{path}: a SQLite database, but not one from Nsight Systems or nvprof")
        meter = _Meter(path.stat().st_size, sum(map(database.likely_rows, tool.TABLES)), progress)
        database.on_rows = meter.advance
        for recording in tool.recordings(database, path.name):
            _report_gaps(recording, path)
            yield recording
            del recording  # before the next is read
        meter.finish()


def _report_gaps(recording: Recording, path: Path) -> None:
    if not np.isin(recording.device_events.kind, (DeviceKind.KERNEL, DeviceKind.GRAPH)).any():
        whose = f"Process {recording.process.pid} in {path.name}" if recording.process.pid else path.name
        cause = "Nothing ran on a GPU while the profiler was on, or CUDA was not traced."
        recording.warn(NO_KERNELS, 1, f"{whose} has no kernels. {cause}")
    elif EventKind.OPERATOR not in recording.events.kind:
        recording.warn(
            NO_OPERATORS,
            1,
            "No operators were recorded, so device work is charged to launch calls. For torch's operators, run the "
            "program under torch.autograd.profiler.emit_nvtx(record_shapes=True).",
        )


class _Meter:
    """Progress is counted in bytes, so each row stands for its share of the file."""

    def __init__(self, size: int, rows: int, progress: Progress | None) -> None:
        self._left, self._per_row, self._progress = size, size // max(rows, 1), progress

    def advance(self, rows: int) -> None:
        self._report(min(self._left, rows * self._per_row))

    def finish(self) -> None:
        self._report(self._left)

    def _report(self, size: int) -> None:
        self._left -= size
        if self._progress:
            self._progress(size)
