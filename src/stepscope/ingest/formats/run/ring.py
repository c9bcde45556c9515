"""Reads a ring that the flight recorder saved: a line of JSON, and then an entry for each begin and each end."""

from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.layout import RingKind
from stepscope.contract.warnings import RING_NAMES_LOST, RING_RANGES_OPEN, RING_THREADS_LOST, TRUNCATED
from stepscope.ingest.files import Content, head_of
from stepscope.ingest.formats.run.records import Count
from stepscope.ingest.recording import EVALUATES_A_NODE, EventKind, Events, Process, Recording
from stepscope.store.arrays import Array

ENTRY_FIELDS = (
    ("time", "<i8", "The time, in ticks"),
    ("range", "<u4", "An end belongs to the beginning before it that has the same value here, on any thread"),
    ("sequence", "<u4", "Autograd's sequence number plus 1, or 0"),
    ("thread", "<u4", "The system's id of the thread"),
    ("name", "<u2", "A position in `names`"),
    (
        "forward_thread",
        "u1",
        "For an autograd node, torch's id of the thread of its forward, wrapped to lie between 1 and 255. Otherwise 0",
    ),
    ("kind", "u1", "What the entry marks"),
)
_ENTRY = np.dtype([(name, kind) for name, kind, _ in ENTRY_FIELDS])
_BEGINNING = f'{{"format": "{layout.RING_FORMAT}"'.encode()
_NOT_KEPT = "(name not kept)"


class RingHeader(msgspec.Struct):
    """A saved buffer of the flight recorder.

    The file has one line of JSON and then binary entries, of which those of one thread are in order. The line begins
    with `{"format": "stepscope-ring"`, and has these keys too.
    """

    pid: Annotated[Count, "The process"]
    thread: Annotated[Count, "The thread that runs the steps"]
    clock: Annotated[
        list[tuple[Count, Count]],
        msgspec.Meta(min_length=2),
        "`[ticks, time]` readings, between which an entry's ticks are interpolated",
    ]
    since_ns: Annotated[Count, "The start of the period in which no thread's entries are missing"]
    until_ns: Annotated[Count, "The end of that period"]
    entries: Annotated[Count, "The number of entries that follow"]
    begun: Annotated[Count, "The operators that have entered a buffer since the process began"]
    unrecorded: Annotated[Count, "The operators since then of threads that had no buffer"]
    names: Annotated[list[str], "The names of operators and labels. Position 0 stands for a name that was not kept"]


def is_ring(path: Path) -> bool:
    return head_of(path, len(_BEGINNING)) == _BEGINNING


class RingFile:
    """A ring's entries, with their times converted from the processor's ticks to nanoseconds."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        with Content(path) as content:
            data = content.read_rest()
        start = data.find(b"\n") + 1 or len(data)
        try:
            self._header = header = msgspec.json.decode(data[:start], type=RingHeader)
        except (ValueError, RecursionError) as error:
            raise StepscopeError(f"{path}: the first line of this saved stall is damaged ({error})") from None
        self._entries = np.frombuffer(data, _ENTRY, min((len(data) - start) // _ENTRY.itemsize, header.entries), start)
        ticks, time = (clock := np.array(header.clock)).T - clock[0, :, None]
        self._entries["time"] = np.interp(self._entries["time"] - clock[0, 0], ticks, time)  # relative, for precision
        self._entries["time"] += clock[0, 1]
        self.since_ns, self.until_ns = header.since_ns, header.until_ns
        self.thread = str(header.pid), str(header.thread)
        self.operators = self.begun_between(0, self.until_ns)

    def begun_between(self, start_ns: int, end_ns: int) -> int:
        return int(np.count_nonzero(self._between(start_ns, end_ns) & (self._entries["kind"] != RingKind.END)))

    def recording(self, start_ns: int, end_ns: int) -> Recording:
        recording = Recording(Process(self.name, pid=self._header.pid, tool="ring"))
        recording.events = self.events(recording, start_ns, end_ns)
        return recording

    def events(self, recording: Recording, start_ns: int, end_ns: int) -> Events:
        """Return the events that began between two times. One that had not ended by the second is cut off there."""
        header, end_ns = self._header, min(end_ns, self.until_ns)
        entries = self._entries[self._between(start_ns, self.until_ns)]
        entries = entries[np.argsort(entries["time"], kind="stable")]
        begins, ends = _pair(entries)
        begins, ends = (each[entries["time"][begins] <= end_ns] for each in (begins, ends))
        missing = header.entries - len(self._entries)
        recording.warn(TRUNCATED, missing > 0, f"{self.name} is cut short: {missing:,} of its entries are lost.")
        if missing:  # a lost end would pass for an operator that hangs
            begins, ends = begins[ends >= 0], ends[ends >= 0]
        order = np.lexsort([begins, entries["thread"][begins]])
        begins, ends = begins[order], ends[order]
        begun = entries[begins]
        self._report(recording, begun, open_count=int(np.count_nonzero(ends < 0)))
        tids, thread = np.unique(begun["thread"], return_inverse=True)
        threads = np.array([recording.threads[str(header.pid), str(tid)] for tid in tids], np.int32)
        numbers, name = np.unique(begun["name"], return_inverse=True)
        texts = [header.names[number] if 0 < number < len(header.names) else _NOT_KEPT for number in numbers]
        _number_evaluations(begun, np.array([text.startswith(EVALUATES_A_NODE) for text in texts], bool)[name])
        sequence = begun["sequence"].astype(np.int64) - 1
        return Events.of(
            start=begun["time"],
            end=np.where(ends < 0, end_ns, entries["time"][ends].clip(max=end_ns)),
            thread=threads[thread],
            code=np.array([recording.names[text] for text in texts], np.int32)[name],
            kind=np.where(begun["kind"] == RingKind.LABEL, EventKind.ANNOTATION, EventKind.OPERATOR),
            external_id=begins,  # this orders events that start in the same nanosecond
            sequence=sequence,
            forward_thread=np.where(sequence < 0, -1, begun["forward_thread"].astype(np.int32)),
        )

    def _between(self, start_ns: int, end_ns: int) -> Array:
        between: Array = (self._entries["time"] >= start_ns) & (self._entries["time"] <= end_ns)
        return between

    def _report(self, recording: Recording, begun: Array, open_count: int) -> None:
        recording.warn(
            RING_RANGES_OPEN,
            open_count,
            "Operators or ranges had not ended when the stall was saved, and are taken to end there.",
        )
        recording.warn(
            RING_NAMES_LOST,
            int(np.count_nonzero(begun["name"] == 0)),
            f"The program made more distinct labels than the flight recorder keeps; later ones are `{_NOT_KEPT}`.",
        )
        recording.warn(
            RING_THREADS_LOST,
            self._header.unrecorded,
            "More threads ran operators at once than the flight recorder can follow, and the operators of the rest "
            "were not recorded.",
        )


def _pair(entries: Array) -> tuple[Array, Array]:
    """Return the row of each begin, and that of its end or -1. The next entry of the same range is its end."""
    order = np.argsort(entries["range"], kind="stable")
    is_end, same = entries["kind"][order] == RingKind.END, np.diff(entries["range"][order]) == 0
    is_ended, is_last = np.append(same & is_end[1:], False)[: len(order)], np.append(~same, True)[: len(order)]
    # Another begin in its place means that its end was on a thread whose entries are lost.
    kept = ~is_end & (is_ended | is_last)
    return order[kept], np.where(is_ended, np.roll(order, -1), -1)[kept]


def _number_evaluations(begun: Array, is_evaluation: Array) -> None:
    """Copy each backward node's sequence number to the range that evaluates it, as torch's traces do."""
    latest = np.maximum.accumulate(np.where(is_evaluation, np.arange(len(begun)), -1))
    nodes = np.flatnonzero((begun["forward_thread"] > 0) & (latest >= 0))
    nodes = nodes[begun["thread"][latest[nodes]] == begun["thread"][nodes]]
    for column in ("sequence", "forward_thread"):
        begun[column][latest[nodes]] = begun[column][nodes]
