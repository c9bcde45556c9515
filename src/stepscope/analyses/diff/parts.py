"""The phases, modules, operators and lines of both sides, with those that explain most first."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from stepscope.analyses.diff.runs import RunFigures
from stepscope.analyses.diff.step_change import contrast
from stepscope.store.database import Row

Side = list[list[Row]]  # the rows of each run


def part_tables(before: list[RunFigures], after: list[RunFigures]) -> dict[str, list[Row]]:
    sides = (before, after)
    phases = [[[{"name": name, "ns": ns} for name, ns in run.phases.items()] for run in side] for side in sides]
    modules = [[[_named_module(row) for row in run.modules] for run in side] for side in sides]
    ops = [[run.ops for run in side] for side in sides]
    return {
        "phases": _table(phases, "ns", ("name",)),
        "modules": _table(modules, "self_ns", ("name", "model", "path"), ("type",)),
        "device_modules": _table(modules, "self_device_ns", ("name", "model", "path"), ("type",)),
        "ops": _table(ops, "self_cpu_ns", ("name",)),
        "device_ops": _table(ops, "self_device_ns", ("name",)),
        "lines": _lines([[run.lines for run in side] for side in sides]),
    }


def module_label(model: str, path: str) -> str:
    return f"{model}.{path}" if path else model


def _named_module(row: Row) -> Row:
    return row | {"name": module_label(row["model"], row["path"])}


def _table(sides: list[Side], measure: str, identity: tuple[str, ...], shown: tuple[str, ...] = ()) -> list[Row]:
    """A run that did not record this measure is left out, and without it on both sides there is no table."""
    sides = [[run for run in side if any(row[measure] for row in run)] for side in sides]
    if not all(sides):
        return []
    latest = {_key(row, identity): row for side in sides for run in side for row in run}
    before, after = ([_sums(run, identity, measure) for run in side] for side in sides)
    old_calls, new_calls = ([_sums(run, identity, "calls") for run in side] for side in sides)
    parts, rows = contrast(before, after), []
    means = zip(parts.before.mean(axis=0).tolist(), parts.after.mean(axis=0).tolist(), strict=True)
    for key, (old, new), excess, stands_out in zip(parts.keys, means, parts.excess, parts.stands_out, strict=True):
        if not old and not new:
            continue
        in_before, in_after = (any(key in run for run in side) for side in (before, after))
        has_calls = "calls" in latest[key]
        rows.append(
            {name: latest[key][name] for name in (*identity, *shown)}
            | {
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


def _key(row: Row, identity: tuple[str, ...]) -> tuple[Any, ...]:
    return tuple(row[name] for name in identity)


def _sums(rows: list[Row], identity: tuple[str, ...], measure: str) -> dict[tuple[Any, ...], float]:
    sums: dict[tuple[Any, ...], float] = defaultdict(float)
    for row in rows:
        sums[_key(row, identity)] += row.get(measure) or 0
    return sums


def _lines(sides: list[Side]) -> list[Row]:
    """An edit renumbers lines, so functions are compared, and each points at its line that changed most."""
    growth: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for sign, side in zip((-1, 1), sides, strict=True):
        for row in (row for run in side for row in run):
            growth[row["file"], row["function"]][row["line"]] += sign * row["time_ns"] / len(side)
    named = [[[row | {"name": f"{row['file']}:{row['function']}"} for row in run] for run in side] for side in sides]
    rows = _table(named, "time_ns", ("name", "file", "function"))
    for row in rows:
        by_line = growth[row["file"], row["function"]]
        row["line"] = (max if row["change_ns"] >= 0 else min)(by_line, key=by_line.__getitem__)
    return rows


# MERGED Did the peak of memory change, and whose part of it?


def memory_change(before: list[RunFigures], after: list[RunFigures]) -> Row:
    sides = (before, after)
    return {
        "peak": _change(*([run.memory["peak_bytes"] for run in side] for side in sides)),
        "resident": _change(*([run.memory["resident_bytes"] for run in side] for side in sides)),
        "categories": _owners(sides, lambda row: row["category"]),
        "modules": _owners(sides, lambda row: row["model"] and module_label(row["model"], row["module"])),
    }


def _change(before: Sequence[int | None], after: Sequence[int | None]) -> Row:
    known = ([size for size in side if size is not None] for side in (before, after))
    old, new = (round(fmean(sizes)) if sizes else None for sizes in known)
    return {"before_bytes": old, "after_bytes": new, "change_bytes": None if old is None or new is None else new - old}


def _owners(sides: Sequence[list[RunFigures]], name_of: Callable[[Row], str | None]) -> list[Row]:
    """Those whose part of the peak changed, the largest change first."""
    before, after = (
        [_held(run.memory["owners"], name_of) for run in side if run.memory["owners"] is not None] for side in sides
    )
    names = {name for run in (*before, *after) for name in run}
    rows = [{"name": name} | _change([run[name] for run in before], [run[name] for run in after]) for name in names]
    return sorted(
        (row for row in rows if row["change_bytes"]), key=lambda row: (-abs(row["change_bytes"]), row["name"])
    )


def _held(owners: list[Row], name_of: Callable[[Row], str | None]) -> Counter[str]:
    held: Counter[str] = Counter()
    for row in owners:
        if name := name_of(row):
            held[name] += row["bytes"]
    return held
