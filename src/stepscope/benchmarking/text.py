"""A benchmark as text."""

from collections.abc import Iterator

from rich.console import Console

from stepscope.analyses.table import Data
from stepscope.contract.units import UNKNOWN, counted, duration, rate
from stepscope.output.terminal import Column, print_line, print_table, print_warnings
from stepscope.output.text.tables import print_rows
from stepscope.store.database import Row

_DIRECTIONS = {"forward": "Forward", "backward": "Backward", "total": "Both"}
_OPERATORS_ALONE, _OPERATORS_AMONG_OTHERS = 10, 5
_FAILURES_A_VARIANT = 3


def print_benchmark(console: Console, data: Data) -> None:
    variants = data["variants"]
    machine = ", ".join([*data["accelerators"], f"CPU with {counted(data['threads'], 'thread')}"])
    print_line(console, f"{machine}, torch {data['torch_version']}, {counted(data['rounds'], 'round')}", "dim")
    if len(variants) == 1:
        ((name, variant),) = variants.items()
        _print_times(console, name, {title: variant[key] for key, title in _DIRECTIONS.items() if variant[key]})
    else:
        for key, title in _DIRECTIONS.items():
            if rows := {name: variant[key] for name, variant in variants.items() if variant[key]}:
                _print_times(console, title, rows)
                _print_noise(console, next(iter(variants)), rows)
    for name, variant in variants.items():
        if (calls := variant["calls_per_sample"]) > 1:
            print_line(console, f"{name}: each forward sample is the mean of {calls:,} calls in a row.", "dim", "  ")
    for name, variant in variants.items():
        for key in ("forward", "backward"):
            if variant[key] and variant[key]["operators"]:
                limit = _OPERATORS_ALONE if len(variants) == 1 else _OPERATORS_AMONG_OTHERS
                _print_operators(console, f"{name}, {key}", variant[key]["operators"], limit)
    if data["passed"] is not None:
        _print_checks(console, data)
    if data["warnings"]:
        console.print()
        print_warnings(console, data["warnings"])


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


def _print_times(console: Console, title: str, named: dict[str, Row]) -> None:
    rows = named.values()
    columns = [
        Column(title, list(named), is_text=True),
        Column("Median", [duration(row["median_ns"]) for row in rows]),
        Column("95% interval", [_interval(row) for row in rows]),
        Column("p95", [duration(row["p95_ns"]) for row in rows]),
    ]
    if any(row["items_per_second"] for row in rows):
        columns.append(Column("Items/s", [_throughput(row["items_per_second"]) for row in rows]))
    if any(row["ratio"] for row in rows):
        columns.append(Column("Time vs first", [_ratio(row) for row in rows]))
    console.print()
    print_table(console, columns)


def _print_noise(console: Console, first: str, rows: dict[str, Row]) -> None:
    if alike := [name for name, row in rows.items() if row["within_noise"]]:
        print_line(console, f"Within noise of {first}: {', '.join(alike)}", indent="  ")


def _print_operators(console: Console, title: str, rows: list[Row], limit: int) -> None:
    shown = rows[:limit]
    extent = f"{len(shown)} of {len(rows):,} operators" if len(rows) > limit else "operators"
    console.print()
    print_line(console, f"{title}: {extent}, per call under the profiler", "bold", "  ")
    print_rows(console, "ops", {"columns": list(rows[0]), "rows": shown, "total_rows": len(shown)})


def _print_checks(console: Console, data: Data) -> None:
    checks = {name: variant["check"] for name, variant in data["variants"].items() if variant["check"]}
    rows = checks.values()
    columns = [
        Column(f"Against {data['reference']}", list(checks), is_text=True),
        Column("Check", ["passed" if row["passed"] else "FAILED" for row in rows]),
        Column("Max output error", [_error(row["max_output_error"]) for row in rows]),
    ]
    if any(row["gradients"] for row in rows):
        columns.append(Column("Max gradient error", [_error(row["max_gradient_error"]) for row in rows]))
    console.print()
    print_table(console, columns)
    for line in failures(data):
        print_line(console, line, "red", "  ")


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
