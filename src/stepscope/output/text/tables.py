"""Each table command as text, with those of its columns that fit a terminal. JSON and CSV hold them all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

from stepscope.contract.results import TableResult
from stepscope.contract.units import UNKNOWN, amount, counted, covered, duration, location, module_name, percent
from stepscope.output.columns import (
    BACKWARD_CPU,
    BACKWARD_DEVICE,
    BOUND,
    BYTE_RATE,
    BYTES,
    CALLS,
    FIGURES,
    FLOP_RATE,
    FLOPS,
    FORWARD_CPU,
    FORWARD_DEVICE,
    INDEX,
    LOST,
    SELF_CPU,
    SELF_DEVICE,
    SELF_TIME,
    SHARE,
    TENSOR_CORES,
    TIME,
    TOTAL_CPU,
    TOTAL_DEVICE,
    ColumnSpec,
    Unit,
    shapes_text,
)
from stepscope.output.document import Document, Paragraph, TextColumn, TextTable

if TYPE_CHECKING:  # so that one command does not import the analyses of all
    from stepscope.analyses.common.roofline import WorkTotals
    from stepscope.analyses.device import DeviceResult, DeviceRow
    from stepscope.analyses.kernels import KernelRow, KernelsResult
    from stepscope.analyses.lines import LibraryCoverage, LineRow, LinesResult
    from stepscope.analyses.module_groups import GroupTimes, ModuleGroupRow
    from stepscope.analyses.modules import ModuleRow, ModulesResult
    from stepscope.analyses.operators import OpsResult
    from stepscope.analyses.sql import SqlResult
    from stepscope.analyses.steps import StepRow, StepsResult

_Rows = Sequence[Mapping[str, Any]]

_MOST_DEVICES_SIDE_BY_SIDE = 3
_NOTICEABLE_SHARE = 1 / 200
_INSTANCES = ColumnSpec("instances", "Copies", "count")
_ABBREVIATIONS = {"compute": "comp", "memory": "mem", "forward": "fwd", "backward": "bwd", "optimizer": "opt"}
_FORMATS: dict[Unit, Callable[[Any], str]] = {
    "ns": duration,
    "count": "{:,}".format,
    "share": percent,
    "flops": amount,
    "traffic": amount,
    "flops/s": amount,
    "bytes/s": amount,
    "text": lambda word: _ABBREVIATIONS.get(word, word),
    "yes": lambda is_so: "yes" if is_so else "no",
}


def table_text(result: TableResult[Any], columns: Sequence[TextColumn]) -> Document:
    """Show a result's rows in these columns, and say how many `--limit` left out."""
    shown = len(result["rows"])
    total = result.get("total_rows", shown)
    if shown:
        yield TextTable(columns)
    if not total:
        yield Paragraph("No rows.", "dim")
    elif total > shown:
        yield Paragraph(f"{total - shown:,} more; --limit {total} shows all.", "dim")


def steps_text(result: StepsResult) -> Document:
    rows = result["rows"]
    if len({row["rank"] for row in rows}) > 1:
        numbers = TextColumn("Rank:step", [f"{row['rank']}:{row['step']}" for row in rows])
    else:
        numbers = TextColumn("Step", [str(row["step"]) for row in rows])
    columns = [
        numbers,
        TextColumn("Kind", [row["kind"].replace("inference", "infer") for row in rows], is_text=True),
        *_durations("Time", (row["duration_ns"] for row in rows)),
        *_durations("Input", (row["input_ns"] for row in rows)),
        *_durations("Forward", (row["forward_ns"] for row in rows)),
        *_durations("Backward", (row["backward_ns"] for row in rows)),
        *_durations("Optim.", (row["optimizer_ns"] for row in rows)),
        *_durations("Other", (row["other_ns"] for row in rows)),
    ]
    if any(notes := [step_note(row) for row in rows]):
        columns.append(TextColumn("", notes, is_text=True, style="dim"))
    yield from table_text(result, columns)


def ops_text(result: OpsResult) -> Document:
    by_shape = "input_shapes" in result["columns"]
    yield from table_text(result, ops_columns(result["rows"], by_shape, result.get("sorted_by")))
    if result["rows"]:
        yield from _work_text(result)
        if unattributed := result["unattributed_device_ns"]:
            yield Paragraph(f"{duration(unattributed)} of device work has no launch or operator in the capture.", "dim")


def ops_columns(rows: _Rows, by_shape: bool, sorted_by: str | None = None) -> list[TextColumn]:
    """Lay out operators, with their work or without. A benchmark shows its own operators this way too."""
    names = _texts("Operator", (row["name"] for row in rows))
    on_device = _has(rows, SELF_DEVICE)
    time = SELF_DEVICE if on_device else SELF_CPU
    if by_shape:
        names += _texts("Input shapes", (shapes_text(row["input_shapes"]) for row in rows))
        return names + _figures(rows, sorted_by, [CALLS, time], [FLOP_RATE, LOST, BOUND, FLOPS, BYTES])
    if not _has(rows, FLOPS):
        return names + _figures(rows, sorted_by, [CALLS, SELF_CPU, TOTAL_CPU, SELF_DEVICE, TOTAL_DEVICE])
    optional = [BYTE_RATE, SELF_CPU, TOTAL_DEVICE] if on_device else [BYTE_RATE, TOTAL_CPU]
    return names + _figures(rows, sorted_by, [CALLS, time, FLOPS, BYTES, FLOP_RATE, BOUND, LOST], optional)


def modules_text(result: ModulesResult[ModuleRow]) -> Document:
    rows, sorted_by = result["rows"], result.get("sorted_by")
    columns = _texts("Module", (module_name(row["model"], row["path"], None) for row in rows))
    host, device = [FORWARD_CPU, BACKWARD_CPU], [FORWARD_DEVICE, BACKWARD_DEVICE]
    on_device = _has(rows, FORWARD_DEVICE)
    if _has(rows, FLOPS):
        times = device if on_device else host
        columns += _figures(rows, sorted_by, [*times, FLOPS, FLOP_RATE, BOUND, LOST], [BYTES, CALLS])
    else:
        columns += _figures(rows, sorted_by, [CALLS, *host, *(device if on_device else [SELF_TIME])])
    yield from table_text(result, columns)
    if rows:
        yield from _work_text(result)


def module_classes_text(result: ModulesResult[ModuleGroupRow]) -> Document:
    names = _texts("Class", (row["type"] for row in result["rows"]))
    yield from _groups_text(result, names, [FLOP_RATE, LOST, FLOPS, BOUND, BYTES, CALLS])


def module_roles_text(result: ModulesResult[ModuleGroupRow]) -> Document:
    yield from _groups_text(result, _texts("Role", map(_role_name, result["rows"])), [FLOP_RATE])


def _role_name(row: GroupTimes) -> str | None:
    """An index says nothing of what a module is, so its class is added there."""
    if not row["parent"]:
        return row["type"]
    name = f"{row['parent']}.{row['attribute'] or row['type']}"
    return f"{name} ({row['type']})" if name.endswith("*") else name


def _groups_text(
    result: ModulesResult[ModuleGroupRow], names: list[TextColumn], optional: list[ColumnSpec]
) -> Document:
    """Rows hold one another, so self time, which adds up, comes before the figures of work."""
    rows, sorted_by = result["rows"], result.get("sorted_by")
    on_device = _has(rows, FORWARD_DEVICE)
    times = [FORWARD_DEVICE, BACKWARD_DEVICE, SELF_DEVICE] if on_device else [FORWARD_CPU, BACKWARD_CPU, SELF_TIME]
    if not any(row["backward_ns"] for row in rows):
        del times[1]
    yield from table_text(result, names + _figures(rows, sorted_by, [_INSTANCES, *times], optional))
    if rows:
        yield from _work_text(result)


def kernels_text(result: KernelsResult) -> Document:
    columns = _kernel_columns if "calls" in result["columns"] else _launch_columns
    yield from table_text(result, columns(result["rows"], result.get("sorted_by")))
    if result["rows"]:
        yield from _work_text(result)


def lines_text(result: LinesResult) -> Document:
    rows = result["rows"]
    if result["libraries"]:  # Both names can be long, and cutting them as one would lose the number between them.
        names = _texts("Line", (line_name({**row, "function": None}) for row in rows))
        names += _texts("Function", (row["function"] for row in rows))
    else:
        names = _texts("Line", map(line_name, rows))
    is_crowded = result["libraries"] and any(row["per_step_ns"] for row in rows)
    columns = [
        *names,
        TextColumn("Share", [percent(row["time_ns"], result["total_ns"]) for row in rows]),
        *_durations("Time", (row["time_ns"] for row in rows if not is_crowded)),
        *_durations("Per step", (row["per_step_ns"] for row in rows)),
        *_durations("Device", (row["device_ns"] for row in rows)),
        *_durations("Workers", (row["worker_ns"] for row in rows)),
        *_texts("Library", (row["library"] for row in rows), is_optional=True),
    ]
    yield from table_text(result, columns)
    if rows and result["unattributed_ns"] > _NOTICEABLE_SHARE * result["total_ns"]:
        nor = " or of a library" if result["libraries"] else ""
        yield Paragraph(f"{duration(result['unattributed_ns'])} has no line of your code{nor}.", "dim")
    if rows and result["libraries"]:
        yield Paragraph(" ".join(library_sentences(result["libraries"])), "dim")


def line_name(row: LineRow) -> str:
    """A library's file loses its folders, which would crowd out the function."""
    file = row["file"].replace("\\", "/").rpartition("/")[2] if row["library"] else row["file"]
    return location(file, row["line"], row["function"])


def library_sentences(followed: LibraryCoverage) -> Iterator[str]:
    """Say how much of the time libraries' lines hold, and what they cannot show."""
    basis = "" if followed["samples"] is None else f", by {counted(followed['samples'], 'stack sample')}"
    yield f"Libraries' lines hold {percent(followed['share'])} of the host's time, with their calls of torch{basis}."
    unseen = [f"backward ({percent(followed['backward_share'])})"] if followed["backward_share"] else []
    if followed["lacks_device"]:
        unseen.append("the GPU's work, which shows only where the host waits for it")
    if unseen:
        yield f"Samples cannot split {' or '.join(unseen)}; `modules --by class` can."


def device_text(result: DeviceResult) -> Document:
    rows = result["rows"]
    columns = _row_per_device if len(rows) > _MOST_DEVICES_SIDE_BY_SIDE else _column_per_device
    yield from table_text(result, columns(rows) if rows else [])


def sql_text(result: SqlResult) -> Document:
    columns = []
    for name in result["columns"]:
        values = [row[name] for row in result["rows"]]
        is_text = not all(value is None or isinstance(value, Number) for value in values)
        columns.append(TextColumn(name, ["NULL" if value is None else str(value) for value in values], is_text))
    yield from table_text(result, columns)


def step_note(row: StepRow) -> str:
    if row["warmup"]:
        return "warm-up"
    return "window" if row["recorded"] and not row["steady"] else ""


def _kernel_columns(rows: list[KernelRow], sorted_by: str | None) -> list[TextColumn]:
    # Whoever asks where time is lost needs to know which limit applies.
    rates = [LOST, BOUND] if sorted_by == LOST.key else [FLOP_RATE, BYTE_RATE]
    others = [each for each in (LOST, BOUND, SHARE) if each not in rates]
    return [
        *_texts("Kernel", (row["short_name"] for row in rows)),
        *_texts("Operator", (", ".join(map(_without_aten, row["operators"] or ())) for row in rows)),
        *_figures(rows, sorted_by, [CALLS, TIME, TENSOR_CORES, *rates], others),
    ]


def _launch_columns(rows: list[KernelRow], sorted_by: str | None) -> list[TextColumn]:
    lines = (row["file"] and location(row["file"], row["line"] or 0, None) for row in rows)
    return [
        *_figures(rows, None, [INDEX]),
        *_texts("Dir", (row["direction"] and _ABBREVIATIONS[row["direction"]] for row in rows)),
        *_texts("Operator", (row["operator"] and _without_aten(row["operator"]) for row in rows)),
        *_texts("Kernel", (row["short_name"] for row in rows)),
        *_figures(rows, None if sorted_by == INDEX.key else sorted_by, [TIME, TENSOR_CORES, FLOPS, BYTES]),
        *_texts("Layer", (row["path"] or ":".join(row["labels"] or ()) for row in rows), is_optional=True),
        *_texts("Line", lines, is_optional=True),
    ]


def _without_aten(operator: str) -> str:
    return operator.removeprefix("aten::")


def _work_text(totals: WorkTotals) -> Document:
    if totals["flops_coverage"] is None:
        if totals["no_work"]:
            yield Paragraph(totals["no_work"], "dim")
        return
    text = (
        f"In all, {amount(totals['total_flops'], 'FLOP')} (a multiply-add is 2) and "
        f"{amount(totals['total_bytes'], 'B')}. "
        f"FLOPs are known for {covered(totals['flops_coverage'])} of the time, and bytes for "
        f"{covered(totals['bytes_coverage'])}."
    )
    if peaks := [f"{peak['name']} ({peak['source']})" for peak in totals["peaks"]]:
        text += f" Peak: {', '.join(peaks)}."
    yield Paragraph(text, "dim")


def _row_per_device(rows: list[DeviceRow]) -> list[TextColumn]:
    def shares(title: str, part: Callable[[DeviceRow], int]) -> TextColumn:
        return TextColumn(title, [percent(part(row), row["span_ns"]) for row in rows])

    return [
        TextColumn("Rank:dev", [f"{row['rank']}:{row['device']}" for row in rows]),
        TextColumn("Kernels", [f"{row['kernels']:,}" for row in rows]),
        TextColumn("Span", [duration(row["span_ns"]) for row in rows]),
        shares("Compute", lambda row: row["compute_ns"]),
        shares("Comm", lambda row: row["exposed_comm_ns"]),
        shares("Copy", lambda row: row["exposed_copy_ns"]),
        shares("Idle", lambda row: row["idle_ns"]),
        shares("host", lambda row: row["idle_host_ns"]),
        shares("sync", lambda row: row["idle_sync_ns"]),
        shares("launch", lambda row: row["idle_launch_ns"]),
    ]


def _column_per_device(rows: list[DeviceRow]) -> list[TextColumn]:
    def times(row: DeviceRow) -> dict[str, int]:
        return {
            "First to last work": row["span_ns"],
            "Busy": row["busy_ns"],
            "  computing": row["compute_ns"],
            "  only communicating": row["exposed_comm_ns"],
            "  only copying": row["exposed_copy_ns"],
            "Idle": row["idle_ns"],
            "  waiting for the host": row["idle_host_ns"],
            "  after a sync": row["idle_sync_ns"],
            "  between launch and start": row["idle_launch_ns"],
            "  cause unknown": row["idle_unknown_ns"],
        }

    columns = [TextColumn("", ["Kernels", *times(rows[0])], is_text=True)]
    for row in rows:
        cells = (f"{duration(ns)} {percent(ns, row['span_ns']):>5}" for ns in times(row).values())
        columns.append(TextColumn(f"Rank {row['rank']} device {row['device']}", [f"{row['kernels']:,}", *cells]))
    return columns


def _figures(
    rows: _Rows, sorted_by: str | None, required: Iterable[ColumnSpec], optional: Iterable[ColumnSpec] = ()
) -> list[TextColumn]:
    """Make a column of each figure that has any value. The `optional` ones are left out where there is no room.

    The figure that the rows are sorted by is always shown, and the FLOP rate and the bound give way to it.
    """
    is_optional = dict.fromkeys(required, False) | dict.fromkeys(optional, True)
    if (sorting := FIGURES.get(sorted_by or "")) and is_optional.get(sorting, True):
        is_optional |= {figure: True for figure in (FLOP_RATE, BOUND) if figure in is_optional}
        is_optional[sorting] = False
    return [
        TextColumn(
            figure.short_title or figure.title,
            [UNKNOWN if row[figure.key] is None else _FORMATS[figure.unit](row[figure.key]) for row in rows],
            is_optional=may_go,
        )
        for figure, may_go in is_optional.items()
        if _has(rows, figure)
    ]


def _has(rows: _Rows, figure: ColumnSpec) -> bool:
    return any(row.get(figure.key) is not None for row in rows)


def _durations(title: str, values: Iterable[int | None]) -> list[TextColumn]:
    """Make one column, or none if every value is unknown."""
    times = list(values)
    return [TextColumn(title, [duration(ns) for ns in times])] if any(ns is not None for ns in times) else []


def _texts(title: str, values: Iterable[str | None], is_optional: bool = False) -> list[TextColumn]:
    """Make one column, or none if every value is empty."""
    cells = list(values)
    column = TextColumn(title, [cell or UNKNOWN for cell in cells], is_text=True, is_optional=is_optional)
    return [column] if any(cells) else []
