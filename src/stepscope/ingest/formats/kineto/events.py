"""The fields of a trace event that stepscope reads, and what each category of event means in every year's layout.

The scanner passes over all other fields.
"""

from enum import IntEnum

from stepscope.ingest.formats.chrome_trace import UNREADABLE
from stepscope.ingest.formats.kineto.python_names import MODULE_PREFIX
from stepscope.ingest.formats.kineto.scanner import Field, Kind
from stepscope.ingest.recording import DeviceKind, EventKind

ALLOCATION_NAME = "[memory]"
FAILED_ALLOCATION_NAME = "[OutOfMemory]"
FAILED_ADDRESS = -2  # marks a failed allocation until it is set apart from the others

_INPUTS = ("Input Dims", "Input dims", "Input type", "Input Strides", "Concrete Inputs", "Call stack")
_MESSAGE = (
    "Collective name", "In msg nelems", "Out msg nelems", "dtype", "Process Group Name", "Process Group Ranks",
    "Group size",
)  # fmt: skip

EVENT_FIELDS = (
    *(Field(key, Kind.STRING, "identity") for key in ("ph", "cat", "name")),
    *(Field(key, Kind.STRING_OR_INTEGER, "identity") for key in ("pid", "tid")),
    Field("ts", Kind.TIME, "start", UNREADABLE),
    Field("dur", Kind.TIME, "length", UNREADABLE),
    Field("args", Kind.OBJECT),
    # These begin another trace, which was put after one that was cut short.
    *(Field(key, Kind.REFUSED) for key in ("schemaVersion", "traceEvents")),
)
ARGUMENT_FIELDS = (
    Field("External id", Kind.INTEGER, "external_id"),
    Field("external id", Kind.INTEGER, "external_id_2021"),
    Field("correlation", Kind.INTEGER, "correlation"),
    # Of operators.
    Field("Sequence number", Kind.INTEGER, "sequence"),
    Field("Fwd thread id", Kind.INTEGER, "forward_thread"),
    *(Field(key, Kind.ANY, "inputs") for key in _INPUTS),
    *(Field(key, Kind.ANY, "message") for key in _MESSAGE),
    # Of device work, and the calls that launch it or wait for it.
    *(Field(key, Kind.STRING_OR_INTEGER, "place") for key in ("device", "stream")),
    *(Field(key, Kind.ANY, "geometry") for key in ("grid", "block")),
    Field("bytes", Kind.INTEGER, "bytes"),
    Field("kernel", Kind.ANY, "kernel"),
    Field("graph node id", Kind.INTEGER, "node", 0),
    Field("wait_on_stream", Kind.INTEGER, "event_stream"),
    Field("wait_on_cuda_event_record_corr_id", Kind.INTEGER, "event_correlation"),
    # Of allocations.
    Field("Bytes", Kind.INTEGER, "allocation", 0),
    Field("Device Type", Kind.INTEGER, "device_type", 0),
    Field("Device Id", Kind.INTEGER, "device_id"),
    Field("Addr", Kind.ADDRESS, "address"),
    Field("Total Allocated", Kind.INTEGER, "allocated"),
    Field("Total Reserved", Kind.INTEGER, "reserved"),
)


class Destination(IntEnum):
    """Where an event goes in a recording. Times are kept only for HOST and the members after it."""

    NO_SPAN = -1  # an arrow, a counter or a thread's name
    IGNORED = 0
    UNKNOWN = 1
    SYNC = 2  # says what a call waited for
    HOST = 3
    DEVICE = 4
    FRAME = 5
    MODULE = 6
    ALLOCATION = 7


_CALLS = (
    "runtime", "cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver", "mtia_runtime", "glow_runtime", "hpu_op",
    "privateuse1_runtime", "privateuse1_driver",
    # The host's calls into a collective library. Their kernels are events of their own.
    "collective_comm", "mtia_collective_comm",
)  # fmt: skip
_LEFT_OUT = (
    # Spans that are drawn over the work.
    "trace", "net", "gpu_user_annotation", "user",
    # The profiler's own doings, and its readings of hardware counters.
    "overhead", "external_correlation", "cuda_profiler_range", "hardware_counters", "xpu_scope_profiler",
    "mtia_counters", "mtia_insight", "mtia_workloadd",
    # Instants. The allocations among them are known by their name.
    "cpu_instant_event",
    # These repeat a call. Each `cuda_sync` already names the stream of its event.
    "cuda_event", "xpu_sync",
)  # fmt: skip
_CATEGORIES: dict[str, tuple[Destination, int]] = {
    **dict.fromkeys(("cpu_op", "operator"), (Destination.HOST, EventKind.OPERATOR)),
    "user_annotation": (Destination.HOST, EventKind.ANNOTATION),
    **dict.fromkeys(_CALLS, (Destination.HOST, EventKind.RUNTIME)),
    **dict.fromkeys(("kernel", "mtia_ccp_events"), (Destination.DEVICE, DeviceKind.KERNEL)),
    **dict.fromkeys(("memcpy", "gpu_memcpy"), (Destination.DEVICE, DeviceKind.COPY)),
    **dict.fromkeys(("memset", "gpu_memset"), (Destination.DEVICE, DeviceKind.MEMSET)),
    "python_function": (Destination.FRAME, 0),
    "cuda_sync": (Destination.SYNC, 0),
    **dict.fromkeys(_LEFT_OUT, (Destination.IGNORED, 0)),
}
_ANNOTATIONS_OF_2021 = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)#")
_MTIA_BOOKKEEPING = ("event_record", "event_wait", "sync", "wait")
_XPU_METRICS = "metrics: "  # Intel's counters are drawn as a second kernel around the real one


def classify(phase: str, category: str, name: str, pid: int | str) -> tuple[Destination, int]:
    """Return which table an event belongs in, and its kind there. That of an allocation says whether it failed."""
    if phase == "i" and name in (ALLOCATION_NAME, FAILED_ALLOCATION_NAME):  # these have had several categories
        return Destination.ALLOCATION, name == FAILED_ALLOCATION_NAME
    if phase != "X":
        return Destination.NO_SPAN, 0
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
