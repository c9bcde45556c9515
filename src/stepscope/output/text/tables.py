"""Each table command as text: the columns that fit a terminal, of those that JSON and CSV hold."""

from collections.abc import Callable
from numbers import Number

from rich.console import Console

from stepscope.analyses.table import Data
from stepscope.contract.units import duration, location, percent
from stepscope.output.terminal import Column, print_line, print_table
from stepscope.output.text import memory_tables, ranks, work_tables
from stepscope.store.database import Row
from stepscope.store.schema import PHASES


def _times(rows: list[Row], **titles: str) -> list[Column]:
    """A column of durations for each key that has any."""
    return [
        Column(title, [duration(row[key]) for row in rows])
        for key, title in titles.items()
        if any(row[key] is not None for row in rows)
    ]


def _counts(rows: list[Row], title: str, key: str) -> Column:
    return Column(title, [f"{row[key]:,}" for row in rows])


def _steps(data: Data) -> list[Column]:
    rows = data["rows"]
    notes = ["warm-up" if row["warmup"] else "" if row["steady"] or not row["recorded"] else "window" for row in rows]
    several_ranks = len({row["rank"] for row in rows}) > 1
    steps = [f"{row['rank']}:{row['step']}" if several_ranks else str(row["step"]) for row in rows]
    return [
        Column("Rank:step" if several_ranks else "Step", steps),
        Column("Kind", [row["kind"].replace("inference", "infer") for row in rows], is_text=True),
        *_times(
            rows, duration_ns="Time", **{f"{phase}_ns": phase.title()[:8].replace("mize", "m.") for phase in PHASES}
        ),
        *([Column("", notes, is_text=True, style="dim")] if any(notes) else []),
    ]


def _lines(data: Data) -> list[Column]:
    rows = data["rows"]
    return [
        Column("Line", [location(row["file"], row["line"], row["function"]) for row in rows], is_text=True),
        Column("Share", [percent(row["time_ns"], data["total_ns"]) for row in rows]),
        *_times(rows, time_ns="Time", per_step_ns="Per step", device_ns="Device", worker_ns="Workers"),
    ]


def _device(data: Data) -> list[Column]:
    """A device is a column, unless there are too many for that."""
    rows = data["rows"]
    if len(rows) > 3:
        shares = {"compute_ns": "Compute", "exposed_comm_ns": "Comm", "exposed_copy_ns": "Copy", "idle_ns": "Idle"}
        shares |= {"idle_host_ns": "host", "idle_sync_ns": "sync", "idle_launch_ns": "launch"}
        return [
            Column("Rank:dev", [f"{row['rank']}:{row['device']}" for row in rows]),
            _counts(rows, "Kernels", "kernels"),
            *_times(rows, span_ns="Span"),
            *(Column(title, [percent(row[key], row["span_ns"]) for row in rows]) for key, title in shares.items()),
        ]
    titles = {
        "span_ns": "First to last work",
        "busy_ns": "Busy",
        "compute_ns": "  computing",
        "exposed_comm_ns": "  only communicating",
        "exposed_copy_ns": "  only copying",
        "idle_ns": "Idle",
        "idle_host_ns": "  waiting for the host",
        "idle_sync_ns": "  drained by a sync",
        "idle_launch_ns": "  launch delay",
        "idle_unknown_ns": "  cause unknown",
    }
    return [
        Column("", ["Kernels", *titles.values()], is_text=True),
        *(
            Column(
                f"Rank {row['rank']} device {row['device']}",
                [
                    f"{row['kernels']:,}",
                    *(f"{duration(row[key])} {percent(row[key], row['span_ns']):>5}" for key in titles),
                ],
            )
            for row in rows
        ),
    ]


def _sql(data: Data) -> list[Column]:
    return [
        Column(
            name,
            ["NULL" if row[name] is None else str(row[name]) for row in data["rows"]],
            is_text=not all(row[name] is None or isinstance(row[name], Number) for row in data["rows"]),
        )
        for name in data["columns"]
    ]


_LAYOUTS: dict[str, Callable[[Data], list[Column]]] = {
    "steps": _steps,
    "ops": work_tables.ops,
    "modules": work_tables.modules,
    "kernels": work_tables.kernels,
    "lines": _lines,
    "device": _device,
    "memory": memory_tables.columns,
    "ranks": ranks.columns,
    "sql": _sql,
}


def print_rows(console: Console, command: str, data: Data) -> None:
    if data["rows"]:
        print_table(console, _LAYOUTS[command](data))
    if not data["total_rows"]:
        print_line(console, "No rows.", "dim")
    elif hidden := data["total_rows"] - len(data["rows"]):
        print_line(console, f"{hidden:,} more; --limit {data['total_rows']} shows all.", "dim")
    if data["rows"] and (work := work_tables.footnote(data)):
        print_line(console, work, "dim")
    if data["rows"] and (unplaced := data.get("unattributed_device_ns")):
        print_line(console, f"{duration(unplaced)} of device work has no launch or operator in the capture.", "dim")
    if data["rows"] and data.get("unattributed_ns", 0) > data.get("total_ns", 0) / 200:
        print_line(console, f"{duration(data['unattributed_ns'])} has no line of your code.", "dim")
