"""Counts the padding in the batches that modules are given."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from stepscope.capture.torch_internals import values
from stepscope.contract.layout import PaddedBatch

_SHORTEST = 8  # positions in a sequence
_MOST_ELEMENTS = 1 << 18  # of one table
_MOST_BYTES = 4 << 20  # of all copies, which may be on a GPU
_LARGEST = 256 << 20  # A larger input is no batch, and may be a mapped file.
_BYTES_PER_ELEMENT = 8  # at most
_MOST_IN_A_CALL = 8
_MOST_INSIDE = 0.05  # A value that is commoner than this before the padding is ordinary data.
# Tables with these names end in runs too, but say nothing of which positions are computed.
_NOT_AN_INPUT = re.compile(r"label|target|loss|completion|response|action|type|segment|position")

Rows = list[list[int]]


class _Table(NamedTuple):
    call: int  # when its outermost call began
    name: str
    shape: tuple[int, ...]
    axis: int | None  # set if it stands for numbers, in which case it says where they are not zero
    copy: Any  # its rows, or on a device a tensor


class PaddingCounter:
    """Keeps copies of masks and token ids until the window closes, since a GPU's cannot be read sooner."""

    def __init__(self) -> None:
        self._tables: list[_Table] = []
        self._call = self._bytes = 0
        self._seen: set[tuple[int, ...]] = set()

    def model_called(self, moment: int) -> None:
        self._call = moment
        self._seen.clear()

    def look_at(self, name: str, tensor: Any, is_outermost: bool) -> None:
        shape, are_numbers = tuple(tensor.shape), tensor.is_floating_point() or tensor.is_complex()
        is_candidate = (
            (is_outermost and len(shape) > 1 and not tensor.requires_grad) if are_numbers else len(shape) == 2
        )
        has_room = self._bytes < _MOST_BYTES and len(self._seen) < _MOST_IN_A_CALL
        if not (is_candidate and has_room) or values.identity(tensor) in self._seen or _NOT_AN_INPUT.search(name):
            return
        if not max(shape) >= _SHORTEST or shape[0] * max(shape[1:]) > _MOST_ELEMENTS or tensor.nbytes > _LARGEST:
            return
        self._seen.add(values.identity(tensor))
        for axis, copy in values.filled_positions(tensor) if are_numbers else [(None, tensor.clone())]:
            self._tables.append(_Table(self._call, name, shape, axis, copy.tolist() if copy.is_cpu else copy))
            self._bytes += _BYTES_PER_ELEMENT * copy.numel()

    def result(self, with_devices: bool) -> list[PaddedBatch]:
        """Give each call one row for each length of sequence. A mask is believed before the ids that it goes with."""
        found: dict[tuple[int, int], PaddedBatch] = {}
        masked: set[tuple[int, int]] = set()
        for table in sorted(self._tables, key=lambda each: "mask" not in each.name):
            readings = _readings(table) if with_devices or type(table.copy) is list else []
            if batch := min(
                readings, key=lambda each: each.real / each.shape[each.axis] / each.sequences, default=None
            ):
                found.setdefault(key := (table.call, batch.shape[batch.axis]), batch)
                masked.update([key] if "mask" in table.name else ())
        # Without a mask, a run that is the same in every sequence may be the model's to fill, as in forecasting.
        varied = {
            length
            for length in {key[1] for key in found}
            if len({each.longest for key, each in found.items() if key[1] == length}) > 1
        }
        return sorted(
            each
            for key, each in found.items()
            if key in masked or key[1] in varied or each.real < each.sequences * each.longest or each.longest == key[1]
        )


def _readings(table: _Table) -> Iterator[PaddedBatch]:
    """Yield each way in which a table can be read as padded sequences."""
    rows: Rows = table.copy if type(table.copy) is list else table.copy.tolist()
    distinct = {value for row in rows for value in row}
    ways: list[tuple[int, Rows, int]]  # the axis, the sequences with their padding last, and its value
    if "attention_mask" in table.name and distinct <= {0, 1}:
        ways = [(1, rows, 0), (1, [row[::-1] for row in rows], 0)]
    elif table.axis is not None and "mask" not in table.name:
        ways = [(table.axis, rows, 0)]
    elif distinct <= {0, 1}:  # Masks come both ways round, but a sequence begins with a real position.
        ways = [(1, rows, not rows[0][0])] if "mask" in table.name or type(rows[0][0]) is bool else []
    elif all(later == earlier + 1 for earlier, later in pairwise(rows[0])):  # These number the positions.
        ways = []
    else:
        turned = (1, rows), (1, [row[::-1] for row in rows]), (0, [list(each) for each in zip(*rows, strict=True)])
        ways = [(axis, each, Counter(row[-1] for row in each).most_common(1)[0][0]) for axis, each in turned]
    for axis, sequences, pad in ways:
        are_tokens = table.axis is None or "mask" in table.name
        if (lengths := _lengths(sequences, pad)) and (are_tokens or min(lengths) < len(sequences[0])):
            yield PaddedBatch(table.call, table.shape, axis, len(lengths), sum(lengths), max(lengths), are_tokens)


def _lengths(sequences: Rows, pad: int) -> list[int] | None:
    """Return the sequences' lengths without the run of `pad` that ends each, unless that does not look like padding."""
    width = len(sequences[0])
    lengths = [width - sum(1 for _ in takewhile(int(pad).__eq__, reversed(row))) for row in sequences]
    inside = sum(row[:length].count(pad) for row, length in zip(sequences, lengths, strict=True))
    is_causal_mask = sorted(lengths) == list(range(1, width + 1))
    # Every sequence may end in the same one token, such as a separator, so the first position of a run proves nothing.
    # Nor do the others, if that value stands inside the sequences as often, as a space does in text.
    has_no_padding = sum(max(width - length - 1, 0) for length in lengths) <= inside
    if (
        width < _SHORTEST
        or is_causal_mask
        or 2 * lengths.count(0) > len(lengths)
        or inside > _MOST_INSIDE * sum(lengths)
    ):
        return None
    return [width] * len(lengths) if has_no_padding else lengths
