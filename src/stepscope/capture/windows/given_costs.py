"""Stores what the program's own formulas give for a window's calls, so that reading the run needs none of its code."""

import json
import mmap
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

_INPUT_KEYS = ("Input Dims", "Input type", "Input Strides", "Concrete Inputs")
_LEAD = 40  # bytes before an event's name, which hold its category


def has_formula(name: str) -> bool:
    return name in _registered()


def _registered() -> Collection[str]:
    """Return the names that have a formula. A program that has not imported their module has registered none."""
    return getattr(sys.modules.get("stepscope.costs.user"), "REGISTERED", ())


def save_given_costs(trace: Path, target: Path) -> set[str]:
    """Save what the program's formulas give for a trace, and return a message for each way in which one failed."""
    if not _registered():
        return set()
    from stepscope.costs import user
    from stepscope.costs.arguments import decode
    from stepscope.costs.model import OpCost

    rows, failures = [], set()
    for name, *inputs in set(_calls(trace, user.REGISTERED)):
        own, recorded = user.REGISTERED[name], decode(*inputs)
        cost = user.apply(own, recorded)
        if isinstance(cost, str):
            failures.add(f"The formula for {name} failed: {cost}")
        amounts = cost[:3] if isinstance(cost, OpCost) else (None, None, None)
        rows.append([name, recorded, *amounts, own.family.is_matrix_work])
    target.write_text(json.dumps(rows))
    return failures


def _calls(trace: Path, names: Iterable[str]) -> Iterator[tuple[Any, ...]]:
    """Yield the name and the inputs of each event with one of these names, without decoding the other events."""
    spellings = {json.dumps(name, ensure_ascii=escaped).encode(): name for name in names for escaped in (True, False)}
    event = rb'"name": ?(%b),[^{}]*"args": ?(\{[^{}]*\})' % b"|".join(map(re.escape, spellings))
    with trace.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        found = [(*at.groups(), text[max(at.start() - _LEAD, 0) : at.start()]) for at in re.finditer(event, text)]
    for spelling, written, lead in found:
        arguments = json.loads(written)
        if _INPUT_KEYS[0] in arguments or b'"user_annotation"' in lead:  # an annotation need not have arguments
            yield spellings[spelling], *(json.dumps(arguments.get(key, [])) for key in _INPUT_KEYS)
