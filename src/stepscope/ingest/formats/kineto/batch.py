"""Turns a stretch of events into arrays. This is the only Python that runs once per event.

A batch depends on nothing outside its own text, so any process can make it.
"""

import contextlib
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from msgspec import Raw

from stepscope.ingest.formats.chrome_trace import nanoseconds, quick_nanoseconds
from stepscope.ingest.formats.kineto.events import (
    ABSENT,
    ALLOCATION_CATEGORY,
    ALLOCATION_NAME,
    FAILED_ADDRESS,
    FAILED_ALLOCATION_NAME,
    Args,
    Destination,
    TraceEvent,
    classify,
    decode_events,
    decode_quick_events,
)
from stepscope.store.arrays import Array, Pool

Identity = tuple[str, str, int | str, int | str]  # category, name, pid and tid
Place = tuple[int | str, int | str, int | str | None, int | str | None]  # pid, tid, device and stream

_MESSAGE = attrgetter("collective", "elements_in", "elements_out", "dtype", "group_name", "group_ranks", "group_size")
_NO_INPUTS = b"\0".join([ABSENT] * 6)
_HOST_DEVICE_TYPES = (0, 2, 5)  # torch's CPU, MKLDNN and IDEEP
_row_of_3, _row_of_5, _row_of_6, _row_of_7 = (struct.Struct(f"{width}q").pack for width in (3, 5, 6, 7))


class _Times(NamedTuple):
    """How a decoder's events hold their times."""

    in_nanoseconds: Callable[[list[Any]], Array]
    zero: Any


_EXACT_TIMES = _Times(nanoseconds, Raw(b"0"))
_QUICK_TIMES = _Times(quick_nanoseconds, 0)


@dataclass
class EventBatch:
    """Each array has a row per event. A value that repeats is given as its position in one of the lists."""

    read: int  # how many events were read, counting flows and the others that get no row
    identities: list[Identity]
    inputs: list[bytes]
    places: list[Place]
    geometries: list[bytes]
    kernels: list[bytes]
    messages: list[tuple[int, bytes]]  # the row of each event that describes a collective, and what it says
    identity: Array
    start: Array
    length: Array
    host: Array  # host events only: External id, external id, correlation, sequence, forward thread, inputs
    device: Array  # device events only: External id, external id, correlation, bytes, place, geometry, node
    named_launches: Array  # calls that say what they launch: correlation, node, kernel
    allocations: Array  # allocations only: device, bytes, address, allocated, reserved
    syncs: Array  # as `Recording.syncs`


def decode_blocks(blocks: Iterable[bytes]) -> EventBatch | None:
    """Decode blocks of valid events, each event followed by a comma, or else return None. They may be read twice."""
    for decode, times in ((decode_quick_events, _QUICK_TIMES), (decode_events, _EXACT_TIMES)):
        with contextlib.suppress(ValueError, RecursionError):
            return batch_of(map(decode, map(_as_array, blocks)), times)
    return None


def batch_of(blocks: Iterable[Sequence[TraceEvent]], times: _Times = _EXACT_TIMES) -> EventBatch:
    """Make one batch of blocks. A block's objects are freed before the next are made, to stay in the CPU's cache."""
    builder = _BatchBuilder(times)
    columns = [np.concatenate(parts) for parts in zip(*map(builder.columns, blocks), strict=True)]
    pools = list(builder.identities), list(builder.inputs), list(builder.places), list(builder.geometries)
    return EventBatch(builder.read, *pools, list(builder.kernels), builder.messages, *columns)


class _BatchBuilder:
    def __init__(self, times: _Times) -> None:
        self._times = times
        self.read = 0
        self.identities = _Identities()
        self.inputs: Pool[bytes] = Pool({_NO_INPUTS: 0})
        self.places: Pool[Place] = Pool()
        self.geometries: Pool[bytes] = Pool()
        self.messages: list[tuple[int, bytes]] = []
        self._rows = 0
        self.kernels: Pool[bytes] = Pool()

    def columns(self, block: Sequence[TraceEvent]) -> tuple[Array, ...]:
        self.read += len(block)
        identities, inputs, join = self.identities, self.inputs, b"\0".join
        on_host, on_device, of_a_sync = Destination.HOST, Destination.DEVICE, Destination.SYNC
        codes, starts, lengths, host, device, named, allocations, syncs = [], [], [], [], [], [], [], []
        for event in block:
            if event.ph != "X":
                if event.ph == "i" and event.name in (ALLOCATION_NAME, FAILED_ALLOCATION_NAME):
                    codes.append(identities[ALLOCATION_CATEGORY, ALLOCATION_NAME, event.pid, event.tid][0])
                    starts.append(event.ts)
                    lengths.append(self._times.zero)
                    allocations.append(_allocation(event.args, has_failed=event.name != ALLOCATION_NAME))
                continue
            code, destination = identities[event.cat, event.name, event.pid, event.tid]
            codes.append(code)
            starts.append(event.ts)
            lengths.append(event.dur)
            args = event.args
            if args.collective is not ABSENT:
                self.messages.append((self._rows + len(codes) - 1, join(_MESSAGE(args))))
            if destination is on_host:
                # Absent fields are all one object, and most events have none of these.
                if args.shapes is args.shapes_2021 is args.types is args.strides is args.values is args.call_stack:
                    given = 0
                else:
                    texts = args.shapes, args.shapes_2021, args.types, args.strides, args.values, args.call_stack
                    given = inputs[join(texts)]
                link, link_2021, correlation = args.external_id, args.external_id_2021, args.correlation
                host.append(_row_of_6(link, link_2021, correlation, args.sequence, args.forward_thread, given))
                if args.kernel is not ABSENT or args.graph_node:
                    named.append(_row_of_3(correlation, args.graph_node, self.kernels[bytes(args.kernel)]))
            elif destination is on_device:
                place = self.places[event.pid, event.tid, args.device, args.stream]
                geometry = self.geometries[join((args.grid, args.block))]
                link, link_2021, correlation = args.external_id, args.external_id_2021, args.correlation
                device.append(_row_of_7(link, link_2021, correlation, args.bytes, place, geometry, args.graph_node))
            elif destination is of_a_sync:
                syncs.append(_sync(args))
        self._rows += len(codes)
        times = self._times.in_nanoseconds(starts), self._times.in_nanoseconds(lengths)
        details = _rows(host, 6), _rows(device, 7), _rows(named, 3), _rows(allocations, 5), _rows(syncs, 6)
        return _array(codes), *times, *details


class _Identities(dict[Identity, tuple[int, Destination]]):
    def __missing__(self, identity: Identity) -> tuple[int, Destination]:
        found = self[identity] = len(self), _destination(identity)
        return found


@lru_cache(1 << 14)
def _destination(identity: Identity) -> Destination:
    return classify(*identity[:3])[0]


def _as_array(block: bytes) -> bytes:
    if not block.endswith(b","):
        raise ValueError
    return b"".join((b"[", memoryview(block)[:-1], b"]"))


def _sync(args: Args) -> bytes:
    """Pack a row of `Recording.syncs`. Kineto finds an awaited event only on the device of the sync."""
    device, stream = _cupti_id(args.device), _cupti_id(args.stream)
    return _row_of_6(args.correlation, device, stream, args.event_correlation, device, args.event_stream)


def _cupti_id(given: int | str | None) -> int:
    return given if isinstance(given, int) and 0 <= given < 1 << 32 else -1


def _allocation(args: Args, has_failed: bool) -> bytes:
    device = -1 if args.device_type in _HOST_DEVICE_TYPES else max(args.device_id, 0)
    address = args.address if 0 <= args.address < 1 << 63 else -1
    return _row_of_5(device, args.allocation, FAILED_ADDRESS if has_failed else address, args.allocated, args.reserved)


def _rows(packed: list[bytes], width: int) -> Array:
    return np.frombuffer(b"".join(packed), np.int64).reshape(-1, width)


def _array(numbers: list[int]) -> Array:
    """Do what `np.array` does in half the time, since that first looks at the type of each number."""
    return np.frombuffer(struct.pack(f"{len(numbers)}q", *numbers), np.int64)
