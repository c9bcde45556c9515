"""Sessions of Kineto, which is torch's tracer, and what they leave behind in the process.

Two things outlast a session. The first one decides for good whether Kineto can trace a GPU. And one that traces a GPU
attaches CUPTI, which slows every launch until it is detached.
"""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch as _torch

from stepscope.capture.process.forks import after_fork
from stepscope.capture.process.patch_table import PatchScope
from stepscope.capture.process.patches import End, Patches
from stepscope.capture.torch_internals import cuda, graph_captures, native, profiler
from stepscope.capture.torch_internals.entry_points import MODULE_CALL, MODULE_CALL_CODE
from stepscope.contract.errors import CollectorUnavailable

torch: Any = _torch  # much of what follows has no type stubs

_LOG_LEVEL = "_ZN9libkineto6Logger14severityLevel_E"
_EVENT_BLOCKS = (
    "_ZZN5torch8profiler4impl19ThreadLocalSubqueue14TorchOpStorage10EventBlockINS1_21KinetoObserverContext5Event"
    "ELm512EEC4EvE8counter_"
)
_EVENTS_PER_BLOCK = 512
_THREADS_OBSERVERS = "_ZN2at24get_record_function_tls_Ev"
_CLEAR_THREADS_OBSERVERS = "_ZN2at25clearThreadLocalCallbacksEv"
_LEAVE_SESSION = "_ZN5torch8autograd8profiler28disableProfilerInChildThreadEv"
_CONFIG_LOADER = "_ZN9libkineto12ConfigLoader8instanceEv"
_STOP_CONFIG_THREAD = "_ZN9libkineto12ConfigLoader10stopThreadEv"
_TORCHS_LOG_LEVEL = 4
_SILENT = 6
_TEARDOWN_SECONDS = 5
_FIRST_CUDA_SAFE_FOR_GRAPHS = (12, 6)


@dataclass
class Cupti:
    """What this process's sessions have done to CUPTI."""

    is_attached: bool = False  # by a session of ours
    has_been_attached: bool = False
    has_been_detached: bool = False
    is_inherited: bool = False  # from the process that forked this one, whose threads and contexts it needs
    error: str | None = None  # kept, since Kineto may not try again after it
    sessions: int = 0  # prepared or running
    last_used: float = 0
    failed_attempts: int = 0  # at detaching it
    next_attempt: float = 0


cupti = Cupti()
_abandoned: list[Any] = []  # the profile of a session that Kineto still takes to be running


def _leave_cupti_to_the_parent() -> None:
    cupti.is_inherited, cupti.is_attached = cupti.has_been_attached, False


after_fork.append(_leave_cupti_to_the_parent)


class Kineto:
    """One session of torch's profiler, which is prepared on creation and never builds Python events.

    It must be stopped on the thread that starts it. Create, start and stop it while graph captures are held off.
    """

    def __init__(self, options: Mapping[str, Any], with_syncs: bool, with_tree: bool = False) -> None:
        """`options` are those of `torch.autograd.profiler.profile`. `event_tree` needs `with_tree`."""
        if cupti.is_inherited:
            raise CollectorUnavailable("this process was forked from one that had traced a GPU; start it by `spawn`")
        if cupti.has_been_detached and not cupti.is_attached and _could_crash_graphs():
            raise CollectorUnavailable("before CUDA 12.6, attaching CUPTI again can crash a program's CUDA graphs")
        options = {"use_kineto": True, **options}
        self.traces_gpu = options.get("use_device") == "cuda"
        if not options.get("experimental_config"):
            is_trace_only = not (with_tree or options.get("with_stack"))
            options["experimental_config"] = _config(with_syncs and self.traces_gpu, is_trace_only)
        self._profile = torch.autograd.profiler.profile(**options)
        self._patches = Patches(lambda _: None)
        self._blocks, self._first_block = native.integer(_EVENT_BLOCKS), 0
        self._is_recording: ctypes.c_bool | None = None  # torch's own flag, of the thread that started it
        self._is_started = self._is_muted = self._has_left = False
        end_abandoned()
        earlier_threads = _threads()
        may_have_gpu = cuda.driver_is_awake() or cuda.could_be_used_later()
        has_gpu = self.traces_gpu or cupti.has_been_attached or (may_have_gpu and cuda.is_available())
        if has_gpu:
            _take_cupti_error()
        with _calling_kineto():
            if has_gpu and not (self.traces_gpu or cupti.has_been_attached):
                with _running_empty_session():  # otherwise no later session gets kernels, not even the program's
                    pass
            self._profile._prepare_trace()
        _end_config_thread(_threads() - earlier_threads)
        if has_gpu:
            cupti.error = _take_cupti_error() or cupti.error
        cupti.is_attached = cupti.has_been_attached = has_gpu  # even a session without kernels traces their launches
        cupti.sessions, cupti.last_used = cupti.sessions + 1, time.monotonic()
        if self.traces_gpu:
            cuda.launch_empty_kernels()

    def start(self) -> None:
        # torch's Python tracer looks up the code of Module.__call__ once in a process, and finds modules by it.
        watched = MODULE_CALL.__code__
        if self._profile.with_stack:  # a server's other threads call modules unseen during the swap
            MODULE_CALL.__code__ = MODULE_CALL_CODE
        self._first_block, self._is_recording = self._blocks.value, _recording_flag()
        try:
            with _calling_kineto():
                self._profile._start_trace()
            self._is_started = True
        except Exception:
            cupti.sessions -= 1
            raise
        finally:
            MODULE_CALL.__code__ = watched
        _dispatch_custom_operators(self._patches)

    def events(self) -> int | None:
        """Count the operators so far, to within a block, from any thread. Return None if this torch does not say."""
        blocks = self._blocks.value - self._first_block if self._is_started else 0
        return max(blocks * _EVENTS_PER_BLOCK - _EVENTS_PER_BLOCK // 2, 0) if self._blocks.value else None

    def mute(self) -> bool:
        """Stop recording operators, from any thread, and say whether that was possible."""
        if (flag := self._is_recording) is not None and flag.value:
            flag.value, self._is_muted = False, True
            # A thread reads its flag again only when the observers change. So an empty, rare one is added.
            with contextlib.suppress(AttributeError):
                torch._C._autograd._set_empty_test_observer(True, 1e-9)
        return flag is not None

    def abandon(self) -> None:
        """Give the session up, from any thread. Its two halves remain, for `let_go` and for `end_abandoned`."""
        self._patches.undo()
        self._is_recording, cupti.sessions = None, cupti.sessions - 1
        _abandoned.append(self._profile)
        torch.autograd.profiler._set_is_profiler_enabled(False)

    def let_go(self) -> None:
        """Have torch drop its state without stopping Kineto. Call this on the thread that started the session."""
        if self._is_started and torch.autograd._profiler_enabled():
            leave = native.function(_LEAVE_SESSION)
            if leave:
                leave()
            else:
                profiler.record_operators(False)
            # After autograd has put the state back, torch no longer knows the callback that it is to remove.
            if self._has_left and (clear := native.function(_CLEAR_THREADS_OBSERVERS)):
                clear()
            self._has_left = True
            self._unmute()

    def event_tree(self) -> list[Any]:
        """Return the outermost events of a session that has stopped."""
        return list(self._profile.kineto_results.experimental_event_tree())

    def release(self) -> None:
        """Drop the results, which refer to every tensor whose shape they hold."""
        self._profile.kineto_results = None

    def _unmute(self) -> None:
        self._is_recording = None
        if self._is_muted:
            profiler.record_operators(True)

    def stop(self) -> None:
        self._unmute()
        # torch would otherwise sync the default device, and create a context there if the program uses another.
        self._profile.use_device = None
        self._patches.undo()
        try:
            with _calling_kineto():
                self._profile.__exit__(None, None, None)
        finally:
            cupti.sessions, cupti.last_used = cupti.sessions - 1, time.monotonic()

    def save(self, path: str) -> None:
        try:
            with profiler.plain_path(path) as plain, _calling_kineto():
                self._profile.export_chrome_trace(plain)
        finally:
            with contextlib.suppress(OSError):  # what a full disk has left
                os.remove(f"{path}.tmp")


def has_abandoned() -> bool:
    """Say whether an abandoned session still refers to tensors, as in a child that was forked inside a window."""
    return bool(_abandoned)


def end_abandoned() -> None:
    """End Kineto's half of an abandoned session, before any profiler starts. An unprepared session takes it over."""
    if _abandoned and not torch.autograd._profiler_enabled():
        profile = _abandoned.pop()
        with _calling_kineto():
            torch.autograd.profiler._enable_profiler(profile.config(), profile.kineto_activities)
            torch.autograd.profiler._disable_profiler()


def obstacle_to_detaching() -> str | None:
    if not cuda.version():
        return None
    if os.environ.get("TEARDOWN_CUPTI", "1") != "1":
        return "TEARDOWN_CUPTI is set, and not to 1"
    if "DISABLE_CUPTI_LAZY_REINIT" in os.environ:  # Kineto then attaches it again at once
        return "DISABLE_CUPTI_LAZY_REINIT is set"
    return "before CUDA 12.6 that can crash a program's CUDA graphs" if _could_crash_graphs() else None


def graphs_prevent_detaching() -> bool:
    return () < cuda.version() < _FIRST_CUDA_SAFE_FOR_GRAPHS


def detach_cupti() -> bool:
    """Detach CUPTI, and say whether that ended in time. Graph captures must be held off, and no session live.

    A session that ends with TEARDOWN_CUPTI=1 starts a thread, which has the next call of CUDA's runtime detach CUPTI
    and then reads the variable again. Left pending, that would strike in the next session and lose its kernels.
    """
    if not cuda.version():  # ROCm has nothing of the kind
        return True
    cupti.has_been_detached = True
    count_devices = native.function("cudaGetDeviceCount") or (lambda _: cuda.comes_to_rest(may_wait=False))
    with _calling_kineto(), contextlib.ExitStack() as until_detached:
        with _running_empty_session():
            until_detached.enter_context(_variable("TEARDOWN_CUPTI", "1"))
            earlier_threads = _threads()
        new_threads, deadline = _threads() - earlier_threads, time.monotonic() + _TEARDOWN_SECONDS
        while new_threads & _threads() and time.monotonic() < deadline:
            time.sleep(0.001)
            count_devices(ctypes.byref(ctypes.c_int()))
    return not new_threads or bool(new_threads - _threads())


def _could_crash_graphs() -> bool:
    return graphs_prevent_detaching() and graph_captures.has_any_been_made()


def _config(with_syncs: bool, is_trace_only: bool) -> Any:
    # torch 2.13 has the second option, and stops a third sooner with it.
    for options in ({"trace_only": is_trace_only}, {}):
        with contextlib.suppress(TypeError):
            return profiler.ExperimentalConfig(enable_cuda_sync_events=with_syncs, **options)
    return None


@contextlib.contextmanager
def _running_empty_session() -> Iterator[None]:
    """Bypass torch's own start and stop, which sync the device and set a flag that other threads read."""
    profile = torch.autograd.profiler.profile(use_device="cuda", use_cpu=False, use_kineto=True)
    profile._prepare_trace()
    torch.autograd.profiler._enable_profiler(profile.config(), profile.kineto_activities)
    try:
        yield
    finally:
        torch.autograd.profiler._disable_profiler()


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def _take_cupti_error() -> str | None:
    """Return and clear this thread's last error. Kineto only logs those, at a level that torch hides."""
    take, describe = native.function("cuptiGetLastError"), native.function("cuptiGetResultString")
    if not (take and describe and (code := take())):
        return None
    name = ctypes.c_char_p()
    describe(code, ctypes.byref(name))
    return (name.value or b"error %d" % code).decode()


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for C code only. `os.environ` stays as the program has it."""
    os.putenv(name, value)
    try:
        yield
    finally:
        if name in os.environ:
            os.putenv(name, os.environ[name])
        else:
            os.unsetenv(name)


@contextlib.contextmanager
def _calling_kineto() -> Iterator[None]:
    """Keep Kineto from printing on the program's stderr, and from starting a teardown of its own accord."""
    with profiler.as_our_own(), contextlib.ExitStack() as undoing:
        if os.environ.get("TEARDOWN_CUPTI") == "1":
            undoing.enter_context(_variable("TEARDOWN_CUPTI", "0"))
        if not os.environ.get("KINETO_LOG_LEVEL"):
            level = native.integer(_LOG_LEVEL)
            if not level.value:  # Kineto has yet to set itself up, and will read the variable
                undoing.enter_context(_variable("KINETO_LOG_LEVEL", str(_SILENT)))
            undoing.callback(setattr, level, "value", level.value or _TORCHS_LOG_LEVEL)
            level.value = _SILENT
        yield


def _recording_flag() -> ctypes.c_bool | None:
    """Find this thread's flag, as the one byte of its observers' state that follows torch's own switch."""
    if not (find := native.function(_THREADS_OBSERVERS)):
        return None
    find.restype = ctypes.c_void_p
    on = ctypes.string_at(find(), 32)
    profiler.record_operators(False)
    changed = [at for at, byte in enumerate(ctypes.string_at(find(), 32)) if (on[at], byte) == (1, 0)]
    profiler.record_operators(bool(changed))
    return ctypes.c_bool.from_address(find() + changed[0]) if len(changed) == 1 else None


def _end_config_thread(new_threads: set[str]) -> None:
    """End the thread on which Kineto listens for a daemon. Exit waits for it, even in a child that lacks it."""
    loader, stop = native.function(_CONFIG_LOADER), native.function(_STOP_CONFIG_THREAD)
    if not (new_threads and loader and stop) or "KINETO_USE_DAEMON" in os.environ:
        return
    deadline = time.monotonic() + 1
    # Until it sleeps, it would miss the call to stop, and keep us waiting for minutes.
    while (new_threads := set(filter(_is_running, new_threads))) and time.monotonic() < deadline:
        time.sleep(0.001)
    if not new_threads:
        loader.restype = ctypes.c_void_p
        stop(ctypes.c_void_p(loader()))


def _is_running(thread: str) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as status:
        return not status.read().rpartition(b") ")[2].startswith(b"S")
    return False


def _dispatch_custom_operators(patches: Patches) -> None:
    """Send what `custom_op` made through the dispatcher. From 2.14 on, torch bypasses that, and so the profiler."""
    with contextlib.suppress(AttributeError):  # before 2.14
        enable_shortcut = torch._ops.OpOverload._enable_pyobj_dispatch

        def disable_shortcut(operator: Any) -> None:
            if operator._is_pyobj_dispatcher_enabled():
                enable_shortcut(operator, False)
                patches.on_undo(lambda: enable_shortcut(operator, True))

        def shortcut_set(args: tuple[Any, ...], _: object) -> End:
            return lambda *_: disable_shortcut(args[0])

        for each in list(torch._library.custom_ops.OPDEFS.values()):
            disable_shortcut(each._opoverload)
        patches.apply(PatchScope.WINDOW, {"shortcut_set": shortcut_set})
