"""One closed window as the core's tables. Import this late, since it loads DuckDB into the job."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from stepscope.ingest.derive.pipeline import derive_tables
from stepscope.ingest.recording import Allocations, Recording, Spans
from stepscope.peaks.measuring import known_peak
from stepscope.peaks.peak import Peaks
from stepscope.peaks.selection import peaks_of
from stepscope.store.database import Database
from stepscope.store.parquet import write_table

_PROCESS = 0


@contextlib.contextmanager
def opened(recording: Recording, on_a_gpu: bool) -> Iterator[tuple[Database, Peaks]]:
    """With the peaks that are known without measuring."""
    recording.frames, recording.allocations = Spans(), Allocations()  # the job waits, and no figure needs them
    with database_of(recording) as (database, folder):
        yield database, _known_peaks(folder, database, on_a_gpu)


@contextlib.contextmanager
def database_of(recording: Recording) -> Iterator[tuple[Database, Path]]:
    """The tables, and DuckDB's threads, are gone afterwards."""
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:
        folder = Path(scratch)
        for name, columns in derive_tables(recording):
            write_table(folder, name, _PROCESS, 0, columns)
        with contextlib.closing(Database(folder)) as database:
            yield database, folder


def _known_peaks(folder: Path, database: Database, on_a_gpu: bool) -> Peaks:
    peaks = peaks_of(folder, database, None)
    gpus = database.value("SELECT list(DISTINCT device) FROM device_events") or []
    unlisted = [gpu for gpu in gpus if (_PROCESS, gpu) not in peaks.of and 0 <= gpu < torch.cuda.device_count()]
    # Where a GPU's work was not recorded, operators only took the time to launch it, and no peak applies.
    for device in unlisted if gpus or on_a_gpu else [None]:
        if peak := known_peak(device):
            peaks.of[_PROCESS, device] = peak
    return peaks
