"""`ops`, `modules` and `kernels` as text. They have more columns than fit, so the one sorted by is always shown."""

from collections.abc import Callable
from numbers import Number
from typing import Any

from stepscope.analyses.table import Data
from stepscope.contract.units import UNKNOWN, amount, covered, duration, location, module_name, percent
from stepscope.output.document import Document, Paragraph, TextColumn, TextTable
from stepscope.output.text import memory, ranks
from stepscope.store.database import Row
from stepscope.store.schema import PHASES


def _whole(count: int | None) -> str:
    return UNKNOWN if count is None else f"{count:,}"


_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "index": ("#", _whole),
    "calls": ("Calls", _whole),
    "duration_ns": ("Time", duration),
    "mean_ns": ("Mean", duration),
    "share": ("Share", percent),
    "self_cpu_ns": ("Self CPU", duration),
    "total_cpu_ns": ("Total CPU", duration),
    "self_device_ns": ("Self dev.", duration),
    "total_device_ns": ("Total dev.", duration),
    "forward_ns": ("Forward", duration),
    "backward_ns": ("Backward", duration),
    "forward_device_ns": ("Dev. fwd", duration),
    "backward_device_ns": ("Dev. bwd", duration),
    "self_ns": ("Self", duration),
    "flops": ("FLOPs", amount),
    "bytes": ("Bytes", amount),
    "flops_per_second": ("FLOP/s", amount),
    "bytes_per_second": ("Bytes/s", amount),
    "bound": ("Bound", lambda bound: {"compute": "comp", "memory": "mem"}.get(bound, bound or UNKNOWN)),
    "efficiency": ("Of peak", percent),
    "lost_ns": ("Lost", duration),
    "tensor_cores": ("TC", lambda used: {True: "yes", False: "no"}.get(used, UNKNOWN)),
}


def _figures(data: Data, keys: str) -> list[TextColumn]:
    """Those that have any value. A key that ends in ? is left out where there is no room."""
    wanted = {key.rstrip("?"): key.endswith("?") for key in keys.split()}
    if (extra := data.get("sorted_by")) in _FIGURES and wanted.get(extra, True):
        wanted |= {key: True for key in ("flops_per_second", "bound") if key in wanted} | {extra: False}
    return [
        TextColumn(_FIGURES[key][0], [_FIGURES[key][1](row[key]) for row in data["rows"]], is_optional=is_optional)
        for key, is_optional in wanted.items()
        if _has(data, key)
    ]


def _text(data: Data, title: str, text: Callable[[Row], str | None], is_optional: bool = False) -> list[TextColumn]:
    cells = [text(row) for row in data["rows"]]
    return [TextColumn(title, [cell or UNKNOWN for cell in cells], True, "", is_optional)] if any(cells) else []


def _has(data: Data, key: str) -> bool:
    return any(row.get(key) is not None for row in data["rows"])


def ops(data: Data) -> list[TextColumn]:
    names = _text(data, "Operator", lambda row: row["name"])
    on_device = _has(data, "self_device_ns")
    if "input_shapes" in data["columns"]:
        shapes = _text(data, "Input shapes", lambda row: shapes_text(row["input_shapes"]))
        time = "self_device_ns" if on_device else "self_cpu_ns"
        return names + shapes + _figures(data, f"calls {time} flops_per_second? lost_ns? bound? flops? bytes?")
    if not _has(data, "flops"):
        return names + _figures(data, "calls self_cpu_ns total_cpu_ns self_device_ns total_device_ns")
    time, others = (
        ("self_device_ns", "self_cpu_ns? total_device_ns?") if on_device else ("self_cpu_ns", "total_cpu_ns?")
    )
    return names + _figures(data, f"calls {time} flops bytes flops_per_second bound lost_ns bytes_per_second? {others}")


def shapes_text(shapes: object) -> str:
    if not isinstance(shapes, list):
        return ""
    if shapes and all(isinstance(size, int) for size in shapes):
        return "x".join(map(str, shapes))
    return ", ".join(text for shape in shapes if (text := shapes_text(shape)))


def modules(data: Data) -> list[TextColumn]:
    names = _text(data, "Module", lambda row: module_name(row["model"], row["path"], None))
    host, device = "forward_ns backward_ns", "forward_device_ns backward_device_ns"
    on_device = _has(data, "forward_device_ns")
    if not _has(data, "flops"):
        return names + _figures(data, f"calls {host} {device if on_device else 'self_ns'}")
    return names + _figures(data, f"{device if on_device else host} flops flops_per_second bound lost_ns bytes? calls?")


def kernels(data: Data) -> list[TextColumn]:
    names = _text(data, "Kernel", lambda row: row["short_name"])
    if "calls" in data["columns"]:
        operators = _text(data, "Operator", lambda row: ", ".join(map(_bare, row["operators"] or ())))
        return (
            names
            + operators
            + _figures(data, "calls duration_ns tensor_cores flops_per_second bytes_per_second lost_ns? bound? share?")
        )
    return [
        *_figures({**data, "sorted_by": None}, "index"),
        *_text(
            data, "Dir", lambda row: {"forward": "fwd", "backward": "bwd", "optimizer": "opt"}.get(row["direction"])
        ),
        *_text(data, "Operator", lambda row: row["operator"] and _bare(row["operator"])),
        *names,
        *(column for column in _figures(data, "duration_ns tensor_cores flops bytes") if column.title != "#"),
        *_text(data, "Layer", lambda row: row["path"] or ":".join(row["labels"] or ()), is_optional=True),
        *_text(data, "Line", lambda row: row["file"] and location(row["file"], row["line"], "<"), is_optional=True),
    ]


def _bare(operator: str) -> str:
    return operator.removeprefix("aten::")


def footnote(data: Data) -> str | None:
    if data.get("flops_coverage") is None:
        return data.get("no_work")
    text = f"In all, {amount(data['total_flops'], 'FLOP')} (a multiply-add is 2) for {covered(data['flops_coverage'])} "
    text += f"of the time, and {amount(data['total_bytes'], 'B')} for {covered(data['bytes_coverage'])}."
    if peaks := [f"{peak['name']} ({peak['source']})" for peak in data["peaks"]]:
        text += f" Peak: {', '.join(peaks)}."
    return text


# MERGED Each table command as text: the columns that fit a terminal, of those that JSON and CSV hold.


def _times(rows: list[Row], **titles: str) -> list[TextColumn]:
    """A column of durations for each key that has any."""
    return [
        TextColumn(title, [duration(row[key]) for row in rows])
        for key, title in titles.items()
        if any(row[key] is not None for row in rows)
    ]


def _counts(rows: list[Row], title: str, key: str) -> TextColumn:
    return TextColumn(title, [f"{row[key]:,}" for row in rows])


def _steps(data: Data) -> list[TextColumn]:
    rows = data["rows"]
    notes = ["warm-up" if row["warmup"] else "" if row["steady"] or not row["recorded"] else "window" for row in rows]
    several_ranks = len({row["rank"] for row in rows}) > 1
    steps = [f"{row['rank']}:{row['step']}" if several_ranks else str(row["step"]) for row in rows]
    return [
        TextColumn("Rank:step" if several_ranks else "Step", steps),
        TextColumn("Kind", [row["kind"].replace("inference", "infer") for row in rows], is_text=True),
        *_times(
            rows, duration_ns="Time", **{f"{phase}_ns": phase.title()[:8].replace("mize", "m.") for phase in PHASES}
        ),
        *([TextColumn("", notes, is_text=True, style="dim")] if any(notes) else []),
    ]


def _lines(data: Data) -> list[TextColumn]:
    rows = data["rows"]
    return [
        TextColumn("Line", [location(row["file"], row["line"], row["function"]) for row in rows], is_text=True),
        TextColumn("Share", [percent(row["time_ns"], data["total_ns"]) for row in rows]),
        *_times(rows, time_ns="Time", per_step_ns="Per step", device_ns="Device", worker_ns="Workers"),
    ]


def _device(data: Data) -> list[TextColumn]:
    """A device is a column, unless there are too many for that."""
    rows = data["rows"]
    if len(rows) > 3:
        shares = {"compute_ns": "Compute", "exposed_comm_ns": "Comm", "exposed_copy_ns": "Copy", "idle_ns": "Idle"}
        shares |= {"idle_host_ns": "host", "idle_sync_ns": "sync", "idle_launch_ns": "launch"}
        return [
            TextColumn("Rank:dev", [f"{row['rank']}:{row['device']}" for row in rows]),
            _counts(rows, "Kernels", "kernels"),
            *_times(rows, span_ns="Span"),
            *(TextColumn(title, [percent(row[key], row["span_ns"]) for row in rows]) for key, title in shares.items()),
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
        TextColumn("", ["Kernels", *titles.values()], is_text=True),
        *(
            TextColumn(
                f"Rank {row['rank']} device {row['device']}",
                [
                    f"{row['kernels']:,}",
                    *(f"{duration(row[key])} {percent(row[key], row['span_ns']):>5}" for key in titles),
                ],
            )
            for row in rows
        ),
    ]


def _sql(data: Data) -> list[TextColumn]:
    return [
        TextColumn(
            name,
            ["NULL" if row[name] is None else str(row[name]) for row in data["rows"]],
            is_text=not all(row[name] is None or isinstance(row[name], Number) for row in data["rows"]),
        )
        for name in data["columns"]
    ]


_LAYOUTS: dict[str, Callable[[Data], list[TextColumn]]] = {
    "steps": _steps,
    "ops": ops,
    "modules": modules,
    "kernels": kernels,
    "lines": _lines,
    "device": _device,
    "memory": memory.columns,
    "ranks": ranks.columns,
    "sql": _sql,
}


def rows_text(command: str, data: Data) -> Document:
    if data["rows"]:
        yield TextTable(_LAYOUTS[command](data))
    if not data["total_rows"]:
        yield Paragraph("No rows.", "dim")
    elif hidden := data["total_rows"] - len(data["rows"]):
        yield Paragraph(f"{hidden:,} more; --limit {data['total_rows']} shows all.", "dim")
    if data["rows"] and (work := footnote(data)):
        yield Paragraph(work, "dim")
    if data["rows"] and (unplaced := data.get("unattributed_device_ns")):
        yield Paragraph(f"{duration(unplaced)} of device work has no launch or operator in the capture.", "dim")
    if data["rows"] and data.get("unattributed_ns", 0) > data.get("total_ns", 0) / 200:
        yield Paragraph(f"{duration(data['unattributed_ns'])} has no line of your code.", "dim")
