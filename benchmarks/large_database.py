"""How does the first summary of an Nsight Systems capture grow with its rows? They are repeated, later in time."""

import argparse
import contextlib
import shutil
import sqlite3
import tempfile
from pathlib import Path

from measuring import add_against_argument, first_summary, median, sources


def repeat(path: Path, times: int) -> int:
    """Returns the rows of its tables of events."""
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        names = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        columns = {name: [row[1] for row in database.execute(f'PRAGMA table_info("{name}")')] for name in names}
        events = {name: own for name, own in columns.items() if name.startswith(("CUPTI_ACTIVITY", "NVTX_EVENTS"))}
        last = 'SELECT max("end"), max(correlationId) FROM CUPTI_ACTIVITY_KIND_RUNTIME'
        span, calls = database.execute(last).fetchone()
        shifts, rows = {"start": 2 * span, "end": 2 * span, "correlationId": calls + 1}, 0
        for name, own in events.items():
            (count,) = database.execute(f'SELECT count(*) FROM "{name}"').fetchone()
            for turn in range(1, times):
                moved = ", ".join(f'"{each}"' + (f" + {turn * shifts[each]}" if each in shifts else "") for each in own)
                database.execute(f'INSERT INTO "{name}" SELECT {moved} FROM "{name}" ORDER BY rowid LIMIT {count}')
            rows += count * times
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capture", type=Path, help="exported as SQLite")
    parser.add_argument("--times", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--rounds", type=int, default=3)
    add_against_argument(parser)
    options = parser.parse_args()
    versions = sources(options)
    print("| Size | Rows | Version | Time | Peak memory |\n|--:|--:|---|--:|--:|")
    for times in options.times:
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copyfile(options.capture, Path(folder, "capture.sqlite"))
            size = f"{repeat(copy, times):,}", f"{copy.stat().st_size / 1e6:,.0f} MB"
            rounds = [[first_summary(copy, source) for source in versions.values()] for _ in range(options.rounds)]
        for name, cost in zip(versions, map(median, zip(*rounds, strict=True)), strict=True):
            print(f"| {size[1]} | {size[0]} | {name} | {cost.seconds:.1f} s | {cost.megabytes:,.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
