"""Estimates what calling torch costs on the host that ran the job, from the capture itself.

Only the cost of calling the GPU's runtime is measured outright, from launches. An operator that only makes a view has
a self time of one dispatch and the profiler's cost for one event, and the profiler's share of that is assumed. The
other costs are the usual ones, scaled by the time of `as_strided`, which depends least on the program.
"""

import numpy as np

from stepscope.diagnose import assumptions
from stepscope.diagnose.assumptions import HostCosts
from stepscope.store.arrays import Array
from stepscope.store.database import Database

_VIEWS = tuple(
    f"aten::{name}"
    for name in ("view", "t", "transpose", "permute", "select", "slice", "expand", "squeeze", "unsqueeze")
)
_FEWEST_CALLS = 20


def measure_host_costs(database: Database, within: str) -> HostCosts:
    """Measure in the events that the SQL condition `within` selects. A cost that they cannot tell is the usual one."""
    times = database.arrays(
        f"""
        SELECT self_ns, name IN {_VIEWS} AS is_view, name = 'aten::as_strided' AS is_as_strided,
               kind = 'runtime' AND name LIKE '%LaunchKernel%' AS is_launch
        FROM events WHERE {within} AND NOT replayed AND (is_view OR is_as_strided OR is_launch)
        """
    )
    view_ns, as_strided_ns, launch_ns = (
        _undisturbed_ns(times["self_ns"][times[which]]) for which in ("is_view", "is_as_strided", "is_launch")
    )
    usual, most = assumptions.USUAL_HOST, assumptions.MOST_HOST_DIFFERENCE
    slowness = min(max(as_strided_ns / assumptions.USUAL_AS_STRIDED_NS, 1 / most), most) if as_strided_ns else 1
    # Views of sparse tensors and of subclasses do real work, so a high cost needs `as_strided` to be slow as well.
    most_event_ns = max(assumptions.MOST_PROFILER_EVENT_NS, as_strided_ns)
    return HostCosts(
        call_ns=slowness * usual.call_ns,
        dispatch_ns=slowness * usual.dispatch_ns,
        small_operator_ns=slowness * usual.small_operator_ns,
        autograd_node_ns=slowness * usual.autograd_node_ns,
        runtime_call_ns=launch_ns if 0 < launch_ns <= assumptions.SLOWEST_RUNTIME_CALL_NS else usual.runtime_call_ns,
        profiler_event_ns=min(assumptions.PROFILER_SHARE_OF_A_VIEW * view_ns, most_event_ns) or usual.profiler_event_ns,
    )


def _undisturbed_ns(lengths: Array) -> float:
    """Average the quicker half, or return 0 if there are too few to tell.

    Interruptions only lengthen calls, and a mean is finer than a quantile where times are whole microseconds.
    """
    return float(np.sort(lengths)[: len(lengths) // 2].mean()) if len(lengths) >= _FEWEST_CALLS else 0
