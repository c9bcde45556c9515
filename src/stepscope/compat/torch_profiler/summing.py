"""Adds up a window's events in NumPy, so that only one Python object is made for each group."""

from collections.abc import Iterator

import numpy as np

from stepscope.compat.torch_profiler.events import SIZES, TIMES, FunctionEventAvg
from stepscope.compat.torch_profiler.trace_reader import EventColumns
from stepscope.store.arrays import sum_by


def sum_alike(columns: EventColumns, by_inputs: bool, by_stack: bool) -> Iterator[FunctionEventAvg]:
    """In order of first appearance. Groups may be finer than asked for, and are then for the caller to merge."""
    rows, values = columns.order, columns.values
    key = values["label"][rows].astype(np.int64) << 8 | values["kind"][rows]
    for name, is_wanted in (("inputs", by_inputs), ("stack", by_stack)):
        if is_wanted:
            key = np.unique(key, return_inverse=True)[1] << 32 | values[name][rows] + 1
    _, first, group, counts = np.unique(key, return_index=True, return_inverse=True, return_counts=True)
    summed = TIMES | SIZES | ({"flops": "flops"} if columns.with_flops else {})
    totals = {attribute: sum_by(group, values[name][rows], len(first)) for attribute, name in summed.items()}
    for number in np.argsort(first).tolist():
        total = FunctionEventAvg().add(columns.event(rows.item(first[number])))
        total.count = counts.item(number)
        for attribute, sums in totals.items():
            setattr(total, attribute, sums.item(number) / 1000 if attribute in TIMES else sums.item(number))
        yield total
