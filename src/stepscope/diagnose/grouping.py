"""Gathers pieces into the places that one fix would touch."""

from collections import defaultdict
from collections.abc import Iterable

from stepscope.analyses.lines import Line
from stepscope.analyses.stacks import Frame
from stepscope.diagnose.pieces import Operation, Sampled
from stepscope.diagnose.suspect import Some

_NEIGHBOURING_LINES = 4
_MOSTLY = 0.8


def by_line(pieces: Iterable[Some]) -> dict[Line, list[Some]]:
    groups = defaultdict(list)
    for each in pieces:
        groups[each.place].append(each)
    return groups


def repeated_calls(operations: Iterable[Operation]) -> Iterable[list[Operation]]:
    """Those that should take equally long."""
    alike = defaultdict(list)
    for each in operations:
        alike[each.name, each.inputs, each.place, each.module, each.node].append(each)
    return alike.values()


def by_cause(pieces: list[Sampled], everything: Iterable[Sampled]) -> list[list[Sampled]]:
    """A loop spans neighbouring lines and the helpers that they call, up to a caller that does other work too."""
    ours: dict[Line, float] = defaultdict(float)
    whole: dict[Line, float] = defaultdict(float)
    for totals, summed in ((ours, pieces), (whole, everything)):
        for each in summed:
            for place in {frame.place for frame in each.frames if frame.is_users}:
                totals[place] += each.sampled_ns

    by_entry = defaultdict(list)
    for each in pieces:
        users = [frame for frame in each.frames if frame.is_users] or [Frame("", is_users=True)]
        entry = next((frame for frame in users if ours[frame.place] >= _MOSTLY * whole[frame.place]), users[-1])
        by_entry[(entry.file or "", entry.function.partition(".<locals>.<")[0]), entry.line or 0].append(each)
    groups: list[list[Sampled]] = []
    last_function, last_line = None, 0
    for function, line in sorted(by_entry):
        if function != last_function or line - last_line > _NEIGHBOURING_LINES:
            groups.append([])
        groups[-1] += by_entry[function, line]
        last_function, last_line = function, line
    return groups
