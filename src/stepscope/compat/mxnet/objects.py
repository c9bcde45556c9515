"""MXNet's user objects, with which a program describes itself: domains, tasks, frames, events, counters and markers."""

from __future__ import annotations

from threading import get_native_id
from typing import ClassVar, Self, SupportsInt

from stepscope.capture.process.log import now
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.torch_internals.program import is_compiling
from stepscope.compat.mxnet.base import MXNetError
from stepscope.compat.mxnet.records import RecordKind, Series
from stepscope.compat.mxnet.session import the_profiler

_MARKER_SCOPES = {"global": "g", "process": "p", "thread": "t", "task": "p", "marker": "p"}


class _Named:
    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return self.name


class Domain(_Named):
    """A group of tasks, frames, counters and markers."""

    def __init__(self, name: str) -> None:
        if not name:
            raise MXNetError("a domain's name cannot be empty")
        super().__init__(name)

    def new_task(self, name: str) -> Task:
        return Task(self, name)

    def new_frame(self, name: str) -> Frame:
        return Frame(self, name)

    def new_counter(self, name: str, value: SupportsInt | None = None) -> Counter:
        return Counter(self, name, value)

    def new_marker(self, name: str) -> Marker:
        return Marker(self, name)


class _Recorded(_Named):
    _kind: ClassVar[RecordKind]

    def __init__(self, domain: Domain | None, name: str) -> None:
        super().__init__(name)
        self.domain = domain

    def _record(self, start: int, amount: float, scope: str = "p") -> None:
        domain = None if self.domain is None else _text(self.domain)
        the_profiler.record(Series(self._kind, _text(self.name), domain, get_native_id(), scope=scope), start, amount)


class _Span(_Recorded):
    _start: int | None = None

    def start(self) -> None:
        if not is_compiling():
            self._start = now()

    def stop(self) -> None:
        """End the span. All of it is recorded, unless the profiler is paused at this moment."""
        if is_compiling():
            return
        start, self._start = self._start, None
        if start is None:
            the_profiler.warn_once(f"stop() was called on {self.name!r} without start(), and is ignored.")
        else:
            self._record(start, now() - start)


class Task(_Span):
    """A stretch of work, from `start()` to `stop()`. It can be used again, and may overlap others."""

    _kind = RecordKind.TASK


class Frame(_Span):
    """A span like a task, which is reported in a section of its own."""

    _kind = RecordKind.FRAME


class Event(_Span):
    """A span like a task, but without a domain."""

    _kind = RecordKind.EVENT

    def __init__(self, name: str) -> None:
        super().__init__(None, name)


class Counter(_Recorded):
    """A whole number that changes over time. It starts at 0, and changes in a pause without being recorded."""

    _kind = RecordKind.COUNTER

    def __init__(self, domain: Domain, name: str, value: SupportsInt | None = None) -> None:
        super().__init__(domain, name)
        self._value = 0
        if value is not None:
            self.set_value(value)

    def set_value(self, value: SupportsInt) -> None:
        if not is_compiling():
            self._change(int(value), is_relative=False)

    def increment(self, delta: SupportsInt = 1) -> None:
        if not is_compiling():
            self._change(int(delta), is_relative=True)

    def decrement(self, delta: SupportsInt = 1) -> None:
        if not is_compiling():
            self._change(-int(delta), is_relative=True)

    def __iadd__(self, delta: SupportsInt) -> Self:
        self.increment(delta)
        return self

    def __isub__(self, delta: SupportsInt) -> Self:
        self.decrement(delta)
        return self

    def _change(self, amount: int, is_relative: bool) -> None:
        with the_profiler.lock:
            self._value = self._value + amount if is_relative else amount
            self._record(now(), self._value)


class Marker(_Recorded):
    """A named instant."""

    _kind = RecordKind.MARKER

    def mark(self, scope: str = "process") -> None:
        if scope not in _MARKER_SCOPES:
            raise MXNetError(f"a marker's scope is one of {', '.join(_MARKER_SCOPES)}, not {scope!r}")
        if not is_compiling():
            self._record(now(), 0, _MARKER_SCOPES[scope])


def _text(name: object) -> str:
    return str(name).encode(errors="replace").decode()


for _entry in (_Span.start, _Span.stop, Counter.set_value, Counter.increment, Counter.decrement, Marker.mark):
    hide_from_compiler(_entry, callees_too=True)
