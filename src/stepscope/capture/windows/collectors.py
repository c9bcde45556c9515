"""The collectors that stepscope offers, and the check of those that a program asks for."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from stepscope.capture.process import nvtx_ranges
from stepscope.capture.torch_internals import cuda, features, profiler
from stepscope.capture.tracing.ranges import restore_labels
from stepscope.capture.windows.settings import Trace
from stepscope.capture.windows.window import Collector, Collectors, ProfilerWindow
from stepscope.contract import layout
from stepscope.contract.errors import CollectorUnavailable, ScheduleError

MAX_EVENTS = 1_000_000


class Operators(Trace):
    """Operators and their kernels. `lines` adds each one's module and source line, and slows plain Python.

    The window closes early at about `max_events`, since torch needs about 2.5 kB for each. None lifts that limit.
    """

    def __init__(self, *, shapes: bool = True, lines: bool = True, max_events: int | None = MAX_EVENTS) -> None:
        super().__init__(shapes=shapes, lines=lines, max_events=max_events)


class DeviceOnly(Trace):
    """Kernels and their launches, without operators. It disturbs the job least."""

    def __init__(self) -> None:
        super().__init__(host=False)


class Stacks(Trace):
    """Operators, each with the whole Python stack that called it."""

    def __init__(self, *, max_events: int | None = MAX_EVENTS) -> None:
        super().__init__(stacks=True, lines=True, max_events=max_events)


class Memory(Trace):
    """Operators, and every allocation and free of tensor memory with its owner."""

    def __init__(self, *, max_events: int | None = MAX_EVENTS) -> None:
        super().__init__(memory=True, shapes=True, lines=True, owners=True, max_events=max_events)


class _WhileOpen:
    """A collector that is written as a context manager."""

    def start(self, window: ProfilerWindow) -> None:
        self._opened = contextlib.ExitStack()
        self._opened.enter_context(contextlib.contextmanager(self._during)(window))

    def stop(self, window: ProfilerWindow) -> None:
        self._opened.close()

    def _during(self, window: ProfilerWindow) -> Iterator[None]:
        raise NotImplementedError


class ExecutionGraph(_WhileOpen):
    """torch's execution trace of the window: operators with their tensors, and no times."""

    def _during(self, window: ProfilerWindow) -> Iterator[None]:
        path = window.folder / layout.window_graph(window.number)
        with profiler.execution_graph(str(path)):
            yield
        restore_labels(str(path))
        window.graph = path


class Nsight(_WhileOpen):
    """Nsight's capture range, with an NVTX range for the window, for each step and, on a GPU, for each operator.

    Start the program with `nsys profile -c cudaProfilerApi --capture-range-end stop`. Without that last option, nsys
    kills the program when the first window ends. On a CPU, write `-c nvtx --nvtx-capture stepscope` for the first.
    """

    def __init__(self, *, operators: bool = True) -> None:
        self._operators = operators
        self._step_range: Any = None

    def step(self, window: ProfilerWindow) -> None:
        self._end_step()
        self._begin_step(window)

    def _during(self, window: ProfilerWindow) -> Iterator[None]:
        nvtx = nvtx_ranges.nvtx
        if not nvtx_ranges.is_under_nsight():
            raise CollectorUnavailable("the program is not running under `nsys profile` or `ncu`")
        if not (cuda.is_available() or nvtx):
            raise CollectorUnavailable("there is no GPU, and NVTX ranges need the nvtx package")
        with contextlib.ExitStack() as ending:
            if cuda.is_available():
                cuda.set_nsight_capture(True)
                ending.callback(cuda.set_nsight_capture, False)
                if self._operators and not (features.PROFILER.missing() or profiler.is_on()):
                    ending.enter_context(profiler.operators_as_nvtx())
            if nvtx:
                ending.callback(nvtx.end_range, nvtx.start_range("stepscope"))
            self._begin_step(window)
            ending.callback(self._end_step)
            yield

    def _begin_step(self, window: ProfilerWindow) -> None:
        if nvtx_ranges.nvtx and not window.is_complete:
            self._step_range = nvtx_ranges.nvtx.start_range(f"step {window.first_step + window.steps}")

    def _end_step(self) -> None:
        if self._step_range is not None:
            nvtx_ranges.nvtx.end_range(self._step_range)
            self._step_range = None


def checked(given: object) -> Collectors:
    """Return instances of one collector or several, each given as an instance or a class that needs no arguments."""
    listed: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for each in listed:
        if not (isinstance(each, Trace | Collector) or (isinstance(each, type) and issubclass(each, Trace))):
            raise ScheduleError(
                f"{each!r} is not a collector: give one such as stepscope.Operators(), or an object with "
                "start(window) and stop(window)"
            )
    collectors = tuple(each() if isinstance(each, type) else each for each in listed)
    if any(isinstance(each, Nsight) for each in collectors) and any(isinstance(each, Trace) for each in collectors):
        raise ScheduleError("Nsight cannot share a window with a collector that uses torch's profiler")
    return collectors
