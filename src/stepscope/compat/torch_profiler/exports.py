"""Writes a profile's Chrome trace and its memory timeline, in torch's formats.

A trace does not say which tensor a block holds, so every byte of the timeline is in torch's category "unknown".
"""

import gzip
import html
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from stepscope.compat.torch_profiler.events import time_text
from stepscope.compat.torch_profiler.table import memory_text
from stepscope.contract.errors import StepscopeError
from stepscope.ingest.recording import Allocations, joined
from stepscope.store.arrays import Array

_CHUNK_BYTES = 1 << 20
_ARRAY_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_ARRAY_END = re.compile(rb'\s*\]\s*,(?=\s*"traceName")')
_TIME_BASE = re.compile(rb'"baseTimeNanoseconds"\s*:\s*(\d+)')
# The key that follows a name tells where it ends: the first is that of a trace, the second of an execution trace.
_DOUBTFUL_NAME = re.compile(rb'"name": "(?![ !#-\[\]-~]*+"[,\n])((?s:.){0,4096}?)",(?=\s*"(?:pid|ctrl_deps)": )')
_UNKNOWN_CATEGORY = 7  # This is the last of torch's categories. A row of sizes has a zero before the first category.
_PREEXISTING, _CREATE, _DESTROY = 1, 2, 4  # These are torch's numbers for the actions in a raw timeline.
_WIDTH, _HEIGHT = 1000, 400


class _TraceParts(NamedTuple):
    metadata: dict[str, Any]
    events_start: int
    events_end: int


def write_chrome_trace(path: Path, traces: Sequence[Path], metadata: Mapping[str, object]) -> None:
    """Join traces into one, copying their events as text. All traces of one process have the same time base."""
    parts = [_find_parts(trace) for trace in traces]
    header: dict[str, object] = {"schemaVersion": 1}
    for part in parts:
        header |= part.metadata
    header |= {**metadata, "traceName": str(path)}
    header.pop("traceEvents", None)
    with gzip.open(path, "wb", compresslevel=6) if path.suffix == ".gz" else path.open("wb") as output:
        output.write(json.dumps(header, default=_as_builtin).removesuffix("}").encode() + b',\n"traceEvents": [')
        separator = b""
        for trace, (_, start, end) in zip(traces, parts, strict=True):
            if start < end:
                output.write(separator)
                separator = b","
                with trace.open("rb") as source:
                    output.writelines(map(mend_names, _chunks(source, start, end)))
        output.write(b"\n]}\n")


def write_memory_timeline(path: Path, windows: Sequence[Allocations], device: str) -> None:
    place = torch.device(device)
    allocations = reduce(joined, windows, Allocations())
    allocations = allocations.take(allocations.device == (-1 if place.type == "cpu" else place.index or 0))
    # On the host, torch's running total goes stale between profiles.
    before = int(allocations.allocated[0] - allocations.bytes[0]) if allocations and place.type != "cpu" else 0
    microseconds, in_use = allocations.start // 1000, before + np.cumsum(allocations.bytes)
    if path.suffix == ".html":
        text = _timeline_page(microseconds, in_use, device)
    elif path.name.endswith("raw.json.gz"):
        changes = zip(allocations.start.tolist(), allocations.bytes.tolist(), strict=True)
        rows = [[moment, _CREATE if size > 0 else _DESTROY, size, _UNKNOWN_CATEGORY] for moment, size in changes]
        text = json.dumps([[-1, _PREEXISTING, before, _UNKNOWN_CATEGORY], *rows] if before else rows)
    else:
        last_of_each = dict(zip(microseconds.tolist(), in_use.tolist(), strict=True))
        text = json.dumps(
            [list(last_of_each), [[0] * (_UNKNOWN_CATEGORY + 1) + [size] for size in last_of_each.values()]]
        )
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())


def mend_names(text: bytes) -> bytes:
    """Make names valid JSON. torch writes quotes bare, and takes some Python frames' names from freed memory."""
    return _DOUBTFUL_NAME.sub(_mended, text)


def _find_parts(trace: Path) -> _TraceParts:
    with trace.open("rb") as source:
        head = b""
        while not (start := _ARRAY_START.search(head)) and (more := source.read(_CHUNK_BYTES)):
            head += more
        tail_start = source.seek(max(0, source.seek(0, os.SEEK_END) - _CHUNK_BYTES // 16))
        tail = source.read()
    ends = list(_ARRAY_END.finditer(tail))
    if not (start and ends):
        raise StepscopeError(f"{trace}: torch did not finish writing this trace")
    around_events = head[: start.start()] + tail[ends[-1].end() :]
    try:
        metadata = json.loads(around_events.decode(errors="replace"), strict=False)
    except ValueError:  # torch does not check the metadata that a program adds.
        base = _TIME_BASE.search(around_events)
        metadata = {"baseTimeNanoseconds": int(base[1])} if base else {}
    return _TraceParts(metadata, start.end(), tail_start + ends[-1].start())


def _chunks(source: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    """Read a range of a file in chunks that end between events, so that no name is cut."""
    source.seek(start)
    rest = b""
    while more := source.read(min(_CHUNK_BYTES, end - source.tell())):
        whole, boundary, rest = (rest + more).rpartition(b"},\n")
        yield whole + boundary
    yield rest


def _as_builtin(value: Any) -> object:
    """Convert metadata that JSON does not know, such as a NumPy array of ranks."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _mended(found: re.Match[bytes]) -> bytes:
    try:
        name = json.loads(b'"%s"' % found[1])
    except ValueError:
        name = found[1].decode(errors="replace")
    return b'"name": %s,' % json.dumps(name).encode()


def _timeline_page(microseconds: Array, in_use: Array, device: str) -> str:
    peak, length = int(in_use.max(initial=0)), int(np.ptp(microseconds)) if len(in_use) else 0
    across = (microseconds - microseconds[:1]) * _WIDTH // max(length, 1)
    down = _HEIGHT - in_use * _HEIGHT // max(peak, 1)
    outline = "".join(f"H{x}V{y}" for x, y in zip(across.tolist(), down.tolist(), strict=True))
    return (
        '<!doctype html><meta charset="utf-8"><title>Memory timeline</title>\n'
        f"<p>Tensor memory on {html.escape(device)}: at most {memory_text(peak)}, over {time_text(length)}</p>\n"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}"><path fill="grey" d="M0 {_HEIGHT}{outline}V{_HEIGHT}Z"/></svg>\n'
    )
