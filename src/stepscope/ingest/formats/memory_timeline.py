"""Reads the raw form of torch's `export_memory_timeline`: rows of time, action, signed bytes and category."""

import re
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from stepscope.contract.errors import StepscopeError
from stepscope.contract.layout import Category
from stepscope.ingest.files import Content, Progress, head_of
from stepscope.ingest.recording import MemoryHistory, Process, Recording, TracedAllocations

_ARRAY_OF_ROWS = re.compile(rb"(?:\xef\xbb\xbf)?\s*\[\s*\[\s*[^\s\[\]{]")
# These are in the order of torch's own. Its seventh, "autograd detail", is the gradients of activations.
_CATEGORIES = (
    Category.PARAMETERS, Category.OPTIMIZER, Category.INPUTS, Category.TEMPORARY, Category.ACTIVATIONS,
    Category.GRADIENTS, Category.TEMPORARY, Category.UNKNOWN,
)  # fmt: skip
_Row = tuple[
    Annotated[int, msgspec.Meta(ge=-1, lt=1 << 62)],
    Annotated[int, msgspec.Meta(ge=1, le=4)],
    Annotated[int, msgspec.Meta(gt=-1 << 52, lt=1 << 52)],
    Annotated[int, msgspec.Meta(ge=0, lt=len(_CATEGORIES))],
]


def is_memory_timeline(path: Path) -> bool:
    return bool(_ARRAY_OF_ROWS.match(head_of(path, 256)))


def read_memory_timeline(path: Path, progress: Progress | None) -> Recording:
    with Content(path, progress) as content:
        data = content.read_all()
    try:
        rows = msgspec.json.decode(data.decode("utf-8-sig"), type=list[_Row], strict=False)
    except msgspec.ValidationError as error:
        remedy = "torch writes the raw form to a name that ends in raw.json.gz"
        raise StepscopeError(f"{path}: not a raw memory timeline ({error}); {remedy}") from None
    except (ValueError, RecursionError) as error:
        raise StepscopeError(f"{path}: the memory timeline is cut short or damaged ({error})") from None
    time, _, size, category = np.array(rows, np.int64).T
    first = int(min(time[time >= 0], default=1))
    time = np.maximum.accumulate(np.where(time < 0, first - 1, time))
    recording = Recording(Process(origin=path.name, tool="allocator"))
    recording.allocations = TracedAllocations.of(
        time, time, thread=recording.threads["", ""], device=0, bytes=size, category=np.array(_CATEGORIES)[category]
    )
    recording.memory.histories.append(MemoryHistory("timeline", first, max(first, int(time[-1])), is_whole=True))
    return recording
