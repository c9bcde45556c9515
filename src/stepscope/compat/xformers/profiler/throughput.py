"""The entries that say how much a window's steps computed, and what share of the peak that was."""

import math

from stepscope.analyses.common.scope import Scope
from stepscope.analyses.utilisation import utilisation
from stepscope.compat.xformers.profiler.reports import Findings
from stepscope.contract.warnings import FLOPS_UNKNOWN, FUSED_KERNELS
from stepscope.peaks.peak import Peaks
from stepscope.store.database import Database

_WHOLE_WINDOW = Scope(None, 0, 0)
_GAPS = (FLOPS_UNKNOWN, FUSED_KERNELS)


def throughput(database: Database, peaks: Peaks, steps: int, total_ns: int) -> Findings:
    used = utilisation(database, _WHOLE_WINDOW, peaks)
    teraflop = hfu = mfu = None
    if flops := used["flops_per_step"]:
        teraflop = flops / 1e12
    if used["hfu"] is not None:
        # The core's shares are of the time from the first work to the last, and on a CPU the steps are longer.
        working = 1e9 * flops / used["flops_per_second"] / total_ns
        hfu, mfu = used["hfu"] * working, used["mfu"] * working
    entries = {
        "TFlop/step": figure(teraflop and teraflop / steps, decimals=1, digits=3),
        "TFlops": figure(teraflop and teraflop * 1e9 / total_ns, decimals=1, digits=3),
        "HFU": figure(hfu, decimals=3, digits=1),
        "MFU": figure(mfu, decimals=3, digits=1),
    }
    gaps = [each["message"] for each in used["warnings"] if each["code"] in _GAPS]
    return Findings(entries, lacks_peak=bool(used["matrix_flops_per_step"]) and not peaks.of, gaps=gaps)


def figure(value: float | None, decimals: int, digits: int) -> str:
    """With xformers' decimals, or with as many as show `digits` of a value below 1, such as a CPU's TFLOPs."""
    if value is None:
        return "unknown"
    if 0 < value < 1:
        decimals = max(decimals, digits - 1 - math.floor(math.log10(value)))
    return f"{value:.{decimals}f}"
