"""Peaks as tables, in FLOPs and bytes a second."""

import os

from stepscope.analyses.table import Data
from stepscope.contract.errors import StepscopeError
from stepscope.contract.machine import cpu_name
from stepscope.contract.warnings import PEAK_DISTURBED, UNKNOWN_PEAK, warning
from stepscope.peaks.measuring import measurement_here
from stepscope.peaks.override import LOCAL
from stepscope.peaks.peak import PRECISIONS, Hardware, NoPeak, Peak
from stepscope.peaks.published import MODELS
from stepscope.store.database import Row

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def published_list() -> Data:
    return _table([_row(model.key, model.peak, model.source) for model in MODELS.values()], [])


def measured_list(threads: int | None) -> Data:
    """Measures afresh, and replaces what the cache held."""
    try:
        cpu = measurement_here(Hardware("cpu", cpu_name(), threads), afresh=True)
    except NoPeak as failure:
        raise StepscopeError(f"no peak for this machine's CPU: {failure}") from None
    found, warnings = [cpu], []
    if cpu.disturbed:
        warnings.append(warning(PEAK_DISTURBED, "Other processes were using the cores, so these are estimates."))
    if any(map(os.path.exists, _GPU_DRIVERS)) and not cpu.torch_version.endswith("+cpu"):
        try:
            found.append(measurement_here(Hardware("gpu"), afresh=True))
        except NoPeak as failure:
            warnings.append(warning(UNKNOWN_PEAK, f"No peak for this machine's GPU: {failure}."))
    return _table([_row(LOCAL, each.peak, f"measured with torch {each.torch_version}") for each in found], warnings)


def _row(key: str, peak: Peak, source: str) -> Row:
    rates = {precision: peak.flops.get(precision) for precision in PRECISIONS}
    return {"key": key, "name": peak.name, **rates, "bandwidth": peak.bandwidth, "source": source}


def _table(rows: list[Row], warnings: list[Row]) -> Data:
    return {"columns": list(rows[0]), "rows": rows, "warnings": warnings}
