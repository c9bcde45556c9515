"""Finds how much of each call's result is ever read, by going through the calls from the last to the first."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

from stepscope.ingest.derive.flow.graph import Call, FlowGraph, Read

# Each row of these operators' results needs only the same row of their one large input.
_BY_ROWS = re.compile(
    r"aten::(to|type_as|clone|contiguous|reshape|flatten|mul|div|add|sub|tanh|sigmoid|exp|log|(log_)?softmax|argmax)_?"
)
_TAKES_ROWS = ("aten::index", "aten::index_select")
_KEEPS_LABELS = re.compile(r"aten::(to|clone|contiguous|reshape|flatten|pad|constant_pad_nd|roll)")
_LOSS = re.compile(r"aten::(cross_entropy_loss|nll_loss\w*)")


class Use(NamedTuple):
    share: float  # of the result
    reader: str | None = None  # the operator that reads only that share


_WHOLE, _NONE = Use(1), Use(0)


def uses(graph: FlowGraph) -> dict[Call, Use]:
    ignored, rows = _ignored_labels(graph), _row_lengths(graph)
    asked: dict[Call, dict[object, Use]] = defaultdict(dict)  # by the view that is read
    found = {}
    for call in reversed(graph.calls):
        if call.is_view:
            continue
        parts = list(asked.pop(call, {}).values())
        found[call] = use = _use_of(call, parts) if graph.inspection.sees_every_read else _WHOLE
        for position, read in enumerate(call.reads if use.share else ()):
            if read.writer:
                part = _part_read(call, use, position, rows.get(read.writer), ignored)
                views = asked[read.writer]
                key = call if call.name in _TAKES_ROWS else read.tensor  # Each may take other rows.
                views[key] = max(part, views.get(key, _NONE), key=lambda each: each.share)
    return found


def _use_of(call: Call, parts: list[Use]) -> Use:
    outlives = any(not block.is_freed or block.bytes is None for block in call.results)
    # One without a result is called for its effect, and so may be a collective or another library's operator.
    has_an_effect = not (call.results and call.name.startswith("aten::"))
    if outlives or has_an_effect or any(block.is_read_unseen for block in call.results):
        return _WHOLE
    if not parts:
        return _WHOLE if any(block.is_read_in_backward for block in call.results) or call.has_run_backward else _NONE
    share = sum(each.share for each in parts)
    return Use(share, parts[0].reader) if share < 1 and len(call.results) == 1 else _WHOLE


def _part_read(call: Call, use: Use, position: int, row: int | None, ignored: dict[Call, float]) -> Use:
    """Only whole rows count as a part, since a row is what a layer can leave out."""
    read = call.reads[position]
    if not (read.block.bytes and read.shape) or (read.block in call.results and not _BY_ROWS.fullmatch(call.name)):
        return _WHOLE
    is_loss = position == 0 and bool(_LOSS.fullmatch(call.name)) and len(call.reads) > 1
    if row != read.shape[-1] and not (is_loss and row in read.shape[1:2]):
        return _WHOLE
    share = min(read.bytes / read.block.bytes, 1)
    if is_loss and (of_labels := _ignored_in(call.reads[1], ignored)):
        return Use(share * (1 - of_labels) or 1, call.name)
    if position == 0 and call.name in _TAKES_ROWS and (taken := _bytes_made(call)) % _row_bytes(read) == 0:
        return Use(min(taken / read.block.bytes, share) or 1, call.name)
    is_only_large_input = all(2 * each.bytes < read.bytes for each in call.reads if each is not read)
    if _BY_ROWS.fullmatch(call.name) and is_only_large_input and use.share < 1:
        return Use(share * use.share, use.reader)
    return Use(share, call.name)


def _bytes_made(call: Call) -> int:
    return sum(block.bytes or 0 for block in call.results)


def _row_bytes(read: Read) -> int:
    return max(read.bytes // max(math.prod(read.shape[:-1]), 1), 1)


def _row_lengths(graph: FlowGraph) -> dict[Call, int]:
    """Take the last axis of each result from the first call that is given it."""
    lengths: dict[Call, int] = {}
    for call in graph.calls:
        for read in call.reads:
            if read.writer and read.shape:
                lengths.setdefault(read.writer, read.shape[-1])
    return lengths


def _ignored_labels(graph: FlowGraph) -> dict[Call, float]:
    """Return the share of ignored labels in each call's result, which copies pass on."""
    ignored: dict[Call, float] = {}
    for call in graph.calls:
        if call.samples:
            ignored[call] = call.samples[-1].ignored
        elif call.reads and _KEEPS_LABELS.fullmatch(call.name):
            ignored[call] = _ignored_in(call.reads[0], ignored)
    return ignored


def _ignored_in(read: Read, ignored: dict[Call, float]) -> float:
    if read.writer:
        return ignored.get(read.writer, 0)
    return next((each.ignored for samples in read.block.samples.values() for each in samples), 0)
