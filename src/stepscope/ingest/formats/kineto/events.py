"""The fields of a trace event that stepscope reads. The decoder skips all others unseen."""

import math
import struct
from decimal import Decimal
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Raw, Struct, field

from stepscope.store.arrays import Array

UNREADABLE = np.iinfo(np.int64).min

ABSENT = Raw(b"null")
_Id = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
# Below this many microseconds, neighbouring doubles are less than a nanosecond apart.
_EXACT_AS_DOUBLE = 2.0**43
_LARGEST_MICROSECONDS = 4e15


class Args(Struct, gc=False, frozen=True):
    """In torch's order, because the decoder looks for each key from where it found the last.

    It compares an unknown key with every field, so the commonest unused ones are listed too.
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


class Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = ""
    tid: int | str = ""
    ts: Raw = ABSENT
    dur: Raw = ABSENT
    args: Args = Args()


class QuickEvent(Event, gc=False):
    """Its times are decoded in passing, which suits all but odd or very large ones."""

    ts: int | float = math.nan  # type: ignore[assignment]
    dur: int | float = math.nan  # type: ignore[assignment]


decode_events = msgspec.json.Decoder(list[Event], strict=False).decode
decode_quick_events = msgspec.json.Decoder(list[QuickEvent], strict=False).decode
decode_event = msgspec.json.Decoder(Event, strict=False).decode
_decode_doubles = msgspec.json.Decoder(list[float], strict=False).decode
_decode_decimals = msgspec.json.Decoder(list[Decimal]).decode


def nanoseconds(microseconds: list[Raw]) -> Array:
    """Convert JSON numbers exactly; anything that is not a usable time becomes UNREADABLE."""
    array = b"[" + b",".join(microseconds) + b"]"
    try:
        doubles = np.array(_decode_doubles(array))
    except ValueError:
        doubles = np.array([np.nan])
    largest = np.abs(doubles).max(initial=0)
    if not largest < _LARGEST_MICROSECONDS:
        if len(microseconds) == 1:
            return np.array([UNREADABLE])
        half = len(microseconds) // 2
        return np.concatenate([nanoseconds(microseconds[:half]), nanoseconds(microseconds[half:])])
    if largest >= _EXACT_AS_DOUBLE and b"." in array:
        return np.array([round(value * 1000) for value in _decode_decimals(array)], np.int64)
    return _from_doubles(doubles)


def quick_nanoseconds(microseconds: list[int | float]) -> Array:
    """The same for decoded numbers. Raises ValueError if only their text could give an exact answer."""
    try:
        doubles = np.frombuffer(struct.pack(f"{len(microseconds)}d", *microseconds))
    except struct.error as too_large:
        raise ValueError from too_large
    largest = np.abs(doubles).max(initial=0)
    if not largest < _LARGEST_MICROSECONDS or (largest >= _EXACT_AS_DOUBLE and float in map(type, microseconds)):
        raise ValueError
    return _from_doubles(doubles)


def _from_doubles(doubles: Array) -> Array:
    whole = np.floor(doubles)
    exact: Array = whole.astype(np.int64) * 1000 + np.rint((doubles - whole) * 1000).astype(np.int64)
    return exact
