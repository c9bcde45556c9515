"""How the tracing of a run's GPU went: when CUPTI was attached, and whether it delivered."""

import numpy as np

from stepscope.contract.warnings import KERNELS_LOST
from stepscope.ingest.formats.run_records import WindowNews
from stepscope.ingest.recording import DeviceKind, EventKind, Recording
from stepscope.store.arrays import Array
from stepscope.store.intervals import Intervals

_REMEDY = "`stepscope doctor` checks this machine."


def attached_intervals(windows: list[WindowNews], releases: Array, process_end: int) -> Intervals:
    """From each window's preparation until CUPTI was detached, or was left attached for good."""
    starts = sorted(news["attached_ns"] for news in windows if "attached_ns" in news and news.get("on_gpu"))
    start, releases = np.array(starts, np.int64), np.sort(releases)
    end = np.append(releases, process_end)[np.searchsorted(releases, start)]
    return Intervals(start, np.maximum(start, end))


def report_lost_kernels(recording: Recording, news: WindowNews, first_event: int, first_device_event: int) -> None:
    """For a window on a GPU, whose trace has just added the events from those positions on.

    A stretch of code may launch nothing. But a working CUPTI then still has the calls with which the window closed.
    """
    if np.isin(recording.device_events.kind[first_device_event:], (DeviceKind.KERNEL, DeviceKind.GRAPH)).any():
        return
    events = recording.events
    codes = np.unique(events.code[first_event:][events.kind[first_event:] == EventKind.RUNTIME])
    names = list(recording.names)
    calls = [names[code] for code in codes]
    if calls and (any("BeginCapture" in name for name in calls) or not any("Launch" in name for name in calls)):
        return
    cause = f" CUPTI said {error}." if (error := news.get("cupti_error")) else ""
    message = f"The recording of the GPU failed: a window has no kernels, so device time is unknown.{cause} {_REMEDY}"
    recording.warn(KERNELS_LOST, 1, message)
