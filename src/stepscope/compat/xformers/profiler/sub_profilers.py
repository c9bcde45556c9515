"""The classes that a schedule can name. Each opens one window of the run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Self

from torch.profiler import ProfilerActivity

from stepscope.capture.api.session import warn
from stepscope.capture.windows.collectors import Nsight
from stepscope.capture.windows.settings import Trace
from stepscope.capture.windows.window import ProfilerWindow
from stepscope.compat.xformers.profiler import reports, trace_files

if TYPE_CHECKING:
    from stepscope.compat.xformers.profiler.profiler import _Profiler
    from stepscope.ingest.recording import Recording


class WindowProfiler:
    """A subclass opens a window as it is entered."""

    def __init__(self, main_profiler: _Profiler) -> None:
        self.main_profiler = main_profiler

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.main_profiler.close_window()

    def step(self) -> None:
        pass


class NsightProfiler(WindowProfiler):
    """Nsight's capture range, for `nsys profile --capture-range=cudaProfilerApi --capture-range-end=stop`."""

    def __enter__(self) -> Self:
        entry = self.main_profiler.entry
        # Told its end, the collector begins no range for a step that it will not see.
        self.main_profiler.open_window(Nsight(operators=False), until=entry.end if entry else None)
        return self


@dataclass(frozen=True)
class NamedTrace(Trace):
    """Collectors are reported, and switched off, by name."""

    name: str = ""


class PyTorchProfiler(WindowProfiler):
    """Operators and kernels, with shapes, memory, stacks and FLOPs. Writes a trace and a list of the GPU's work."""

    ACTIVITIES: Sequence[ProfilerActivity] = [ProfilerActivity.CPU, ProfilerActivity.CUDA]

    def __init__(self, main_profiler: _Profiler) -> None:
        super().__init__(main_profiler)
        self.num_steps = 0

    def __enter__(self) -> Self:
        self.main_profiler.open_window(self._collector(), self._on_closed)
        return self

    def step(self) -> None:
        self.num_steps += 1

    def _collector(self) -> Trace:
        name, activities = type(self).__name__, {activity.name for activity in self.ACTIVITIES}
        if "CPU" not in activities:
            return NamedTrace(name=name, host=False)
        return NamedTrace(
            name=name,
            device="CUDA" in activities,
            shapes=True,
            memory=True,
            stacks=True,
            lines=True,
            torch_options={"with_flops": True},
        )

    def _on_closed(self, window: ProfilerWindow) -> None:
        if window.trace is None:  # the session has said why
            return
        main = self.main_profiler
        activities = "_".join(activity.name for activity in self.ACTIVITIES)
        folder = main.output_dir / f"profile_{activities}_{main.done_steps:06}"
        worker = main.worker_name or trace_files.worker_name()
        with main.reports.guarding(window):
            recording = None
            try:
                recording = trace_files.write(window.trace, folder, worker, partial(reports.read, window))
            except OSError as error:
                warn(f"Cannot write {folder} ({error.strerror}). The run folder still holds the trace.")
            self._summarise(window, recording)

    def _summarise(self, window: ProfilerWindow, recording: Recording | None) -> None:
        if not window.steps:
            return
        from stepscope.compat.xformers.profiler.throughput import throughput

        main, recording = self.main_profiler, recording or reports.read(window)
        if work := recording.device_events:
            total_ns = int(work.end.max() - work.start.min())
        else:  # a step that was left unfinished has no part in the time, so it has none in the work
            total_ns = main.step_ended_ns - window.start_ns
            recording.events.reorder(recording.events.start < main.step_ended_ns)
        main.summary.append(("Step time (ms)", str(total_ns // window.steps // 1_000_000)))
        main.reports.add(window, partial(throughput, steps=window.steps, total_ns=total_ns), recording)


class PyTorchProfiler_CUDAOnly(PyTorchProfiler):
    """Only the GPU's work, which disturbs the job least. It adds nothing to the summary."""

    ACTIVITIES: Sequence[ProfilerActivity] = [ProfilerActivity.CUDA]

    def _summarise(self, window: ProfilerWindow, recording: Recording | None) -> None:
        pass
