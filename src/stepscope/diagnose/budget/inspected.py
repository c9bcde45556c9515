"""Carries what the inspection found over to the timed operations, which ran in other steps."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property

from stepscope.diagnose.budget.pieces import Operation
from stepscope.store.database import Database, Row


class Inspected:
    """An operation stands for the inspected calls of its operator on its line and in its module, weighed by size."""

    def __init__(self, database: Database, process: int) -> None:
        self._database, self._process = database, process

    @cached_property
    def window(self) -> Row | None:
        """The row of `inspections`, if there was one."""
        return next(iter(self._rows("inspections")), None)

    @cached_property
    def padding(self) -> list[Row]:
        return self._rows("padding")

    @cached_property
    def real_share(self) -> float:
        """The share of the batches' positions that is no padding."""
        positions = sum(row["sequences"] * row["length"] for row in self.padding)
        return sum(row["real"] for row in self.padding) / positions if positions else 1

    @cached_property
    def unchanging_calls(self) -> list[Row]:
        return [row for row in self._rows("inspected_calls") if row["is_unchanging"]]

    def calls_like(self, operation: Operation) -> list[Row]:
        return self._operators.get(_key(operation), [])

    def shares(self, operations: Sequence[Operation], amount: Callable[[Row], float]) -> dict[Operation, float]:
        """Give each operation the mean of an amount between 0 and 1, or 0 if it was not inspected."""
        if not self._operators:
            return dict.fromkeys(operations, 0)

        @cache
        def mean(key: tuple[object, ...]) -> float:
            rows = self._operators.get(key, [])
            return float(sum(amount(row) * row["bytes"] for row in rows) / max(sum(row["bytes"] for row in rows), 1))

        return {each: mean(_key(each)) for each in operations}

    @cached_property
    def _operators(self) -> dict[tuple[object, ...], list[Row]]:
        found: dict[tuple[object, ...], list[Row]] = defaultdict(list)
        for row in self._rows("inspected_operators"):
            found[row["name"], -1 if row["module"] is None else row["module"], row["file"], row["line"]].append(row)
        return found

    def _rows(self, table: str) -> list[Row]:
        return self._database.rows(f"FROM {table} WHERE process = ?", [self._process])


def _key(operation: Operation) -> tuple[object, ...]:
    """Backward's operators have their forward's line, and were not inspected."""
    return () if operation.node else (operation.name, operation.module, *operation.place)
