"""Writes a window's trace, and its list of the GPU's work, under the names that xformers gives them."""

import csv
import gzip
import os
import re
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from stepscope.capture.torch_internals.program import place_among_ranks

if TYPE_CHECKING:
    from stepscope.ingest.recording import Recording

_DEVICE_EVENT = re.compile(rb'"cat":\s*"(?:kernel|gpu_mem)')
_CHUNK_BYTES = 1 << 20


def worker_name() -> str:
    name = f"{socket.gethostname()}_{os.getpid()}"
    if place := place_among_ranks():
        return f"rank{place['rank']:0{len(str(place['world_size'] - 1))}}_{name}"
    return name


def write(trace: Path, folder: Path, worker: str, read: Callable[[], "Recording"]) -> "Recording | None":
    """The trace is read only if it has work of a GPU to list, and is then returned."""
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{worker}.{time.time_ns()}"
    kernels = folder / f"kernels_{stem}.csv"
    if _compress_and_look_for_device_work(trace, folder / f"{stem}.pt.trace.json.gz"):
        _list_device_work(recording := read(), kernels)
        return recording
    kernels.touch()
    return None


def _compress_and_look_for_device_work(trace: Path, target: Path) -> bool:
    found = False
    with trace.open("rb") as plain, gzip.open(target, "wb", compresslevel=3) as compressed:
        while chunk := plain.read(_CHUNK_BYTES) + plain.readline():
            compressed.write(chunk)
            found = found or bool(_DEVICE_EVENT.search(chunk))
    return found


def _list_device_work(recording: "Recording", target: Path) -> None:
    names, work = list(recording.names), recording.device_events
    work = work.take(work.end > work.start)
    microseconds = (work.end - work.start) / 1000
    with target.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file).writerows(zip(map(names.__getitem__, work.code.tolist()), microseconds.tolist(), strict=True))
