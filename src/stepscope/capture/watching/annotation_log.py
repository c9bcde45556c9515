"""Logs the program's ranges, tasks, marks and counters, and shows its ranges to the open window."""

from __future__ import annotations

import json
import math
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from stepscope.capture.process.log import Log, now
from stepscope.capture.process.nvtx_ranges import nvtx
from stepscope.capture.process.signals import shielded
from stepscope.capture.process.weak import WeakObjects
from stepscope.capture.torch_internals import profiler
from stepscope.capture.torch_internals.program import Tensor, is_jit_tracing
from stepscope.contract.layout import AnnotationKind
from stepscope.contract.redaction import redact_text
from stepscope.contract.warnings import COUNTER_NOT_A_NUMBER, RECORDS_DROPPED, code_for

if TYPE_CHECKING:  # a program that annotates itself and is not recorded need not load windows
    from stepscope.capture.tracing.ranges import TorchRanges
    from stepscope.capture.windows.window import ProfilerWindow

Described = tuple[list[Any], list[str], list[Any]]  # the shapes, types, and scalars or strings of some values

MOST_RECORDS = 500_000  # of annotations, and of counter readings: about 50 MB of log
_MOST_ITEMS = 32
_MOST_CHARACTERS = 1000
_DEEPEST = 2

_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class OpenSpan:
    __slots__ = ("__weakref__", "domain", "handle", "kind", "label", "log", "start", "thread", "values")

    def __init__(
        self, log: AnnotationLog, kind: AnnotationKind, label: str, domain: str | None, values: Described | None
    ) -> None:
        self.log, self.kind, self.label, self.domain, self.values = log, kind, label, domain, values
        self.thread = threading.get_native_id()
        self.handle: Any = None
        self.start = now()

    def end(self) -> None:
        if self.handle is not None:
            profiler.end_range(self.handle)
        self.log.ended(self)


class AnnotationLog:
    def __init__(self, log: Log, open_window: Callable[[], ProfilerWindow | None]) -> None:
        self.paused_since: int | None = None
        self._log = log
        self._open_window = open_window
        self._open = WeakObjects()
        self._room = {"annotations": MOST_RECORDS, "counters": MOST_RECORDS}
        log.redactors = {
            "annotations": _redacted_annotations,
            "counters": _redacted_names,
            "notices": _redacted,
            "out_of_memory": _redacted,
        }

    @shielded
    def begin(self, kind: AnnotationKind, label: str, domain: str | None, values: Sequence[object]) -> OpenSpan:
        span = OpenSpan(self, kind, label, domain, _describe_all(values))
        self._open.add(span)
        if kind is AnnotationKind.RANGE and (ranges := _ranges_of(self._open_window())):
            span.handle = ranges.begin(label, _for_torch(values))
        return span

    def ended(self, span: OpenSpan) -> None:
        if self._open.pop(id(span), None):
            self._add_span(span)

    @shielded
    def add(
        self, kind: AnnotationKind, label: str, domain: str | None, start: int, end: int, values: Sequence[object] = ()
    ) -> None:
        if self.paused_since is None:
            self._add(
                "annotations", (kind, label, domain, threading.get_native_id(), start, end, _describe_all(values))
            )

    def count(self, name: str, domain: str | None, value: float | None) -> None:
        if self.paused_since is None:
            self._add("counters", (now(), name, domain, value))

    @shielded
    def read_counter(self, name: str, domain: str | None, value: Any) -> None:
        try:
            number = float(value.item() if hasattr(value, "item") else value)
        except Exception as error:  # the same call does nothing when the program is not recorded
            number = math.nan
            message = f"A value of the counter {name!r} is not one number ({error}). Such values are kept as unknown."
            self._log.warn(COUNTER_NOT_A_NUMBER, message)
        self.count(name, domain, number if math.isfinite(number) else None)

    def continue_in(self, window: ProfilerWindow) -> None:
        """Put the ranges that are open on this thread into a window that has just opened."""
        thread = threading.get_native_id()
        for span in self._open.living():
            if span.kind is AnnotationKind.RANGE and span.thread == thread and (ranges := _ranges_of(window)):
                span.handle = ranges.begin(span.label)

    def end_all(self) -> None:
        for span in self._open.living():
            self.ended(span)

    def _add_span(self, span: OpenSpan) -> None:
        if self.paused_since is None or span.start < self.paused_since:
            record = span.kind, span.label, span.domain, span.thread, span.start, now(), span.values
            self._add("annotations", record)

    def _add(self, kind: str, record: object) -> None:
        self._room[kind] -= 1
        if self._room[kind] >= 0 and not self._log.broken:
            self._log.add((kind, record))
        elif self._room[kind] == -1:
            message = (
                f"Only the first {MOST_RECORDS:,} rows of `{kind}` were kept. Windows hold their ranges regardless."
            )
            for log in filter(None, (self._log, self._log.follower)):
                log.notice(code_for(RECORDS_DROPPED, kind), message)


def _redacted_annotations(rows: list[Any]) -> list[Any]:
    """Values are read together, since a flag such as `--token` tells what the next one is."""
    rows = _redacted_names(rows)
    seen: dict[str, list[Any]] = {}
    for at, row in enumerate(rows):
        if (values := row[-1]) and "'" in (key := repr(values[2])):  # only a text has quotes
            if key not in seen:
                seen[key] = _redacted(values[2])
            rows[at] = (*row[:-1], (*values[:2], seen[key]))
    return rows


def _redacted_names(rows: list[Any]) -> list[Any]:
    """Redact the name and the domain, which are each row's second and third items. Most rows repeat them."""
    texts = {row[1] for row in rows} | {row[2] for row in rows}
    safe = {text: redacted for text in texts if text and (redacted := redact_text(text)) != text}
    return [(row[0], safe.get(row[1], row[1]), safe.get(row[2], row[2]), *row[3:]) for row in rows] if safe else rows


def _redacted(values: Any) -> Any:
    text = _encode(values)
    return values if (redacted := redact_text(text)) == text else json.loads(redacted)


def _ranges_of(window: ProfilerWindow | None) -> TorchRanges | None:
    """Return the window's ranges, or None where torch would only repeat to Nsight what the annotation has told it."""
    return window.ranges if window and not (nvtx and profiler.only_emits_nvtx()) else None


def _describe_all(values: Sequence[object]) -> Described | None:
    """Describe an annotation's values, without keeping them or making a device wait."""
    if not values or is_jit_tracing():  # the JIT would write a look at a shape into its graph
        return None
    shapes, types, scalars = zip(*(_describe(value, _DEEPEST) for value in values), strict=True)
    return list(shapes), list(types), list(scalars)


def _for_torch(values: Sequence[object]) -> list[object]:
    """Replace with None each value that torch's ranges cannot take, and redact texts, which execution graphs hold."""
    taken = [value if _suits_torch(value) else None for value in values]
    if str not in map(type, taken):
        return taken
    texts = _redacted([each[:_MOST_CHARACTERS] if type(each) is str else None for each in taken])
    return [each if text is None else text for each, text in zip(taken, texts, strict=True)]


def _suits_torch(value: object) -> bool:
    if type(value) in (list, tuple):
        items: Any = value
        return len(items) > 0 and any(all(isinstance(item, kind) for item in items) for kind in (Tensor, int, float))
    return isinstance(value, Tensor | float) or (isinstance(value, int) and abs(value) < 1 << 63) or type(value) is str


def _describe(value: Any, depth: int) -> tuple[Any, str, Any]:
    kind = type(value).__name__
    if isinstance(value, Tensor) or type(value).__module__ == "numpy":
        return _describe_array(value)
    if isinstance(value, str):
        return [], kind, value[:_MOST_CHARACTERS]
    if isinstance(value, float):
        return [], kind, value if math.isfinite(value) else repr(value)
    if isinstance(value, int):
        return [], kind, value if abs(value) < 1 << 63 else None
    if isinstance(value, list | tuple) and depth:
        items = [_describe(item, depth - 1) for item in value[:_MOST_ITEMS]]
        shapes, scalars = [item[0] for item in items], [item[2] for item in items]
        return shapes if any(shapes) else [], kind, scalars if any(each is not None for each in scalars) else None
    return [], kind, None


def _describe_array(value: Any) -> tuple[Any, str, Any]:
    try:
        shape, kind = [int(size) for size in value.shape], str(value.dtype).removeprefix("torch.")
    except Exception:  # a nested tensor has no one shape, and not all of NumPy is arrays
        return [], type(value).__name__, None
    is_number = not (shape or isinstance(value, Tensor))
    return shape, kind, _describe(value.item(), 0)[2] if is_number else None
