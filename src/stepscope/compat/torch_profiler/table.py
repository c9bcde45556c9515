"""Lays rows out as torch's `table()` does, to the character, since programs parse it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from torch.profiler import DeviceType

from stepscope.compat.torch_profiler.events import FunctionEvent, FunctionEventAvg, time_text

_Row = FunctionEvent | FunctionEventAvg

_GAP = "  "
_MARGIN = 4
_FIGURE_WIDTH = 12
_BYTES_IN = {"GB": 1 << 30, "MB": 1 << 20, "KB": 1 << 10}
_FLOP_PREFIXES = ("", "K", "M", "G", "T", "P")


class TableStyle(NamedTuple):
    name_limit: int | None
    shapes_limit: int | None
    source_limit: int | None
    time_unit: str | None
    with_memory: bool
    with_flops: bool


class _Column(NamedTuple):
    title: str
    cell: Callable[[_Row], object]
    width: int = _FIGURE_WIDTH
    align: str = ">"


class _Totals(NamedTuple):
    cpu: float
    device: float | None  # It is None if no row has device time.
    device_name: str


def format_table(rows: Sequence[_Row], style: TableStyle, limit: int, header: str | None, top_level_only: bool) -> str:
    if not rows:
        return ""
    totals = _totals(rows)
    columns = [*_name_columns(rows, style), *_time_columns(totals, style.time_unit)]
    columns += _other_columns(rows, style, totals.device_name)
    source_width = _width([frame for row in rows for frame in row.stack], style.source_limit)
    has_stacks = any(row.stack for row in rows)
    if has_stacks:
        columns.append(
            _Column("Source Location", lambda row: _keep_end("".join(row.stack[:1]), source_width), source_width, "<")
        )

    def line(cells: list[object]) -> str:
        return "".join(f"{cell!s:{each.align}{each.width}}{_GAP}" for each, cell in zip(columns, cells, strict=True))

    rule = line(["-" * column.width for column in columns])
    lines = []
    for notice in (header, "This report only display top-level ops statistics" if top_level_only else None):
        if notice is not None:
            lines += ["=" * (len(rule) - len(_GAP)), notice]
    lines += [rule, line([column.title for column in columns]), rule]
    shown = (row for row in rows if not top_level_only or row.cpu_parent is None)
    for row in islice(shown, limit if limit is not None and limit >= 0 else None):
        lines.append(line([column.cell(row) for column in columns]))
        if has_stacks:
            blanks: list[object] = [""] * (len(columns) - 1)
            lines += [line([*blanks, _keep_end(frame, source_width)]) for frame in (*row.stack[1:], "")]
    lines += [rule, f"Self CPU time total: {time_text(totals.cpu, style.time_unit)}"]
    if totals.device is not None:
        lines.append(f"Self {totals.device_name} time total: {time_text(totals.device, style.time_unit)}")
    return "\n".join(lines) + "\n"


def memory_text(size: int) -> str:
    return next((f"{size / each:.2f} {unit}" for unit, each in _BYTES_IN.items() if abs(size) >= each), f"{size} B")


def _share_text(part: float, whole: float) -> str:
    return f"{part * 100 / whole:.2f}%" if whole else "NaN"


def _totals(rows: Sequence[_Row]) -> _Totals:
    """A kernel's time is in its own row, in its operator's, and in those of ranges. Only the first counts."""
    kernels = (row for row in rows if row.device_type != DeviceType.CPU and not row.is_user_annotation)
    has_device_time = any(row.self_device_time_total > 0 for row in rows)
    return _Totals(
        sum(row.self_cpu_time_total for row in rows),
        sum(row.self_device_time_total for row in kernels) if has_device_time else None,
        (rows[0].use_device or "").upper(),
    )


def _name_columns(rows: Sequence[_Row], style: TableStyle) -> Iterator[_Column]:
    width = _width([row.key for row in rows], style.name_limit)
    yield _Column("Name", lambda row: _keep_start(row.key, style.name_limit), width)
    if any(row.overload_name for row in rows):
        yield _Column("Overload Name", lambda row: _keep_start(row.overload_name, style.name_limit), width)


def _time_columns(totals: _Totals, unit: str | None) -> Iterator[_Column]:
    def time(title: str, attribute: str) -> _Column:
        return _Column(title, lambda row: time_text(getattr(row, attribute), unit))

    cpu_total, device_total, device = totals
    yield _Column("Self CPU %", lambda row: _share_text(row.self_cpu_time_total, cpu_total))
    yield time("Self CPU", "self_cpu_time_total")
    yield _Column("CPU total %", lambda row: 0 if row.is_async else _share_text(row.cpu_time_total, cpu_total))
    yield time("CPU total", "cpu_time_total")
    yield time("CPU time avg", "cpu_time")
    if device_total is not None:
        yield time(f"Self {device}", "self_device_time_total")
        yield _Column(f"Self {device} %", lambda row: _share_text(row.self_device_time_total, device_total))
        yield time(f"{device} total", "device_time_total")
        yield time(f"{device} time avg", "device_time")


def _other_columns(rows: Sequence[_Row], style: TableStyle, device: str) -> Iterator[_Column]:
    if style.with_memory:
        yield _Column("CPU Mem", lambda row: memory_text(row.cpu_memory_usage))
        yield _Column("Self CPU Mem", lambda row: memory_text(row.self_cpu_memory_usage))
        if device and any(row.self_device_memory_usage > 0 for row in rows):
            yield _Column(f"{device} Mem", lambda row: memory_text(row.device_memory_usage))
            yield _Column(f"Self {device} Mem", lambda row: memory_text(row.self_device_memory_usage))
    yield _Column("# of Calls", lambda row: row.count)
    if any(row.input_shapes for row in rows):
        width = _width([str(row.input_shapes) for row in rows], style.shapes_limit)
        yield _Column("Input Shapes", lambda row: str(row.input_shapes)[:width], width)
    if style.with_flops and (least := min((row.flops for row in rows if row.flops > 0), default=0)):
        power = min((len(str(least)) - 1) // 3, len(_FLOP_PREFIXES) - 1)

        def flops(row: _Row) -> str:
            return f"{row.flops * 10.0 ** (-3 * power):.3f}" if row.flops > 0 else "--"

        # The least figure sets the unit. We count even scalars' FLOPs, so the greatest can overflow torch's width.
        longest = flops(max(rows, key=lambda row: row.flops))
        yield _Column(f"Total {_FLOP_PREFIXES[power]}FLOPs", flops, max(_FIGURE_WIDTH, len(longest)))


def _width(texts: list[str], limit: int | None) -> int:
    width = max(map(len, texts), default=0) + _MARGIN
    return width if limit is None else min(width, limit)


def _keep_start(name: str, limit: int | None) -> str:
    return name if limit is None or len(name) < limit - 3 else name[: limit - 3] + "..."


def _keep_end(frame: str, width: int) -> str:
    return frame if len(frame) <= width else "..." + frame[len(frame) - width + 3 :]
