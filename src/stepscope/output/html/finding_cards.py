"""Findings with their source, and links to the views that bear them out."""

import re
import tokenize
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stepscope.diagnose.findings import Finding
from stepscope.diagnose.rules import RULES
from stepscope.diagnose.summary import Summary
from stepscope.output.html.tables import place
from stepscope.output.text.diagnosis import change_sentence
from stepscope.store.database import Row

_LINES_BEFORE = 3
_LINES_AFTER = 2
_LEFT_OUT = ("file", "line", "lines", "lines_to_change")


def finding_cards(source: Path, summary: Summary, is_shared: bool, views: Mapping[str, Mapping[str, Any]]) -> list[Row]:
    return [
        {
            **{key: value for key, value in finding.items() if key not in _LEFT_OUT},
            "place": place(finding["file"], finding["line"]),
            "change": change_sentence(finding),
            "excerpt": None if is_shared else _excerpt(source, summary, finding),
            "links": list(_links(finding, views)),
        }
        for finding in summary["findings"]
    ]


def _links(finding: Finding, views: Mapping[str, Mapping[str, Any]]) -> Iterator[Row]:
    """Link to the views that the finding's rule names, but only where they hold its line and so are not empty."""
    at, rule = place(finding["file"], finding["line"]), RULES[finding["kind"]]

    def link(text: str, view: str, **parameters: object) -> Row:
        return {"text": text, "view": view, "parameters": {key: str(value) for key, value in parameters.items()}}

    def holding(view: str, parts: str) -> int | None:
        found = (number for number, part in enumerate(views.get(view, {}).get(parts, ())) if at in part["places"])
        return next(found, None)

    if rule.is_about_all_ranks and "ranks" in views:
        yield link("The ranks side by side", "ranks", by=1 if "collectives" in rule.seen_in else 0)
    if "compile" in rule.seen_in and "compile" in views:
        part = holding("compile", "tables")
        yield link("What torch.compile did", "compile", **({} if part is None else {"at": at, "by": part}))
    if "stacks" in rule.seen_in and (graph := holding("python", "graphs")) is not None:
        yield link("This line in the flame graph", "python", at=at, graph=graph)
    if "operators" in rule.seen_in and (part := holding("operators", "tables")) is not None:
        yield link("The operators of this line", "operators", at=at, by=part)
    if (step := holding("timeline", "steps")) is not None:
        yield link("This line on the timeline", "timeline", at=at, step=step)
    elif "timeline" in views:
        yield link("A step on the timeline", "timeline")
    if "steps" in rule.seen_in and "steps" in views:
        yield link("Every step's time", "steps")
    points = views.get("roofline", {}).get("points", ())
    if "roofline" in rule.seen_in and at and any(point["place"] == at for point in points):
        yield link("This line on the roofline", "roofline", at=at)


def _excerpt(source: Path, summary: Summary, finding: Finding) -> Row | None:
    """Quote the source around a finding's line, if the file on disk is still the one that ran."""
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
    first = max(line - _LINES_BEFORE, 1)
    lines = lines[first - 1 : line + _LINES_AFTER]
    margin = min((len(each) - len(each.lstrip()) for each in lines if each), default=0)
    return {"first": first, "line": line, "lines": [each[margin:] for each in lines]}
