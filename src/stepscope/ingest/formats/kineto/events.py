"""The fields of a trace event that stepscope reads, and what each category of event means in every year's layout.

The decoder skips all other fields unseen.
"""

import math
from enum import IntEnum
from typing import Annotated

import msgspec
from msgspec import Raw, Struct, field

from stepscope.ingest.formats.kineto.python_names import MODULE_PREFIX
from stepscope.ingest.recording import DeviceKind, EventKind

ABSENT = Raw(b"null")

ALLOCATION_NAME = "[memory]"
FAILED_ALLOCATION_NAME = "[OutOfMemory]"
FAILED_ADDRESS = -2  # marks a failed allocation until it is set apart from the others
ALLOCATION_CATEGORY = "allocation"  # given by us, since these events have had several categories, and none

_Id = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class Args(Struct, gc=False, frozen=True):
    """An event's arguments, in torch's order, because the decoder looks for each key from where it found the last.

    The decoder compares an unknown key with every field, so the commonest unused keys are listed too.
    """

    external_id: _Id = field(name="External id", default=-1)
    unused_record: Raw = field(name="Record function id", default=ABSENT)
    sequence: _Id = field(name="Sequence number", default=-1)
    forward_thread: _Id = field(name="Fwd thread id", default=-1)
    values: Raw = field(name="Concrete Inputs", default=ABSENT)
    types: Raw = field(name="Input type", default=ABSENT)
    strides: Raw = field(name="Input Strides", default=ABSENT)
    shapes: Raw = field(name="Input Dims", default=ABSENT)
    unused_index: Raw = field(name="Ev Idx", default=ABSENT)
    shapes_2021: Raw = field(name="Input dims", default=ABSENT)
    call_stack: Raw = field(name="Call stack", default=ABSENT)
    device: int | str | None = None
    stream: int | str | None = None
    unused_call: Raw = field(name="cbid", default=ABSENT)
    correlation: _Id = -1
    external_id_2021: _Id = field(name="external id", default=-1)
    grid: Raw = ABSENT
    block: Raw = ABSENT
    bytes: _Id = -1
    kernel: Raw = ABSENT
    graph_node: _Id = field(name="graph node id", default=0)
    allocation: _Id = field(name="Bytes", default=0)
    device_type: _Id = field(name="Device Type", default=0)
    device_id: _Id = field(name="Device Id", default=-1)
    address: int = field(name="Addr", default=-1)
    allocated: _Id = field(name="Total Allocated", default=-1)
    reserved: _Id = field(name="Total Reserved", default=-1)
    collective: Raw = field(name="Collective name", default=ABSENT)
    elements_in: Raw = field(name="In msg nelems", default=ABSENT)
    elements_out: Raw = field(name="Out msg nelems", default=ABSENT)
    dtype: Raw = ABSENT
    group_name: Raw = field(name="Process Group Name", default=ABSENT)
    group_ranks: Raw = field(name="Process Group Ranks", default=ABSENT)
    group_size: Raw = field(name="Group size", default=ABSENT)
    event_stream: _Id = field(name="wait_on_stream", default=-1)
    event_correlation: _Id = field(name="wait_on_cuda_event_record_corr_id", default=-1)


class TraceEvent(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = ""
    tid: int | str = ""
    ts: Raw = ABSENT
    dur: Raw = ABSENT
    args: Args = Args()


class _QuickEvent(TraceEvent, gc=False):
    """An event whose times are decoded as numbers, which is exact for all but odd or very large ones."""

    ts: int | float = math.nan  # type: ignore[assignment]
    dur: int | float = math.nan  # type: ignore[assignment]


decode_events = msgspec.json.Decoder(list[TraceEvent], strict=False).decode
decode_quick_events = msgspec.json.Decoder(list[_QuickEvent], strict=False).decode
decode_event = msgspec.json.Decoder(TraceEvent, strict=False).decode


class Destination(IntEnum):
    """Where an event goes in a recording. Times are kept only for HOST and the members after it."""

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
    ALLOCATION_CATEGORY: (Destination.ALLOCATION, 0),
    "cuda_sync": (Destination.SYNC, 0),
    **dict.fromkeys(_LEFT_OUT, (Destination.IGNORED, 0)),
}
_ANNOTATIONS_OF_2021 = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)#")
_MTIA_BOOKKEEPING = ("event_record", "event_wait", "sync", "wait")
_XPU_METRICS = "metrics: "  # Intel's counters are drawn as a second kernel around the real one


def classify(category: str, name: str, pid: int | str) -> tuple[Destination, int]:
    """Return which table an event belongs in, and its kind there."""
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
