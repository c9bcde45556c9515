"""Findings with their source, and links to the views that bear them out."""

import re
import tokenize
from collections.abc import Iterator
from pathlib import Path

from stepscope.analyses.table import Data
from stepscope.output.html.tables import place
from stepscope.store.database import Row

_SEEN_IN_STACKS = ("input_wait", "python", "io", "gc", "recompile", "debug", "straggler")
_SEEN_ACROSS_RANKS = ("straggler", "communication")
_SEEN_ACROSS_STEPS = ("input_wait", "io", "gc", "recompile", "threads")
_SEEN_ON_THE_ROOFLINE = ("dtype", "slow_op")


def finding_cards(source: Path, summary: Data, is_shared: bool, views: dict[str, Data]) -> list[Row]:
    same = ("kind", "title", "fix", "evidence", "function")
    amounts = ("saving_ns", "saving_low_ns", "saving_high_ns", "one_off_ns", "share")
    return [
        {key: finding[key] for key in (*same, *amounts)}
        | {
            "place": place(finding["file"], finding["line"]),
            "excerpt": None if is_shared else excerpt(source, summary, finding),
            "links": list(_links(finding, views)),
        }
        for finding in summary["findings"]
    ]


def _links(finding: Row, views: dict[str, Data]) -> Iterator[Row]:
    """Only to views that hold the line, so that none leads to an empty page."""
    at, kind = place(finding["file"], finding["line"]), finding["kind"]

    def link(text: str, view: str, **parameters: object) -> Row:
        return {"text": text, "view": view, "parameters": {key: str(value) for key, value in parameters.items()}}

    def holding(view: str, parts: str) -> int | None:
        found = (number for number, part in enumerate(views.get(view, {}).get(parts, ())) if at in part["places"])
        return next(found, None)

    if kind in _SEEN_ACROSS_RANKS and "ranks" in views:
        yield link("The ranks side by side", "ranks", by=int(kind == "communication"))
    if kind in _SEEN_IN_STACKS and (graph := holding("python", "graphs")) is not None:
        yield link("This line in the flame graph", "python", at=at, graph=graph)
    if kind not in _SEEN_IN_STACKS and (part := holding("operators", "tables")) is not None:
        yield link("The operators of this line", "operators", at=at, by=part)
    if (step := holding("timeline", "steps")) is not None:
        yield link("This line on the timeline", "timeline", at=at, step=step)
    elif "timeline" in views:
        yield link("A step on the timeline", "timeline")
    if kind in _SEEN_ACROSS_STEPS and "steps" in views:
        yield link("Every step's time", "steps")
    if (
        kind in _SEEN_ON_THE_ROOFLINE
        and at
        and any(dot["place"] == at for dot in views.get("roofline", {}).get("points", ()))
    ):
        yield link("This line on the roofline", "roofline", at=at)


# MERGED The source around a finding's line, where the file on disk is still the one that ran.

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
