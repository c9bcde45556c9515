"""Puts a report's content, script and style into one file."""

import base64
import hashlib
import shlex
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from html import escape
from importlib.resources import files
from typing import NamedTuple

import msgspec

from stepscope.contract import __version__
from stepscope.contract.redaction import redact_text
from stepscope.contract.units import as_utf8, printable
from stepscope.diagnose.summary import Summary
from stepscope.output.document import with_warnings
from stepscope.output.exports.results import map_strings
from stepscope.output.html.connections import connections
from stepscope.output.html.palette import CATEGORY_COLOURS, PHASE_COLOURS
from stepscope.output.html.privacy import without_folders, without_source
from stepscope.output.html.static import static_html
from stepscope.output.html.view import Absent, Budget, Subject, View
from stepscope.output.html.views import VIEWS
from stepscope.output.html.views.overview import overview
from stepscope.output.terminal import shortened
from stepscope.output.text.summary import setting_line, summary_text
from stepscope.store.database import Row

MOST_BYTES = 7_500_000


class PageContent(NamedTuple):
    """All that a page shows. This is `Content` in web/src/content.ts."""

    title: str
    views: dict[str, View]
    setting: str = ""
    command: str | None = None
    source: str | None = None  # as a shell takes it
    is_shared: bool = False
    connections: View | None = None


def report_page(subject: Subject) -> bytes:
    """Make the report of one capture."""
    scrub: Callable[[str], str] = str
    if subject.is_shared:
        scrub = without_folders([(subject.source, subject.database)])
        subject = replace(subject, summary=without_source(subject.summary))
    summary: Summary = map_strings(subject.summary, scrub)
    plain = static_html(with_warnings(summary_text(summary), summary["warnings"]))
    return page(partial(_report_content, subject), plain, scrub)


def _report_content(subject: Subject, budget: Budget) -> PageContent:
    """Gather every view of one capture that has data. The overview says how to record the others."""
    views: dict[str, View] = {}
    absent: dict[str, list[str]] = defaultdict(list)
    for name in ["memory"] if subject.process["tool"] == "allocator" else VIEWS:
        try:
            views[name] = VIEWS[name](subject, budget)
        except Absent as reason:
            if str(reason):
                absent[str(reason)].append(name)
    return PageContent(
        title=subject.source.resolve().name,
        views={"overview": overview(subject, views, absent), **views},
        setting=setting_line(subject.summary),
        command=subject.process["command"],
        source="SOURCE" if subject.is_shared else shlex.quote(str(subject.source)),
        is_shared=subject.is_shared,
        connections=connections(subject, budget),
    )


def page(content_within: Callable[[Budget], PageContent], plain: str, scrub: Callable[[str], str]) -> bytes:
    """Write the page, halving its budget until it fits. `plain` is HTML for viewers that run no scripts."""
    budget = Budget()
    while True:  # Only a capture with thousands of very long names needs a second round.
        html = _html(map_strings(content_within(budget)._asdict(), partial(_fit, scrub, budget)), plain)
        if len(html) <= MOST_BYTES or budget == budget.halved():
            return html
        budget = budget.halved()


def _fit(scrub: Callable[[str], str], budget: Budget, text: str) -> str:
    # The tables are already redacted, but the evidence of a hang and the results of trials may not be.
    return shortened(printable(as_utf8(scrub(redact_text(text)))), budget.characters)


def _html(content: Row, plain: str) -> bytes:
    assets = files("stepscope.output.html") / "assets"
    script, style = ((assets / name).read_text(encoding="utf-8") for name in ("report.js", "report.css"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    colours = {"phase": PHASE_COLOURS, "category": CATEGORY_COLOURS}
    variables = "".join(f"--{of}-{name}:{colour};" for of, each in colours.items() for name, colour in each.items())
    whole = {**content, "version": __version__, "phases": list(PHASE_COLOURS)}
    # Without a `<`, no text can end the element that holds it.
    data = msgspec.json.encode(whole, enc_hook=lambda array: array.tolist()).decode().replace("<", "\\u003c")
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
