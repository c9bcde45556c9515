"""What each category of event means, in the layouts of every year."""

from enum import IntEnum

from stepscope.ingest.formats.kineto.python_names import MODULE_PREFIX
from stepscope.ingest.recording import DeviceKind, EventKind


class Destination(IntEnum):
    IGNORED = 0
    UNKNOWN = 1
    SYNC = 2  # says what a call waited for. Times are kept only for those below
    HOST = 3
    DEVICE = 4
    FRAME = 5
    MODULE = 6
    ALLOCATION = 7


ALLOCATION_NAME = "[memory]"
FAILED_ALLOCATION_NAME = "[OutOfMemory]"
FAILED_ADDRESS = -2  # marks those among the allocations, until they are set apart
ALLOCATION_CATEGORY = "allocation"  # given by us, since these events have had several categories, and none

_CALLS = (
    *("runtime", "cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver", "mtia_runtime", "glow_runtime", "hpu_op"),
    *("privateuse1_runtime", "privateuse1_driver"),
    # The host's calls into a collective library. Their kernels are events of their own.
    *("collective_comm", "mtia_collective_comm"),
)
_LEFT_OUT = (
    # Spans that are drawn over the work.
    *("trace", "net", "gpu_user_annotation", "user"),
    # The profiler's own doings, and its readings of hardware counters.
    *("overhead", "external_correlation", "cuda_profiler_range", "hardware_counters", "xpu_scope_profiler"),
    *("mtia_counters", "mtia_insight", "mtia_workloadd"),
    # Moments, of which allocations are known by their name.
    "cpu_instant_event",
    # These repeat a call. Each `cuda_sync` already names the stream of its event.
    *("cuda_event", "xpu_sync"),
)
_CATEGORIES: dict[str, tuple[Destination, int]] = {
    **dict.fromkeys(("cpu_op", "operator"), (Destination.HOST, EventKind.OPERATOR)),
    "user_annotation": (Destination.HOST, EventKind.ANNOTATION),
    **dict.fromkeys(_CALLS, (Destination.HOST, EventKind.RUNTIME)),
    **dict.fromkeys(("kernel", "mtia_ccp_events"), (Destination.DEVICE, DeviceKind.KERNEL)),
    **dict.fromkeys(("memcpy", "gpu_memcpy"), (Destination.DEVICE, DeviceKind.COPY)),
    **dict.fromkeys(("memset", "gpu_memset"), (Destination.DEVICE, DeviceKind.MEMSET)),
    "python_function": (Destination.FRAME, 0),
    ALLOCATION_CATEGORY: (Destination.ALLOCATION, 0),
    "cuda_sync": (Destination.SYNC, 0),
    **dict.fromkeys(_LEFT_OUT, (Destination.IGNORED, 0)),
}
_ANNOTATIONS_OF_2021 = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)#")
_MTIA_BOOKKEEPING = ("event_record", "event_wait", "sync", "wait")
_XPU_METRICS = "metrics: "  # Intel's counters are drawn as a second kernel around the real one


def classify(category: str, name: str, pid: int | str) -> tuple[Destination, int]:
    """Which table an event belongs in, and its kind there."""
    if pid == "CPU functions":  # the autograd profiler's own export has no categories
        category = "cpu_op"
    destination, kind = _CATEGORIES.get(category.lower(), (Destination.UNKNOWN, 0))
    if category == "mtia_ccp_events":
        destination = Destination.IGNORED if name.startswith(_MTIA_BOOKKEEPING) else destination
        kind = DeviceKind.COPY if name.startswith("dma") else kind
    if destination == Destination.DEVICE and name.startswith(_XPU_METRICS):
        destination = Destination.IGNORED
    if destination == Destination.HOST and name.startswith(_ANNOTATIONS_OF_2021):
        kind = EventKind.ANNOTATION
    if destination == Destination.FRAME and name.startswith(MODULE_PREFIX):
        destination = Destination.MODULE
    return destination, kind
