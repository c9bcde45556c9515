"""The one owner of all that stepscope adds to a process: patches, threads, and the handlers of forks and exit.

`stepscope run` and a Ray worker start it for the whole job. A profile joins that one, or else has its own.
This module needs no torch, since under `run` it starts with the interpreter.
"""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from stepscope.capture import current
from stepscope.capture.process import footprint, signals
from stepscope.capture.process.forks import after_fork
from stepscope.capture.process.log import now, tell_user
from stepscope.capture.process.patch_table import PatchScope
from stepscope.capture.process.patches import End, Instead, Listener, Patches
from stepscope.capture.process.signals import holding, shielded
from stepscope.capture.sampling.gil import SwitchInterval
from stepscope.capture.sampling.journal import LauncherLink
from stepscope.capture.sampling.recorder import Recorder, process_folder
from stepscope.contract import layout
from stepscope.contract.errors import ProfilerBusy

if TYPE_CHECKING:
    from stepscope.capture.watching.watch import Observer, Watch

_RANK_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed")
_AFTER_THE_PROGRAMS_FINALIZERS = -1000

_profiler_lock = threading.Lock()


@shielded
def start() -> None:
    """Start recording if this interpreter belongs to a job. The launcher's `sitecustomize` calls this."""
    if not (run := os.environ.get(layout.RUN_FOLDER_VARIABLE)):
        return
    with open(os.path.join(run, layout.MANIFEST), "rb") as file:
        manifest = json.load(file)
    launcher = LauncherLink()
    # A process can outlive its job, and the folder can even have become another's.
    is_anothers = launcher.pid is not None and manifest["launcher_pid"] not in (None, launcher.pid)
    if not (is_anothers or os.path.exists(os.path.join(run, layout.ENDING))):
        Runtime(run, manifest, launcher)


class Runtime:
    """The owner of one process's recording.

    In a job, the launcher's own child records from the start, and a process behind a shell from torch's import. A child
    of a recorded process is usually a helper, and records only once it runs a model or a loader.
    """

    active: ClassVar[Runtime | None] = None

    def __init__(
        self,
        run: str,
        manifest: dict[str, Any] | None = None,
        launcher: LauncherLink | None = None,
        tell: Callable[[str], None] = tell_user,
    ) -> None:
        """A runtime without a manifest belongs to a profile, and opens no window unasked."""
        self._manifest, self._launcher = manifest, launcher
        self._interval = SwitchInterval()
        self._trial = manifest.get("trial") if manifest else None
        self._observer: Observer | None = None
        self._patches = Patches(lambda error: self.recorder.log.failure("watch", error))
        self._is_helper = os.path.exists(process_folder(run, os.getppid()))
        self.recorder = Recorder(run, self._interval, tell, launcher)
        self.recorder.segment_bytes = manifest.get("segment_bytes") if manifest else None
        if self._trial:
            self.recorder.samples = not self._trial["socket"]
            _begin_trial(self._trial, run)
        self._profiles_recorder: Recorder | None = None  # set while a profile runs inside a job
        Runtime.active = self
        self._patches.apply(PatchScope.PROCESS, _listeners_that_hide(self._interval))
        signals.gates.on_arrival = launcher.note_signal if launcher and launcher.listens_for_signals() else None
        signals.gates.switch(True)
        atexit.register(self._at_exit)  # registered first under `run`, so it runs after the program's own
        if manifest is None or layout.is_launcher(run, manifest, os.getppid()):
            self.recorder.start()
        self._patches.after_import("torch", self._on_torch)

    @shielded
    def close(self, crash: BaseException | None = None, is_exiting: bool = False) -> None:
        """Finish the recording, and leave the process as it was."""
        if watch := current.watch:
            if watch.observer and crash is None:
                watch.observer.finish()
            watch.note_crash(crash)
            watch.finish(is_exiting)
        self.recorder.finish(waits=not is_exiting)
        if not is_exiting:  # other threads may still be running, and the sampler's may not have ended
            self._undo()

    def join(self, session: current.ActiveSession, folder: str, tell: Callable[[str], None]) -> Recorder:
        """Take in a profile and return its recorder, which inside a job is a new one with a folder of its own."""
        recorder = self.recorder
        if self._manifest is not None:
            recorder = self._profiles_recorder = Recorder(folder, self._interval, tell)
            recorder.start()
            self.recorder.start()
            self.recorder.log.flush()
            self.recorder.log.follower = recorder.log
        current.session = session
        from stepscope.capture.compiling.compilations import compiler

        with recorder.log.guarding("record of compilations"):
            compiler.log_earlier(recorder.log)
        return recorder

    def leave(self) -> None:
        """Let go of the profile that has stopped, and close if the runtime was that profile's own."""
        current.session = None
        recorder, self._profiles_recorder = self._profiles_recorder, None
        if recorder:
            self.recorder.log.flush()
            self.recorder.log.follower = None
            recorder.finish(waits=False)
        else:
            self.close()

    def _on_torch(self) -> None:
        log = self.recorder.log
        with footprint.measuring_imports(log):
            from stepscope.capture import hooks
            from stepscope.capture.torch_internals import program

            if self._manifest is not None:
                log.add(("facts", {"torch_version": program.VERSION, "torch_ready_ns": now()}))
            watch = self._start_watch()
            hooks.apply(self._patches, log, PatchScope.PROFILE if self._manifest is None else PatchScope.RUN)
            if self._trial:
                from stepscope.capture.trial.start import start_trial

                run, start_ns, stop = self.recorder.run, self.recorder.start_ns, partial(self.close, is_exiting=True)
                watch.observer = self._observer = start_trial(self._trial, self._patches, run, start_ns, stop)
        if self._manifest is not None and not self._is_helper:
            self.recorder.start()
            watch.prepare(runs_a_model=_program_name() not in _RANK_LAUNCHERS)

    def _start_watch(self) -> Watch:
        from stepscope.capture.watching.watch import Watch

        current.watch = Watch(self.recorder, self._manifest)
        current.watch.observer = self._observer
        return current.watch

    def _undo(self) -> None:
        if current.watch:
            current.watch.switch(False)
        Runtime.active = current.watch = None
        atexit.unregister(self._at_exit)
        signals.gates.switch(False)
        self._patches.undo()

    def _at_exit(self) -> None:
        try:
            if current.session:
                current.session.stop_at_exit()
        finally:
            if Runtime.active is self and self._manifest is not None:
                # Python keeps the error that ended the program, and its traceback keeps the tensors.
                self.close(getattr(sys, "last_value", None), is_exiting=True)

    def forget_parent(self) -> None:
        """Drop the parent's recording in a forked child, which has its patches but none of its threads."""
        self._interval.restore()
        signals.gates.on_arrival = None
        for recorder in filter(None, (self.recorder, self._profiles_recorder)):
            recorder.abandon()
        session, current.session, self._profiles_recorder = current.session, None, None
        if session:
            session.abandon()
        if parents_watch := current.watch:
            parents_watch.switch(False)
            parents_watch.windows.abandon()
        if self._manifest is None:
            self._undo()
            return
        samples, segment_bytes = self.recorder.samples, self.recorder.segment_bytes
        self.recorder, self._is_helper = Recorder(self.recorder.run, self._interval, tell_user, self._launcher), True
        self.recorder.samples, self.recorder.segment_bytes = samples, segment_bytes
        self.recorder.on_start = self._finish_with_multiprocessing
        if parents_watch:
            self._start_watch().inherit(parents_watch)

    def _finish_with_multiprocessing(self) -> None:
        """Finish through a finalizer, since multiprocessing ends a child by `os._exit`, which skips exit handlers."""
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, self._at_exit, exitpriority=_AFTER_THE_PROGRAMS_FINALIZERS)


def claim_profiler(only_watches: bool = False) -> None:
    """Reserve torch's profiler, or raise. With two users it silently loses events, and later crashes."""
    from stepscope.capture.torch_internals import profiler

    if current.session and current.session.gives_way:
        current.session.stop()
    if not _profiler_lock.acquire(blocking=False):
        raise ProfilerBusy("a stepscope profile or benchmark is already running in this process; stop it first")
    try:
        if current.watch:
            current.watch.windows.hold("profiler")
        if profiler.is_on() and not (only_watches or profiler.only_emits_nvtx()):
            raise ProfilerBusy("torch's profiler is already running in this process; stop it first")
    except BaseException:
        release_profiler()
        raise


def release_profiler() -> None:
    _profiler_lock.release()
    if current.watch:
        current.watch.windows.release("profiler")


def _listeners_that_hide(interval: SwitchInterval) -> dict[str, Listener]:
    """Return the listeners that hide our signal gates, trace function and switch interval from the program."""

    def without_gate(handler: object, _: object) -> Instead:
        return Instead(signals.behind_gate(handler))

    def handler_set(args: tuple[Any, ...], _: object) -> End:
        def gate_it(previous: object, error: BaseException | None) -> Instead:
            if error:
                signals.gates.fit_all()
            else:
                signals.gates.fit(args[0])
            return without_gate(previous, error)

        return gate_it

    def without_our_tracer(function: object, _: object) -> Instead | None:
        return Instead(None) if signals.is_our_tracer(function) else None

    def interval_set(args: tuple[Any, ...], _: object) -> End:
        def note(_: object, error: BaseException | None) -> None:
            if error is None:
                interval.microseconds = int(1e6 * args[0])
                interval.restore()

        return note

    return {
        "handler_set": handler_set,
        "handler_read": lambda *_: without_gate,
        "trace_function_read": lambda *_: without_our_tracer,
        "switch_interval_set": interval_set,
        "switch_interval_read": lambda *_: Instead(1e-6 * interval.microseconds),
    }


def _begin_trial(plan: dict[str, Any], run: str) -> None:
    """Do what cannot wait for torch's import, before which the program may draw numbers and run changed lines."""
    import random

    from stepscope.capture.trial.coverage import note_reached

    random.seed(os.environ.get("RANK", "0"))
    if plan["wanted_lines"]:
        note_reached(plan["wanted_lines"], run)


def _program_name() -> str:
    """Return the name of the script or module. Under `-m`, `sys.argv` lacks it while its packages are imported."""
    place = len(sys.orig_argv) - len(sys.argv)
    return os.path.basename(sys.orig_argv[place]) if 0 <= place < len(sys.orig_argv) else ""


@holding
def _in_forked_child() -> None:
    global _profiler_lock
    _profiler_lock = threading.Lock()
    signals.held.clear()  # the held exceptions are the parent's
    for action in after_fork:
        action()
    try:
        if Runtime.active:
            Runtime.active.forget_parent()
    except Exception as error:
        current.watch = None
        tell_user(f"a forked child is not recorded ({error!r})")
    if signals.held:
        signals.raise_held_soon()


# Python cannot take a fork handler back, so there is one for good, which does nothing when nothing records.
os.register_at_fork(after_in_child=_in_forked_child)
