"""Turns docstrings into the text of a page."""

import ast
import inspect
import re
from importlib.util import find_spec
from pathlib import Path


def whole(owner):
    assert owner.__doc__, f"{owner.__name__} has no docstring"
    return _unwrapped(inspect.cleandoc(owner.__doc__))


def after_summary(owner):
    """A docstring without its first paragraph, which is for those who read the code.

    A module may be given by its name, and is then not imported.
    """
    if isinstance(owner, str):
        text = _unwrapped(ast.get_docstring(ast.parse(Path(find_spec(owner).origin).read_text())))
    else:
        text = whole(owner)
    _, rest = text.split("\n\n", 1)
    return rest


def _unwrapped(text):
    return re.sub(r"(?<!\n)\n(?!\n|- ) *", " ", text)
