"""The peaks of the machine that this process is on, and when it may be measured."""

import contextlib
import os
import warnings
from importlib import metadata

from stepscope.capture import current
from stepscope.contract import layout
from stepscope.contract.errors import StepscopeWarning
from stepscope.contract.machine import cpu_name
from stepscope.peaks import measuring
from stepscope.peaks.hardware import Hardware, NoPeak
from stepscope.peaks.measurement import Measurement
from stepscope.peaks.peak import Peak
from stepscope.peaks.recognition import published

JOB_IS_RUNNING = "nothing is measured while the job runs"


def known_peak(device: int | None) -> Peak | None:
    """Of a CUDA device, or of the CPU for None, from the table or the cache. Safe to call while the job runs."""
    with contextlib.suppress(NoPeak):
        return _own_peak(device, may_measure=False)
    return None


def measured_peak(device: int | None) -> Peak | None:
    """As `known_peak`, but measures if need be. Warns and gives None if that fails, or a recording is under way."""
    try:
        return _own_peak(device, may_measure=True)
    except NoPeak as failure:
        warnings.warn(f"this device's peak is unknown: {failure}", StepscopeWarning, stacklevel=2)
        return None


def measurement_here(hardware: Hardware, *, may_measure: bool = True, afresh: bool = False) -> Measurement:
    """With this interpreter's torch. Raises `NoPeak`."""
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        raise NoPeak("measuring it needs torch") from None
    if not afresh and (found := measuring.cached(hardware, version)):
        return found
    if not may_measure or current.watch or current.session or os.environ.get(layout.RUN_FOLDER_VARIABLE):
        raise NoPeak(JOB_IS_RUNNING)
    return measuring.measure(hardware, version, afresh=afresh)


def _own_peak(device: int | None, may_measure: bool) -> Peak:
    from stepscope.capture.torch_internals.program import torch

    if device is None:
        hardware = Hardware("cpu", cpu_name(), torch.get_num_threads())
    else:
        gpu = torch.cuda.get_device_properties(device)
        hardware = Hardware("gpu", gpu.name or None, None, gpu.total_memory, gpu.multi_processor_count)
        with contextlib.suppress(NoPeak):
            return published(hardware)
    return measurement_here(hardware, may_measure=may_measure).peak
