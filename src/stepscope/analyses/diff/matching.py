"""Gives the files and models of the runs before the names that they have after."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import PurePath

from stepscope.analyses.diff.runs import Run
from stepscope.store.database import Row

_CELL = re.compile(r"In\[\d+\]")


def renamed(before: list[Run], after: list[Run]) -> list[Run]:
    """Two versions often lie in different checkouts, or are two scripts with a class each."""
    before = _in_later_cells(before, after)
    files = paired_names(*({row["file"] for run in side for row in run.lines} for side in (before, after)))
    models = paired_names(*({row["model"] for run in side for row in run.modules} for side in (before, after)))
    return [_with_names(run, files, models) for run in before]


def _in_later_cells(before: list[Run], after: list[Run]) -> list[Run]:
    """A notebook's cell gets a new number each time that it runs, so there a function is known by its name alone."""
    old, new = (
        {(row["function"], row["file"]) for run in side for row in run.lines if _CELL.fullmatch(row["file"] or "")}
        for side in (before, after)
    )
    gone, come = (Counter(function for function, _ in each) for each in (old - new, new - old))
    cells = {function: cell for function, cell in new - old if gone[function] == come[function] == 1}
    moved = {(function, cell): cells[function] for function, cell in old - new if function in cells}

    def in_its_cell(row: Row) -> Row:
        return row | {"file": moved.get((row["function"], row["file"]), row["file"])}

    return [replace(run, lines=list(map(in_its_cell, run.lines))) for run in before]


def paired_names(before: set[str], after: set[str]) -> dict[str, str]:
    """By the shortest ending of a path that is unique on both sides. Then, if one name is left on each, those."""
    gone, new = before - after, after - before
    pairs: dict[str, str] = {}
    for depth in range(1, max((len(PurePath(name).parts) for name in gone), default=0) + 1):
        old_by_ending, new_by_ending = _by_unique_ending(gone, depth), _by_unique_ending(new, depth)
        pairs |= {name: new_by_ending[ending] for ending, name in old_by_ending.items() if ending in new_by_ending}
        gone, new = gone - pairs.keys(), new - set(pairs.values())
    return pairs | ({gone.pop(): new.pop()} if len(gone) == len(new) == 1 else {})


def _by_unique_ending(names: set[str], depth: int) -> dict[tuple[str, ...], str]:
    endings = {name: PurePath(name).parts[-depth:] for name in names}
    counts = Counter(endings.values())
    return {ending: name for name, ending in endings.items() if counts[ending] == 1}


def _with_names(run: Run, files: dict[str, str], models: dict[str, str]) -> Run:
    def swapped(rows: list[Row], key: str, names: dict[str, str]) -> list[Row]:
        return [row | {key: names.get(row[key], row[key])} for row in rows]

    timing = run.timing
    if timing:
        parts = {
            (phase, module and (models.get(module[0], module[0]), module[1])): time
            for (phase, module), time in timing.parts.items()
        }
        timing = timing._replace(parts=parts)
    owners = run.memory["owners"]
    return replace(
        run,
        timing=timing,
        lines=swapped(run.lines, "file", files),
        modules=swapped(run.modules, "model", models),
        memory=run.memory | {"owners": owners and swapped(owners, "model", models)},
    )
