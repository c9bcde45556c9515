"""Follows tensor memory from window to window."""

import csv
from pathlib import Path

import numpy as np

from stepscope.ingest.recording import Allocations
from stepscope.output.exports.data import csv_cell
from stepscope.store.arrays import Array, Pool

_HEADINGS = ("Attribute Name", "Requested Size", "Device", "Actual Size", "Reuse?")


class Storage:
    def __init__(self) -> None:
        self.labels: Pool[str] = Pool()
        self.has_scopes = False
        self._has_gpu = False
        self._live = np.empty((4, 0), np.int64)  # device, address, bytes and label of each block

    def in_use_after(self, allocations: Allocations, label: Array) -> Array:
        """The bytes in use on its device after each of the allocations, which are in order of time.

        torch's own total for the host goes stale between windows, so there it is the blocks seen and not yet freed.
        A block that was freed unseen goes when its address is used again.
        """
        earlier = self._live.shape[1]
        held = np.stack([allocations.device, allocations.address, allocations.bytes.clip(min=0), label])
        blocks = np.concatenate([self._live, held], axis=1)
        device, address, size, _ = blocks
        order = np.lexsort([address, device])
        same_block = (np.diff(address[order]) == 0) & (np.diff(device[order]) == 0)
        change = size.copy()
        change[order[1:][same_block]] -= size[order[:-1][same_block]]
        latest = np.delete(order, np.flatnonzero(same_block))
        self._live = blocks[:, latest[size[latest] > 0]]
        self._has_gpu |= bool((allocations.device >= 0).any())
        on_host = np.cumsum(np.where(device < 0, change, 0))[earlier:]
        return np.where(allocations.device < 0, on_host, allocations.allocated)

    def write_live_blocks(self, path: Path) -> None:
        """Those of the GPUs. Without one, those of the host, if the program has shown interest by using scopes."""
        if self._has_gpu or self.has_scopes:
            labels = list(self.labels)
            device, _, size, label = self._live[:, (self._live[0] >= 0) == self._has_gpu].tolist()
            rows = zip(map(labels.__getitem__, label), size, device, strict=True)
            with path.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n")
                writer.writerow(_HEADINGS)
                writer.writerows(
                    (csv_cell(name), size, "cpu" if at < 0 else at, size, 0) for name, size, at in sorted(rows)
                )
