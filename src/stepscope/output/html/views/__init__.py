"""One view of the report in each file. A view returns what the page draws, or raises `Absent`.

`kernels.py` is the simplest. `VIEWS` lists them in the order of the page's tabs, after the overview, which is made last
because it links to the others.
"""

from collections.abc import Callable

from stepscope.output.html.view import Budget, Subject, View
from stepscope.output.html.views import (
    compile,
    hang,
    kernels,
    memory,
    modules,
    operators,
    python,
    ranks,
    roofline,
    steps,
    timeline,
    trials,
)

VIEWS: dict[str, Callable[[Subject, Budget], View]] = {
    "hang": hang.view,
    "trials": trials.view,
    "steps": steps.view,
    "ranks": ranks.view,
    "timeline": timeline.view,
    "modules": modules.view,
    "operators": operators.view,
    "kernels": kernels.view,
    "compile": compile.view,
    "python": python.view,
    "roofline": roofline.view,
    "memory": memory.view,
}
