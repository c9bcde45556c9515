"""Turns a stretch of events into arrays. This is the only Python that runs once per event.

A batch depends on nothing outside its own text, so any process can make it.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter

import numpy as np
from msgspec import Raw

from stepscope.importers.kineto.categories import (
    ALLOCATION_CATEGORY,
    ALLOCATION_NAME,
    FAILED_ADDRESS,
    FAILED_ALLOCATION_NAME,
    Destination,
    classify,
)
from stepscope.importers.kineto.events import ABSENT, Args, Event, decode_events, nanoseconds
from stepscope.store.recording import Array, Pool

Identity = tuple[str, str, int | str, int | str]  # category, name, pid and tid
Place = tuple[int | str, int | str, int | str | None, int | str | None]  # pid, tid, device and stream

_INPUTS = attrgetter("shapes", "shapes_2021", "types", "strides", "values", "call_stack")
_MESSAGE = attrgetter("collective", "elements_in", "elements_out", "dtype", "group_name", "group_ranks", "group_size")
_NO_INPUTS = b"\0".join(_INPUTS(Args()))
_HOST_DEVICE_TYPES = (0, 2, 5)  # torch's CPU, MKLDNN and IDEEP
_NO_TIME = Raw(b"0")
_NO_KERNEL = Args().kernel


@dataclass
class Batch:
    """Each array has a row per event. A value that repeats is given as its position in one of the lists."""

    read: int  # with flows and the other events that have no duration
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


def decode_blocks(blocks: list[bytes]) -> Batch | None:
    """None unless every block is a run of valid events, each followed by a comma."""
    if not all(block.endswith(b",") for block in blocks):
        return None
    try:
        return batch_of(decode_events(b"".join((b"[", memoryview(block)[:-1], b"]"))) for block in blocks)
    except (ValueError, RecursionError):
        return None


def batch_of(blocks: Iterable[list[Event]]) -> Batch:
    """A block's objects are let go before the next are made, so that they stay in the processor's cache."""
    sorter = _Sorter()
    columns = [np.concatenate(parts) for parts in zip(*map(sorter.columns, blocks), strict=True)]
    pools = list(sorter.identities), list(sorter.inputs), list(sorter.places), list(sorter.geometries)
    return Batch(sorter.read, *pools, list(sorter.kernels), sorter.messages, *columns)


class _Identities(dict[Identity, tuple[int, Destination]]):
    def __missing__(self, identity: Identity) -> tuple[int, Destination]:
        found = self[identity] = len(self), _destination(identity)
        return found


@lru_cache(1 << 14)
def _destination(identity: Identity) -> Destination:
    return classify(*identity[:3])[0]


class _Sorter:
    def __init__(self) -> None:
        self.read = 0
        self.identities = _Identities()
        self.inputs: Pool[bytes] = Pool({_NO_INPUTS: 0})
        self.places: Pool[Place] = Pool()
        self.geometries: Pool[bytes] = Pool()
        self.messages: list[tuple[int, bytes]] = []
        self._rows = 0
        self.kernels: Pool[bytes] = Pool()

    def columns(self, block: list[Event]) -> tuple[Array, ...]:
        self.read += len(block)
        identities, inputs, join = self.identities, self.inputs, b"\0".join
        on_host, on_device = Destination.HOST, Destination.DEVICE
        codes, starts, lengths = [], [], []
        host: list[int] = []
        device: list[int] = []
        named: list[int] = []
        allocations: list[int] = []
        for event in block:
            if event.ph != "X":
                if event.ph == "i" and event.name in (ALLOCATION_NAME, FAILED_ALLOCATION_NAME):
                    codes.append(identities[ALLOCATION_CATEGORY, ALLOCATION_NAME, event.pid, event.tid][0])
                    starts.append(event.ts)
                    lengths.append(_NO_TIME)
                    allocations += _allocation(event.args, has_failed=event.name != ALLOCATION_NAME)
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
                bare = args.shapes is args.shapes_2021 is args.types is args.strides is args.values is args.call_stack
                given = 0 if bare else inputs[join(_INPUTS(args))]
                host += args.external_id, args.external_id_2021, args.correlation, args.sequence, args.forward_thread
                host.append(given)
                if args.kernel is not _NO_KERNEL or args.graph_node:
                    named += args.correlation, args.graph_node, self.kernels[bytes(args.kernel)]
            elif destination is on_device:
                place = self.places[event.pid, event.tid, args.device, args.stream]
                geometry = self.geometries[join((args.grid, args.block))]
                device += args.external_id, args.external_id_2021, args.correlation, args.bytes, place, geometry
                device.append(args.graph_node)
        self._rows += len(codes)
        times = nanoseconds(starts), nanoseconds(lengths)
        details = _array(host).reshape(-1, 6), _array(device).reshape(-1, 7), _array(named).reshape(-1, 3)
        return _array(codes), *times, *details, _array(allocations).reshape(-1, 5)


def _allocation(args: Args, has_failed: bool) -> tuple[int, ...]:
    device = -1 if args.device_type in _HOST_DEVICE_TYPES else max(args.device_id, 0)
    address = args.address if 0 <= args.address < 1 << 63 else -1
    return device, args.allocation, FAILED_ADDRESS if has_failed else address, args.allocated, args.reserved


def _array(numbers: list[int]) -> Array:
    """Twice as fast as `np.array`, which first looks at the type of each."""
    return np.frombuffer(struct.pack(f"{len(numbers)}q", *numbers), np.int64)
