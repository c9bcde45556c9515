"""Keeps track of the ranges that torch has open during a window.

torch writes a range's end into the buffers of the profile that saw it begin. If another has started since, that is
freed memory. So every range is ended with its window, and its owner's own ending then does nothing.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from stepscope.capture.labels import disguise
from stepscope.capture.log import Log
from stepscope.capture.patches import Patches, drop_own_frame
from stepscope.capture.torch_internals import entry_points, features, profiler


class TorchRanges:
    def __init__(self, log: Log) -> None:
        self.has_disguised = False
        self._log = log
        self._handles: list[weakref.ref[Any]] = []
        self._record_functions: weakref.WeakSet[Any] = weakref.WeakSet()
        self._patches = Patches()
        self._patches.wrap(entry_points.RecordFunction, "__enter__", self._following)

    def begin(self, label: str, values: Sequence[object] = ()) -> Any:
        """Returns a handle for `profiler.end_range`."""
        handle = profiler.begin_range(self._disguise(label), values)
        if handle is not None or features.RANGES.is_usable(self._log):
            self._handles.append(weakref.ref(handle))  # inside the range, so it must be quick
        return handle

    def end_all(self) -> None:
        self.let_go()
        for user_range in list(self._record_functions):
            profiler.end_record_function(user_range)
        for reference in self._handles[::-1]:
            if (handle := reference()) is not None:
                profiler.end_range(handle)

    def let_go(self) -> None:
        self._patches.undo()

    def _disguise(self, label: str) -> str:
        disguised = disguise(label)
        self.has_disguised |= disguised is not label
        return disguised

    def _following(self, enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(enter)
        def followed(user_range: Any) -> Any:
            label = user_range.name
            self._record_functions.add(user_range)
            user_range.name = self._disguise(label) if type(label) is str else label
            try:
                return enter(user_range)
            except BaseException as error:
                drop_own_frame(error)
                raise
            finally:
                user_range.name = label

        entry_points.hide_from_compiler(followed, callees_too=True)
        return followed
