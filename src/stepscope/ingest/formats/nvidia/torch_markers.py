"""Reads the ranges of torch's `emit_nvtx`, such as `aten::mm, seq = 7, op_id = 31, sizes = [[2, 3], [3, 4]]`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np

from stepscope.ingest.recording import EVALUATES_A_NODE, EventKind, Events
from stepscope.store.arrays import Array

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


class TorchMarker(NamedTuple):
    """A range's text without the numbers that differ from call to call."""

    name: str
    has_sequence: bool
    has_id: bool
    sizes: str | None
    template: str | None  # in case the text is not torch's after all: all of it, with NUL for the sequence number

    def whole_text(self, sequence: int) -> str:
        return self.template.replace("\0", str(sequence)) if self.template else self.name


def split(text: bytes) -> tuple[int, bytes, bool, bool, bytes | None, bytes | None]:
    """Return a range's sequence number, or -1, and then the fields of a `TorchMarker`. This runs for every range."""
    found = _SUFFIX.search(text)
    if not found:
        return -1, text, False, False, None, None
    sequence, op_id, sizes = found.groups()
    if op_id:
        template = None
    elif sequence:
        template = text[: found.start(1)] + b"\0" + text[found.end(1) :]
    else:
        template = text
    return int(sequence or -1), text[: found.start()], sequence is not None, op_id is not None, sizes, template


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
