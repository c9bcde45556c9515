"""torch's execution trace, under its present name and its first one, and the ranges that carry arguments into it."""

import gzip
import os
import shutil
from typing import Any, Self

import torch.profiler

from stepscope.capture import current
from stepscope.capture.torch_internals import profiler
from stepscope.capture.tracing.ranges import restore_labels, rewrite
from stepscope.capture.windows.window import ProfilerWindow
from stepscope.compat.torch_profiler.exports import mend_names

_ROOT_PREFIX = b"[pytorch|profiler|execution_trace|"


class ExecutionTraceObserver(torch.profiler.ExecutionTraceObserver):
    """Records operators and their tensors from each `start()` to `stop()`. `unregister_callback()` ends the file."""

    _root_prefix = _ROOT_PREFIX

    def register_callback(self, output_file_path: str | os.PathLike[str]) -> Self:
        return super().register_callback(os.fspath(output_file_path))

    def unregister_callback(self) -> None:
        if not self.is_registered:
            return
        # torch would compress the file before it could be mended.
        wanted, plain = self.output_file_path, self.output_file_path_observer
        self.output_file_path = plain
        try:
            super().unregister_callback()
        finally:
            self.output_file_path = wanted
        if os.path.isfile(plain):
            _mend(plain, self._root_prefix)
            if plain != wanted:
                with open(plain, "rb") as source, gzip.open(wanted, "wb") as compressed:
                    shutil.copyfileobj(source, compressed)
                os.remove(plain)


class ExecutionGraphObserver(ExecutionTraceObserver):
    """The same observer with the first names that torch gave to the class, its state and its root nodes."""

    _root_prefix = b"[pytorch|profiler|execution_graph|"

    @property
    def _execution_graph_running(self) -> bool:
        return bool(self.is_running())  # type: ignore[no-untyped-call]


class ObserverCollector:
    """The collector that runs a profile's `execution_trace_observer` in its windows."""

    name = "ExecutionTrace"

    def __init__(self, observer: Any) -> None:
        self._observer = observer

    def start(self, window: ProfilerWindow) -> None:
        self._observer.start()

    def stop(self, window: ProfilerWindow) -> None:
        self._observer.stop()


def record_function_with_args_enter(name: str, *values: object) -> Any:
    """Begin a range and return its handle. With `record_shapes`, numbers and the shapes of tensors are kept."""
    window = current.watch.windows.window if current.watch else None
    return window.ranges.begin(name, values) if window and window.ranges else profiler.begin_range(name, values)


def record_function_with_args_exit(handle: Any) -> None:
    profiler.end_range(handle)


def clean_up_observer(observer: Any) -> None:
    """Finish the file of any object with `start`, `stop` and `cleanup`."""
    observer.cleanup()
    if type(observer) is torch.profiler.ExecutionTraceObserver:
        path = observer.get_output_file_path()
        if path and os.path.isfile(path) and not path.endswith(".gz"):
            _mend(path, _ROOT_PREFIX)


def _mend(file: str, root_prefix: bytes) -> None:
    path = os.path.realpath(file)
    restore_labels(path)
    rewrite(path, lambda chunk: mend_names(chunk).replace(_ROOT_PREFIX, root_prefix))
