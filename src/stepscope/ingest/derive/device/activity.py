"""Says what each device event is for and why the device was idle before it, and warns of doubtful device data."""

import re

import numpy as np

from stepscope.contract.warnings import IMPOSSIBLE_DURATIONS, UNSUPPORTED_DEVICE
from stepscope.ingest.derive.filters import group_slices, named, rows_by_start
from stepscope.ingest.recording import DeviceKind, EventKind, Recording
from stepscope.store.arrays import Array, pick, where_value
from stepscope.store.columns import Columns
from stepscope.store.intervals import Intervals, covered, reached_before, times_of, union

ROLES = ("compute", "communication", "copy")
COMPUTES, COMMUNICATES, COPIES = range(len(ROLES))
COMMUNICATION = re.compile(r"[nrh]ccl|cross_device_reduce|multimem_all_|_shot_all_reduce|deep_ep::", re.IGNORECASE)
_COPY_KERNEL = re.compile(r"MEMORY_COPY_|__amd_rocclr_copyBuffer")
# An asynchronous copy blocks too when its host memory is pageable, so any copy call may be a wait.
_MAY_WAIT = re.compile(r"Synchronize|Memcpy|^(?:cuda|hip)Free")
_SAME_WAIT_NS = 20_000  # A blocking read is a copy call with a sync this close behind it, and the two are one wait.
_IMPOSSIBLE_OVERRUN_NS = 1_000_000
# Each device is known by the operators that only its backend runs.
_UNSUPPORTED_DEVICES = {
    "an Ascend NPU": re.compile(r"aclnn[A-Z]|npu::"),
    "Apple's GPU (MPS)": re.compile(r"aten::(?:\w*_)?mps(?:_|$)|aten::max_pool2d_backward$"),
}
_READS_A_SCALAR = "aten::_local_scalar_dense"
_LONG_READ_NS = 500_000  # On a CPU, reading a scalar takes about a microsecond.
_UNSEEN_EFFECT = (
    "Device time is unknown, and an operator that waits for the device, such as item(), counts that as its own."
)


def roles(recording: Recording) -> Array:
    """Return each device event's position in `ROLES`."""
    work = recording.device_events
    role = np.full(len(work), COMPUTES, np.int8)
    role[where_value(recording.names, work.code, COMMUNICATION.search)] = COMMUNICATES
    role[(work.kind == DeviceKind.COPY) | where_value(recording.names, work.code, _COPY_KERNEL.match)] = COPIES
    return role


def exposed_times(work: Intervals, role: Array) -> Array:
    """Give each busy instant to one piece of work: by the order of `ROLES`, and among equals to the earliest."""
    exposed, order = np.zeros(len(work), np.int64), np.argsort(work.start, kind="stable")
    for code in range(len(ROLES)):
        rows, ahead = order[role[order] == code], order[role[order] < code]
        own = times_of(work, rows)
        own.start = np.clip(reached_before(own), own.start, own.end)
        exposed[rows] = own.end - own.start - covered(union(times_of(work, ahead)), own)
    return exposed


def idle_columns(recording: Recording, launch_calls: Array) -> Columns:
    """Split the gap before each device event at the launch that ends it. Without a launch its cause is unknown.

    Before the launch the host is at fault. If it was blocked in a sync when the gap began, then without the
    sync it could have been ahead by as long as it had waited, so that much of its part goes to the sync.
    """
    work = recording.device_events
    gap_start = work.start.copy()
    for _, rows in group_slices(work.device):
        on_device = Intervals(work.start[rows], work.end[rows])
        gap_start[rows] = np.minimum(reached_before(on_device), on_device.start)
    if recording.watch:  # What the device did between two windows is unknown.
        opened = np.sort([window.start_ns for window in recording.watch.windows])
        between = np.searchsorted(opened, gap_start, side="right") != np.searchsorted(opened, work.start, side="right")
        gap_start[between] = work.start[between]
    known = launch_calls >= 0
    launched = pick(recording.events.start, launch_calls).clip(gap_start, work.start)
    before_launch = np.where(known, launched - gap_start, 0)
    sync = np.minimum(before_launch, _waited_until(recording, gap_start))
    return {
        "idle_ns": work.start - gap_start,
        "idle_host_ns": before_launch - sync,
        "idle_sync_ns": sync,
        "idle_launch_ns": np.where(known, work.start - launched, 0),
    }


def report_impossible_durations(recording: Recording) -> None:
    """Warn of kernels that outlast several later ones on their stream. Dependent launch overlaps only the next."""
    work = recording.device_events
    order = np.lexsort((work.start, work.stream, work.device))
    first, third = order[:-2], order[2:]
    same_stream = (work.stream[first] == work.stream[third]) & (work.device[first] == work.device[third])
    overrun = (work.end[first] - work.end[third])[same_stream & (work.kind[first] == DeviceKind.KERNEL)]
    recording.warn(
        IMPOSSIBLE_DURATIONS,
        int(np.count_nonzero(overrun > _IMPOSSIBLE_OVERRUN_NS)),
        f"Kernels outlast later work on their own stream by up to {overrun.max(initial=0) / 1e6:,.0f} ms. They "
        "are counted as recorded, so device time may be overstated.",
    )


def report_unseen_device(recording: Recording) -> None:
    """Warn of a device whose work the capture does not show, so that its job is not taken for one on the CPU."""
    if recording.device_events:
        return
    for device, sign in _UNSUPPORTED_DEVICES.items():
        if named(recording, sign.match).any():
            recording.warn(UNSUPPORTED_DEVICE, 1, f"The job ran on {device}, which is not supported. {_UNSEEN_EFFECT}")
            return
    if not recording.watch:  # A run has traced any GPU that it could, and says so where it could not.
        recording.warn(
            UNSUPPORTED_DEVICE,
            _waits_for_a_scalar(recording),
            "The job seems to wait for a device that the trace leaves out: Apple's GPU (MPS), which is not supported, "
            f"or a GPU that was profiled without ProfilerActivity.CUDA. {_UNSEEN_EFFECT}",
        )


def _waited_until(recording: Recording, times: Array) -> Array:
    """Return how long the host had been waiting for the device at each time."""
    events = recording.events
    rows = rows_by_start(events, named(recording, _MAY_WAIT.search, EventKind.RUNTIME))
    if not len(rows):
        return np.zeros(len(times), np.int64)
    start, end = events.start[rows], events.end[rows]
    continues = np.append(False, start[1:] - np.maximum.accumulate(end)[:-1] < _SAME_WAIT_NS)
    start, end = start[~continues], np.maximum.reduceat(end, np.flatnonzero(~continues))
    latest = np.searchsorted(start, times, side="right") - 1
    return np.where((latest >= 0) & (end[latest] >= times), times - start[latest], 0)


def _waits_for_a_scalar(recording: Recording) -> bool:
    """Say whether many reads of a scalar are slow. A busy machine delays some, but not one in a hundred."""
    events = recording.events
    reads = events.code == recording.names.get(_READS_A_SCALAR, -2)
    long = np.count_nonzero(events.end[reads] - events.start[reads] > _LONG_READ_NS)
    return bool(long >= max(3, np.count_nonzero(reads) / 100))
