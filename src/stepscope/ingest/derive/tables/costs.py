"""Builds the table `costs`, and the columns that say what events and kernels computed and moved."""

import json
from collections.abc import Callable

import numpy as np

from stepscope.costs import dtypes, kernel_names
from stepscope.costs.model import Family, OpCost
from stepscope.ingest.derive.attribution.host_events import HostEvents
from stepscope.ingest.derive.device.launches import Launches
from stepscope.ingest.recording import DeviceKind
from stepscope.store.arrays import Array, per_used_value, pick, sum_by, where_value
from stepscope.store.columns import Coded, Columns, Nullable


class CostColumns:
    def __init__(self, host: HostEvents, launches: Launches) -> None:
        self._recording, self._charges, self._is_recomputed = host.recording, host.charges, host.is_recomputed
        charged_to, index = host.charges.charged_to, host.charges.index
        by_operator = pick(charged_to, launches.operator)
        # A collective's range lies between its operator and its launch.
        owner = np.where(by_operator >= 0, by_operator, pick(charged_to, launches.origin))
        self._owner = np.where(pick(index, owner) > 0, owner, -1)  # A view explains no kernel.
        self.rows = np.flatnonzero(index > 0)  # the events that have a row in `costs`

    def host(self) -> Columns:
        charges, calls = self._charges, self._charges.calls
        including = pick(charges.index, charges.charged_to)
        return {
            "flops": Coded(charges.index, [each.cost.flops for each in calls]),
            "bytes": Coded(charges.index, [each.cost.bytes for each in calls]),
            "flops_known": charges.delegates | where_value(calls, including, lambda each: each.cost.flops is not None),
            "bytes_known": charges.delegates | where_value(calls, including, lambda each: each.cost.bytes is not None),
        }

    def device(self) -> Columns:
        calls, index = self._charges.calls, pick(self._charges.index, self._owner)
        is_kernel = self._recording.device_events.kind == DeviceKind.KERNEL
        # A matrix operator's work goes to the kernels that multiply, or to all of its kernels if none is known to.
        is_matrix_work = where_value(calls, index, lambda each: each.family.is_matrix_work)
        is_main = is_kernel & (~is_matrix_work | (self._by_kernel_name(kernel_names.multiplies_matrices) > 0))
        is_main |= pick(sum_by(self._owner, is_main, len(self._charges.index)), self._owner) == 0
        uses = self._by_kernel_name(lambda name: _or_missing(kernel_names.uses_tensor_cores(name)))
        return {
            "charged_to": Nullable(self._owner),
            "flops": Nullable(self._shared_out(self._amounts(index, lambda cost: cost.flops), is_main)),
            "traffic_bytes": Nullable(self._shared_out(self._amounts(index, lambda cost: cost.bytes), is_main)),
            "tensor_cores": Coded(np.where(is_kernel, uses, -1), [False, True]),
        }

    def costs(self) -> Columns:
        events, work, rows = self._recording.events, self._recording.device_events, self.rows
        calls, index = self._charges.calls, self._charges.index[rows]
        time, device = events.end[rows] - events.start[rows], np.full(len(rows), -1)
        time[np.isin(rows, self._charges.without_data)] = -1
        # Kernels can show that a product ran in TF32, or a copy crossed devices. Each list ends with that value.
        precisions = [*(dtypes.precision(each.cost.dtype, each.family.is_matrix_work) for each in calls), "tf32"]
        families = [*(each.family.value for each in calls), Family.TRANSFER.value]
        precision, family = index.copy(), index.copy()
        if work:
            owned = self._owner >= 0
            place = np.where(owned, np.searchsorted(rows, self._owner), -1)

            def any_kernel(test: Callable[[str], bool]) -> Array:
                return sum_by(place, self._by_kernel_name(test), len(rows)) > 0

            device[place[owned]] = work.device[owned]
            time = np.where(device >= 0, sum_by(place, work.end - work.start, len(rows)), -1)
            is_fp32 = where_value(
                calls, index, lambda each: each.family.is_matrix_work and each.cost.dtype == "float32"
            )
            is_copy = where_value(calls, index, lambda each: each.family is Family.COPY)
            precision[is_fp32 & any_kernel(kernel_names.rounds_to_tf32)] = len(calls)
            family[is_copy & any_kernel(kernel_names.crosses_devices)] = len(calls)
        flops = self._amounts(index, lambda cost: cost.flops)
        redone = self._amounts(index, lambda cost: cost.recomputed)
        return {
            "event": rows,
            "name": Coded(events.code[rows], list(self._recording.names)),
            "family": Coded(family, families),
            "dtype": Coded(index, [each.cost.dtype for each in calls]),
            "precision": Coded(precision, precisions),
            "sizes": Coded(index, [each.cost.sizes and json.dumps(each.cost.sizes) for each in calls]),
            "aligned": Coded(index, [each.cost.aligned for each in calls]),
            "assumed": where_value(calls, index, lambda each: each.cost.assumed),
            "flops": Nullable(flops),
            "recomputed_flops": Nullable(np.where(self._is_recomputed[rows] | (flops < 0), flops, redone)),
            "bytes": Coded(index, [each.cost.bytes for each in calls]),
            "device": Nullable(device),
            "time_ns": Nullable(time),
        }

    def _amounts(self, index: Array, amount: Callable[[OpCost], float | None]) -> Array:
        return np.array([*(_or_missing(amount(each.cost)) for each in self._charges.calls), -1]).take(index)

    def _by_kernel_name(self, describe: Callable[[str], int]) -> Array:
        return per_used_value(self._recording.names, self._recording.device_events.code, describe, -1)

    def _shared_out(self, totals: Array, is_main: Array) -> Array:
        """Split each operator's amount among its main kernels, by their time. The parts add up exactly."""
        work, order = self._recording.device_events, np.argsort(self._owner, kind="stable")
        owner, weight = self._owner[order], np.where(is_main, work.end - work.start + 1, 0)[order]
        running = np.cumsum(weight)
        before = (running - weight)[np.searchsorted(owner, owner)]
        whole = np.maximum(running[np.searchsorted(owner, owner, side="right") - 1] - before, 1)
        upper, lower = (np.rint(totals[order] * ((each - before) / whole)) for each in (running, running - weight))
        parts = np.empty(len(order), np.int64)
        parts[order] = np.where(totals[order] < 0, -1, upper - lower)
        return parts


def _or_missing(value: float | None) -> int:
    return -1 if value is None else int(value)
