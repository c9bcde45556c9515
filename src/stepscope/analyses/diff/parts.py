"""The phases, lines, modules, operators and memory of both sides, with the parts that explain most first."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Annotated, Literal, NamedTuple, NotRequired, TypedDict

from stepscope.analyses.diff.runs import RunFigures
from stepscope.analyses.diff.step_change import Key, contrast
from stepscope.analyses.memory.history import OwnerRow
from stepscope.contract.units import module_name

PartTable = Literal["phases", "modules", "device_modules", "ops", "device_ops", "lines"]


class _Label(TypedDict):
    name: Annotated[str, "The part's name"]
    model: NotRequired[Annotated[str, "A module's model"]]
    path: NotRequired[Annotated[str, "A module's path"]]
    type: NotRequired[Annotated[str | None, "A module's class"]]
    file: NotRequired[Annotated[str, "A function's file"]]
    function: NotRequired[Annotated[str | None, "A function's name"]]
    line: NotRequired[Annotated[int | None, "The line of a function that changed most"]]


class PartChange(_Label):
    """One phase, function, module or operator on both sides, per step."""

    before_ns: Annotated[int, "Its time before"]
    after_ns: Annotated[int, "Its time after"]
    change_ns: Annotated[int, "The difference"]
    excess_ns: Annotated[int, "The change, less what the rest of its table did"]
    stands_out: Annotated[bool, "Whether it moved against the rest of its table, which drift does not do"]
    status: Annotated[Literal["both", "new", "gone"], "Which sides have it"]
    before_calls: Annotated[float | None, "A module's or operator's calls before"]
    after_calls: Annotated[float | None, "Its calls after"]


class PartTables(TypedDict):
    """In each table, the parts that stand out come first, and then the largest changes."""

    phases: Annotated[list[PartChange], "Phases, from the steady steps"]
    modules: Annotated[list[PartChange], "Modules by self time on the host, Python and sleeps included, in the window"]
    device_modules: Annotated[list[PartChange], "Modules by self time on the device, in the window"]
    ops: Annotated[list[PartChange], "Operators by self time on the host, in the window"]
    device_ops: Annotated[list[PartChange], "Operators by self time on the device, in the window"]
    lines: Annotated[list[PartChange], "Functions of your own code, from the steady steps"]


class SizeChange(TypedDict):
    """A size on both sides, as the mean over each side's runs."""

    before_bytes: Annotated[int | None, "The size before"]
    after_bytes: Annotated[int | None, "The size after"]
    change_bytes: Annotated[int | None, "The difference"]


class OwnerChange(SizeChange):
    """One category's or module's part of the peak on both sides."""

    name: Annotated[str, "The category or module"]


class MemoryChange(TypedDict):
    """How memory changed."""

    peak: Annotated[SizeChange, "The peak of tensors"]
    resident: Annotated[SizeChange, "The peak of the process's resident memory"]
    categories: Annotated[list[OwnerChange], "Categories whose part of the peak changed, the largest change first"]
    modules: Annotated[list[OwnerChange], "Modules whose part of the peak changed, the largest change first"]


class _Part(NamedTuple):
    label: _Label
    time_ns: float
    calls: float | None = None

    @property
    def key(self) -> tuple[object, ...]:
        """A module that became another class is still the same part."""
        return tuple(value for name, value in self.label.items() if name != "type")


_Sides = Sequence[Sequence[RunFigures]]


def part_tables(before: list[RunFigures], after: list[RunFigures]) -> PartTables:
    sides = (before, after)
    return {
        "phases": _table(sides, lambda run: [_Part({"name": name}, ns) for name, ns in run.phases.items()]),
        "modules": _table(sides, lambda run: _modules(run, "self_ns")),
        "device_modules": _table(sides, lambda run: _modules(run, "self_device_ns")),
        "ops": _table(sides, lambda run: _operators(run, "self_cpu_ns")),
        "device_ops": _table(sides, lambda run: _operators(run, "self_device_ns")),
        "lines": _function_table(sides),
    }


def memory_change(before: list[RunFigures], after: list[RunFigures]) -> MemoryChange:
    sides = (before, after)
    return {
        "peak": _size_change(*([run.peak_bytes for run in side] for side in sides)),
        "resident": _size_change(*([run.resident_bytes for run in side] for side in sides)),
        "categories": _owner_changes(sides, lambda row: row["category"]),
        "modules": _owner_changes(
            sides, lambda row: row["model"] and module_name(row["model"], row["module"] or "", None)
        ),
    }


def _modules(run: RunFigures, measure: Literal["self_ns", "self_device_ns"]) -> Iterator[_Part]:
    for row in run.modules:
        label = _Label(name=module_name(row["model"], row["path"], None), model=row["model"], path=row["path"])
        yield _Part({**label, "type": row["type"]}, run.per_step(row[measure]), run.per_step(row["calls"]))


def _operators(run: RunFigures, measure: Literal["self_cpu_ns", "self_device_ns"]) -> Iterator[_Part]:
    return (_Part({"name": row["name"]}, run.per_step(row[measure]), run.per_step(row["calls"])) for row in run.ops)


def _function_table(sides: _Sides) -> list[PartChange]:
    """An edit renumbers lines, so functions are compared, and each points at its line that changed most."""

    def functions(run: RunFigures) -> list[_Part]:
        return [
            _Part({"name": f"{file}:{function}", "file": file, "function": function}, time_ns)
            for file, function, _, time_ns in run.lines
        ]

    growth: dict[tuple[str, str | None], dict[int | None, float]] = defaultdict(lambda: defaultdict(float))
    for sign, side in zip((-1, 1), sides, strict=True):
        for each in (each for run in side for each in run.lines):
            growth[each.file, each.function][each.line] += sign * each.time_ns / len(side)
    rows = _table(sides, functions)
    for row in rows:
        by_line = growth[row["file"], row["function"]]
        row["line"] = (max if row["change_ns"] >= 0 else min)(by_line, key=by_line.__getitem__)
    return rows


def _table(sides: _Sides, parts_of: Callable[[RunFigures], Iterable[_Part]]) -> list[PartChange]:
    """A run that recorded no time for these parts is left out. If that leaves a side empty, so is the table."""
    listed = ([list(parts_of(run)) for run in side] for side in sides)
    before, after = ([run for run in side if any(part.time_ns for part in run)] for side in listed)
    if not (before and after):
        return []
    latest = {part.key: part for run in before + after for part in run}
    old_times, new_times = (
        [_sums((each.key, each.time_ns) for each in run) for run in side] for side in (before, after)
    )
    old_calls, new_calls = ([_sums((each.key, each.calls) for each in run) for run in side] for side in (before, after))
    parts = contrast(old_times, new_times)
    means = zip(parts.before.mean(axis=0).tolist(), parts.after.mean(axis=0).tolist(), strict=True)
    rows: list[PartChange] = []
    for key, (old, new), excess, stands_out in zip(parts.keys, means, parts.excess, parts.stands_out, strict=True):
        if not old and not new:
            continue
        in_before, in_after = (any(key in run for run in side) for side in (old_times, new_times))
        has_calls = latest[key].calls is not None
        rows.append(
            {
                **latest[key].label,
                "before_ns": round(old),
                "after_ns": round(new),
                "change_ns": round(new) - round(old),
                "excess_ns": round(excess),
                # A part that stood still while the others moved explains nothing.
                "stands_out": bool(stands_out and (new - old) / excess > 0.25),
                "status": "both" if in_before and in_after else "new" if in_after else "gone",
                "before_calls": fmean(run.get(key, 0) for run in old_calls) if has_calls else None,
                "after_calls": fmean(run.get(key, 0) for run in new_calls) if has_calls else None,
            }
        )
    return sorted(rows, key=lambda row: (not row["stands_out"], -abs(row["change_ns"]), row["name"]))


def _sums(amounts: Iterable[tuple[Key, float | None]]) -> dict[Key, float]:
    sums: dict[Key, float] = defaultdict(float)
    for key, amount in amounts:
        sums[key] += amount or 0
    return sums


def _size_change(before: Sequence[float | None], after: Sequence[float | None]) -> SizeChange:
    known = ([size for size in side if size is not None] for side in (before, after))
    old, new = (round(fmean(sizes)) if sizes else None for sizes in known)
    return {"before_bytes": old, "after_bytes": new, "change_bytes": None if old is None or new is None else new - old}


def _owner_changes(sides: _Sides, name_of: Callable[[OwnerRow], str | None]) -> list[OwnerChange]:
    before, after = (
        [_sums((name_of(row), row["bytes"]) for row in run.owners) for run in side if run.owners is not None]
        for side in sides
    )
    rows: list[OwnerChange] = [
        {"name": name, **_size_change([run.get(name, 0) for run in before], [run.get(name, 0) for run in after])}
        for name in {name for run in before + after for name in run if name}
    ]
    rows.sort(key=lambda row: (-abs(row["change_bytes"] or 0), row["name"]))
    return [row for row in rows if row["change_bytes"]]
