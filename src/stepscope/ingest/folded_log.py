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
    """The totals of the steps of one kind in one period. The fields are the columns of the table `folded_steps`."""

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
    """A stall in a segment that has been folded."""

    cells: Annotated[dict[str, Any], "Its row of the table `stalls`, without stacks"]
    frames: Annotated[list[_Site], "`[file, line, function, is the user's]` of each frame of its stack"]

    def __post_init__(self) -> None:
        msgspec.convert(self.cells, _STALL_CELLS)
        if any(self.cells.get(name) is None for name in ("step", "start_ns", "end_ns", "duration_ns", "usual_ns")):
            raise ValueError("a stall lacks its step or its times")


class Anchor(NamedTuple):
    """One step of a segment, by which the steps around it are numbered."""

    segment: Annotated[_Count, "The segment's number"]
    start_ns: Annotated[_Count, "When the step began"]
    step: Annotated[_Count, "The step's number"]
    first_ns: Annotated[_Count, "The first time in the segment"] = 0
    last_ns: Annotated[_Count, "The last time in it"] = 0


class FoldedLog(Struct):
    """The segments of a long log are summed up in `folded.json`, and most are then deleted.

    A reader uses these totals only where a segment is missing.
    """

    start_ns: Annotated[_Count, "The totals cover the steps that start from this time on"]
    next: Annotated[
        Anchor, "The first step that they do not cover. Its segment is the first that is still needed to find that step"
    ]
    stretches: Annotated[list[Stretch], "The totals, for each period and kind of step"] = []
    times: Annotated[
        dict[_Kind, dict[_Count, _Count]], "For each kind of step, how many steady steps took each time"
    ] = {}
    stalls: Annotated[list[FoldedStall], "The 1,000 longest stalls"] = []
    stalls_left_out: Annotated[_Count, "How many more stalls there were"] = 0
    anchors: Annotated[list[Anchor], "One step of each segment that was kept"] = []
    resident_peak: Annotated[
        tuple[_Count, _Count] | None, "The highest row of the log's `resident`, as `[time, bytes]`"
    ] = None
    device_peak: Annotated[
        tuple[_Count, _Count, _Count] | None,
        "The highest row of its `device_memory`, as `[time, allocated bytes, reserved bytes]`",
    ] = None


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
