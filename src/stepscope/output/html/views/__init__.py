"""One view a file, in the order of the page's tabs. Each returns what the page draws, or raises `Absent`."""

from collections.abc import Callable

from stepscope.analyses.table import Data
from stepscope.output.html.view import Budget, Subject
from stepscope.output.html.views import kernels, memory, modules, operators, python, ranks, roofline, steps, timeline

VIEWS: dict[str, Callable[[Subject, Budget], Data]] = {
    "steps": steps.view,
    "ranks": ranks.view,
    "timeline": timeline.view,
    "modules": modules.view,
    "operators": operators.view,
    "kernels": kernels.view,
    "python": python.view,
    "roofline": roofline.view,
    "memory": memory.view,
}
