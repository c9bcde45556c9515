"""`python -m stepscope.compat.pyprof.parse`: a line for each kernel of a capture, for `prof` to read."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from stepscope.analyses.table import capture_warnings
from stepscope.compat import command
from stepscope.compat.pyprof.kernel_lines import as_line
from stepscope.compat.pyprof.reading.launches import kernels_in
from stepscope.contract.warnings import GRAPHS_NOT_EXPANDED, warning
from stepscope.ingest.building import tables_of
from stepscope.output.document import warnings_text
from stepscope.output.terminal import print_document
from stepscope.store.database import Database


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m stepscope.compat.pyprof.parse",
        description="Print a Python dict for each GPU kernel, for `prof`.",
    )
    parser.add_argument("file", help="an Nsight Systems or nvprof capture, a trace, a run folder, or a folder of ranks")
    source = parser.parse_args(arguments).file
    if not source:  # as from an unset shell variable; Path would take it for the working folder
        parser.error("the file's name is empty")
    return command.run("parse", lambda: _print_kernels(Path(source).expanduser()))


def _print_kernels(source: Path) -> None:
    database = Database(tables_of(source).resolve())
    notes = capture_warnings(database)
    if replays := database.value("SELECT count(*) FROM device_events WHERE kind = 'graph'"):
        notes.append(
            warning(
                GRAPHS_NOT_EXPANDED, "Graph replays that were recorded without their kernels are left out.", replays
            )
        )
    print_document(sys.stderr, warnings_text(notes))
    count = 0
    for kernel in kernels_in(database):
        print(as_line(kernel))
        count += 1
    if not count:
        print("Found 0 kernels. `stepscope ops` shows work on the CPU.", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
