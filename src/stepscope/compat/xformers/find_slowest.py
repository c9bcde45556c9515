"""Compares the ranks' kernels and names the straggler: `python -m stepscope.compat.xformers.find_slowest DIR`."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from stepscope.api.loading import load
from stepscope.compat.command import run
from stepscope.compat.xformers import kernel_totals
from stepscope.compat.xformers.kernel_totals import KernelTotals
from stepscope.costs.kernel_names import short_name
from stepscope.output.document import BLANK, Document, Paragraph, TextColumn, TextTable, warnings_text
from stepscope.output.terminal import print_document

_AT_EACH_END = 3
_KERNELS = 5


def find_slowest(source: str) -> None:
    print_document(sys.stdout, _slowest_text(source))


def _slowest_text(source: str) -> Document:
    folder = Path(source).expanduser()
    # Traces come first, since only they say when each rank arrived.
    if any(folder.glob(kernel_totals.LISTS)) and not any(folder.glob("*.json*")):
        yield from _tables_text(kernel_totals.of_lists(folder))
        yield Paragraph("Naming the straggler takes the traces. It is often the rank that communicates least.")
        return
    profile = load(source)
    totals, ranks = kernel_totals.of_traces(profile), profile.ranks()
    yield from _tables_text(totals)
    sys.stdout.flush()
    print_document(sys.stderr, warnings_text(ranks["warnings"]))
    if ranks["straggler"] is None:
        yield Paragraph("No straggler was found.")
    else:
        yield Paragraph(f"The straggler is rank {ranks['straggler']}. `stepscope ranks` shows why.", "bold")


def _tables_text(totals: KernelTotals) -> Document:
    if totals.communication:
        yield from _ranks_text(totals)
    else:
        yield Paragraph("No communication was recorded.")
    yield BLANK
    if len(totals.ranks) < 2:
        yield Paragraph("There is only one rank, and nothing to compare it with.")
        return
    for title, kernels in (("Communication", totals.communication), ("Computation", totals.computation)):
        if kernels:
            yield from _kernels_text(f"{title} that varies most, ms", kernels, totals.ranks)
            yield BLANK


def _ranks_text(totals: KernelTotals) -> Document:
    time = {rank: sum(kernel[rank] for kernel in totals.communication.values()) for rank in totals.ranks}
    ranks = sorted(time, key=time.__getitem__)
    rows = [(rank, _milliseconds(time[rank])) for rank in ranks]
    if len(rows) > 2 * _AT_EACH_END:
        rows[_AT_EACH_END:-_AT_EACH_END] = [("...", "")]
    names, times = zip(*rows, strict=True)
    yield TextTable([TextColumn("Rank", names, is_text=True), TextColumn("Communication, ms", times)])


def _kernels_text(title: str, kernels: dict[str, Counter[str]], ranks: list[str]) -> Document:
    """A rank that never ran a kernel counts with no time, which may be the very difference."""
    times = {name: [by_rank[rank] for rank in ranks] for name, by_rank in kernels.items()}
    names = sorted(times, key=lambda name: (-stdev(times[name]), name))[:_KERNELS]
    figures = [
        TextColumn(heading, [_milliseconds(figure(times[name])) for name in names])
        for heading, figure in (("Std", stdev), ("Mean", fmean), ("Min", min), ("Max", max))
    ]
    most = TextColumn("At rank", [ranks[times[name].index(max(times[name]))] for name in names])
    yield TextTable([TextColumn(title, list(map(short_name, names)), is_text=True), *figures, most])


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
