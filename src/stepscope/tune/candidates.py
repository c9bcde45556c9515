"""A change on its way through the search, and a patch that combines several."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import libcst as cst

from stepscope.tune.editing.edits import applied
from stepscope.tune.measuring.entry import Entry
from stepscope.tune.measuring.process import Version
from stepscope.tune.remedies.catalogue import REMEDIES
from stepscope.tune.remedies.change import Change, Program, Way


@dataclass(eq=False)
class Contender:
    """A change, with the entry of the way in which it is being tried."""

    remedy: str
    change: Change
    ways: list[Way]  # The first is the one being tried.
    on_top_of: list["Contender"] = field(default_factory=list)
    entry: Entry = field(init=False)

    def __post_init__(self) -> None:
        self.enter()

    @property
    def way(self) -> Way:
        return self.ways[0]

    def enter(self) -> None:
        """Start afresh with the first way."""
        self.entry = entry_of(self.change.label, [*self.on_top_of, self])


@dataclass(eq=False)
class Patch:
    contenders: list[Contender]
    entry: Entry


def contenders_for(program: Program, remedies: Sequence[str]) -> list[Contender]:
    """Return the changes that apply, with the likeliest gains first. Those that compile take longest, and go last."""
    contenders = []
    program.sources.files(program.survey.loop)  # These define the flags that edits must respect.
    for name in remedies:
        for change in REMEDIES[name].changes(program):
            ways = [way for way in change.ways if way and _is_usable(way)]
            if ways:
                contenders.append(Contender(name, change, ways))
    slow_to_start = {each for each in contenders if each.change.compiles and not program.survey.compiles}
    return sorted(contenders, key=lambda each: (each in slow_to_start, -each.change.promise))


def _is_usable(way: Way) -> bool:
    """Edits must change something, and leave valid Python."""
    try:
        contents = applied(way.edits)
        for path, content in contents.items():
            ast.parse(content, path)
    except (SyntaxError, ValueError, cst.ParserSyntaxError):
        return False
    return bool(contents or not way.edits)


def entry_of(label: str, contenders: Sequence[Contender], may_end_early: bool = True) -> Entry:
    ways = [each.way for each in contenders]
    files: dict[Path, bytes | None] = {**applied(edit for way in ways for edit in way.edits)}
    overrides = [override for way in ways for override in way.overrides]
    environment = {name: value for way in ways for name, value in way.environment.items()}
    may_compile = any(each.change.compiles for each in contenders)
    reshapings = [each.change.reshaping for each in contenders if each.change.reshaping]
    return Entry(label, Version(files, overrides, environment), may_compile, may_end_early, reshapings)
