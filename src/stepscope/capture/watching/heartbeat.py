"""Tells the launcher and `stepscope top` how far the loop has come, and answers the launcher's question about a hang.

It runs on the sampler's thread twice a second, and on the job's own at its first calls and at its end.
"""

import json
import os

from stepscope.capture.process.log import now
from stepscope.capture.sampling.recorder import Recorder
from stepscope.capture.torch_internals import cuda, graph_captures, program
from stepscope.capture.watching.device_clock import DeviceClock
from stepscope.capture.windows.step_detector import Progress, StepDetector
from stepscope.contract.layout import HANG_ANSWER, JOURNAL_WORD


class Heartbeat:
    def __init__(self, recorder: Recorder, progress: Progress, detector: StepDetector, device: DeviceClock) -> None:
        self.place = -1, 1  # rank and world size
        self._log, self._sampler = recorder.log, recorder.sampler
        self._progress, self._detector, self._device = progress, detector, device

    def beat(self, is_watching: bool, has_made_calls: bool) -> None:
        moment, at = now(), JOURNAL_WORD
        if has_made_calls:
            self._log.add(("progress", (moment, self._progress.steps, self._progress.ends[-1], *self.place)))
        if (words := self._log.journal) is None:
            return
        words[at.rank], words[at.world_size] = self.place
        words[at.is_watching], words[at.trains] = is_watching, self._detector.trains
        words[at.thread] = self._sampler.system_thread
        words[at.beat_ns], words[at.still_ns] = moment, moment - self._sampler.still_since
        if (asked := words[at.asked]) != words[at.answered]:
            with self._log.guarding("record of collectives"):
                self._answer()
            words[at.answered] = asked

    def _answer(self) -> None:
        # NCCL's record queries events, which would spoil a graph capture.
        records = [] if graph_captures.is_any_under_way() else program.collective_records()
        answer = {"uses_gpu": cuda.is_in_use(), "device_is_behind": self._device.is_behind(), "collectives": records}
        with open(os.path.join(self._log.folder, HANG_ANSWER), "w", encoding="utf-8") as file:
            json.dump(answer, file)
