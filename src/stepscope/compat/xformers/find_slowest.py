"""`python -m stepscope.compat.xformers.find_slowest DIR`, which compares ranks' kernels and names the straggler.

It reads traces, or else the lists of kernels that xformers writes beside them.
"""

import argparse
import csv
import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev

from stepscope.api.reading import Profile, load
from stepscope.compat.command import run
from stepscope.contract.errors import StepscopeError
from stepscope.costs.kernel_names import short_name
from stepscope.ingest.derive.device.activity import COMMUNICATION
from stepscope.output.document import BLANK, Document, Paragraph, TextColumn, TextTable, warnings_text
from stepscope.output.terminal import print_document

_RANKS_AT_EACH_END = 3
_KERNELS_SHOWN = 5
_LISTS = "kernels_*.csv"
_LIST_NAME = re.compile(r"kernels_(?:rank(\d{1,9})_)?(.*?)(?:\.\d+)?\.csv")
_NO_KERNEL = ("Memcpy", "Memset")


@dataclass
class _KernelTotals:
    """The nanoseconds in each kernel, by the kernel's name and then by the rank's."""

    ranks: list[str]
    communication: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    computation: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, rank: str, kernel: str, communicates: bool, time_ns: int) -> None:
        (self.communication if communicates else self.computation)[kernel][rank] += time_ns


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m stepscope.compat.xformers.find_slowest",
        description="Compares the ranks' kernels and names the straggler.",
    )
    parser.add_argument("folder", metavar="DIR", help="a folder of traces or of kernels_*.csv, or a run folder")
    folder = parser.parse_args(arguments).folder
    return run("find_slowest", lambda: _find_slowest(folder))


def _find_slowest(source: str) -> None:
    folder = Path(source).expanduser()
    # Traces come first, since only they say when each rank arrived.
    if any(folder.glob(_LISTS)) and not any(folder.glob("*.json*")):
        print_document(sys.stdout, _tables_text(_totals_of_lists(folder)))
        verdict = Paragraph("Naming the straggler takes the traces. It is often the rank that communicates least.")
    else:
        profile = load(source)
        totals, ranks = _totals_of_traces(profile), profile.ranks()
        print_document(sys.stdout, _tables_text(totals))
        sys.stdout.flush()
        print_document(sys.stderr, warnings_text(ranks["warnings"]))
        if ranks["straggler"] is None:
            verdict = Paragraph("No straggler was found.")
        else:
            verdict = Paragraph(f"The straggler is rank {ranks['straggler']}. `stepscope ranks` shows why.", "bold")
    print_document(sys.stdout, [verdict])


def _tables_text(totals: _KernelTotals) -> Document:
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


def _ranks_text(totals: _KernelTotals) -> Document:
    time = {rank: sum(kernel[rank] for kernel in totals.communication.values()) for rank in totals.ranks}
    ranks = sorted(time, key=time.__getitem__)
    rows = [(rank, _milliseconds(time[rank])) for rank in ranks]
    if len(rows) > 2 * _RANKS_AT_EACH_END:
        rows[_RANKS_AT_EACH_END:-_RANKS_AT_EACH_END] = [("...", "")]
    names, times = zip(*rows, strict=True)
    yield TextTable([TextColumn("Rank", names, is_text=True), TextColumn("Communication, ms", times)])


def _kernels_text(title: str, kernels: dict[str, Counter[str]], ranks: list[str]) -> Document:
    """A rank that never ran a kernel counts with no time, which may be the very difference."""
    times = {name: [by_rank[rank] for rank in ranks] for name, by_rank in kernels.items()}
    names = sorted(times, key=lambda name: (-stdev(times[name]), name))[:_KERNELS_SHOWN]
    figures = [
        TextColumn(heading, [_milliseconds(figure(times[name])) for name in names])
        for heading, figure in (("Std", stdev), ("Mean", fmean), ("Min", min), ("Max", max))
    ]
    most = TextColumn("At rank", [ranks[times[name].index(max(times[name]))] for name in names])
    yield TextTable([TextColumn(title, list(map(short_name, names)), is_text=True), *figures, most])


def _milliseconds(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:,.2f}"


def _totals_of_traces(profile: Profile) -> _KernelTotals:
    """Sum each rank's kernels. gloo has none, so its collectives on the host stand in for them."""
    totals = _KernelTotals(
        [str(row["rank"]) for row in profile.sql("SELECT DISTINCT rank FROM processes ORDER BY 1").rows]
    )
    query = """
        SELECT rank, name, role = 'communication' AS communicates, sum(duration_ns)::BIGINT AS time_ns
        FROM device_events WHERE kind = 'kernel' AND role != 'copy' GROUP BY ALL
        UNION ALL
        SELECT rank, name, true, sum(duration_ns)::BIGINT FROM collectives WHERE device IS NULL GROUP BY ALL
    """
    for row in profile.sql(query).rows:
        totals.add(str(row["rank"]), row["name"], row["communicates"], row["time_ns"])
    return totals


def _totals_of_lists(folder: Path) -> _KernelTotals:
    """Sum each worker's lists of kernels, of which it has one for each window."""
    workers = {file: _worker(file) for file in sorted(folder.glob(_LISTS))}
    totals = _KernelTotals(list(dict.fromkeys(workers.values())))
    for file, worker in workers.items():
        for kernel, time_ns in _read_list(file).items():
            if not kernel.startswith(_NO_KERNEL):
                totals.add(worker, kernel, bool(COMMUNICATION.search(kernel)), time_ns)
    return totals


def _worker(file: Path) -> str:
    """Return the rank in a list's name, or else its host and process."""
    if not (named := _LIST_NAME.fullmatch(file.name)):
        return file.name
    return str(int(named[1])) if named[1] else named[2]


def _read_list(file: Path) -> Counter[str]:
    times: Counter[str] = Counter()
    with file.open(encoding="utf-8", errors="replace", newline="") as text:
        rows = csv.reader(text)
        try:
            for kernel, microseconds in filter(None, rows):
                if not 0 <= float(microseconds) < math.inf:
                    raise ValueError
                times[kernel] += round(float(microseconds) * 1000)
        except (ValueError, csv.Error):
            raise StepscopeError(f"{file}: line {rows.line_num} is not a kernel's name and its microseconds") from None
    return times


if __name__ == "__main__":
    sys.exit(main())
