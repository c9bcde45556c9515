"""A made-up job's log, written by the job's own writer and folded whenever the launcher would have it folded."""

import json
import time

import numpy as np

from stepscope.capture.process.log import Log
from stepscope.contract import layout
from stepscope.contract.layout import Call
from stepscope.ingest.folding import fold

MS = 1_000_000
BEGAN = 1_700_000_000 * 10**9
USUAL_LINE, STALLED_LINE = 10, 30
BATCH = 8
_STEPS_A_LINE, _STEPS_A_SAMPLE = 25, 5
_STALL_NS = 200 * MS
_KEYS = 140_000_000_000_000


class LongLog:
    """A step is a tenth input, three tenths forward, half backward, and the rest the optimizer. A stall is a sleep."""

    def __init__(self, run, segment_bytes=layout.DEFAULT_LOG_MEGABYTES * 10**6 // layout.KEPT_SEGMENTS, **facts):
        self.run, self.now, self.steps = run, BEGAN, 0
        self.folds, self.folding_seconds = True, 0
        self.folder = run / layout.PROCESSES / f"host-{facts.get('rank', 0) + 1}"
        self.log = Log(str(self.folder / layout.LOG))
        self.log.segment_bytes = segment_bytes
        self._place, self._folded_at = (facts.get("rank", -1), facts.get("world_size", 1)), layout.KEPT_SEGMENTS - 2
        usual = {"pid": 1, "start_ns": BEGAN, "torch_version": "2.13.0", "device_name": "CPU", "trains": True}
        self.add_rows(
            facts=[usual | facts],
            sites=[("train.py", USUAL_LINE, "<module>", True), ("train.py", STALLED_LINE, "<module>", True)],
            stacks=[(-1, 0), (-1, 1)],
            callees=[(0, "model"), (1, "time.sleep")],
        )
        manifest = {"format": layout.FORMAT, "format_version": layout.FORMAT_VERSION, "command": ["python", "train.py"]}
        (run / layout.MANIFEST).write_text(json.dumps(manifest | {"launcher_pid": None}))

    @property
    def written(self):
        return self.log._bytes

    def add_rows(self, **lists):
        self.log._write(lists)
        if self.folds and self.log._segment >= self._folded_at + 2:
            began, self._folded_at = time.process_time(), self.log._segment
            fold(self.folder)
            self.folding_seconds += time.process_time() - began

    def add(self, times, evaluates=False, resident=1 << 30, lead_ns=0):
        """Add steps of these lengths. `lead_ns` moves that much of backward into forward."""
        times = np.asarray(times, np.int64)
        ends = self.now + np.cumsum(times)
        work = np.where(times > _STALL_NS, 20 * MS, times)
        cuts = [ends - work + work * tenths // 10 for tenths in (0, 1, 4, 9, 10)]
        cuts[2] += lead_ns
        spans = [(Call.FETCH, 0, 1), (Call.FORWARD, 1, 2), (Call.BACKWARD, 2, 3), (Call.OPTIMIZER, 3, 4)]
        spans = [(Call.FETCH, 0, 1), (Call.FORWARD, 1, 4)] if evaluates else spans
        calls = np.zeros((len(times), len(spans), 6), np.int64)
        for at, (call, first, last) in enumerate(spans):
            key = _KEYS + call + 100 * (evaluates and call == Call.FETCH)
            calls[:, at] = call, key, 0, 0, 3 * (call == Call.FORWARD and not evaluates), BATCH
            calls[:, at, 2], calls[:, at, 3] = cuts[first], cuts[last]
        for first in range(0, len(times), _STEPS_A_LINE):
            own = slice(first, first + _STEPS_A_LINE)
            sampled = cuts[1][own][::_STEPS_A_SAMPLE].tolist()
            samples = [(at - _STEPS_A_SAMPLE * 20 * MS, at, 0) for at in sampled]
            for row in np.flatnonzero(times[own] > _STALL_NS) + first:
                slept = range(int(ends[row] - times[row]), int(cuts[0][row]) - 100 * MS, 100 * MS)
                samples += [(at, at + 100 * MS, 1) for at in slept]
            self.now, self.steps = int(ends[own][-1]), self.steps + len(times[own]) * (not evaluates)
            self.add_rows(
                calls=calls[own].reshape(-1, 6).tolist(),
                page_faults=[(at, 100_000) for at in ends[own].tolist()],
                samples=sorted(samples, key=lambda sample: sample[1]),
                cpu_time=[(at, at - BEGAN) for at in sampled],
                resident=[(self.now, resident)],
                progress=[(self.now, self.steps, self.now, *self._place)],
            )

    def idle(self, seconds):
        """Sleep, with a sample every tenth of a second and no call."""
        for _ in range(seconds):
            samples = [(at, at + 100 * MS, 1) for at in range(self.now, self.now + 1000 * MS, 100 * MS)]
            self.now += 1000 * MS
            self.add_rows(samples=samples, resident=[(self.now, 1 << 30)])

    def end(self):
        self.add_rows(facts=[{"end_ns": self.now}])
        (self.run / layout.ENDING).write_text(json.dumps({"status": 0, "description": "exit status 0"}))
