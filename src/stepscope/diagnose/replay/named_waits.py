"""The work that each sync waits for, where the capture names its stream or its event."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from stepscope.diagnose.replay.recorded_steps import STREAMS_PER_DEVICE, RecordedSteps
from stepscope.store.arrays import Array


@dataclass
class NamedWaits:
    """The work that calls and other work wait for. Calls are rows of `RecordedSteps.events`, and work of its `work`."""

    of_calls: dict[int, list[int]] = field(default_factory=dict)
    of_work: dict[int, list[int]] = field(default_factory=dict)
    # Each pair is work that waits for an event whose stream is not known, and the time since when.
    unknown_events: list[tuple[int, int]] = field(default_factory=list)


def named_waits(recorded: RecordedSteps, issued: Array) -> NamedWaits:
    found, streams, last_of_launch = NamedWaits(), _Streams(recorded.work["stream"], issued), _last_of_launch(recorded)

    def work_of(mark: Array) -> list[int]:
        rows = mark[mark >= 0]
        return sorted({*rows.tolist(), *last_of_launch[rows].tolist()})

    names = "call", "time", "kind", "device", "stream", "event_stream", "event_time"
    columns = (recorded.syncs[name].tolist() for name in names)
    for call, called, kind, device, stream, event_stream, event_time in zip(*columns, strict=True):
        if kind == "device" and device >= 0:
            found.of_calls[call] = work_of(streams.device_mark(device, called))
        elif kind == "stream" and stream >= 0:
            found.of_calls[call] = work_of(streams.mark(stream, called))
        elif kind == "event" and event_stream >= 0:
            found.of_calls[call] = work_of(streams.mark(event_stream, event_time))
        elif kind == "stream_wait":
            waiting = streams.next_work(stream, called)
            if event_stream >= 0:
                streams.join(stream, called, mark := streams.mark(event_stream, event_time))
                if waiting >= 0:
                    found.of_work.setdefault(waiting, []).extend(work_of(mark))
            elif waiting >= 0:
                found.unknown_events.append((waiting, called))
    return found


class _Streams:
    """Follows which work each stream has waited for.

    A mark stands for a point in one stream's order. It holds every stream's last row that is done by then, or -1.
    """

    def __init__(self, stream: Array, issued: Array) -> None:
        keys, first = np.unique(stream, return_index=True)
        self._keys, self._issued, self._bounds = keys, issued, np.append(first, len(stream)).tolist()
        self._column = {key: column for column, key in enumerate(keys.tolist())}
        # What a stream has waited for since its last work, by the stream and that work's row.
        self._joined: dict[tuple[int, int], list[tuple[int, Array]]] = defaultdict(list)

    def _around(self, stream: int, time: int) -> tuple[int, int]:
        """Return the stream's last work that was issued by that time, and its next, or -1 for either."""
        if (column := self._column.get(stream)) is None:
            return -1, -1
        first, stop = self._bounds[column : column + 2]
        row = first + int(np.searchsorted(self._issued[first:stop], time, side="right"))
        return row - 1 if row > first else -1, row if row < stop else -1

    def next_work(self, stream: int, time: int) -> int:
        return self._around(stream, time)[1]

    def mark(self, stream: int, time: int) -> Array:
        last = self._around(stream, time)[0]
        waited = (mark for since, mark in reversed(self._joined[stream, last]) if since <= time)
        mark: Array = next(waited, np.full(len(self._keys), -1)).copy()
        if last >= 0:
            mark[self._column[stream]] = last
        return mark

    def device_mark(self, device: int, time: int) -> Array:
        own = self._keys[self._keys // STREAMS_PER_DEVICE == device].tolist()
        mark: Array = np.max([np.full(len(self._keys), -1), *(self.mark(stream, time) for stream in own)], axis=0)
        return mark

    def join(self, stream: int, time: int, mark: Array) -> None:
        """Make a stream wait for a mark. Calls must come in order of time."""
        joined = np.maximum(self.mark(stream, time), mark)
        self._joined[stream, self._around(stream, time)[0]].append((time, joined))


def _last_of_launch(recorded: RecordedSteps) -> Array:
    """A graph runs on streams of its own choice, and the stream that launched it waits for all of it."""
    launch = recorded.work["launch"]
    order = np.lexsort((recorded.work["end"], launch))
    last = order[np.searchsorted(launch[order], launch, side="right") - 1]
    return np.where(launch >= 0, last, np.arange(len(launch)))
