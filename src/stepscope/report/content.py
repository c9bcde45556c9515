"""All that the report of one source shows."""

import shlex
from collections import defaultdict
from collections.abc import Callable

from stepscope.analyses.table import Data
from stepscope.render.summary import setting
from stepscope.report.subject import Absent, Budget, Subject
from stepscope.report.views import memory, modules, operators, python, ranks, roofline, steps, timeline
from stepscope.report.views.overview import overview

_VIEWS: dict[str, Callable[[Subject, Budget], Data]] = {
    "steps": steps.view,
    "ranks": ranks.view,
    "timeline": timeline.view,
    "modules": modules.view,
    "operators": operators.view,
    "kernels": operators.kernels_view,
    "python": python.view,
    "roofline": roofline.view,
    "memory": memory.view,
}


def content(subject: Subject, budget: Budget) -> Data:
    views, lacking = {}, defaultdict[str, list[str]](list)
    for name in ["memory"] if subject.process["tool"] == "allocator" else _VIEWS:
        try:
            views[name] = _VIEWS[name](subject, budget)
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
