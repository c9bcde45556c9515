"""Reads what a run saved of memory: each window's census and snapshot, and the state at a failed allocation."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import CENSUS_INCOMPLETE, MEMORY_FILE_UNREADABLE
from stepscope.ingest.formats.memory_snapshot import read_segments
from stepscope.ingest.formats.run.records import Bytes, Id, ModuleName, Number, OutOfMemoryEntry, Place, Small, Time
from stepscope.ingest.recording import (
    HOST,
    FailedAllocation,
    KeepingLine,
    MemoryHistory,
    Module,
    RecordedWindow,
    Recording,
    Site,
    Storages,
)

_REQUEST = re.compile(r"allocate (\d{1,19}(?:\.\d+)?) ?(?:([KMGTPE])i?B|bytes)")
_ON_A_GPU = re.compile(r"(?:CUDA|HIP|CUBLAS|CUDNN)(?:.*?GPU (\d{1,4}))?")

StorageRow = tuple[
    Annotated[Time, "When it was first seen"],
    Annotated[Number, "When it was freed, or -1"],
    Annotated[Small, "Its device, or -1 for the host"],
    Annotated[Id, "Its address"],
    Annotated[Bytes, "Its bytes"],
    Annotated[layout.Category, "[What it is for](memory.md#categories)"],
    Annotated[Small, "A position in `modules`, or -1"],
    Annotated[Small, "A position in `sites`, or -1"],
    Annotated[str | None, "Its name"],
]


class Keeper(msgspec.Struct):
    """A line that keeps tensors which a step made."""

    site: Annotated[Place | None, "The line"]
    holder: Annotated[str, "What holds the tensors"]
    bytes: Annotated[Bytes, "The bytes that it keeps"]
    on_gpu: Annotated[bool, "Whether they are on a GPU"]
    has_graph: Annotated[bool, "Whether they keep an autograd graph alive"]


class Census(msgspec.Struct):
    """The storages of tensors that the job found alive, in a window that followed memory or at a failed allocation."""

    storages: Annotated[list[StorageRow], "The storages"]
    modules: Annotated[list[ModuleName], "The modules that they belong to"]
    sites: Annotated[list[Place], "The user's lines that made them"]
    is_whole: Annotated[bool, "It is false if the count stopped at its limit, or `gc.freeze()` hid objects"]
    keepers: Annotated[list[Keeper], "In a window that looked for a leak, the lines that keep tensors"] = []
    last_step_ns: Annotated[Number, "In such a window, when its last step began"] = -1
    module: Annotated[ModuleName | None, "At a failure, the module that was running"] = None
    devices: Annotated[
        list[tuple[Small, Bytes, Bytes]], "At a failure, `[device, allocated bytes, reserved bytes]` of each GPU"
    ] = []


def add_memory_window(recording: Recording, folder: Path, window: RecordedWindow) -> None:
    history = MemoryHistory("window", window.start_ns, window.end_ns or window.start_ns, window.window)
    recording.memory.histories.append(history)
    with _reporting_damage(recording):
        census = _add_census(recording, history, folder / layout.window_memory(window.window))
        history.last_step_ns = census.last_step_ns if census.last_step_ns >= 0 else None
        for each in census.keepers:
            facts = each.holder, each.bytes, each.on_gpu, each.has_graph
            recording.memory.keepers.append(KeepingLine(window.window, *facts, _site(recording, each.site)))
        if (snapshot := folder / layout.window_snapshot(window.window)).exists():
            history.segments = read_segments(snapshot)


def add_failure(recording: Recording, folder: Path, facts: OutOfMemoryEntry, job_failed_there: bool) -> None:
    """Add the log's failed allocation. `job_failed_there` covers a launcher that caught it and then ended the job."""
    moment, message = facts["time_ns"], facts.get("message", "")
    on_a_gpu = _ON_A_GPU.search(message)
    recording.memory.failure = failure = FailedAllocation(
        time_ns=moment,
        count=facts.get("count", 1),
        is_fatal=facts.get("is_fatal") or job_failed_there,
        device=int(on_a_gpu[1] or facts.get("device") or 0) if on_a_gpu else HOST,
        requested_bytes=_requested_bytes(message),
        resident_bytes=facts.get("resident_bytes"),
        message=message,
        site=_site(recording, facts.get("site")),
    )
    with _reporting_damage(recording):
        state = MemoryHistory("out_of_memory", moment, moment)
        census = _add_census(recording, state, folder / layout.LAST_STATE)
        state.storages.start[:], state.storages.end[:], state.totals = moment - 1, -1, census.devices
        failure.state, failure.module = state, recording.modules[Module(*census.module)] if census.module else -1
        if (snapshot := folder / layout.LAST_SNAPSHOT).exists():
            state.segments = read_segments(snapshot)


def _requested_bytes(message: str) -> int | None:
    request = _REQUEST.search(message)
    size = round(float(request[1]) * 1024 ** " KMGTPE".index(request[2] or " ")) if request else None
    # A negative size wraps around, to more than 63 bits hold.
    return None if size is None else min(size, np.iinfo(np.int64).max)


@contextlib.contextmanager
def _reporting_damage(recording: Recording) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, RecursionError, StepscopeError) as error:
        recording.warn(MEMORY_FILE_UNREADABLE, 1, f"A record of live tensors could not be read: {error}")


def _add_census(recording: Recording, history: MemoryHistory, path: Path) -> Census:
    census = msgspec.json.decode(path.read_bytes(), type=Census)
    modules = [*(recording.modules[Module(*module)] for module in census.modules), -1]
    sites = [*(_site(recording, site) for site in census.sites), -1]
    rows = [
        (*figures, modules[module], sites[site], -1 if name is None else recording.names[name])
        for *figures, module, site, name in census.storages
    ]
    history.storages, history.is_whole = Storages(*np.array(rows, np.int64).reshape(-1, 9).T), True
    message = "Some earlier tensors were not counted: there were too many, or gc.freeze() hid them."
    recording.warn(CENSUS_INCOMPLETE, not census.is_whole, message)
    return census


def _site(recording: Recording, site: Place | None) -> int:
    return recording.sites[Site(*site, user=True)] if site else -1
