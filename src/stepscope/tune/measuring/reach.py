"""Finds the lines of a patch that a trial never reaches, and so cannot check."""

import contextlib
import difflib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import CodeType

from stepscope.contract.trials import REACHED, Override
from stepscope.tune.measuring.process import Launcher, TimedRun, TrialFailure, Version
from stepscope.tune.measuring.schedule import Schedule

# These change no result, and often stand in a branch that is never taken.
_INERT = re.compile(rb"\s*(raise|except|assert|pass|print\(|log\w*\.|warnings\.|#|[)\]}]+\s*$)")
_EAGER = Override("call", "torch.compiler.set_stance", ("force_eager",))  # Compiled code runs no lines.
_ENDLESS = 1 << 60


def unchecked_lines(launcher: Launcher, schedule: Schedule, patched: Version, ends: bool, deadline: float) -> list[str]:
    """Return them as `name:line`. `ends` says that the program has no more steps than a trial."""
    added: dict[str, list[int]] = {}
    removed: dict[str, list[int]] = {}
    for path, content in patched.files.items():
        if path.suffix == ".py" and path.is_file() and content is not None:
            removed[path.name], added[path.name] = _changed_lines(path, content)
    unchecked = []
    for version, wanted in ((patched, added), (Version(), removed)):
        if any(wanted.values()):
            overrides = [_EAGER] if any(b"compile" in each for each in _contents(patched)) else []
            unchecked += _not_reached(launcher, schedule, replace(version, overrides=overrides), wanted, ends, deadline)
    return unchecked


def _contents(version: Version) -> Iterator[bytes]:
    for path, content in version.files.items():
        yield (content or b"") + (path.read_bytes() if path.is_file() else b"")


def _not_reached(
    launcher: Launcher, schedule: Schedule, version: Version, wanted: dict[str, list[int]], ends: bool, deadline: float
) -> list[str]:
    plan = replace(schedule.plan, wanted_lines=wanted)
    with contextlib.closing(TimedRun(launcher, version, plan, is_alone=True)) as run:

        def reached() -> set[str]:
            return set(file.read_text().splitlines()) if (file := run.folder / REACHED).exists() else set()

        run.warm_up(deadline)
        run.advance(sum(schedule.laps), deadline)
        in_the_steps = reached()
        places = (f"{name}:{line}" for name, lines in wanted.items() for line in lines)
        missed = [place for place in places if place not in in_the_steps]
        if missed and ends:  # A line that this command never runs at all can do no harm.
            try:
                run.advance(_ENDLESS, deadline)
            except TrialFailure as failure:
                ever = reached()
                return [place for place in missed if place in ever or failure.status != "failed"]
        return missed


def _changed_lines(path: Path, content: bytes) -> tuple[list[int], list[int]]:
    """Return the lines that are only removed, and those that are new. A line that is only indented is neither."""
    sides = path.read_bytes(), content
    old, new = ([line.strip() for line in each.splitlines()] for each in sides)
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    removed = [line for kind, start, end, _, _ in blocks if kind == "delete" for line in range(start, end)]
    added = [line for kind, _, _, start, end in blocks if kind in ("insert", "replace") for line in range(start, end)]

    def that_act(indices: list[int], lines: list[bytes], source: bytes) -> list[int]:
        try:
            executable = set(_lines_of(compile(source, path, "exec", dont_inherit=True)))
        except (SyntaxError, ValueError):  # The job's Python may be newer than ours.
            return []
        return [index + 1 for index in indices if index + 1 in executable and not _INERT.match(lines[index])]

    return that_act(removed, old, sides[0]), that_act(added, new, sides[1])


def _lines_of(code: CodeType) -> Iterator[int | None]:
    yield from (line for _, _, line in code.co_lines())
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _lines_of(inner)
