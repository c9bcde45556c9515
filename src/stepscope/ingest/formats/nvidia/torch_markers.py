"""Reads the ranges of torch's `emit_nvtx`, such as `aten::mm, seq = 7, op_id = 31, sizes = [[2, 3], [3, 4]]`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from stepscope.ingest.formats.nvidia.sqlite import SEPARATOR
from stepscope.ingest.formats.nvidia.sqlite import text as as_text
from stepscope.ingest.recording import EVALUATES_A_NODE, EventKind, Events
from stepscope.store.arrays import Array, Pool

_SUFFIX = re.compile(
    rb", (?=s|op_id)(?:(?:stashed )?seq ?= ?(0|[1-9]\d{0,17})(?:, |\Z))?(op_id = \d+(?:, |\Z))?"
    rb"(?:sizes = (\[[-\d, \[\]]*\])(?:, |\Z))?(?:input_op_ids = \[[-\d,() ]*\])?\Z"
)
_NODE = re.compile(r"\w+Backward\d*|torch::autograd::\w+")
_TORCHS_OWN = re.compile(rf"(?:aten|prims?|c10d|quantized|torch::autograd)::\w+|{EVALUATES_A_NODE}.+")
# NVTX does not tell an operator from a `record_function` label, so without a sequence number the name must.
_LIKE_AN_OPERATOR = re.compile(
    r"[a-z_][\w.]*(?:::\w+)+|triton_\w*|detach_?|record_param_comms|Torch-Compiled Region.*|TorchDynamo Cache Lookup"
)
_LABELS = ("ProfilerStep#", "Optimizer.", "enumerate(DataLoader)#", "nccl:", "gloo:")
_SYMBOL = re.compile(r"[\w:<>]*")
_BARE_OPERATOR = re.compile(r"_*[a-z][a-z\d_]*")
_MASK, _ERASED = b"\x02", b"\x03"  # the first digit of a masked number, and its others
_MOST_DIGITS = 18


class TorchMarker(NamedTuple):
    """A range's text without the numbers that differ from call to call."""

    name: str
    has_sequence: bool
    has_id: bool
    sizes: str | None
    template: str | None  # in case the text is not torch's after all: all of it, with NUL for the sequence number

    def whole_text(self, sequence: int) -> str:
        return self.template.replace("\0", str(sequence)) if self.template else self.name


def split_all(texts: bytes, count: int, markers: Pool[TorchMarker]) -> tuple[Array, Array]:
    """Do as `split` does for texts with SEPARATOR between them, and give each marker as its code.

    Nearly every text of torch's is unique. With its numbers masked it is one of a few, which are split once each.
    """
    is_maskable = _MASK not in texts and _ERASED not in texts
    masked, sequence = _masked(texts, count) if is_maskable else (texts, np.full(count, -1))
    pool: Pool[bytes] = Pool()
    code = np.fromiter(map(pool.__getitem__, masked.split(SEPARATOR)), np.intp, count)
    described = []
    for text in pool:
        number, marker = split(text.replace(_MASK, b"1") if is_maskable else text)
        # A mask in the name, or in a text that is not torch's, has hidden what must be kept.
        is_whole = _MASK not in text or (marker.has_id and _MASK not in text[: _end_of_name(text)])
        described.append((number, markers[marker] if is_whole else -1))
    own_sequence, coded = np.array(described).T[:, code]
    sequence = np.where(sequence < 0, own_sequence, sequence)
    if len(rows := np.flatnonzero(coded < 0).tolist()):
        whole = texts.split(SEPARATOR)
        sequence[rows], found = zip(*(split(whole[row]) for row in rows), strict=True)
        coded[rows] = [markers[marker] for marker in found]
    return sequence, coded


def _end_of_name(masked: bytes) -> int:
    found = _SUFFIX.search(masked.replace(_MASK, b"1"))
    return found.start() if found else len(masked)


def _masked(texts: bytes, count: int) -> tuple[bytes, Array]:
    """Mask each number from 1 on that follows `= ` or `(`. Also return for each text that after `seq = `, or -1."""
    text = np.frombuffer(bytearray(texts + b"\0\0\0"), np.uint8)
    signs = np.flatnonzero(text == ord("="))
    starts = np.concatenate([signs[text[signs + 1] == ord(" ")] + 2, np.flatnonzero(text == ord("(")) + 1])
    starts = starts[text[starts] - np.uint8(ord("1")) < 9]
    is_sequence = (text[starts - 4] == ord("q")) & (text[starts - 2] == ord("="))
    values, running, at = np.zeros(len(starts), np.int64), np.arange(len(starts)), starts
    for _ in range(_MOST_DIGITS):
        digits = text[at] - np.uint8(ord("0"))
        if not (goes_on := digits < 10).all():
            running, at, digits = running[goes_on], at[goes_on], digits[goes_on]
        values[running] = values[running] * 10 + digits
        text[at], at = ord(_ERASED), at + 1
    if (text[at] - np.uint8(ord("0")) < 10).any():  # a number that is too long to be torch's
        return texts, np.full(count, -1)
    text[starts] = ord(_MASK)
    ends = np.flatnonzero(text == SEPARATOR[0])
    for offset, byte in enumerate(SEPARATOR if len(ends) >= count else b""):
        ends = ends[text[ends + offset] == byte]
    sequence = np.full(count, -1)
    sequence[np.searchsorted(ends, starts[is_sequence])] = values[is_sequence]
    return text[:-3].tobytes().translate(None, _ERASED), sequence


def split(text: bytes) -> tuple[int, TorchMarker]:
    """Return a range's sequence number, or -1, and the rest of its text."""
    found = _SUFFIX.search(text)
    if not found:
        return -1, TorchMarker(as_text(text), False, False, None, None)
    sequence, op_id, sizes = found.groups()
    if op_id:
        template = None
    elif sequence:
        template = text[: found.start(1)] + b"\0" + text[found.end(1) :]
    else:
        template = text
    has_numbers, texts = (sequence is not None, op_id is not None), (as_text(sizes) or None, as_text(template) or None)
    return int(sequence or -1), TorchMarker(as_text(text[: found.start()]), *has_numbers, *texts)


class Dialect:
    """How one version of torch wrote its markers, which only all of them together show."""

    def __init__(self, markers: Iterable[TorchMarker]) -> None:
        markers = list(markers)
        self._has_ids = any(marker.has_id for marker in markers)
        self._has_namespaces = self._has_ids or any(marker.name.startswith("aten::") for marker in markers)
        self._sequenced = {marker.name for marker in markers if marker.has_sequence and self.wrote(marker)}

    def wrote(self, marker: TorchMarker) -> bool:
        """Whether torch wrote a marker. If not, the program pushed the range, and all of its text is its name."""
        if _TORCHS_OWN.fullmatch(marker.name):
            return True
        if self._has_ids:
            return marker.has_id
        return bool(marker.template and (_SYMBOL.fullmatch(marker.name) or marker.name.startswith(_LABELS)))

    def kind(self, marker: TorchMarker) -> EventKind:
        name = marker.name
        is_operator = name in self._sequenced or _TORCHS_OWN.fullmatch(name) or _LIKE_AN_OPERATOR.fullmatch(name)
        if (is_operator or not self._has_namespaces) and not name.startswith(_LABELS):
            return EventKind.OPERATOR
        return EventKind.ANNOTATION

    def name(self, marker: TorchMarker) -> str:
        is_bare = not self._has_namespaces and _BARE_OPERATOR.fullmatch(marker.name)
        return f"aten::{marker.name}" if is_bare else marker.name


def shapes(marker: TorchMarker) -> str | None:
    try:
        return marker.sizes and msgspec.json.format(marker.sizes, indent=0)
    except (msgspec.DecodeError, RecursionError):
        return None


def mark_autograd_nodes(events: Events, names: list[str]) -> None:
    """Fill in what markers lack: a node's forward thread, and the sequence number of the engine's range around it."""
    evaluated = {name.removeprefix(EVALUATES_A_NODE) for name in names if name.startswith(EVALUATES_A_NODE)}

    def operators(chosen: Iterable[object]) -> Array:
        rows = np.flatnonzero(np.array(list(map(bool, chosen)), bool)[events.code] & is_operator)
        return rows[np.argsort(events.start[rows], kind="stable")]

    is_operator = events.kind == EventKind.OPERATOR
    nodes = operators(name in evaluated or _NODE.fullmatch(name) for name in names)
    around = operators(name.startswith(EVALUATES_A_NODE) for name in names)
    events.forward_thread[nodes] = events.forward_thread[around] = 1
    for thread in np.unique(events.thread[around]):
        outer, inner = around[events.thread[around] == thread], nodes[events.thread[nodes] == thread]
        if len(inner):
            first = inner[np.searchsorted(events.start[inner], events.start[outer]).clip(max=len(inner) - 1)]
            inside = (events.start[first] >= events.start[outer]) & (events.end[first] <= events.end[outer])
            events.sequence[outer[inside]] = events.sequence[first[inside]]
