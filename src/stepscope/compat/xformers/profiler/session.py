"""A session whose windows open and close on request, as a sub-profiler is entered and left."""

from collections.abc import Callable

from stepscope.api.sessions import SavedSession
from stepscope.capture.process.log import now
from stepscope.capture.process.signals import shielded
from stepscope.capture.windows.schedules import Turn
from stepscope.capture.windows.settings import Trace
from stepscope.capture.windows.window import Collector, ProfilerWindow
from stepscope.contract.layout import Marker


class OnDemandSession(SavedSession):
    def __init__(self) -> None:
        super().__init__(self._requested_turn)
        self.step_ended_ns = 0
        self._collector: Collector | Trace | None = None
        self._until: int | None = None
        self._on_closed: Callable[[ProfilerWindow], None] | None = None
        self._is_between_steps = False

    @property
    def has_model_on_a_gpu(self) -> bool:
        return self._using is not None and self._using.watch.device.index is not None

    def open_window(
        self,
        collector: Collector | Trace,
        on_closed: Callable[[ProfilerWindow], None] | None = None,
        until: int | None = None,
    ) -> None:
        """It stays open until `close_window()`, or until `until` steps are done."""
        self._on_closed, self._until = on_closed, until
        self._request(collector)

    def close_window(self) -> None:
        self._request(None)

    @shielded
    def advance(self, marker: Marker) -> None:
        with self._lock:
            before = self.step_number
            super().advance(marker)
            if self.step_number == before or not (using := self._using):
                return
            self._is_between_steps = True
            try:
                if self._step_ended():
                    using.watch.held_up_since(self.step_ended_ns)
            finally:
                self._is_between_steps = False

    def _step_ended(self) -> bool:
        """Says whether it did work, which is then charged to no step."""
        raise NotImplementedError

    def _request(self, collector: Collector | Trace | None) -> None:
        with self._lock:
            self._collector = collector
            self._policy.take_turn(self._requested_turn(self.step_number), is_fresh=True)
            # A window that outlasted its step by an instant would make the next one count as disturbed.
            super()._follow_schedule(self.step_ended_ns if self._is_between_steps else now())

    def _requested_turn(self, step: int) -> Turn | None:
        if self._collector is None or (self._until is not None and step >= self._until):
            return None
        return Turn((self._collector,), is_last=step + 1 == self._until)

    def _follow_schedule(self, moment: int) -> None:
        self.step_ended_ns = moment
        super()._follow_schedule(moment)

    @shielded
    def _window_closed(self, window: ProfilerWindow) -> None:
        if self._on_closed:
            self._on_closed(window)
