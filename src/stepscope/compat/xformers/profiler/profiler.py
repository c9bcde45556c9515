"""The classes that a schedule can name, and the files that they write. Each class opens one window of the run."""

from __future__ import annotations

import csv
import gzip
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from torch.profiler import ProfilerActivity

from stepscope.capture.api.session import warn
from stepscope.capture.windows.collectors import MAX_EVENTS, Nsight
from stepscope.capture.windows.settings import MEMORY_WINDOW, NamedTrace, Trace
from stepscope.capture.windows.window import ProfilerWindow
from stepscope.compat.xformers.profiler.session import _Profiler, worker_name
from stepscope.compat.xformers.profiler.summary import read_window

if TYPE_CHECKING:
    from stepscope.ingest.recording import Recording

__all__ = ["MemSnapshotsProfiler", "NsightProfiler", "PyTorchProfiler", "PyTorchProfiler_CUDAOnly", "_Profiler"]

_DEVICE_EVENT = re.compile(rb'"cat":\s*"(?:kernel|gpu_mem)')
_CHUNK_BYTES = 1 << 20


class WindowProfiler:
    """The base of the built-in classes, each of which opens a window as it is entered."""

    def __init__(self, main_profiler: _Profiler) -> None:
        self.main_profiler = main_profiler

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        self.main_profiler.close_window()

    def step(self) -> None:
        pass


class MemSnapshotsProfiler(WindowProfiler):
    """Writes a page of the live bytes over time by category, and of what is alive at the peak."""

    def __enter__(self) -> Self:
        settings = replace(MEMORY_WINDOW, name=type(self).__name__, max_events=MAX_EVENTS)
        self.main_profiler.open_window(settings, self._on_closed)
        return self

    def _on_closed(self, window: ProfilerWindow, trace: Path) -> None:
        main = self.main_profiler
        with main.logged_summary.guarding(window):
            from stepscope.compat.xformers.profiler.analysis import memory_html

            main.flush()
            page = memory_html(window)
            if page is None:
                main.summary.append(("MemTrace", "(No allocation recorded)"))
                return
            try:
                target = main._create_output_filename("memory_trace_plot.html")
                target.write_text(page, "utf-8", "replace")
            except OSError as error:
                warn(f"Cannot write {error.filename} ({error.strerror}). `stepscope memory` reads the run folder.")
            else:
                main.summary.append(("MemTrace", str(target)))


class NsightProfiler(WindowProfiler):
    """Marks Nsight's capture range, for `nsys profile -c cudaProfilerApi --capture-range-end stop`."""

    def __enter__(self) -> Self:
        entry = self.main_profiler.entry
        # Knowing its last step, the collector begins no range for a step that it will not see.
        self.main_profiler.open_window(Nsight(operators=False), until=entry.end if entry else None)
        return self


class PyTorchProfiler(WindowProfiler):
    """Records operators with shapes, memory, stacks and FLOPs. It writes a trace and a list of the GPU's work."""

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

    def _on_closed(self, window: ProfilerWindow, trace: Path) -> None:
        main = self.main_profiler
        activities = "_".join(activity.name for activity in self.ACTIVITIES)
        folder = main.output_dir / f"profile_{activities}_{main.done_steps:06}"
        worker = main.worker_name or worker_name()
        with main.logged_summary.guarding(window):
            recording = None
            try:
                recording = _write_trace_files(trace, folder, worker, partial(read_window, window))
            except OSError as error:
                warn(f"Cannot write {folder} ({error.strerror}). The run folder still holds the trace.")
            self._summarise(window, recording)

    def _summarise(self, window: ProfilerWindow, recording: Recording | None) -> None:
        if not window.steps:
            return
        from stepscope.compat.xformers.profiler.analysis import throughput

        main, recording = self.main_profiler, recording or read_window(window)
        if work := recording.device_events:
            total_ns = int(work.end.max() - work.start.min())
        else:  # An unfinished step has no part in the time, so it must have none in the work.
            total_ns = main.step_ended_ns - window.start_ns
            recording.events.reorder(recording.events.start < main.step_ended_ns)
        main.summary.append(("Step time (ms)", str(total_ns // window.steps // 1_000_000)))
        analysis = partial(throughput, steps=window.steps, total_ns=total_ns)
        main.logged_summary.add(window, analysis, main.has_model_on_a_gpu, recording)


class PyTorchProfiler_CUDAOnly(PyTorchProfiler):
    """Records only the GPU's work, which disturbs the job least. It adds nothing to the summary."""

    ACTIVITIES: Sequence[ProfilerActivity] = [ProfilerActivity.CUDA]

    def _summarise(self, window: ProfilerWindow, recording: Recording | None) -> None:
        pass


def _write_trace_files(trace: Path, folder: Path, worker: str, read: Callable[[], Recording]) -> Recording | None:
    """Write the trace and its list of the GPU's work, under the names that xformers gives them.

    The trace is read only if it has such work, and its recording is then returned.
    """
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{worker}.{time.time_ns()}"
    kernels = folder / f"kernels_{stem}.csv"
    if _compress_and_look_for_device_work(trace, folder / f"{stem}.pt.trace.json.gz"):
        _list_device_work(recording := read(), kernels)
        return recording
    kernels.touch()
    return None


def _compress_and_look_for_device_work(trace: Path, target: Path) -> bool:
    found = False
    with trace.open("rb") as plain, gzip.open(target, "wb", compresslevel=3) as compressed:
        while chunk := plain.read(_CHUNK_BYTES) + plain.readline():
            compressed.write(chunk)
            found = found or bool(_DEVICE_EVENT.search(chunk))
    return found


def _list_device_work(recording: Recording, target: Path) -> None:
    names, work = list(recording.names), recording.device_events
    work = work.take(work.end > work.start)
    microseconds = (work.end - work.start) / 1000
    with target.open("w", encoding="utf-8", errors="replace", newline="") as file:
        csv.writer(file).writerows(zip(map(names.__getitem__, work.code.tolist()), microseconds.tolist(), strict=True))
