"""What a benchmark returns."""

from collections.abc import Callable
from typing import Any, Self

from stepscope.contract.warnings import Code

Row = dict[str, Any]
Warn = Callable[[Code, str], None]  # adds a code and a message to the result's warnings


class Record(dict[str, Any]):
    """A JSON object whose keys are attributes too."""

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None


def as_records(data: Any) -> Any:
    if isinstance(data, dict):
        return Record({key: as_records(value) for key, value in data.items()})
    return [as_records(each) for each in data] if isinstance(data, list) else data


class BenchmarkResult(Record):
    """`result[name]` is that variant, and printing gives the tables.

    With only one variant, its keys can be read from the result itself, as in `result.forward.median_ns`.
    """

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
            from stepscope.benchmarking.text import failures

            raise AssertionError("\n".join(failures(self)))
        return self

    def __str__(self) -> str:
        from stepscope.benchmarking.text import benchmark_text
        from stepscope.output.terminal import plain_text

        return plain_text(benchmark_text(self))

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """What a notebook shows."""
        printer.text(str(self))
