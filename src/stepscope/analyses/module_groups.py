"""Which classes of module take the time, and in which of their roles?

A role is the attribute that holds a module in its parent's class, such as `Qwen2MLP.down_proj`. So it is one definition
in the model's source, however many layers and stages repeat it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Annotated, NamedTuple, TypedDict, TypeVar

from stepscope.analyses.modules import (
    MeasuredModules,
    ModuleAmounts,
    ModuleKey,
    ModulesResult,
    ModuleTimes,
    ModuleWork,
    enclosing_paths,
    measure_modules,
    module_work,
    total_time,
)
from stepscope.contract.results import select_keys, table_of
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database

_CONTAINERS = ("Sequential", "ModuleList", "ModuleDict")
_Key = TypeVar("_Key", bound=Hashable)


class _GroupName(TypedDict):
    type: Annotated[str | None, "Their class"]
    parent: Annotated[str | None, "The class that holds them, past torch's containers, if they all have the same"]
    attribute: Annotated[str | None, "Their name in that class with `*` for an index, if it is known and the same"]
    instances: Annotated[int, "How many such modules ran"]


class GroupTimes(_GroupName, ModuleAmounts):
    """The calls of several modules of one class, and their time. One inside another of them counts once."""


class ModuleGroupRow(GroupTimes, ModuleWork):
    """The time and work of a class or a role, with `--by`. A module inside another of its row counts once."""


class Role(NamedTuple):
    type: str | None
    parent: str | None
    attribute: str | None


class Group(NamedTuple):
    times: GroupTimes
    outermost: list[ModuleKey]  # These are the members that lie inside no other.


def module_groups(database: Database, peaks: Peaks, by_role: bool) -> ModulesResult[ModuleGroupRow]:
    return group_table(measure_modules(database, peaks), by_role)


def group_table(measured: MeasuredModules, by_role: bool) -> ModulesResult[ModuleGroupRow]:
    rows: list[ModuleGroupRow] = []
    for group in ModuleRoles(measured.times).groups(lambda role: role if by_role else role.type):
        sums: Counter[str] = Counter()
        for module in group.outermost:
            sums.update(measured.work[module])
        rows.append({**group.times, **module_work(sums)})
    return {**table_of(ModuleGroupRow, rows, measured.warnings), **measured.totals}


class ModuleRoles:
    """The modules that ran, each with its role. A container that is never called, such as a ModuleList, has none."""

    def __init__(self, modules: Sequence[ModuleTimes]) -> None:
        types = {(row["model"], row["path"]): row["type"] for row in modules}
        self._rows = {(row["model"], row["path"]): row for row in modules if row["calls"] or row["self_ns"]}
        self._roles = {module: _role(module, types) for module in self._rows}

    def groups(self, key: Callable[[Role], _Key]) -> list[Group]:
        """Add up the modules whose roles have the same key. The longest group comes first."""
        members: dict[_Key, list[ModuleKey]] = defaultdict(list)
        for module, role in self._roles.items():
            members[key(role)].append(module)
        return sorted(map(self._group, members.values()), key=lambda group: -total_time(group.times))

    def repeated(self) -> list[ModuleTimes]:
        """The modules that share their role with another."""
        copies = Counter(self._roles.values())
        return [self._rows[module] for module, role in self._roles.items() if copies[role] > 1]

    def _group(self, members: list[ModuleKey]) -> Group:
        known = set(members)
        outermost = [
            (model, path)
            for model, path in members
            if not any((model, outer) in known for outer in enclosing_paths(path)[:-1])
        ]
        amounts: dict[str, int | None] = {}
        for name in ModuleAmounts.__annotations__:
            holds_children = name.startswith(("forward", "backward"))
            values = [self._rows[module].get(name) for module in (outermost if holds_children else members)]
            amounts[name] = None if None in values else sum(value for value in values if isinstance(value, int))
        roles = {self._roles[module] for module in members}
        first = self._roles[members[0]]
        name_of_all = _GroupName(
            type=first.type,
            parent=first.parent if all(role.parent == first.parent for role in roles) else None,
            attribute=first.attribute if len(roles) == 1 else None,
            instances=len(members),
        )
        return Group({**name_of_all, **select_keys(ModuleAmounts, amounts)}, outermost)


def _role(module: ModuleKey, types: dict[ModuleKey, str | None]) -> Role:
    (model, path), kind = module, types[module]
    if not path:
        return Role(kind, None, None)
    outer = enclosing_paths(path)[:-1]
    holder = next((each for each in reversed(outer) if types.get((model, each)) not in (*_CONTAINERS, None)), "")
    names = path.removeprefix(holder).lstrip(".").split(".")
    # A trace has no attribute names, and calls each module by its class and a counter.
    is_counter = re.fullmatch(rf"{re.escape(kind or '')}_\d+", names[-1])
    attribute = None if is_counter else ".".join("*" if name.isdigit() else name for name in names)
    return Role(kind, types.get((model, holder)), attribute)
