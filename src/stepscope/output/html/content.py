"""All that the report of one source shows."""

import shlex
from collections import defaultdict

from stepscope.analyses.table import Data
from stepscope.output.html.overview import overview
from stepscope.output.html.subject import Absent, Budget, Subject
from stepscope.output.html.views import VIEWS
from stepscope.output.text.summary import setting


def content(subject: Subject, budget: Budget) -> Data:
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
