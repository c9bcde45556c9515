"""Logs which line of the user's code is running."""

import sys
from array import array
from collections.abc import Callable
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any

from stepscope.capture.process.signals import held, holding, raise_held_soon
from stepscope.capture.process.user_code import innermost_user_frame, site_of
from stepscope.capture.torch_internals.compiler import hide_from_compiler

TraceFunction = Callable[[FrameType, str, Any], Any]

_TOO_SHORT_FOR_AN_OPERATOR_NS = 1_000
_CHECK_EVERY_NS = 2_000_000
_LINE_BITS = 32


class LineLog:
    """Logs stretches of time by place. A place packs a function's number and a line, and is -1 outside user code."""

    def __init__(self, check: Callable[[], None]) -> None:
        """`check` is called every few milliseconds."""
        self.callbacks = 0
        self.on_line: Callable[[int], None] | None = None  # called with the place of each line as it ends
        self.on_event: TraceFunction | None = None  # called for each event in the user's code
        self._check, self._next_check = check, 0
        self._functions: dict[int, tuple[int, TraceFunction]] = {}
        self._code: list[CodeType] = []
        self._place = -1
        self._since = perf_counter_ns()
        self._stretches = array("q")

    @property
    def stretches(self) -> int:
        return len(self._stretches) // 3

    def tracer_for(self, code: CodeType) -> TraceFunction:
        return self._function(code)[1]

    def follow_running_frames(self) -> None:
        innermost = frame = innermost_user_frame(sys._getframe())
        while frame is not None:
            frame.f_trace = self.tracer_for(frame.f_code)
            frame = innermost_user_frame(frame.f_back)
        self._place, self._since = self._place_of(innermost), perf_counter_ns()

    def stop(self) -> None:
        self._check, self.on_event = lambda: None, None
        if self.on_line:
            self.on_line(self._place)
        self._end_stretch(perf_counter_ns())
        self._place = -1
        ours = {trace for _, trace in self._functions.values()}
        frame = innermost_user_frame(sys._getframe())
        while frame is not None:
            if frame.f_trace in ours:
                frame.f_trace = None
            frame = innermost_user_frame(frame.f_back)

    def note_event(self, moment: int) -> None:
        self.callbacks += 1
        if moment > self._next_check:
            self._next_check = moment + _CHECK_EVERY_NS
            self._check()

    def result(self, epoch_ns: int) -> dict[str, Any]:
        places: dict[int, int] = {}
        values = iter(self._stretches)
        lines = [
            value
            for start, end, place in zip(values, values, values, strict=True)
            for value in (start + epoch_ns, end + epoch_ns, places.setdefault(place, len(places)))
        ]
        return {"sites": list(map(self.site_of, places)), "lines": lines}

    def site_of(self, place: int) -> tuple[str, int, str]:
        return site_of(self._code[place >> _LINE_BITS], place % (1 << _LINE_BITS))

    def _end_stretch(self, moment: int) -> None:
        if self._stretches and self._stretches[-1] == self._place:  # a loop on one line
            self._stretches[-2] = moment
        elif self._place >= 0:
            self._stretches.extend((self._since, moment, self._place))
        self._since = moment

    def _place_of(self, frame: FrameType | None) -> int:
        return self._function(frame.f_code)[0] + (frame.f_lineno or frame.f_code.co_firstlineno) if frame else -1

    def _function(self, code: CodeType) -> tuple[int, TraceFunction]:
        if id(code) in self._functions:
            return self._functions[id(code)]
        first_place = len(self._code) << _LINE_BITS

        # This runs for every line of the user's code, so its usual path makes one call, to the clock.
        @holding
        def trace(frame: FrameType, event: str, argument: Any) -> TraceFunction:
            try:
                moment = perf_counter_ns()
                if moment - self._since > _TOO_SHORT_FOR_AN_OPERATOR_NS:
                    self._end_stretch(moment)
                    self.note_event(moment)
                    moment = perf_counter_ns()
                if self.on_line:
                    self.on_line(self._place)
                if self.on_event:
                    self.on_event(frame, event, argument)
                self.callbacks += 1
                self._since = moment
                if event == "return":
                    self._place = self._place_of(innermost_user_frame(frame.f_back))
                else:
                    self._place = first_place + frame.f_lineno
            except Exception:  # an error would surface in the program, at the recursion limit for instance
                self._place = -1
            if held:
                raise_held_soon()
            return trace

        hide_from_compiler(trace, callees_too=True)
        self._code.append(code)
        self._functions[id(code)] = first_place, trace
        return first_place, trace
