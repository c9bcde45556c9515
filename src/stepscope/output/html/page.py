"""Puts a report's content, script and style into one file."""

import base64
import hashlib
import shlex
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from html import escape
from importlib.resources import files

import msgspec

from stepscope.analyses.table import Data
from stepscope.contract.redaction import redact_text
from stepscope.contract.units import printable
from stepscope.output.exports.results import map_strings
from stepscope.output.html.palette import CATEGORY_COLOURS, PHASE_COLOURS
from stepscope.output.html.view import Absent, Budget, Subject
from stepscope.output.html.views import VIEWS
from stepscope.output.html.views.overview import overview
from stepscope.output.terminal import shortened
from stepscope.output.text.summary import setting
from stepscope.store.columns import as_utf8

MOST_BYTES = 7_500_000


def page(content_within: Callable[[Budget], Data], plain: str, scrub: Callable[[str], str], version: str) -> bytes:
    """`plain` is HTML for viewers that run no scripts."""
    budget = Budget()
    while True:  # only a capture with thousands of very long names needs a second round
        html = _html(map_strings(content_within(budget), partial(_fit, scrub, budget)), plain, version)
        if len(html) <= MOST_BYTES or budget == budget.halved():
            return html
        budget = budget.halved()


def _fit(scrub: Callable[[str], str], budget: Budget, text: str) -> str:
    # Quoted source has been through no table.
    return shortened(printable(as_utf8(scrub(redact_text(text)))), budget.characters)


def _html(content: Data, plain: str, version: str) -> bytes:
    assets = files("stepscope.output.html") / "assets"
    script, style = ((assets / name).read_text(encoding="utf-8") for name in ("report.js", "report.css"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    colours = {"phase": PHASE_COLOURS, "category": CATEGORY_COLOURS}
    variables = "".join(f"--{of}-{name}:{colour};" for of, each in colours.items() for name, colour in each.items())
    names = {"version": version, "phases": list(PHASE_COLOURS)}
    # Without a `<`, no text can end the element that holds it.
    data = msgspec.json.encode(content | names, enc_hook=lambda array: array.tolist()).decode().replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{escape(content["title"])} - stepscope</title>
<style>:root{{{variables}}}{style}</style></head>
<body><div id="page"><main class="plain"><h1>{escape(content["title"])}</h1>
<p>The charts need scripts, which have not run here. Save this file and open it in a browser.</p>{plain}</main></div>
<script type="application/json" id="content">{data}</script>
<script>{script}</script></body></html>
""".encode()


# MERGED All that the report of one source shows.


def report_content(subject: Subject, budget: Budget) -> Data:
    views, lacking = {}, defaultdict[str, list[str]](list)
    for name in ["memory"] if subject.process["tool"] == "allocator" else VIEWS:
        try:
            views[name] = VIEWS[name](subject, budget)
        except Absent as reason:
            lacking[str(reason)].append(name)
    absent = [{"views": names, "why": why} for why, names in lacking.items() if why]
    return {
        "title": subject.source.resolve().name,
        "setting": setting(subject.summary),
        "command": subject.process["command"],
        "source": "SOURCE" if subject.is_shared else shlex.quote(str(subject.source)),
        "is_shared": subject.is_shared,
        "views": {"overview": overview(subject, views, absent), **views},
    }
