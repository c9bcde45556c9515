"""Turns a trace into a recording or adds it to one, and says what had to be left out or mended."""

import re
from contextlib import closing
from pathlib import Path
from typing import Any

from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import EVENTS_WITHOUT_TIME, JOINED_FILES, REPAIRED_EVENTS, UNREADABLE_EVENTS
from stepscope.ingest.files import Content, Progress, head_of
from stepscope.ingest.formats import chrome_trace
from stepscope.ingest.formats.kineto.columns import TraceColumns
from stepscope.ingest.formats.kineto.events import FAILED_ADDRESS
from stepscope.ingest.formats.kineto.stream import TraceStream
from stepscope.ingest.recording import Allocations, Device, FailedAllocation, Process, Recording, Recordings, joined

_BEGINNING = re.compile(rb'(?:\xef\xbb\xbf)?\s*[\[{].*?"(?:traceEvents|deviceProperties|ph)"\s*:', re.DOTALL)
_OUR_EXPORT = re.compile(rb'\{"displayTimeUnit": "ms", "baseTimeNanoseconds": -?\d+, "traceEvents": \[\n\{"ph":"M",')


def is_trace(path: Path) -> bool:
    return bool(_BEGINNING.match(head_of(path)))


def is_our_export(path: Path) -> bool:
    return bool(_OUR_EXPORT.match(head_of(path)))


def read_traces(path: Path, progress: Progress | None = None) -> Recordings:
    """Read each trace in a file. There are several if files were concatenated."""
    with Content(path, progress) as content:
        stream = TraceStream(content)
        yield _next_process(stream, content)
        while stream.is_followed:
            yield _next_process(stream, content)


def add_trace(
    recording: Recording, path: Path, progress: Progress | None, shift_ns: int = 0, with_modules: bool = True
) -> None:
    """Add a file's first trace to a recording, with `shift_ns` added to its times."""
    with Content(path, progress) as content:
        stream = TraceStream(content)
        _add_next(recording, stream, content, shift_ns, with_modules)
    recording.warn(JOINED_FILES, stream.is_followed, f"Only the first of the traces in {path.name} was read.")


def _next_process(stream: TraceStream, content: Content) -> Recording | StepscopeError:
    recording = Recording(Process(origin=content.path.name))
    _add_next(recording, stream, content, shift_ns=0, with_modules=True)
    if not (recording.events or recording.device_events or recording.frames):
        return stream.error(_why_empty(stream))
    distributed = stream.metadata("distributedInfo")
    recording.process.rank = _whole_number(distributed, "rank")
    recording.process.world_size = _whole_number(distributed, "world_size")
    if recording.events:
        pid = list(recording.threads)[recording.events.thread[0]][0]
        recording.process.pid = _whole_number({"pid": pid}, "pid")
    return recording


def _add_next(recording: Recording, stream: TraceStream, content: Content, shift_ns: int, with_modules: bool) -> None:
    with closing(TraceColumns(recording, with_modules)) as columns:
        for batch in stream:
            columns.add(batch)
    base = str(stream.metadata("baseTimeNanoseconds"))
    origin_ns = shift_ns + (int(base) if base.isdecimal() and len(base) < 20 and int(base) < 1 << 62 else 0)
    recording.events = joined(recording.events, columns.finish(columns.events, origin_ns))
    recording.device_events = joined(recording.device_events, columns.finish(columns.device_events, origin_ns))
    _add_allocations(recording, columns.finish(columns.allocations, origin_ns))
    recording.frames = joined(recording.frames, columns.finish(columns.frames, origin_ns))
    recording.module_calls = joined(recording.module_calls, columns.finish(columns.module_calls, origin_ns))
    recording.message_events = joined(recording.message_events, columns.finish(columns.message_events, origin_ns))
    recording.devices = _devices(stream.metadata("deviceProperties")) or recording.devices
    recording.has_subgroups |= _has_subgroups(stream.metadata("distributedInfo"))
    _report_losses(recording, content.path.name, stream, columns, None if stream.is_followed else content.damage)


def _add_allocations(recording: Recording, allocations: Allocations) -> None:
    if failed := allocations.take(has_failed := allocations.address == FAILED_ADDRESS):
        last = failed.start.argmax()
        moment, device, size = (int(column[last]) for column in (failed.start, failed.device, failed.bytes))
        recording.memory.failure = FailedAllocation(moment, len(failed), None, device, size)
        allocations = allocations.take(~has_failed)
    recording.allocations = joined(recording.allocations, allocations)


def _whole_number(holder: Any, key: str) -> int | None:
    value = str(holder.get(key)).removesuffix(".0") if isinstance(holder, dict) else ""
    return int(value) if value.isdecimal() and len(value) < 19 else None


def _has_subgroups(distributed: Any) -> bool:
    groups = distributed.get("pg_config") if isinstance(distributed, dict) else None
    sizes = [_whole_number(group, "pg_size") or 0 for group in groups] if isinstance(groups, list) else []
    return any(1 < size < (_whole_number(distributed, "world_size") or 0) for size in sizes)


def _devices(properties: Any) -> list[Device]:
    return [
        Device(
            number,
            str(device.get("name") or "") or None,
            _whole_number(device, "totalGlobalMem"),
            _whole_number(device, "numSms"),
        )
        for device in (properties if isinstance(properties, list) else [])
        if (number := _whole_number(device, "id")) is not None
    ]


def _why_empty(stream: TraceStream) -> str:
    if stream.read:
        return f"none of its {stream.read:,} events is an operator, annotation or kernel from torch.profiler"
    if stream.unreadable:
        return "none of its events is readable"
    return "the trace has no events" if stream.complete else "the trace is cut short before its first event"


def _report_losses(
    recording: Recording, name: str, stream: TraceStream, columns: TraceColumns, damage: str | None
) -> None:
    if not stream.complete:
        cause = damage or "it ends inside its events"
        chrome_trace.report_cut_short(recording, name, cause, stream.read, stream.bytes_after_last_event)
    else:
        chrome_trace.report_damage_after_events(recording, name, damage)
    recording.warn(
        REPAIRED_EVENTS,
        stream.repaired,
        "Events that were not valid JSON (a bare quote, a bad byte or value) were repaired and kept.",
    )
    recording.warn(
        UNREADABLE_EVENTS,
        stream.unreadable + columns.unusable,
        "Events that were beyond repair, or had no usable time or size, were left out.",
    )
    recording.warn(
        EVENTS_WITHOUT_TIME,
        columns.unstamped,
        "Events that are stamped 0, because the profiler could not take their time, were left out.",
    )
    chrome_trace.report_skipped_events(recording, columns.backwards, columns.unknown, columns.unknown_categories)
