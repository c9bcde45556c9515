"""Compares the ranks' kernels and names the straggler: `python -m stepscope.compat.xformers.find_slowest DIR`."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from rich.console import Console

from stepscope.api.loading import load
from stepscope.compat.command import run
from stepscope.compat.xformers import kernel_totals
from stepscope.compat.xformers.kernel_totals import Totals
from stepscope.costs.kernel_names import short_name
from stepscope.output.terminal import Column, console_on, print_line, print_table, print_warnings

_AT_EACH_END = 3
_KERNELS = 5


def find_slowest(source: str) -> None:
    console, folder = console_on(sys.stdout), Path(source).expanduser()
    # Traces come first, since only they say when each rank arrived.
    if any(folder.glob(kernel_totals.LISTS)) and not any(folder.glob("*.json*")):
        _print_tables(console, kernel_totals.of_lists(folder))
        print_line(console, "Naming the straggler takes the traces. It is often the rank that communicates least.")
        return
    profile = load(source)
    totals, ranks = kernel_totals.of_traces(profile), profile.ranks()
    _print_tables(console, totals)
    sys.stdout.flush()
    print_warnings(console_on(sys.stderr), ranks["warnings"])
    if ranks["straggler"] is None:
        print_line(console, "No straggler was found.")
    else:
        print_line(console, f"The straggler is rank {ranks['straggler']}. `stepscope ranks` shows why.", "bold")


def _print_tables(console: Console, totals: Totals) -> None:
    if totals.communication:
        _print_ranks(console, totals)
    else:
        print_line(console, "No communication was recorded.")
    console.print()
    if len(totals.ranks) < 2:
        print_line(console, "There is only one rank, and nothing to compare it with.")
        return
    for title, kernels in (("Communication", totals.communication), ("Computation", totals.computation)):
        if kernels:
            _print_kernels(console, f"{title} that varies most, ms", kernels, totals.ranks)
            console.print()


def _print_ranks(console: Console, totals: Totals) -> None:
    time = {rank: sum(kernel[rank] for kernel in totals.communication.values()) for rank in totals.ranks}
    ranks = sorted(time, key=time.__getitem__)
    rows = [(rank, _milliseconds(time[rank])) for rank in ranks]
    if len(rows) > 2 * _AT_EACH_END:
        rows[_AT_EACH_END:-_AT_EACH_END] = [("...", "")]
    names, times = zip(*rows, strict=True)
    print_table(console, [Column("Rank", names, is_text=True), Column("Communication, ms", times)])


def _print_kernels(console: Console, title: str, kernels: dict[str, Counter[str]], ranks: list[str]) -> None:
    """A rank that never ran a kernel counts with no time, which may be the very difference."""
    times = {name: [by_rank[rank] for rank in ranks] for name, by_rank in kernels.items()}
    names = sorted(times, key=lambda name: (-stdev(times[name]), name))[:_KERNELS]
    figures = [
        Column(heading, [_milliseconds(figure(times[name])) for name in names])
        for heading, figure in (("Std", stdev), ("Mean", fmean), ("Min", min), ("Max", max))
    ]
    most = Column("At rank", [ranks[times[name].index(max(times[name]))] for name in names])
    print_table(console, [Column(title, list(map(short_name, names)), is_text=True), *figures, most])


def _milliseconds(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:,.2f}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m stepscope.compat.xformers.find_slowest",
        description="Compares the ranks' kernels and names the straggler.",
    )
    parser.add_argument("folder", metavar="DIR", help="a folder of traces or of kernels_*.csv, or a run folder")
    folder = parser.parse_args(arguments).folder
    return run("find_slowest", lambda: find_slowest(folder))


if __name__ == "__main__":
    sys.exit(main())
