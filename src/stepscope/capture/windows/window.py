"""Starts and stops the collectors of one window together, and saves what they recorded."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from stepscope.capture.compiling.compilations import compiler
from stepscope.capture.compiling.graph_calls import GraphCalls
from stepscope.capture.inspection.inspector import Inspector
from stepscope.capture.memory.ownership import OwnershipTracker
from stepscope.capture.process import nvtx_ranges
from stepscope.capture.process.footprint import WindowFootprint
from stepscope.capture.process.log import EPOCH_NS, Log, now
from stepscope.capture.process.signals import get_ident, gettrace
from stepscope.capture.torch_internals import allocators, cuda, features, graph_captures, profiler, program
from stepscope.capture.torch_internals.event_tree import WHOLE_WINDOW
from stepscope.capture.torch_internals.kineto import Kineto, cupti
from stepscope.capture.tracing.crossings import Crossings
from stepscope.capture.tracing.needless_nodes import NeedlessNodes
from stepscope.capture.tracing.ranges import TorchRanges, restore_labels
from stepscope.capture.tracing.retention import RetentionLimiter, live_bytes
from stepscope.capture.tracing.tracer import Tracer
from stepscope.capture.windows import gpu_tracing
from stepscope.capture.windows.given_costs import save_given_costs
from stepscope.capture.windows.settings import FEWEST_EVENTS, TRACE_BYTES_PER_EVENT, Trace, affordable, can_trace_lines
from stepscope.contract import layout, warnings
from stepscope.contract.errors import CollectorUnavailable

_FILES = (
    layout.window_trace,
    layout.window_python,
    layout.window_graph,
    layout.window_costs,
    layout.window_memory,
    layout.window_snapshot,
    layout.window_inspection,
)
_CENSUS = "census of tensors"
_OVERFULL = 1.1  # a window that is still open at this multiple of its limit stops recording


@runtime_checkable
class Collector(Protocol):
    """Any object with these two methods. If it has `step(window)` too, that is called as each step ends.

    One that raises is switched off with a warning. `CollectorUnavailable` says that it cannot work here.
    """

    def start(self, window: ProfilerWindow) -> None: ...

    def stop(self, window: ProfilerWindow) -> None: ...


Collectors = tuple[Collector | Trace, ...]


class ProfilerWindow:
    """A window, as collectors and callbacks are given it.

    `number` counts windows from 0, and `folder` is where a collector may write. `steps` have ended in it, from
    `first_step` on. `trace` and `graph` are its files once it has closed, if it has them.
    """

    def __init__(
        self, log: Log, collectors: Collectors, failed: set[str], may_trace_gpu: bool, why_no_shapes: str | None
    ) -> None:
        """`failed` identifies the collectors that are switched off, and gains those that fail here."""
        self.number = -1
        self.folder = Path(log.folder)
        self.first_step = 0
        self.steps = 0
        self.is_open = self.is_saved = self.is_complete = False
        self.must_end_by: str | None = None
        self.has_kept_tensors = False  # its shapes kept so many alive that later windows record none
        self.ended_by: str | None = None
        self.trace: Path | None = None
        self.graph: Path | None = None
        self.collectors = collectors
        self.thread = get_ident()
        self.start_ns = 0
        self.ranges: TorchRanges | None = None
        self.tracer: Tracer | None = None
        self.ran_out_of_memory = False
        self._ownership: OwnershipTracker | None = None
        self._quiet_allocator: allocators.QuietAllocator | None = None
        self._graph_calls: GraphCalls | None = None
        self._needless: NeedlessNodes | None = None
        self._inspector: Inspector | None = None
        self._whole_range: object = None  # a range ends when its handle is dropped
        self._log = log
        self._failed = failed
        self._notes: dict[str, object] = {}
        self._traces = [each for each in collectors if isinstance(each, Trace) and self._can_trace(each)]
        self.settings: Trace | None = None
        if self._traces:
            wanted = functools.reduce(Trace.merged_with, self._traces)
            self.settings = affordable(wanted, log, may_trace_gpu, why_no_shapes)
        self._muted_ns: int | None = None
        self._retention: RetentionLimiter | None = None  # set if it records shapes that it may drop
        self._kineto: Kineto | None = None
        self._attached_ns: int | None = None
        self._running: list[Any] = []
        self._footprint = WindowFootprint()

    @property
    def holds_the_profiler(self) -> bool:
        return self._kineto is not None

    @property
    def is_only_for_memory(self) -> bool:
        return bool(self.settings and self.settings.only_memory)

    @property
    def inspects(self) -> bool:
        return bool(self.settings and self.settings.inspects)

    @property
    def is_timed(self) -> bool:
        return not (self.is_only_for_memory or self.inspects)

    @property
    def has_failures(self) -> bool:
        return bool(self._failed)

    @property
    def events(self) -> int:
        """About how many events the window holds. The log of lines counts too, by its size."""
        operators = self._kineto.events() if self._kineto else 0
        has_stacks = operators is None or bool(self.settings and self.settings.stacks)
        return (operators or 0) + (self.tracer.events(has_stacks) if self.tracer else 0)

    @property
    def may_keep_tensors(self) -> bool:
        return bool(self._retention and self._retention.is_too_much(self.events, now()))

    @property
    def has_collected(self) -> bool:
        return bool(self._notes.get("collectors"))

    @property
    def news(self) -> dict[str, object]:
        """Everything that the log has been told of the window."""
        return {"window": self.number, **self._notes}

    def prepare(self) -> None:
        """Set torch's profiler up ahead of time, which on a GPU takes long and disturbs the next step."""
        if not self.settings or self._kineto:
            return
        if profiler.is_on():
            message = "A window was skipped because torch's own profiler was running, and two at once would crash."
            self._log.warn(warnings.PROFILER_BUSY, message)
        elif not self._failed.issuperset(map(_identity, self._traces)):
            with self._footprint.preparing():
                self._attempt(self._traces, self._prepare_kineto, self.settings)

    def open(self, check_limits: Callable[[], None], on_thread_start: Callable[[], None]) -> None:
        cuda.comes_to_rest()  # work that was launched earlier is not traced, and would look like idle time
        self.number, self.is_open = next(self._log.window_numbers), True
        with self._footprint.opening(self.note) if self.settings else contextlib.nullcontext():
            self._open(check_limits, on_thread_start)

    def _open(self, check_limits: Callable[[], None], on_thread_start: Callable[[], None]) -> None:
        # This is written at once, so that a kill in the next instant still shows that a window was lost.
        self.note(start_ns=now(), shift_ns=_ahead_of_wall_clock(), only_memory=self.is_only_for_memory)
        if self.inspects:
            self.note(inspects=True)
        self._log.flush()
        self.prepare()
        if self._kineto and self._kineto.traces_gpu:
            self.note(attached_ns=self._attached_ns, cupti_error=cupti.error)
        others = [
            each for each in self.collectors if not isinstance(each, Trace) and _identity(each) not in self._failed
        ]
        self._running = [each for each in others if self._attempt([each], each.start, self)]
        if self._kineto and self.settings and self.settings.memory:
            self._quiet_allocator = allocators.QuietAllocator()
        if self._kineto and self.settings and self.settings.memory and not self.inspects:
            self.note(has_memory=True)
            if features.TENSORS.is_usable(self._log):
                with self._log.guarding(_CENSUS):
                    self._ownership = OwnershipTracker(self._log, self.settings.leaks and can_trace_lines(self._log))
        if self._kineto and not self._attempt(self._traces, self._kineto.start):
            self._kineto = None
            self._end_ownership()
        if self._quiet_allocator:
            self._quiet_allocator.profiler_started()
        self.note(collectors=[name_of(each) for each in (*(self._traces if self._kineto else ()), *self._running)])
        self.ranges = TorchRanges(self._log)
        if self._kineto and (place := program.place_among_ranks()):
            groups = [{"pg_size": size} for size in program.group_sizes()]
            profiler.add_metadata("distributedInfo", {**place, "pg_config": groups})
        if self._kineto and self.settings and self.settings.lines:
            if gettrace() is not None:
                message = "A debugger or coverage tool is tracing, so operators have no module or line."
                self._log.notice(warnings.LINES_NOT_TRACED, message)
            if self.settings.shapes and not self.settings.is_as_torchs:
                self._retention = RetentionLimiter(self.ranges)
            self.tracer = Tracer(check_limits, on_thread_start, self._retention, Crossings(compiler.break_lines))
            self.tracer.is_overfull = self._is_overfull
            if not can_trace_lines(self._log):
                self.tracer.switch_off()
            if self.is_timed and features.COMPILED_GRAPHS.is_usable(self._log):
                self._graph_calls = GraphCalls(self._log, self.tracer.enclosing_module, self._is_overfull)
            if self.is_timed and features.TENSORS.is_usable(self._log):
                self._needless = NeedlessNodes()
            if self.inspects and self.settings.shapes and features.INSPECTION.is_usable(self._log):
                self._inspector = Inspector(self._log, lambda: "other_threads" in self._notes)
                self.tracer.show_to(self._inspector)
                self._whole_range = self.ranges.begin(WHOLE_WINDOW)

    def begin(self, moment: int) -> None:
        """Mark the moment at which the job goes on, and start tracing its lines."""
        self.start_ns = moment
        self.note(start_ns=moment)
        if self.tracer:
            self.tracer.start()

    def end_step(self, is_last: bool = False) -> bool:
        """Count a step, and say whether any collector was called for it."""
        self.steps, self.is_complete = self.steps + 1, is_last
        self.reinstall_tracer()
        if self._quiet_allocator:
            self._quiet_allocator.renew()
        if self._inspector:
            self._inspector.step_ended()
        if self.tracer:
            self.tell_ownership(OwnershipTracker.step_ended, self.steps, self.tracer.lines)
        stepping = [each for each in self._running if hasattr(each, "step") and _identity(each) not in self._failed]
        for each in stepping:
            self._attempt([each], each.step, self)
        return bool(stepping)

    def reinstall_tracer(self) -> None:
        if self.tracer and self.thread == get_ident():
            self.tracer.reinstall()

    def tell_ownership(self, method: Callable[..., object], *arguments: object) -> None:
        """Call a method of the ownership tracker, if this window follows whose memory is whose."""
        follows = self.settings and self.settings.owners and self.thread == get_ident()
        if follows and self._ownership and self.tracer:
            with self._log.guarding(_CENSUS):
                self.tracer.run_untraced(functools.partial(method, self._ownership, *arguments))

    def backward_begins(self, args: tuple[Any, ...], kwargs: dict[str, Any], optimizers: Iterable[object]) -> None:
        if self.tracer and self.thread == get_ident() and (needless := self._needless):
            self._needless = None  # so that it stays off if it fails
            with self._log.guarding("look at autograd's graph"):
                self.tracer.run_untraced(functools.partial(needless.backward_begins, args, kwargs, optimizers))
                self._needless = needless

    def close(self, moment: int, ended_by: str) -> None:
        with self._footprint.closing(self.note) if self.settings else contextlib.nullcontext():
            self._close(moment, ended_by)
        self._log.flush()

    def _close(self, moment: int, ended_by: str) -> None:
        if self.tracer:
            self.tracer.pause()
        events, kineto, self._kineto, self.ended_by = self.events, self._kineto, None, ended_by
        before = live_bytes() if self._retention else 0
        if self._muted_ns:
            moment, self.ended_by = min(moment, self._muted_ns), "events"
        try:
            gpu_tracing.wait_for_kernels(self._log)
            if self.tracer:
                self.tracer.stop()
            if self.ranges:
                self.ranges.end_all()
            if self._graph_calls:
                self._graph_calls.stop()
        finally:
            stopped = kineto is not None and self._attempt(self._traces, kineto.stop)
        on_gpu = kineto is not None and kineto.traces_gpu and bool(cuda.devices_in_use())
        self.note(end_ns=moment, ended_by=self.ended_by, on_gpu=on_gpu)
        saved = not self._log.broken and (not kineto or (stopped and self._save_if_it_fits(kineto, events)))
        if kineto:
            kineto.release()
        if kineto and self._retention:
            self.has_kept_tensors = self._retention.is_too_much(events, moment, before)
            if self._retention.hidden_ns:
                self.note(hides_transforms=True)
        if self._ownership and self.trace:
            with self._log.guarding(_CENSUS):
                self._ownership.save(self.folder, self.number, self.tracer.called.living() if self.tracer else [])
        self._end_ownership()
        while self._running:
            each = self._running.pop()
            self._attempt([each], each.stop, self)
        self.note(saved=saved, has_trace=self.trace is not None, has_lines=self.tracer is not None)
        self.tracer = self.ranges = self._inspector = self._graph_calls = None
        self.is_saved = saved if self.inspects else self.trace is not None

    def _is_overfull(self) -> bool:
        limit = self.settings and self.settings.max_events
        return bool(self._muted_ns or (limit and self.events > limit * _OVERFULL + FEWEST_EVENTS))

    def mute_if_overfull(self) -> bool:
        """Stop recording if far past the limit, from any thread, and say whether to check again soon."""
        kineto, limit = self._kineto, self.settings and self.settings.max_events
        if not (kineto and limit):
            return False
        events = kineto.events() or 0
        if events > limit * _OVERFULL + FEWEST_EVENTS and kineto.mute():
            self._muted_ns, self.must_end_by = self._muted_ns or now(), "events"
        return events > limit / 10 and not self._muted_ns

    def discard(self) -> None:
        """Undo a window that was prepared and is not to open. torch can only do that by starting and stopping."""
        kineto, self._kineto = self._kineto, None
        if kineto and self._attempt(self._traces, kineto.start):
            self._attempt(self._traces, kineto.stop)
            kineto.release()

    def abandon(self, is_forked: bool) -> None:
        """Give the window up where it cannot be stopped: in a forked child, or on another thread than its own."""
        self.ended_by = "profiler"
        if self._kineto:
            self._kineto.abandon()
        if is_forked:  # ending the allocator's history would call CUDA
            self._ownership = None
        if self._graph_calls:
            self._graph_calls.stop()
        self._end_ownership()

    def leave_this_node(self) -> None:
        """Leave an abandoned window inside backward. Autograd puts the thread's state back as the node ends."""
        if self._kineto:
            self._kineto.let_go()

    def let_go(self) -> None:
        """Drop what remains of an abandoned window, on its own thread."""
        if self.tracer:
            self.tracer.stop()
        if self.ranges:
            self.ranges.end_all()
        if self._kineto:
            self._kineto.let_go()
        self._kineto = self.tracer = self.ranges = self._inspector = self._graph_calls = None

    def let_go_and_measure(self) -> None:
        """Also log what the window's buffers took. The program's own profiler may be running, so nothing is trimmed."""
        with self._footprint.closing(self.note, may_trim=False) if self.settings else contextlib.nullcontext():
            self.let_go()

    def note(self, **notes: object) -> None:
        self._notes |= notes
        self._log.add(("windows", {"window": self.number, **notes}))

    def copy_to(self, log: Log) -> None:
        """Make a closed window part of another run too."""
        number = next(log.window_numbers)
        with log.guarding("copy of a profile's window"):
            for name in _FILES:
                if (file := self.folder / name(self.number)).exists():
                    _link_or_copy(file, Path(log.folder, name(number)))
            log.add(("windows", self.news | {"window": number}))

    def supersede(self) -> None:
        """Delete the window's files, since another has replaced it."""
        self.note(superseded=True)
        self._log.flush()
        self.trace = self.graph = None
        for name in _FILES:
            with contextlib.suppress(OSError):
                os.remove(self.folder / name(self.number))

    def __repr__(self) -> str:
        return f"<Window {self.number}: {self.steps} steps from step {self.first_step}>"

    def _save_if_it_fits(self, kineto: Kineto, events: int) -> bool:
        fits = self._log.has_room_for(events * TRACE_BYTES_PER_EVENT, "A window's trace")
        return fits and self._attempt(self._traces, self._save, kineto)

    def _end_ownership(self) -> None:
        quiet, self._quiet_allocator = self._quiet_allocator, None
        if quiet:
            quiet.end()
        ownership, self._ownership = self._ownership, None
        if ownership:
            with self._log.guarding(_CENSUS):
                ownership.end()

    def _can_trace(self, settings: Trace) -> bool:
        if not features.PROFILER.is_usable(self._log):
            return False
        return _identity(settings) not in self._failed and self._attempt([settings], _check_device, settings)

    def _prepare_kineto(self, settings: Trace) -> None:
        on_gpu = settings.device and cuda.is_available() and not nvtx_ranges.nsight_traces_the_gpu()
        options = {"use_cpu": settings.host, "use_device": "cuda" if on_gpu else None, "record_shapes": settings.shapes}
        options |= {"profile_memory": settings.memory, "with_stack": settings.stacks}
        self._attached_ns = now()
        self._kineto = Kineto({**options, **settings.torch_options}, settings.syncs, with_tree=settings.inspects)

    def _save(self, kineto: Kineto) -> None:
        if self.tracer:
            needless = self._needless.result() if self._needless else {}
            compiled = self._compiled_work(self.tracer)  # This comes first, since it adds modules.
            traced = json.dumps(self.tracer.result(EPOCH_NS) | needless | compiled, ensure_ascii=False)
            (self.folder / layout.window_python(self.number)).write_text(traced, "utf-8", "replace")
        if not self.inspects:
            self._save_trace(kineto)
        elif self._inspector:
            is_whole = not (self._muted_ns or (self._retention and self._retention.hidden_ns))
            found = self._inspector.result(kineto.event_tree(), sees_every_read=is_whole)
            seen = json.dumps(found, ensure_ascii=False, separators=(",", ":"))
            (self.folder / layout.window_inspection(self.number)).write_text(seen, "utf-8", "replace")

    def _compiled_work(self, tracer: Tracer) -> dict[str, object]:
        if self._graph_calls:
            with self._log.guarding("look inside compiled code"):
                work = self._graph_calls.result(tracer.called, EPOCH_NS)
                work.calls.extend((start + EPOCH_NS, end + EPOCH_NS) for start, end in tracer.compiled_calls)
                work.crossings.extend(tracer.crossings.result(EPOCH_NS))
                return {"compiled": work} if any(work) else {}
        return {}

    def _save_trace(self, kineto: Kineto) -> None:
        trace = self.folder / layout.window_trace(self.number)
        kineto.save(str(trace))
        if not trace.exists():  # torch only logs this
            raise OSError(f"torch did not write {trace}")
        if self.ranges and self.ranges.has_disguised:
            restore_labels(str(trace))
        self.trace = trace
        with self._log.guarding("formulas of the program"):
            if failures := save_given_costs(trace, self.folder / layout.window_costs(self.number)):
                self._log.warn(warnings.FORMULA_FAILED, "; ".join(sorted(failures)[:5]))

    def _attempt(self, collectors: list[Any], action: Callable[..., object], *arguments: object) -> bool:
        """Call `action`, and say whether it worked. If it raises, switch the collectors off with a warning."""
        try:
            action(*arguments)
        except Exception as error:
            self._failed.update(map(_identity, collectors))
            names = [name_of(each) for each in collectors]
            part = f"{' and '.join(names)} collector"
            if isinstance(error, CollectorUnavailable):
                message = f"The {part} cannot work here: {error}. The program goes on without it."
                self._log.warn(warnings.code_for(warnings.COLLECTOR_UNAVAILABLE, names[0]), message)
            else:
                self._log.failure(part, error)
            return False
        return True


def _identity(collector: object) -> str:
    """Identify a collector. One of a user's can fail while another of its class works, so those go by their ids."""
    is_ours = type(collector).__module__.startswith("stepscope.")
    return name_of(collector) if is_ours else f"{name_of(collector)} {id(collector)}"


def _check_device(settings: Trace) -> None:
    if not (settings.host or settings.torch_options.get("use_device")):
        if not cuda.is_available():
            raise CollectorUnavailable("there is no GPU")
        if nvtx_ranges.nsight_traces_the_gpu():
            raise CollectorUnavailable("Nsight is tracing the GPU")


def _ahead_of_wall_clock() -> int:
    """Measure our clock against the wall clock, by which torch stamps events, from the tightest of a few readings."""
    readings = [(now(), time.time_ns(), now()) for _ in range(9)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return (before + after) // 2 - wall


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def is_mid_flight() -> bool:
    """Say whether backward or a graph capture is under way, so that no window may open or close.

    Autograd restores the profiler's thread state after each node, and graph capture forbids a sync.
    """
    return program.is_in_backward() or graph_captures.is_on_this_stream()


def name_of(collector: object) -> str:
    return str(getattr(collector, "name", None) or type(collector).__name__)
