"""Joins the trace files of some windows into one, copying their events as text."""

import gzip
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from stepscope.compat.torch_profiler.mending import mend_names
from stepscope.contract.errors import StepscopeError

_CHUNK_BYTES = 1 << 20
_ARRAY_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_ARRAY_END = re.compile(rb'\s*\]\s*,(?=\s*"traceName")')
_TIME_BASE = re.compile(rb'"baseTimeNanoseconds"\s*:\s*(\d+)')


class _Parts(NamedTuple):
    metadata: dict[str, Any]
    events_start: int
    events_end: int


def write_chrome_trace(path: Path, traces: Sequence[Path], metadata: Mapping[str, object]) -> None:
    """One process stamps all its traces from the same base, so their times need no change."""
    parts = [_find_parts(trace) for trace in traces]
    header: dict[str, object] = {"schemaVersion": 1}
    for each in (*(part.metadata for part in parts), metadata, {"traceName": str(path)}):
        header |= each
    header.pop("traceEvents", None)
    with gzip.open(path, "wb", compresslevel=6) if path.suffix == ".gz" else path.open("wb") as output:
        output.write(json.dumps(header, default=_plain).removesuffix("}").encode() + b',\n"traceEvents": [')
        separator = b""
        for trace, (_, start, end) in zip(traces, parts, strict=True):
            if start < end:
                output.write(separator)
                separator = b","
                with trace.open("rb") as source:
                    output.writelines(map(mend_names, _chunks(source, start, end)))
        output.write(b"\n]}\n")


def _find_parts(trace: Path) -> _Parts:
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
    except ValueError:  # torch does not check what a program adds
        base = _TIME_BASE.search(around_events)
        metadata = {"baseTimeNanoseconds": int(base[1])} if base else {}
    return _Parts(metadata, start.end(), tail_start + ends[-1].start())


def _chunks(source: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    """Each but the last ends with an event, so that no name is cut."""
    source.seek(start)
    rest = b""
    while more := source.read(min(_CHUNK_BYTES, end - source.tell())):
        whole, boundary, rest = (rest + more).rpartition(b"},\n")
        yield whole + boundary
    yield rest


def _plain(value: Any) -> object:
    """Lists of ranks are often NumPy's."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
