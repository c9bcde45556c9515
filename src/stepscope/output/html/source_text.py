"""Quotes the program's source, where the file on disk is still the one that ran."""

import re
import tokenize
from pathlib import Path

from stepscope.contract.redaction import redact_source
from stepscope.contract.results import Located
from stepscope.diagnose.summary import Summary
from stepscope.store.database import Row


class SourceText:
    def __init__(self, source: Path, summary: Summary) -> None:
        self._folder = source.parent
        self._recorded_ns = min(process["start_ns"] for process in summary["processes"])
        self._files: dict[Path, list[str]] = {}

    def excerpt(self, at: Located, before: int = 0, after: int = 0) -> Row | None:
        """Return the lines around one, or why they are `missing`. This is `Excerpt` in web/src/parts/source.tsx."""
        file, line = at["file"], at["line"]
        # A trace can name any file, and the report may be passed on, so nothing but Python source is read.
        if not file or not line or not file.endswith(".py"):
            return None
        name = (at["function"] or "<").rpartition(".")[2]
        # torch writes paths from an entry of sys.path. Only a function's name can vouch for the working folder's file.
        places = [self._folder / file, *([] if name.startswith("<") else [Path(file)])]
        try:
            path = next(each for each in places if each.is_file()).resolve()
            if path.suffix != ".py":
                return None
            if path.stat().st_mtime_ns > self._recorded_ns:
                return {"missing": "The file is newer than the recording, so its lines may have moved."}
            lines = self._lines_of(path)
        except (StopIteration, OSError, SyntaxError, ValueError):
            return {"missing": "The source file could not be read where this report was made."}
        is_named = Path(file).is_absolute() or name[:1] == "<" or re.search(rf"\b{re.escape(name)}\b", " ".join(lines))
        if len(lines) < line or not is_named:
            return {"missing": "The file of this name is not the one that ran."}
        first = max(line - before, 1)
        lines = lines[first - 1 : line + after]
        margin = min((len(each) - len(each.lstrip()) for each in lines if each), default=0)
        return {"first": first, "line": line, "lines": [redact_source(each[margin:]) for each in lines]}

    def _lines_of(self, path: Path) -> list[str]:
        if path not in self._files:
            with tokenize.open(path) as text:
                self._files[path] = [each.rstrip().expandtabs() for each in text]
        return self._files[path]
