"""The bytes in use over time, in the formats of torch's `export_memory_timeline`.

A trace does not say which tensor a block holds, so every byte is in torch's category "unknown".
"""

import gzip
import html
import json
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np
import torch

from stepscope.compat.torch_profiler.units import memory_text, time_text
from stepscope.ingest.recording import Allocations, joined
from stepscope.store.arrays import Array

_UNKNOWN = 7  # the last of torch's categories; a row of sizes has a zero before the first
_PREEXISTING, _CREATE, _DESTROY = 1, 2, 4
_WIDTH, _HEIGHT = 1000, 400


def write_memory_timeline(path: Path, windows: Sequence[Allocations], device: str) -> None:
    place = torch.device(device)
    allocations = reduce(joined, windows, Allocations())
    allocations = allocations.take(allocations.device == (-1 if place.type == "cpu" else place.index or 0))
    # On the host, torch's running total goes stale between profiles.
    before = int(allocations.allocated[0] - allocations.bytes[0]) if allocations and place.type != "cpu" else 0
    microseconds, in_use = allocations.start // 1000, before + np.cumsum(allocations.bytes)
    if path.suffix == ".html":
        text = _page(microseconds, in_use, device)
    elif path.name.endswith("raw.json.gz"):
        changes = zip(allocations.start.tolist(), allocations.bytes.tolist(), strict=True)
        rows = [[moment, _CREATE if size > 0 else _DESTROY, size, _UNKNOWN] for moment, size in changes]
        text = json.dumps([[-1, _PREEXISTING, before, _UNKNOWN], *rows] if before else rows)
    else:
        last_of_each = dict(zip(microseconds.tolist(), in_use.tolist(), strict=True))
        text = json.dumps([list(last_of_each), [[0] * (_UNKNOWN + 1) + [size] for size in last_of_each.values()]])
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())


def _page(microseconds: Array, in_use: Array, device: str) -> str:
    peak, length = int(in_use.max(initial=0)), int(np.ptp(microseconds)) if len(in_use) else 0
    across = (microseconds - microseconds[:1]) * _WIDTH // max(length, 1)
    down = _HEIGHT - in_use * _HEIGHT // max(peak, 1)
    outline = "".join(f"H{x}V{y}" for x, y in zip(across.tolist(), down.tolist(), strict=True))
    return (
        '<!doctype html><meta charset="utf-8"><title>Memory timeline</title>\n'
        f"<p>Tensor memory on {html.escape(device)}: at most {memory_text(peak)}, over {time_text(length)}</p>\n"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}"><path fill="grey" d="M0 {_HEIGHT}{outline}V{_HEIGHT}Z"/></svg>\n'
    )
