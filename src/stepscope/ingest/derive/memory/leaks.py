"""The tables `growth` and `keepers`."""

import numpy as np

from stepscope.contract.growth import LEAST_RISE, MEASURES, growth, undisturbed
from stepscope.ingest.derive.timeline import BACKWARD, OPTIMIZER, Timeline
from stepscope.ingest.recording import Recording
from stepscope.store.writer import Columns, from_rows

_MOST_READINGS = 2000


def growth_table(recording: Recording, timeline: Timeline) -> Columns:
    if not recording.watch:
        return from_rows("growth", [])
    time, *sizes, follows_window = recording.watch.step_memory.T
    parts = timeline.split_steps(timeline.stretches.end - timeline.stretches.start)
    trains = parts[:, [BACKWARD, OPTIMIZER]].any(axis=1)
    steps = np.searchsorted(timeline.steps.end[trains if trains.any() else slice(None)], time, "right")
    rows = []
    for measure, size in zip(MEASURES, sizes, strict=True):
        readings = undisturbed(np.stack([steps, size, follows_window], axis=1)[size >= 0].tolist())
        if found := growth(readings[:: -1 - len(readings) // _MOST_READINGS][::-1], LEAST_RISE[measure]):
            # Going back by the steps that it grew, with those of the windows between.
            counted = np.cumsum(np.diff(steps, prepend=0) * (follows_window == 0))
            rows.append((measure, *found, int(time[np.searchsorted(counted, counted[-1] - found.steps)])))
    return from_rows("growth", rows)


def keeper_table(recording: Recording) -> Columns:
    sites = [*(site[:3] for site in recording.sites), (None, None, None)]
    keepers = recording.memory.keepers if recording.memory else []
    return from_rows("keepers", [(*keeper[:-1], *sites[keeper.site]) for keeper in keepers])
