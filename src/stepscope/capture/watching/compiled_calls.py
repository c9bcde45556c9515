"""Follows the calls of compiled code.

Such a call counts as forward. Its modules are not announced, since Dynamo would see that.
"""

from collections.abc import Callable
from typing import Any, Protocol

from stepscope.capture.process.patches import End
from stepscope.capture.process.signals import get_ident, held, holding, raise_held_soon
from stepscope.capture.sampling.recorder import Recorder
from stepscope.capture.torch_internals import features
from stepscope.capture.torch_internals.compiler import compiled_call_arguments, compiled_calls_under_way
from stepscope.capture.tracing.tracer import Tracer
from stepscope.capture.windows.controller import WindowController


class _Watch(Protocol):
    """The part of the watch that compiled calls are reported to."""

    recorder: Recorder
    windows: WindowController

    @property
    def follows_this_thread(self) -> bool: ...
    def begin_compiled(self, args: tuple[Any, ...]) -> End | None: ...
    def listen(self) -> None: ...
    def tracer(self) -> Tracer | None: ...


class CompiledCalls:
    def __init__(self, watch: _Watch) -> None:
        self.open: list[tuple[int, End | None]] = []  # each call's thread and end
        self._watch, self._log = watch, watch.recorder.log
        self._has_looked = False

    @holding
    def enter(self, region: object) -> Callable[[], None]:
        """Note that a compiled call begins, and return what Dynamo is to call as it ends."""
        watch, end = self._watch, None
        with self._log.guarding("watch"):
            if not self._has_looked:  # Dynamo's names cannot be looked for until its import is over.
                self._has_looked = True
                features.COMPILATIONS.is_usable(self._log)
            if self.open:
                self.leave_interrupted(beginning=1)
            end = watch.begin_compiled((region, compiled_call_arguments()))
            if not watch.follows_this_thread:
                return lambda: None
            if not self.open:
                watch.windows.end_opening()  # compiling floods the profiler with operators that never ran
        self.open.append(entry := (get_ident(), end))
        watch.listen()
        if tracer := watch.tracer():
            tracer.enter_compiled()

        @holding
        def leave() -> None:
            self._leave(entry, None)
            if held:
                raise_held_soon()

        if held:
            raise_held_soon()
        return leave

    def leave_interrupted(self, beginning: int = 0) -> None:
        """End the calls that are over. Dynamo omits to, if a signal's exception falls just before or after a call."""
        under_way = max(compiled_calls_under_way() - beginning, 0)
        for entry in reversed([each for each in self.open if each[0] == get_ident()][under_way:]):
            self._leave(entry, InterruptedError())

    def _leave(self, entry: tuple[int, End | None], error: BaseException | None) -> None:
        if entry in self.open:
            self.open.remove(entry)
            self._watch.listen()
            if all(thread != entry[0] for thread, _ in self.open) and (tracer := self._watch.tracer()):
                tracer.leave_compiled()
            if end := entry[1]:
                end(None, error)
