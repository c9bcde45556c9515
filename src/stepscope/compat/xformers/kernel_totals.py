"""Each rank's time in each kernel, from traces or from the lists of kernels that xformers writes."""

import csv
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from stepscope.api.loading import Profile
from stepscope.contract.errors import StepscopeError
from stepscope.ingest.derive.device.activity import COMMUNICATION

LISTS = "kernels_*.csv"
_LIST = re.compile(r"kernels_(?:rank(\d{1,9})_)?(.*?)(?:\.\d+)?\.csv")
_NO_KERNEL = ("Memcpy", "Memset")


@dataclass
class KernelTotals:
    """Nanoseconds, by the kernel's name and then by the rank's."""

    ranks: list[str]
    communication: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    computation: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def add(self, rank: str, kernel: str, communicates: bool, time_ns: int) -> None:
        (self.communication if communicates else self.computation)[kernel][rank] += time_ns


def of_traces(profile: Profile) -> KernelTotals:
    """gloo has no kernels, so its collectives stand in."""
    totals = KernelTotals(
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


def of_lists(folder: Path) -> KernelTotals:
    """The files of one worker's several windows are added together."""
    workers = {file: _worker(file) for file in sorted(folder.glob(LISTS))}
    totals = KernelTotals(list(dict.fromkeys(workers.values())))
    for file, worker in workers.items():
        for kernel, time_ns in _read(file).items():
            if not kernel.startswith(_NO_KERNEL):
                totals.add(worker, kernel, bool(COMMUNICATION.search(kernel)), time_ns)
    return totals


def _worker(file: Path) -> str:
    named = _LIST.fullmatch(file.name)
    return file.name if not named else str(int(named[1])) if named[1] else named[2]


def _read(file: Path) -> Counter[str]:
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
