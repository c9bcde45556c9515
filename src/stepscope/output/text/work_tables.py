"""`ops`, `modules` and `kernels` as text. They have more columns than fit, so the one sorted by is always shown."""

from collections.abc import Callable
from typing import Any

from stepscope.analyses.table import Data
from stepscope.contract.units import UNKNOWN, amount, covered, duration, location, module_name, percent
from stepscope.output.terminal import Column
from stepscope.store.database import Row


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


def _figures(data: Data, keys: str) -> list[Column]:
    """Those that have any value. A key that ends in ? is left out where there is no room."""
    wanted = {key.rstrip("?"): key.endswith("?") for key in keys.split()}
    if (extra := data.get("sorted_by")) in _FIGURES and wanted.get(extra, True):
        wanted |= {key: True for key in ("flops_per_second", "bound") if key in wanted} | {extra: False}
    return [
        Column(_FIGURES[key][0], [_FIGURES[key][1](row[key]) for row in data["rows"]], is_optional=is_optional)
        for key, is_optional in wanted.items()
        if _has(data, key)
    ]


def _text(data: Data, title: str, text: Callable[[Row], str | None], is_optional: bool = False) -> list[Column]:
    cells = [text(row) for row in data["rows"]]
    return [Column(title, [cell or UNKNOWN for cell in cells], True, "", is_optional)] if any(cells) else []


def _has(data: Data, key: str) -> bool:
    return any(row.get(key) is not None for row in data["rows"])


def ops(data: Data) -> list[Column]:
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


def modules(data: Data) -> list[Column]:
    names = _text(data, "Module", lambda row: module_name(row["model"], row["path"], None))
    host, device = "forward_ns backward_ns", "forward_device_ns backward_device_ns"
    on_device = _has(data, "forward_device_ns")
    if not _has(data, "flops"):
        return names + _figures(data, f"calls {host} {device if on_device else 'self_ns'}")
    return names + _figures(data, f"{device if on_device else host} flops flops_per_second bound lost_ns bytes? calls?")


def kernels(data: Data) -> list[Column]:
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
