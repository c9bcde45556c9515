"""Turns one MXNet profile into a recording, and says what had to be left out or mended."""

from pathlib import Path

from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import (
    DAMAGED_GZIP,
    MXNET_PROFILE,
    NEGATIVE_DURATIONS,
    REPAIRED_EVENTS,
    TRUNCATED,
    UNKNOWN_CATEGORIES,
    UNMATCHED_BEGINS,
    UNMATCHED_ENDS,
    UNREADABLE_EVENTS,
)
from stepscope.ingest.files import Content, Progress
from stepscope.ingest.formats.mxnet.columns import Columns
from stepscope.ingest.formats.mxnet.stream import EventStream
from stepscope.ingest.recording import Process, Recording


def read_profile(path: Path, progress: Progress | None = None) -> Recording:
    columns = Columns()
    with Content(path, progress) as content:
        stream = EventStream(content)
        for block in stream:
            columns.add(block)
    recording = Recording(Process(path.name, tool="mxnet", device_name=", ".join(columns.devices()) or None))
    columns.fill(recording)
    if not (recording.events or recording.annotations or recording.counters):
        raise StepscopeError(f"{path}: the MXNet profile has no whole and readable operator, task or counter")
    recording.warn(
        MXNET_PROFILE,
        1,
        "An MXNet profile has no steps, phases, modules, lines, shapes or kernels. "
        "Operators on a GPU are timed from the host, and count as CPU time. Tasks, API calls and memory are in "
        "the tables `annotations` and `counters`.",
    )
    _report_file(recording, path.name, stream, content.damage)
    _report_events(recording, stream, columns)
    return recording


def _report_file(recording: Recording, name: str, stream: EventStream, damage: str | None) -> None:
    if stream.is_closed:
        recording.warn(DAMAGED_GZIP, bool(damage), f"{name}: {damage}, so some of its figures may be wrong.")
    elif damage or stream.bytes_after_last_event:
        recording.warn(
            TRUNCATED,
            1,
            f"{name} is incomplete: {damage or 'it ends inside an event'}. {stream.read:,} whole events were read; "
            f"the {stream.bytes_after_last_event:,} bytes after them, and whatever followed, are lost.",
        )
    else:
        recording.warn(
            TRUNCATED,
            1,
            f"{name} has no closing bracket, as when continuous mode ends without a final dump(). Its "
            f"{stream.read:,} events were read; the last moments may be missing.",
        )


def _report_events(recording: Recording, stream: EventStream, columns: Columns) -> None:
    recording.warn(
        REPAIRED_EVENTS,
        stream.repaired,
        "Events whose names were not valid JSON (a bare quote, a backslash, a cut character) were repaired and kept.",
    )
    recording.warn(
        UNREADABLE_EVENTS,
        stream.unreadable + columns.unusable,
        "Events that were beyond repair, or had no usable time or value, were left out.",
    )
    recording.warn(UNMATCHED_BEGINS, columns.unmatched_begins, "Spans that begin and never end were left out.")
    recording.warn(UNMATCHED_ENDS, columns.unmatched_ends, "Spans that end and never began were left out.")
    recording.warn(NEGATIVE_DURATIONS, columns.backwards, "Events that end before they start were left out.")
    phases = ", ".join(repr(phase[:40]) for phase in sorted(columns.unknown)[:5])
    recording.warn(UNKNOWN_CATEGORIES, columns.unknown.total(), f"Events of unknown kinds were left out: {phases}.")
