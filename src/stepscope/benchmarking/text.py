"""A benchmark as text."""

from collections.abc import Iterator

from stepscope.analyses.table import Data
from stepscope.contract.units import UNKNOWN, counted, duration, rate
from stepscope.output.document import BLANK, Document, Paragraph, TextColumn, TextTable, warnings_text
from stepscope.output.text.tables import rows_text
from stepscope.store.database import Row

_DIRECTIONS = {"forward": "Forward", "backward": "Backward", "total": "Both"}
_OPERATORS_ALONE, _OPERATORS_AMONG_OTHERS = 10, 5
_FAILURES_A_VARIANT = 3


def benchmark_text(data: Data) -> Document:
    variants = data["variants"]
    machine = ", ".join([*data["accelerators"], f"CPU with {counted(data['threads'], 'thread')}"])
    yield Paragraph(f"{machine}, torch {data['torch_version']}, {counted(data['rounds'], 'round')}", "dim")
    if len(variants) == 1:
        ((name, variant),) = variants.items()
        yield from _times_text(name, {title: variant[key] for key, title in _DIRECTIONS.items() if variant[key]})
    else:
        for key, title in _DIRECTIONS.items():
            if rows := {name: variant[key] for name, variant in variants.items() if variant[key]}:
                yield from _times_text(title, rows)
                yield from _noise_text(next(iter(variants)), rows)
    for name, variant in variants.items():
        if (calls := variant["calls_per_sample"]) > 1:
            yield Paragraph(f"{name}: each forward sample is the mean of {calls:,} calls in a row.", "dim", "  ")
    for name, variant in variants.items():
        for key in ("forward", "backward"):
            if variant[key] and variant[key]["operators"]:
                limit = _OPERATORS_ALONE if len(variants) == 1 else _OPERATORS_AMONG_OTHERS
                yield from _operators_text(f"{name}, {key}", variant[key]["operators"], limit)
    if data["passed"] is not None:
        yield from _checks_text(data)
    if data["warnings"]:
        yield BLANK
        yield from warnings_text(data["warnings"])


def failures(data: Data) -> Iterator[str]:
    for name, variant in data["variants"].items():
        if check := variant["check"]:
            named = [(row["name"], row) for row in check["outputs"]]
            named += [(f"gradient of {row['name']}", row) for row in check["gradients"]]
            failed = [(label, row) for label, row in named if not row["passed"]]
            for label, row in failed[:_FAILURES_A_VARIANT]:
                error = "" if row["max_error"] is None else f", by up to {row['max_error']:.2g}"
                limits = "" if row["rtol"] is None else f" (rtol {row['rtol']:.2g}, atol {row['atol']:.2g})"
                yield f"{name}, {label}: {row['problem']}{error}{limits}"
            if hidden := len(failed[_FAILURES_A_VARIANT:]):
                yield f"{name}: {hidden:,} more failed"


def _times_text(title: str, named: dict[str, Row]) -> Document:
    rows = named.values()
    columns = [
        TextColumn(title, list(named), is_text=True),
        TextColumn("Median", [duration(row["median_ns"]) for row in rows]),
        TextColumn("95% interval", [_interval(row) for row in rows]),
        TextColumn("p95", [duration(row["p95_ns"]) for row in rows]),
    ]
    if any(row["items_per_second"] for row in rows):
        columns.append(TextColumn("Items/s", [_throughput(row["items_per_second"]) for row in rows]))
    if any(row["ratio"] for row in rows):
        columns.append(TextColumn("Time vs first", [_ratio(row) for row in rows]))
    yield BLANK
    yield TextTable(columns)


def _noise_text(first: str, rows: dict[str, Row]) -> Document:
    if alike := [name for name, row in rows.items() if row["within_noise"]]:
        yield Paragraph(f"Within noise of {first}: {', '.join(alike)}", indent="  ")


def _operators_text(title: str, rows: list[Row], limit: int) -> Document:
    shown = rows[:limit]
    extent = f"{len(shown)} of {len(rows):,} operators" if len(rows) > limit else "operators"
    yield BLANK
    yield Paragraph(f"{title}: {extent}, per call under the profiler", "bold", "  ")
    yield from rows_text("ops", {"columns": list(rows[0]), "rows": shown, "total_rows": len(shown)})


def _checks_text(data: Data) -> Document:
    checks = {name: variant["check"] for name, variant in data["variants"].items() if variant["check"]}
    rows = checks.values()
    columns = [
        TextColumn(f"Against {data['reference']}", list(checks), is_text=True),
        TextColumn("Check", ["passed" if row["passed"] else "FAILED" for row in rows]),
        TextColumn("Max output error", [_error(row["max_output_error"]) for row in rows]),
    ]
    if any(row["gradients"] for row in rows):
        columns.append(TextColumn("Max gradient error", [_error(row["max_gradient_error"]) for row in rows]))
    yield BLANK
    yield TextTable(columns)
    for line in failures(data):
        yield Paragraph(line, "red", "  ")


def _interval(row: Row) -> str:
    if row["low_ns"] is None:
        return UNKNOWN
    low, high = duration(row["low_ns"]), duration(row["high_ns"])
    return f"{low.removesuffix(' ' + high.partition(' ')[2])}-{high}"


def _throughput(per_second: float | None) -> str:
    if per_second is None:
        return UNKNOWN
    for suffix, size in (("G", 1e9), ("M", 1e6)):
        if per_second >= size:
            return rate(per_second / size) + suffix
    return _factor(per_second)


def _ratio(row: Row) -> str:
    if row["ratio"] is None:
        return ""
    interval = "" if row["ratio_low"] is None else f" ({_factor(row['ratio_low'])}-{_factor(row['ratio_high'])})"
    return f"{_factor(row['ratio'])}x{interval}"


def _factor(value: float) -> str:
    return rate(value) if value >= 0.1 else f"{value:.2g}"


def _error(error: float | None) -> str:
    return UNKNOWN if error is None else f"{error:.2g}"
