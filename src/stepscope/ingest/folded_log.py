"""The file `folded.json`: the totals, step times and stalls of a long log's segments."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.store.schema import OWNER, STEP_KINDS, TABLES

_Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
_Kind = Annotated[int, Meta(ge=0, lt=len(STEP_KINDS))]  # a position in STEP_KINDS
_Site = tuple[str | None, Annotated[int, Meta(ge=-1, lt=1 << 31)] | None, str | None, bool]
_TYPES: dict[Literal["integer", "real", "boolean", "text"], Any] = {"integer": _Count, "boolean": bool, "text": str}
_STALL_CELLS = msgspec.defstruct(
    "Cells", [(each.name, _TYPES[each.type] | None, None) for each in TABLES["stalls"].columns[len(OWNER) :]]
)


class Stretch(NamedTuple):
    """The steps of one kind among some in a row. The fields are the columns of the table `folded_steps`."""

    kind: _Kind
    first_step: _Count
    last_step: _Count
    start_ns: _Count
    end_ns: _Count
    slowest_ns: _Count
    # The rest are sums.
    steps: _Count
    stalls: _Count
    steady_steps: _Count
    on_device: _Count
    duration_ns: _Count
    input_ns: _Count
    forward_ns: _Count
    backward_ns: _Count
    optimizer_ns: _Count
    other_ns: _Count
    gc_ns: _Count
    samples: _Count
    without_samples: _Count
    period_ns: _Count


class FoldedStall(Struct):
    cells: dict[str, Any]  # its row of `stalls`, without stacks
    frames: list[_Site]

    def __post_init__(self) -> None:
        msgspec.convert(self.cells, _STALL_CELLS)
        if any(self.cells.get(name) is None for name in ("step", "start_ns", "end_ns", "duration_ns", "usual_ns")):
            raise ValueError("a stall lacks its step or its times")


class Anchor(NamedTuple):
    """One step of a segment, by which the steps around it are numbered."""

    segment: _Count
    start_ns: _Count
    step: _Count
    first_ns: _Count = 0  # the segment's span
    last_ns: _Count = 0


class FoldedLog(Struct):
    """It covers the steps that start from `start_ns` on, and before that of `next`."""

    start_ns: _Count
    next: Anchor  # Its segment is the first that is still needed to find that step.
    stretches: list[Stretch] = []
    times: dict[_Kind, dict[_Count, _Count]] = {}  # how many steady steps took each time
    stalls: list[FoldedStall] = []
    stalls_left_out: _Count = 0
    anchors: list[Anchor] = []
    resident_peak: tuple[_Count, _Count] | None = None  # a row like the log's
    device_peak: tuple[_Count, _Count, _Count] | None = None


def read_folded(process: Path) -> FoldedLog | None:
    path = process / layout.FOLDED
    try:
        return msgspec.json.decode(path.read_bytes(), type=FoldedLog)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        raise StepscopeError(f"{path}: the totals of the log are damaged ({error})") from None


def write_folded(process: Path, folded: FoldedLog) -> None:
    """Replace the file, and return only once it is on the disk, since its segments are deleted next."""
    draft = process / f".{layout.FOLDED}.draft"
    with draft.open("wb") as file:
        file.write(msgspec.json.encode(folded) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(process / layout.FOLDED)
