"""What a benchmark returns, and how that is printed."""

from collections.abc import Iterator
from typing import Annotated, Any, Self, TypedDict, cast

from stepscope.benchmarking.checks import VariantCheck
from stepscope.benchmarking.operators import OperatorPerCall
from stepscope.benchmarking.timing import Direction, RatioFigures, TimeFigures
from stepscope.contract.results import Warnings
from stepscope.contract.units import UNKNOWN, counted, duration, rate
from stepscope.output.document import BLANK, Document, Paragraph, TextColumn, TextTable, warnings_text

_TITLES: dict[Direction, str] = {"forward": "Forward", "backward": "Backward", "total": "Both"}
_OPERATORS_ALONE, _OPERATORS_AMONG_OTHERS = 10, 5
_FAILURES_A_VARIANT = 3


class DirectionFigures(TimeFigures, RatioFigures):
    """A variant's forward, its backward, or both."""

    operators: Annotated[list[OperatorPerCall] | None, "Its operators, if recorded; null for `total`"]


class VariantFigures(TypedDict):
    """One variant's part of a benchmark."""

    items_per_call: Annotated[float | None, "The items that one call handles"]
    calls_per_sample: Annotated[int, "How many calls in a row each forward sample is the mean of"]
    forward: Annotated[DirectionFigures | None, "The call itself"]
    backward: Annotated[DirectionFigures | None, "Its backward, if that was timed"]
    total: Annotated[DirectionFigures | None, "The two added, sample by sample"]
    check: Annotated[VariantCheck | None, "Its agreement with the reference"]


class BenchmarkData(TypedDict):
    """The result of `stepscope.benchmark`."""

    variants: Annotated[dict[str, VariantFigures], "Each variant, by name"]
    reference: Annotated[str | None, "The reference's name"]
    passed: Annotated[bool | None, "Whether every check passed; null if nothing was checked"]
    rounds: Annotated[int, "How many turns each variant had"]
    torch_version: Annotated[str, "The version of torch"]
    threads: Annotated[int, "The number of torch's threads"]
    accelerators: Annotated[list[str], "The devices that each sample waited for"]
    warnings: Warnings


class _Record(dict[str, Any]):
    """A JSON object whose keys are attributes too."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None


class BenchmarkResult(_Record):
    """`result[name]` is that variant, and printing gives the tables.

    With only one variant, its keys can be read from the result itself, as in `result.forward.median_ns`.
    """

    def __init__(self, data: BenchmarkData) -> None:
        super().__init__(_as_records(data))

    def __missing__(self, key: str) -> Any:
        variants = self.get("variants", {})
        if key in variants:
            return variants[key]
        if len(variants) == 1:
            return next(iter(variants.values()))[key]
        raise KeyError(key)

    def assert_close(self) -> Self:
        """Raise `AssertionError` unless there was a reference and every variant agrees with it."""
        if self.passed is None:
            raise AssertionError("nothing was checked: the benchmark needs a reference")
        if not self.passed:
            raise AssertionError("\n".join(_failures(cast(BenchmarkData, self))))
        return self

    def __str__(self) -> str:
        from stepscope.output.terminal import plain_text  # This is late, so that rich is not loaded before timing.

        return plain_text(_benchmark_text(cast(BenchmarkData, self)))

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))


def _as_records(data: Any) -> Any:
    if isinstance(data, dict):
        return _Record({key: _as_records(value) for key, value in data.items()})
    return [_as_records(each) for each in data] if isinstance(data, list) else data


def _benchmark_text(data: BenchmarkData) -> Document:
    variants = data["variants"]
    machine = ", ".join([*data["accelerators"], f"CPU with {counted(data['threads'], 'thread')}"])
    yield Paragraph(f"{machine}, torch {data['torch_version']}, {counted(data['rounds'], 'round')}", "dim")
    if len(variants) == 1:
        ((name, variant),) = variants.items()
        yield from _times_text(name, {title: row for key, title in _TITLES.items() if (row := variant[key])})
    else:
        for key, title in _TITLES.items():
            if rows := {name: row for name, variant in variants.items() if (row := variant[key])}:
                yield from _times_text(title, rows)
                if alike := [name for name, row in rows.items() if row["within_noise"]]:
                    yield Paragraph(f"Within noise of {next(iter(variants))}: {', '.join(alike)}", indent="  ")
    for name, variant in variants.items():
        if (calls := variant["calls_per_sample"]) > 1:
            yield Paragraph(f"{name}: each forward sample is the mean of {calls:,} calls in a row.", "dim", "  ")
    limit = _OPERATORS_ALONE if len(variants) == 1 else _OPERATORS_AMONG_OTHERS
    for name, variant in variants.items():
        for key in _TITLES:
            if (row := variant[key]) and row["operators"]:
                yield from _operators_text(f"{name}, {key}", row["operators"], limit)
    if data["passed"] is not None:
        yield from _checks_text(data)
    if data["warnings"]:
        yield BLANK
        yield from warnings_text(data["warnings"])


def _failures(data: BenchmarkData) -> Iterator[str]:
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


def _times_text(title: str, named: dict[str, DirectionFigures]) -> Document:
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


def _operators_text(title: str, rows: list[OperatorPerCall], limit: int) -> Document:
    # This imports the analyses, which a benchmark without operator tables does not need.
    from stepscope.output.text.tables import ops_columns

    shown = rows[:limit]
    extent = f"{len(shown)} of {len(rows):,} operators" if len(rows) > limit else "operators"
    yield BLANK
    yield Paragraph(f"{title}: {extent}, per call under the profiler", "bold", "  ")
    yield TextTable(ops_columns(shown, by_shape="input_shapes" in rows[0]))


def _checks_text(data: BenchmarkData) -> Document:
    checks = {name: check for name, variant in data["variants"].items() if (check := variant["check"])}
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
    for line in _failures(data):
        yield Paragraph(line, "red", "  ")


def _interval(row: TimeFigures) -> str:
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


def _ratio(row: RatioFigures) -> str:
    if row["ratio"] is None:
        return ""
    low, high = row["ratio_low"], row["ratio_high"]
    interval = "" if low is None or high is None else f" ({_factor(low)}-{_factor(high)})"
    return f"{_factor(row['ratio'])}x{interval}"


def _factor(value: float) -> str:
    return rate(value) if value >= 0.1 else f"{value:.2g}"


def _error(error: float | None) -> str:
    return UNKNOWN if error is None else f"{error:.2g}"
