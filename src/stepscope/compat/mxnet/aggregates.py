"""The statistics of a profile, and the two formats in which `dumps` reports them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from stepscope.compat.mxnet.records import RecordKind, Series

SORT_KEYS = ("total", "avg", "min", "max", "count")
_TITLE = "\nProfile Statistics:\n\tUnits are in the headings. An operator's time leaves out the operators it calls.\n"
_NAME_WIDTH, _NUMBER_WIDTH = 25, 16


class Measure(Enum):
    TIME = auto()  # nanoseconds
    VALUE = auto()
    MEMORY = auto()  # bytes


_MEASURES = {RecordKind.COUNTER: Measure.VALUE, RecordKind.MEMORY: Measure.MEMORY}
_PER_UNIT = {Measure.TIME: 1e6, Measure.VALUE: 1, Measure.MEMORY: 1e3}
_COLUMNS = {
    Measure.TIME: {"total": "Time (ms)", "min": "Min Time (ms)", "max": "Max Time (ms)", "avg": "Avg Time (ms)"},
    Measure.VALUE: {"last": "Last Value", "min": "Min Value", "max": "Max Value", "avg": "Avg Value"},
    Measure.MEMORY: {"min": "Min Use  (kB)", "max": "Max Use  (kB)", "avg": "Avg Use  (kB)"},
}


@dataclass(slots=True)
class Aggregate:
    count: int
    total: float
    min: float
    max: float
    last: float

    @property
    def avg(self) -> float:
        return self.total / self.count

    def add(self, later: "Aggregate") -> None:
        self.count += later.count
        self.total += later.total
        self.min, self.max, self.last = min(self.min, later.min), max(self.max, later.max), later.last


class Aggregates(dict[str, dict[Measure, dict[str, Aggregate]]]):
    """The statistics by category, then by measure, then by name."""

    def add(self, series: Series, aggregate: Aggregate) -> None:
        rows = self.setdefault(series.category, {}).setdefault(_MEASURES.get(series.kind, Measure.TIME), {})
        if series.name in rows:
            rows[series.name].add(aggregate)
        elif series.kind is not RecordKind.MARKER:  # Markers get a section without rows.
            rows[series.name] = aggregate


def as_table(aggregates: Aggregates, sort_by: str, ascending: bool) -> str:
    lines = []
    for category, section in sorted(aggregates.items()):
        lines += [category, "=" * 17]
        for measure in filter(section.__contains__, Measure):
            key = "last" if sort_by == "total" and measure is not Measure.TIME else sort_by
            lines += [*_table_lines(measure, _sorted(section[measure], key, ascending)), ""]
    return _TITLE + "".join(f"{line}\n" for line in lines)


def as_json(aggregates: Aggregates, sort_by: str, ascending: bool) -> str:
    report: dict[str, dict[str, Any]] = {"Time": {}, "Memory": {}, "Unit": {"Time": "ms", "Memory": "kB"}}
    for category, section in sorted(aggregates.items()):
        for measure in filter(section.__contains__, Measure):
            rows = report["Memory" if measure is Measure.MEMORY else "Time"].setdefault(category, {})
            key = "last" if sort_by == "total" and measure is Measure.MEMORY else sort_by
            for name, aggregate in _sorted(section[measure], key, ascending):
                rows[f"{name} (counter)" if name in rows else name] = _json_row(measure, aggregate)
        if rows := report["Time"].get(category):  # Tasks and counters share one order.
            ordered = sorted(rows.items(), key=lambda row: row[1][sort_by.title()], reverse=not ascending)
            report["Time"][category] = dict(ordered)
    return json.dumps(report, indent=4) + "\n"


def _sorted(rows: dict[str, Aggregate], key: str, ascending: bool) -> list[tuple[str, Aggregate]]:
    return sorted(rows.items(), key=lambda row: (getattr(row[1], key), row[0]), reverse=not ascending)


def _table_lines(measure: Measure, rows: list[tuple[str, Aggregate]]) -> Iterator[str]:
    width = max([_NAME_WIDTH, *(len(name) for name, _ in rows)])

    def line(name: str, *cells: str) -> str:
        return name.ljust(width) + " ".join(cell.rjust(_NUMBER_WIDTH) for cell in cells)

    headings = ["Name", "Total Count", *_COLUMNS[measure].values()]
    yield line(*headings)
    yield line(*("-" * len(heading) for heading in headings))
    for name, aggregate in rows:
        amounts = (getattr(aggregate, key) / _PER_UNIT[measure] for key in _COLUMNS[measure])
        yield line(name, str(aggregate.count), *(f"{amount:.4f}" for amount in amounts))


def _json_row(measure: Measure, aggregate: Aggregate) -> dict[str, float]:
    row: dict[str, float] = {"Count": aggregate.count}
    for key in ("min", "max", "avg") if measure is Measure.MEMORY else ("total", "min", "max", "avg"):
        amount = getattr(aggregate, key)
        row[key.title()] = amount if measure is Measure.VALUE else float(f"{amount / _PER_UNIT[measure]:.4g}")
    return row
