"""Names the tensors that global variables of the user's code hold. Reading a function's locals would pin them."""

import dis
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from stepscope.capture.reaching import tensors_in
from stepscope.capture.user_code import Site, is_users, site_of


def held_by_globals(ended: Iterable[FrameType]) -> Iterator[tuple[Any, str, Site | None]]:
    """Each tensor with the variable's name and, in the script itself, the line that sets it.

    `ended` are the frames of a traceback, which count like the running ones.
    """
    frames = [*reversed(list(ended)), *(frame for frame, _ in traceback.walk_stack(sys._getframe()))]
    # Of the frames that share their globals, the outermost is the script's own.
    scopes = {id(frame.f_globals): frame for frame in frames if is_users(frame.f_code.co_filename)}
    frames.clear()  # it holds this frame, and that cycle would keep all the callers' locals
    seen: set[int] = set()
    for frame in scopes.values():
        sites = _assignments(frame) if frame.f_code.co_name == "<module>" else {}
        for name, value in list(frame.f_globals.items()):
            if not name.startswith("__"):
                yield from ((tensor, name, sites.get(name)) for tensor in tensors_in(value, seen=seen))


def _assignments(frame: FrameType) -> dict[str, Site]:
    """Of several lines that set a name, nothing tells which ran last."""
    code = frame.f_code
    lines: dict[str, set[int]] = {}
    for each in dis.get_instructions(code):
        if each.opname in ("STORE_NAME", "STORE_GLOBAL") and each.positions and each.positions.lineno:
            lines.setdefault(each.argval, set()).add(each.positions.lineno)
    return {name: site_of(code, min(found)) for name, found in lines.items() if len(found) == 1}
