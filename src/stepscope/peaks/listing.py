"""Lists published or measured peaks, for `stepscope peaks`."""

import os
from typing import Annotated, TypedDict

from stepscope.contract.errors import StepscopeError
from stepscope.contract.machine import cpu_name
from stepscope.contract.results import TableResult, table_of
from stepscope.contract.warnings import PEAK_DISTURBED, UNKNOWN_PEAK, warning
from stepscope.peaks.measuring import measurement_here
from stepscope.peaks.override import LOCAL
from stepscope.peaks.peak import Hardware, NoPeak, Peak
from stepscope.peaks.published import MODELS

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


class PeakRow(TypedDict):
    """One device's peaks. A rate is null if the device lacks that precision, or the rate is unknown."""

    key: Annotated[str, "What `--peak` calls the device, which is `local` for a measured one"]
    name: Annotated[str, "The device's name"]
    fp64: Annotated[float | None, "Dense FLOPs a second in float64"]
    fp32: Annotated[float | None, "Dense FLOPs a second in float32, on ordinary cores"]
    tf32: Annotated[float | None, "Dense FLOPs a second on float32 data, on Tensor Cores"]
    fp16: Annotated[float | None, "Dense FLOPs a second in float16"]
    bf16: Annotated[float | None, "Dense FLOPs a second in bfloat16"]
    fp8: Annotated[float | None, "Dense FLOPs a second in 8-bit floats"]
    fp4: Annotated[float | None, "Dense FLOPs a second in 4-bit floats"]
    int8: Annotated[float | None, "Dense operations a second in 8-bit integers"]
    bandwidth: Annotated[float | None, "Bytes a second to and from the device's memory"]
    source: Annotated[str, "Where the figures were read, or the version of torch that measured them"]


class PeaksResult(TableResult[PeakRow]):
    """The devices that `--peak` knows, or with `--measure` this machine's CPU and first GPU."""


def published_list() -> PeaksResult:
    return table_of(PeakRow, [_row(model.key, model.peak, model.source) for model in MODELS.values()])


def measured_list(threads: int | None) -> PeaksResult:
    """Measure this machine afresh, and replace what the cache held."""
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
    rows = [_row(LOCAL, each.peak, f"measured with torch {each.torch_version}") for each in found]
    return table_of(PeakRow, rows, warnings)


def _row(key: str, peak: Peak, source: str) -> PeakRow:
    return {
        "key": key,
        "name": peak.name,
        "fp64": peak.flops.get("fp64"),
        "fp32": peak.flops.get("fp32"),
        "tf32": peak.flops.get("tf32"),
        "fp16": peak.flops.get("fp16"),
        "bf16": peak.flops.get("bf16"),
        "fp8": peak.flops.get("fp8"),
        "fp4": peak.flops.get("fp4"),
        "int8": peak.flops.get("int8"),
        "bandwidth": peak.bandwidth,
        "source": source,
    }
