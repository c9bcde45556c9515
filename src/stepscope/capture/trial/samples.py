"""Looks at a batch sample by sample, so that programs which cut their data into other batches can be compared."""

import contextlib
import inspect
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from stepscope.capture.trial.evidence import readable, sample_of
from stepscope.capture.trial.models import tensors_in
from stepscope.contract.trials import Padding, RowSample, ValueSample

_MASK = re.compile(r"(attention_|attn_|input_)?masks?")
_MOST_ROWS = 256
_MOST_TENSORS = 8
_MOST_KEPT_VALUES = 2_048


def rows_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Return the first dimension of the inputs in a call of the model `args[0]`, or 0 if they have none."""
    tensors = tensors_in([*args[1:], *kwargs.values()], depth=3)
    return next((len(each) for each in tensors if each.dim() and not each.is_nested), 0)


def padding_of(batch: Any) -> Padding | None:
    """Find the columns at the end of a batch of sequences that hold one value throughout. It waits for the device."""
    fields: Iterable[tuple[Any, object]] = (
        batch.items() if isinstance(batch, Mapping) else enumerate(batch) if type(batch) in (list, tuple) else ()
    )
    tables = {
        key: data
        for key, value in fields
        if isinstance(key, str | int) and (data := readable(value)) is not None and data.dim() == 2
    }
    width = max((each.shape[1] for each in tables.values() if not each.is_floating_point()), default=0)
    values: list[tuple[str | int, int]] = []
    length = 0
    for key, table in tables.items():
        if table.shape[1] == width and not table.is_complex():
            if not (value := float(table[0, -1])).is_integer():
                return None
            values.append((key, int(value)))
            length = max(length, int((table != table[0, -1]).any(0).cumsum(0).argmax()) + 1)
    # One such column shows nothing: a single row has it, and so have rows that end in the same token.
    return Padding(values, 1 - length / width if width - length > 1 else 0) if values else None


class RowSamples:
    """Samples each row of what models return, without its padding. This waits for the device, so it is for warm-up."""

    def __init__(self) -> None:
        self.rows: dict[str, list[RowSample]] = defaultdict(list)
        self.has_padding = False
        self._call: tuple[str, int, torch.Tensor | None, list[torch.Tensor]] | None = None

    def call_begins(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = tensors_in([*args[1:], *kwargs.values()], depth=3, most=None)
        self._call = name, rows_in(args, kwargs), _mask_among(args, kwargs), given

    def call_ended(self, result: object) -> None:
        if not self._call:
            return
        (name, count, mask, given), self._call = self._call, None
        # A model may hand its inputs back, which would agree whatever it has computed.
        made = (each for each in tensors_in(result, most=None) if not any(each is other for other in given))
        for place, data in zip(range(_MOST_TENSORS), map(readable, made), strict=False):
            if data is None or data.is_complex() or data.shape[:1] != (count,):
                continue
            rows = self.rows[f"{name} {place}"]
            for number, row in enumerate(data[: _MOST_ROWS - len(rows)]):
                last = _sampled(row[-1]) if data.dim() == 3 else None
                if mask is not None and data.dim() > 2 and data.shape[:2] == mask.shape:
                    row, self.has_padding = row[mask[number].to(row.device) != 0], True
                rows.append(RowSample(_sampled(row), last))


def _sampled(data: torch.Tensor) -> ValueSample:
    return ValueSample(data.numel(), sample_of(data).double().tolist() if data.numel() else [])


def _mask_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Find the attention mask by its name, as an argument or within a mapping that is one."""
    named = dict(kwargs)
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        named |= zip(inspect.signature(args[0].forward).parameters, args[1:], strict=False)
    for value in list(named.values()):
        named |= value if isinstance(value, Mapping) else {}
    masks = (readable(value) for name, value in named.items() if _MASK.fullmatch(str(name)))
    return next((each for each in masks if each is not None and each.dim() == 2), None)


def sample_of_results(value: object) -> ValueSample | None:
    """Flatten what a loop has gathered, so that it does not matter in which pieces. It may be unreadable."""
    try:
        numbers = torch.cat([torch.empty(0, dtype=torch.float64), *_flattened(value)])
    except (TypeError, ValueError, RuntimeError):
        return None
    # An odd stride meets every field of records that have an even number of them.
    return ValueSample(len(numbers), numbers[:: len(numbers) // _MOST_KEPT_VALUES | 1].tolist())


def _flattened(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _flattened(item)
    elif isinstance(value, str) or value is None:
        yield torch.tensor([zlib.crc32(ascii(value).encode()) / 2**32], dtype=torch.float64)
    else:
        yield torch.as_tensor(value).detach().to("cpu", torch.float64).flatten()
