"""How the page names a source line."""

import re

from stepscope.contract.units import location

_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib/python[\d.]+)/")


def place(file: str | None, line: int | None) -> str | None:
    """The same in every view, because links find their evidence by it."""
    if not file:
        return None
    return _INSTALLED.sub("", location(file, line or 0, None)).removesuffix(":0")
