"""The columns of each table of `memory`."""

from collections.abc import Callable
from pathlib import PureWindowsPath  # which splits at either kind of slash

from stepscope.analyses.table import Data
from stepscope.contract.units import UNKNOWN, duration, location, module_name, size
from stepscope.output.terminal import Column
from stepscope.store.database import Row
from stepscope.store.memory_schema import CATEGORIES


def line_of(row: Row) -> str:
    return location(row["file"], row["line"], row["function"]) if row["file"] else ""


def module_of(row: Row) -> str:
    return "" if row["module"] is None else module_name(row["model"], row["module"], None)


def _sizes(rows: list[Row], **titles: str) -> list[Column]:
    return [
        Column(title, [UNKNOWN if row[key] is None else size(row[key]) for row in rows])
        for key, title in titles.items()
        if any(row[key] for row in rows)
    ]


def owner_columns(rows: list[Row]) -> list[Column]:
    texts = {
        "Module": [row["module"] or row["model"] or "" for row in rows],
        "Line": [f"{PureWindowsPath(row['file']).name}:{row['line']}" if row["file"] else "" for row in rows],
        "Largest": [row["name"] or row["operator"] or "" for row in rows],
    }
    return [
        *_sizes(rows, bytes="Alive"),
        Column("Category", [row["category"] for row in rows], is_text=True),
        *(Column(title, cells, is_text=True) for title, cells in texts.items() if any(cells)),
    ]


def _categories(rows: list[Row]) -> list[Column]:
    blocks = Column("Blocks", [f"{row['blocks']:,}" for row in rows])
    return [Column("Category", [row["category"] for row in rows], is_text=True), *_sizes(rows, bytes="Alive"), blocks]


def _flows(rows: list[Row]) -> list[Column]:
    calls = Column("Calls", [UNKNOWN if row["calls"] is None else f"{row['calls']:,}" for row in rows])
    return [calls, *_sizes(rows, peak_bytes="Peak", allocated_bytes="Allocated", net_bytes="Net")]


def _ranges(rows: list[Row]) -> list[Column]:
    return [Column("Name", [row["name"] for row in rows], is_text=True), *_flows(rows)]


def _modules(rows: list[Row]) -> list[Column]:
    names = Column("Module", list(map(module_of, rows)), is_text=True)
    return [names, *_sizes(rows, at_peak_bytes="At the peak"), *_flows(rows)]


def _levels(rows: list[Row]) -> list[Column]:
    parts = _sizes(rows, **{f"{name}_bytes": name.title()[:9] for name in CATEGORIES}, reserved_bytes="Reserved")
    return [
        Column("Time", [duration(row["time_ns"] - rows[0]["time_ns"]) for row in rows]),
        *_sizes(rows, allocated_bytes="All"),
        *(column._replace(is_optional=True) for column in parts),
    ]


_LAYOUTS: dict[str, Callable[[list[Row]], list[Column]]] = {
    **dict.fromkeys(("owner", "block"), owner_columns),
    **dict.fromkeys(("operator", "annotation"), _ranges),
    "category": _categories,
    "module": _modules,
    "time": _levels,
}


def columns(data: Data) -> list[Column]:
    return _LAYOUTS[data["by"]](data["rows"])
