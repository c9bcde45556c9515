"""Adds NVTX ranges and marks to a recording: as operators, as annotations, or as Python stacks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from stepscope.contract.layout import AnnotationKind
from stepscope.contract.units import as_utf8
from stepscope.contract.warnings import RANGES_LEFT_OPEN, UNREADABLE_MARKERS
from stepscope.ingest.formats.nvidia import pyprof_markers, torch_markers
from stepscope.ingest.formats.nvidia.activity import UNNAMED
from stepscope.ingest.formats.nvidia.sqlite import Block, Rows, gathered
from stepscope.ingest.formats.nvidia.torch_markers import Dialect, TorchMarker
from stepscope.ingest.recording import Annotations, EventKind, Events, Inputs, Recording, Spans, joined
from stepscope.store.arrays import Array, Pool

# This stands for the end of a range that was open when the capture stopped.
NEVER = -(1 << 62)


class RangeOrigin(NamedTuple):
    """Who emitted a range, and how."""

    kind: AnnotationKind
    pid: int
    tid: int
    domain: str | None


class _Meaning(NamedTuple):
    """What a text stands for, as codes into the recording's pools."""

    code: int = -1
    kind: int = EventKind.ANNOTATION
    inputs: int = -1
    stack: int = -1
    line: int = -1
    is_label: int = False
    is_unreadable: int = False


def ranges_of(blocks: Iterable[Block]) -> Rows:
    """Join blocks of starts and ends. The numbers gain the sequence number, and each key ends with a `TorchMarker`."""
    markers: Pool[TorchMarker] = Pool()

    def with_markers(block: Block) -> Block:
        sequence, marker = torch_markers.split_all(block.texts, len(block.numbers[0]), markers)
        return Block([*block.numbers, sequence], [*block.keys, marker])

    rows = gathered(map(with_markers, blocks), 3)
    listed = list(markers)
    return rows._replace(keys=[(*origin, listed[marker]) for *origin, marker in rows.keys])


def add_ranges(recording: Recording, rows: Rows, origin_of: Callable[..., RangeOrigin]) -> None:
    """Add what `ranges_of` gave. `origin_of` takes the parts of a key that come before its marker."""
    start, end, sequence = rows.numbers
    if not len(start):
        return
    markers, origins = [key[-1] for key in rows.keys], [origin_of(*key[:-1]) for key in rows.keys]

    def column(values: Sequence[int], dtype: type[np.int8 | np.int32] = np.int32) -> Array:
        return np.array(values, dtype)[rows.key]

    how = column([origin.kind for origin in origins], np.int8)
    thread = column([recording.threads[str(origin.pid), str(origin.tid)] for origin in origins])
    end[how == AnnotationKind.MARK] = start[how == AnnotationKind.MARK]
    _close_open_ranges(recording, start, end)
    meanings = _meanings(recording, markers, origins)
    code, kind, inputs, stack, line, is_label, is_unreadable = map(column, zip(*meanings, strict=True))
    for row in np.flatnonzero((is_label > 0) & (sequence >= 0)):
        code[row] = recording.names[markers[rows.key[row]].whole_text(sequence[row])]
    recording.warn(
        UNREADABLE_MARKERS,
        int(is_unreadable.sum()),
        "PyProf markers are not Python literals, so their arguments or stacks are unknown.",
    )

    nested = np.flatnonzero((how == AnnotationKind.RANGE) & (code >= 0))
    events = Events.of(
        start[nested],
        end[nested],
        thread=thread[nested],
        code=code[nested],
        kind=kind[nested],
        inputs=inputs[nested],
        sequence=np.where(kind[nested] == EventKind.OPERATOR, sequence[nested], -1),
    )
    torch_markers.mark_autograd_nodes(events, list(recording.names))
    recording.events = joined(recording.events, events)
    recording.whole_stacks = Spans(start, end, thread, stack).take(stack >= 0)
    recording.lines = Spans(start, end, thread, line).take(line >= 0)
    domain = column([recording.names[origin.domain] if origin.domain else -1 for origin in origins])
    recording.annotations = Annotations(start, end, thread, code, how, domain, inputs).take(is_label > 0)


def _close_open_ranges(recording: Recording, start: Array, end: Array) -> None:
    is_open = end == NEVER
    ends = (start, end, recording.events.end, recording.device_events.end)
    end[is_open] = max(each.max(initial=NEVER) for each in ends)
    recording.warn(
        RANGES_LEFT_OPEN,
        int(np.count_nonzero(is_open)),
        "NVTX ranges were still open when the capture stopped, and are taken to end with it.",
    )


def _meanings(recording: Recording, markers: list[TorchMarker], origins: list[RangeOrigin]) -> Iterator[_Meaning]:
    nests = [origin.kind == AnnotationKind.RANGE for origin in origins]
    dialect = Dialect(marker for marker, nested in zip(markers, nests, strict=True) if nested)

    @cache
    def meaning(marker: TorchMarker, nested: bool) -> _Meaning:
        if nested and dialect.wrote(marker):
            shapes = torch_markers.shapes(marker)
            inputs = recording.inputs[Inputs(shapes, None, None, None)] if shapes else -1
            return _Meaning(recording.names[dialect.name(marker) or UNNAMED], dialect.kind(marker), inputs)
        if nested and pyprof_markers.looks_like_one(marker.name):
            return _pyprof_meaning(recording, marker.name)
        return _Meaning(recording.names[marker.whole_text(0) or UNNAMED], is_label=True)

    return map(meaning, markers, nests)


def _pyprof_meaning(recording: Recording, marker: str) -> _Meaning:
    match pyprof_markers.parse(marker):
        case pyprof_markers.StackMarker(frames):
            stack = line = -1
            for frame in frames:
                stack = recording.stacks[stack, recording.sites[frame]]
                line = recording.sites[frame] if frame.user else line
            return _Meaning(stack=stack, line=line)
        case pyprof_markers.ModuleMarker(description):
            return _Meaning(recording.names[as_utf8(description)])
        case pyprof_markers.CallMarker(name, inputs):
            code = recording.inputs[inputs] if inputs else -1
            return _Meaning(recording.names[as_utf8(name)], EventKind.OPERATOR, code, is_unreadable=not inputs)
    return _Meaning(recording.names[marker], is_label=True, is_unreadable=True)
