"""What `parse` hands to `prof`: a line for each kernel, which is the literal of a Python dict."""

import ast
import warnings
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import msgspec
from msgspec import field

from stepscope.contract.errors import StepscopeError
from stepscope.costs.model import Family


class KernelWork(msgspec.Struct):
    """What the formulas say of a kernel. None means unknown."""

    flops: int | None
    bytes: int | None
    family: Family | None
    params: str | None


class KernelLine(msgspec.Struct):
    """One kernel, with PyProf's keys in PyProf's order. A line that PyProf wrote lacks the last two."""

    short_name: str = field(name="kShortName")
    duration_ns: Annotated[int, msgspec.Meta(ge=0, le=1 << 50)] = field(name="kDuration")
    layers: list[str] = field(name="layer")
    frames: list[str] = field(name="trace")
    module_markers: list[str] = field(name="reprMarkers")
    call_markers: list[str] = field(name="marker")
    sequence_markers: list[str] = field(name="seqMarker")
    sequences: list[int] = field(name="seqId")
    sub: int = field(name="subSeqId")
    other_sequences: list[int] = field(name="altSeqId")
    direction: Literal["fprop", "bprop"] = field(name="dir")
    modules: list[str] = field(name="mod")
    operators: list[str] = field(name="op")
    tid: int | str | None
    device: int | None
    stream: int | None
    grid: tuple[int, ...]
    block: tuple[int, ...]
    name: str = field(name="kLongName")
    rank: int | None = None
    work: KernelWork | None = None


def as_line(kernel: KernelLine) -> str:
    return repr(msgspec.to_builtins(kernel))


def read_lines(lines: Iterable[str], origin: str) -> Iterator[KernelLine]:
    for number, line in enumerate(lines, 1):
        if not (text := line.strip()):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):  # Python's parser warns of odd escapes.
                kernel = msgspec.convert(ast.literal_eval(text), KernelLine)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise StepscopeError(f"{origin}, line {number}: not a kernel as `parse` writes it: {error}") from None
        except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
            raise StepscopeError(f"{origin}, line {number}: {_why_not_a_literal(text)}") from None
        yield kernel


def _why_not_a_literal(text: str) -> str:
    if text.startswith("SQLite format"):
        return "this is a database; give it to `parse`, and the result to `prof`"
    if text[2:].startswith("{\0"):
        return "this is UTF-16, as PowerShell's `>` writes; save it as UTF-8"
    return f"not the literal of a Python dict, as `parse` writes it: {text[:40]}"
