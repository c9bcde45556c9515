"""Notices a device whose work the capture does not show, so that its job is not taken for one on the CPU."""

import re

import numpy as np

from stepscope.contract.warnings import UNSUPPORTED_DEVICE
from stepscope.ingest.recording import Recording
from stepscope.store.arrays import where_value

# Each device is known by the operators that only its backend runs.
_SIGNS = {
    "an Ascend NPU": re.compile(r"aclnn[A-Z]|npu::"),
    "Apple's GPU (MPS)": re.compile(r"aten::(?:\w*_)?mps(?:_|$)|aten::max_pool2d_backward$"),
}
_READS_A_SCALAR = "aten::_local_scalar_dense"
_LONG_READ_NS = 500_000  # on a CPU it takes about a microsecond
_EFFECT = "Device time is unknown, and an operator that waits for the device, such as item(), counts that as its own."


def report_unseen_device(recording: Recording) -> None:
    if recording.device_events:
        return
    for device, sign in _SIGNS.items():
        if where_value(recording.names, recording.events.code, sign.match).any():
            recording.warn(UNSUPPORTED_DEVICE, 1, f"The job ran on {device}, which is not supported. {_EFFECT}")
            return
    if not recording.watch:  # a run has traced any GPU that it could, and says so where it could not
        recording.warn(
            UNSUPPORTED_DEVICE,
            _waits_for_a_scalar(recording),
            "The job seems to wait for a device that the trace leaves out: Apple's GPU (MPS), which is not supported, "
            f"or a GPU that was profiled without ProfilerActivity.CUDA. {_EFFECT}",
        )


def _waits_for_a_scalar(recording: Recording) -> bool:
    """A busy machine also delays a read now and then, but not one in a hundred."""
    events = recording.events
    reads = events.code == recording.names.get(_READS_A_SCALAR, -2)
    long = np.count_nonzero(events.end[reads] - events.start[reads] > _LONG_READ_NS)
    return bool(long >= max(3, np.count_nonzero(reads) / 100))
