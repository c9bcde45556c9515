"""Lets a drop-in query a recording that is in memory. Importing this loads DuckDB, so code in a job does it late."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stepscope.ingest.derive.pipeline import derive_tables
from stepscope.ingest.recording import Recording
from stepscope.store.database import Database
from stepscope.store.parquet import write_table

PROCESS = 0  # The recording has this number in the tables.


@contextlib.contextmanager
def scratch_database(recording: Recording) -> Iterator[tuple[Database, Path]]:
    """Give a database of the recording's tables, and their folder. The files and DuckDB's threads go afterwards."""
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:
        folder = Path(scratch)
        for name, columns in derive_tables(recording):
            write_table(folder, name, PROCESS, 0, columns)
        with contextlib.closing(Database(folder)) as database:
            yield database, folder
