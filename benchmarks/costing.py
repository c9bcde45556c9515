"""How much does costing add to the time of reading a trace?

Fresh processes take turns to build a trace's tables as they are, and with every formula, cost column and the table
`costs` taken out.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np

from stepscope.ingest.building import tables_of
from stepscope.ingest.derive import pipeline
from stepscope.store.schema import TABLES
from tiling import write_tiled

_COST_COLUMNS = {
    "events": ("flops", "bytes", "flops_known", "bytes_known"),
    "device_events": ("flops", "traffic_bytes", "charged_to", "tensor_cores"),
}


def _take_costing_out() -> None:
    for name, columns in _COST_COLUMNS.items():
        kept = tuple(column for column in TABLES[name].columns if column.name not in columns)
        TABLES[name] = TABLES[name]._replace(columns=kept)
    nothing = {column.name: [] for column in TABLES["costs"].columns[2:]}
    empty = mock.Mock(host=dict, device=dict, costs=lambda: nothing, rows=slice(0))
    mock.patch.multiple(
        pipeline,
        charge=mock.Mock(),
        recomputed=lambda events, *_: np.zeros(len(events), bool),
        CostColumns=lambda *_: empty,
    ).start()


def _seconds(trace: Path, *flags: str) -> float:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--once", *flags, trace]
        return float(subprocess.check_output(command, env=os.environ | {"STEPSCOPE_CACHE": cache}))


def _compare(name: str, trace: Path, rounds: int) -> None:
    pairs = [(_seconds(trace, "--without"), _seconds(trace)) for _ in range(rounds)]
    added = sorted(full / bare - 1 for bare, full in pairs)
    bare, full = map(statistics.median, zip(*pairs, strict=True))
    print(f"{name:44}{bare:7.2f} s{full:7.2f} s{statistics.median(added):+7.0%} ({added[0]:+.0%} to {added[-1]:+.0%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("traces", nargs="*", type=Path, help="default: a generated one of 160 MB")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--without", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        if options.without:
            _take_costing_out()
        started = time.perf_counter()
        tables_of(options.traces[0])
        print(time.perf_counter() - started)
        return
    for trace in options.traces:
        _compare(trace.name, trace, options.rounds)
    if not options.traces:
        with tempfile.TemporaryDirectory() as folder:
            write_tiled(trace := Path(folder, "trace.json"), 160)
            _compare("generated, 160 MB", trace, options.rounds)


if __name__ == "__main__":
    main()
