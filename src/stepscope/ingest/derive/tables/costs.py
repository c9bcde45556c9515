"""The table `costs`, and the columns that say what events and kernels computed and moved."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepscope.costs import dtypes, kernel_names
from stepscope.costs.model import CostedCall, Family
from stepscope.ingest.derive.attribution.charging import Charges
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.recording import DeviceKind, Recording
from stepscope.store.arrays import Array, per_used_value, pick, sum_by
from stepscope.store.columns import Coded, Columns, Nullable


@dataclass
class CostTables:
    recording: Recording
    charges: Charges
    launches: Launches
    is_recomputed: Array

    def __post_init__(self) -> None:
        charged_to = self.charges.charged_to
        by_operator = pick(charged_to, self.launches.operator)
        # A collective's range lies between its operator and its launch.
        owner = np.where(by_operator >= 0, by_operator, pick(charged_to, self.launches.origin))
        self._owner = np.where(pick(self.charges.price, owner) > 0, owner, -1)  # a view explains no kernel
        self.rows = np.flatnonzero(self.charges.price > 0)

    def host(self) -> Columns:
        charges = self.charges
        including = pick(charges.price, charges.charged_to)
        return {
            "flops": Coded(charges.price, [each.cost.flops for each in charges.prices]),
            "bytes": Coded(charges.price, [each.cost.bytes for each in charges.prices]),
            "flops_known": charges.delegates | self._per(including, lambda each: each.cost.flops is not None, False),
            "bytes_known": charges.delegates | self._per(including, lambda each: each.cost.bytes is not None, False),
        }

    def device(self) -> Columns:
        work = self.recording.device_events
        price, is_kernel = pick(self.charges.price, self._owner), work.kind == DeviceKind.KERNEL
        is_matrix_work = self._per(price, lambda each: each.family.is_matrix_work, False)
        is_main = is_kernel & (~is_matrix_work | (self._by_kernel_name(kernel_names.multiplies_matrices) > 0))
        is_main |= pick(sum_by(self._owner, is_main, len(self.charges.price)), self._owner) == 0
        flops = self._shared_out(self._per(price, lambda each: _or_none(each.cost.flops), -1), is_main)
        moved = self._shared_out(self._per(price, lambda each: _or_none(each.cost.bytes), -1), is_main)
        uses = self._by_kernel_name(lambda name: _or_none(kernel_names.uses_tensor_cores(name)))
        return {
            "charged_to": Nullable(self._owner),
            "flops": Nullable(flops),
            "traffic_bytes": Nullable(moved),
            "tensor_cores": Coded(np.where(is_kernel, uses, -1), [False, True]),
        }

    def costs(self) -> Columns:
        events, work, rows, prices = self.recording.events, self.recording.device_events, self.rows, self.charges.prices
        price = self.charges.price[rows]
        time, device = events.end[rows] - events.start[rows], np.full(len(rows), -1)
        time[np.isin(rows, self.charges.without_data)] = -1
        precisions = [dtypes.precision(each.cost.dtype, each.family.is_matrix_work) for each in prices]
        precision, family = price.copy(), price.copy()  # the place after the last price is for what kernels correct
        if work:
            owned = self._owner >= 0
            place = np.where(owned, np.searchsorted(rows, self._owner), -1)

            def any_kernel(test: Callable[[str], bool]) -> Array:
                return sum_by(place, self._by_kernel_name(test), len(rows)) > 0

            device[place[owned]] = work.device[owned]
            time = np.where(device >= 0, sum_by(place, work.end - work.start, len(rows)), -1)
            is_fp32 = self._per(price, lambda each: each.family.is_matrix_work and each.cost.dtype == "float32", False)
            is_copy = self._per(price, lambda each: each.family is Family.COPY, False)
            precision[is_fp32 & any_kernel(kernel_names.rounds_to_tf32)] = len(prices)
            family[is_copy & any_kernel(kernel_names.crosses_devices)] = len(prices)
        flops = self._per(price, lambda each: _or_none(each.cost.flops), -1)
        return {
            "event": rows,
            "name": Coded(events.code[rows], list(self.recording.names)),
            "family": Coded(family, [*(each.family.value for each in prices), Family.TRANSFER.value]),
            "dtype": Coded(price, [each.cost.dtype for each in prices]),
            "precision": Coded(precision, [*precisions, "tf32"]),
            "sizes": Coded(price, [each.cost.sizes and json.dumps(each.cost.sizes) for each in prices]),
            "aligned": Coded(price, [each.cost.aligned for each in prices]),
            "assumed": self._per(price, lambda each: each.cost.assumed, False),
            "flops": Nullable(flops),
            "recomputed_flops": Nullable(
                np.where(
                    self.is_recomputed[rows] | (flops < 0),
                    flops,
                    self._per(price, lambda each: each.cost.recomputed, 0),
                )
            ),
            "bytes": Coded(price, [each.cost.bytes for each in prices]),
            "device": Nullable(device),
            "time_ns": Nullable(time),
        }

    def _per(self, price: Array, value: Callable[[CostedCall], Any], missing: object) -> Array:
        values: Array = np.array([*map(value, self.charges.prices), missing]).take(price)
        return values

    def _by_kernel_name(self, describe: Callable[[str], int]) -> Array:
        return per_used_value(self.recording.names, self.recording.device_events.code, describe, -1)

    def _shared_out(self, totals: Array, is_main: Array) -> Array:
        """Split each operator's amount among its main kernels, by their time. The parts add up exactly."""
        work, order = self.recording.device_events, np.argsort(self._owner, kind="stable")
        owner, weight = self._owner[order], ((work.end - work.start + 1) * is_main)[order]
        running = np.cumsum(weight)
        before = (running - weight)[np.searchsorted(owner, owner)]
        whole = np.maximum(running[np.searchsorted(owner, owner, side="right") - 1] - before, 1)
        up_to, from_ = (np.rint(totals[order] * ((each - before) / whole)) for each in (running, running - weight))
        parts = np.empty(len(order), np.int64)
        parts[order] = np.where(totals[order] < 0, -1, up_to - from_)
        return parts


def _or_none(value: float | None) -> int:
    return -1 if value is None else int(value)
