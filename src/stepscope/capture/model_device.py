"""Finds the first GPU that the model uses, and from then on keeps its clock."""

from stepscope.capture.device_clock import DeviceClock
from stepscope.capture.log import Log, now
from stepscope.capture.torch_internals import cuda, features, program


class ModelDevice:
    def __init__(self, log: Log) -> None:
        self.index: int | None = None
        self.clock: DeviceClock | None = None
        self.is_sought = cuda.IS_BUILT
        self._log = log

    def seek_among(self, tensors: object) -> None:
        if self.is_sought and cuda.is_in_use():
            self._follow(program.device_of(tensors))

    def seek_by_memory(self) -> None:
        """For a program that marks its steps, and may call no module."""
        if self.is_sought:
            self._follow(cuda.device_in_use())

    def mark(self, moment: int) -> None:
        if self.clock:
            self.clock.mark(moment)

    def read_clock(self) -> None:
        if self.clock:
            self.clock.mark(now())
            self.clock.read(now())

    def _follow(self, index: int | None) -> None:
        if index is not None:
            self.index, self.is_sought = index, False
            if features.GPU_TIMER.is_usable(self._log):
                self.clock = DeviceClock(self._log, index)
