"""Finds the line of the user's code that changes an attribute or a global, on which a guard has failed."""

import dis
import re

from stepscope.capture.process.user_functions import users_code
from stepscope.contract.compiled import Place

_GUARDED_NAME = re.compile(r"(?:[^=]*\.(?P<attribute>\w+)|G\['(?P<variable>\w+)'\])(?:\)\.item\(\))? (?:==|is) ")
_MOST_LINES = 3  # With more, none can be told for the right one.


def line_that_changes(guard: str | None) -> Place | None:
    if not (found := _GUARDED_NAME.match(guard or "")):
        return None
    if found["attribute"] == "training":
        return _last_line(("LOAD_METHOD", "LOAD_ATTR"), ("eval", "train"))
    stores = ("STORE_ATTR",) if found["attribute"] else ("STORE_GLOBAL", "STORE_NAME")
    return _last_line(stores, (found["attribute"] or found["variable"],))


def _last_line(instructions: tuple[str, ...], names: tuple[str, ...]) -> Place | None:
    """A constructor only gives the first value, and so does an earlier line of the same file as a rule."""
    lines = {
        (code.co_filename, each.positions.lineno): code.co_qualname
        for code in users_code()
        if code.co_name != "__init__" and any(name in code.co_names for name in names)
        for each in dis.get_instructions(code)
        if each.opname in instructions and each.argval in names and each.positions and each.positions.lineno
    }
    if not 0 < len(lines) <= _MOST_LINES or len({file for file, _ in lines}) > 1:
        return None
    # A function's line is more likely to run again than one at the top of a script.
    last = max(lines, key=lambda line: (lines[line] != "<module>", line))
    return *last, lines[last]
