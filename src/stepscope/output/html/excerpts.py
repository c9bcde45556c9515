"""The source around a finding's line, where the file on disk is still the one that ran."""

import re
import tokenize
from pathlib import Path

from stepscope.store.database import Row

_BEFORE, _AFTER = 3, 2


def excerpt(source: Path, summary: Row, finding: Row) -> Row | None:
    file, line = finding["file"], finding["line"]
    # A trace can name any file, and the report may be passed on, so nothing but Python source is read.
    if not file or not line or not file.endswith(".py"):
        return None
    name = (finding["function"] or "<").rpartition(".")[2]
    # torch writes paths from an entry of sys.path. Only a function's name can vouch for a file in the working folder.
    places = [source.parent / file, *([] if name.startswith("<") else [Path(file)])]
    try:
        path = next(each for each in places if each.is_file()).resolve()
        if path.suffix != ".py":
            return None
        if path.stat().st_mtime_ns > min(process["start_ns"] for process in summary["processes"]):
            return {"missing": "The file is newer than the recording, so its lines may have moved."}
        with tokenize.open(path) as text:
            lines = [each.rstrip().expandtabs() for each in text]
    except (StopIteration, OSError, SyntaxError, ValueError):
        return {"missing": "The source file could not be read where this report was made."}
    is_named = Path(file).is_absolute() or name.startswith("<") or re.search(rf"\b{re.escape(name)}\b", " ".join(lines))
    if len(lines) < line or not is_named:
        return {"missing": "The file of this name is not the one that ran."}
    first = max(line - _BEFORE, 1)
    lines = lines[first - 1 : line + _AFTER]
    margin = min((len(each) - len(each.lstrip()) for each in lines if each), default=0)
    return {"first": first, "line": line, "lines": [each[margin:] for each in lines]}
