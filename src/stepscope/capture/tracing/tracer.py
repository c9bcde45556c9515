"""Follows the user's lines and the calls of modules while a window is open, through `sys.settrace`.

Operators are joined to both by time afterwards. Nothing is attached to a module, so nothing about it changes.
"""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any, Protocol

from stepscope.capture.process.signals import gettrace, held, holding, raise_held_soon
from stepscope.capture.process.user_code import innermost_user_frame, is_users
from stepscope.capture.torch_internals import entry_points
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.torch_internals.program import Parameter, Tensor, is_in_backward, is_made_by_the_compiler
from stepscope.capture.tracing.crossings import Crossings
from stepscope.capture.tracing.line_log import LineLog, TraceFunction
from stepscope.capture.tracing.module_paths import CalledModules
from stepscope.capture.tracing.retention import RetentionLimiter

_IMPORT_CODE: CodeType = importlib._bootstrap._find_and_load.__code__  # type: ignore[attr-defined]
_STRETCHES_PER_EVENT = 8
_OPTIMIZERS = ("sgd", "adam", "adagrad", "adadelta", "adamax", "nadam", "radam", "rmsprop")
# In each of these functions, every list of tensors but the step counters has the sizes of the named variable.
_LIST_OF = {
    **{f"_{kind}_{name}": "params" for kind in ("multi_tensor", "fused") for name in _OPTIMIZERS},
    "_get_total_norm": "tensors",
    "_clip_grads_with_norm_": "grads",
    "clip_grad_value_": "grads",
}


class Onlooker(Protocol):
    """Hears of what the tracer sees, in order to look at values."""

    def user_code_runs(self, frame: FrameType, event: str, argument: object) -> None: ...

    def follows_library_call(self, frame: FrameType) -> bool: ...

    def call_returns(self, frame: FrameType, result: object) -> None: ...

    def module_called(self, frame: FrameType, is_outermost: bool) -> None: ...


@holding
def _ignore(frame: FrameType, event: str, argument: Any) -> None:
    if held:
        raise_held_soon()


def _on_return(frame: FrameType, action: Callable[[FrameType, object], object]) -> TraceFunction:
    """Make a trace function that calls `action` as one frame returns, with that frame and its result."""

    @holding
    def trace(frame: FrameType, event: str, argument: Any) -> None:
        try:
            if event == "return":
                action(frame, argument)
        except Exception:  # an error would surface in the program, at the recursion limit for instance
            pass
        if held:
            raise_held_soon()

    frame.f_trace_lines = False
    return trace


def _may_run_user_code(thread: threading.Thread) -> bool:
    owner = getattr(vars(thread).get("_target") or type(thread), "__module__", None) or ""
    return not owner.startswith(("multiprocessing.", "torch.", "tqdm."))


class Tracer:
    """The trace function of one window. It hands each new frame to the log of lines, of modules or of transforms."""

    def __init__(
        self,
        check_limits: Callable[[], None],
        on_thread_start: Callable[[], None],
        transforms: RetentionLimiter | None,
        crossings: Crossings,
    ) -> None:
        self.lines = LineLog(self._check)
        self._check_limits, self._transforms = check_limits, transforms
        self._installed: TraceFunction | None = None
        self._is_off = False
        self._onlooker: Onlooker | None = None
        self.called = CalledModules()
        self.crossings = crossings
        self.compiled_calls: list[tuple[int, int]] = []
        self._compiled_since: int | None = None
        self.is_overfull: Callable[[], bool] = bool
        self._lists = _TensorLists()
        self._calling: list[tuple[int, int]] = []
        self._module_calls: list[tuple[int, int, int, int | None]] = []
        self._code_in_use: list[CodeType] = []  # keeps the ids in `_entries` from being reused
        self._entries: dict[int, TraceFunction | None] = {
            id(entry_points.MODULE_CALL_CODE): self._enter_module,
            id(threading.Thread.start.__code__): lambda frame, *_: (
                on_thread_start() if _may_run_user_code(frame.f_locals["self"]) else None
            ),
            id(_IMPORT_CODE): self._enter_import,
            **{id(code): self._enter_transform for code in entry_points.transform_codes()},
        }

    def show_to(self, onlooker: Onlooker) -> None:
        self._onlooker, self.lines.on_event = onlooker, onlooker.user_code_runs

    def events(self, counts_calls: bool) -> int:
        """Return the size of the tracer's log, counted in torch's events."""
        return self.lines.stretches // _STRETCHES_PER_EVENT + (self.lines.callbacks if counts_calls else 0)

    def start(self) -> None:
        if self._is_off or gettrace() is not None:
            return
        self.lines.follow_running_frames()
        frame: FrameType | None = sys._getframe()
        users, importing = innermost_user_frame(frame), None
        while frame is not None and frame is not users:
            importing = frame if frame.f_code is _IMPORT_CODE else importing
            frame = frame.f_back
        if importing:
            importing.f_trace = self._enter_import(importing, "call", None)
        else:
            self.resume()

    def pause(self) -> None:
        """Stop tracing. The current line and module stay current."""
        self._install(None)

    def resume(self) -> None:
        self._install(self._on_call)

    def enter_compiled(self) -> None:
        """Compiled code is traced like any other, unless someone would look at its tensors."""
        self._compiled_since = self._compiled_since or perf_counter_ns()
        if self._onlooker or self.lines.on_line:
            self.pause()

    def leave_compiled(self) -> None:
        if self._compiled_since:
            self.compiled_calls.append((self._compiled_since, perf_counter_ns()))
        self._compiled_since = None
        self.resume()

    def enclosing_module(self) -> int | None:
        return self._calling[-1][1] if self._calling else None

    def suspend(self) -> Callable[[], None]:
        """Pause, and return the function that undoes that."""
        installed = self._installed
        self.pause()
        return lambda: self._install(installed)

    def reinstall(self) -> None:
        """Put our trace function back after a handler has raised, or the program has restored the None that it saw."""
        if self._installed and gettrace() is None:
            self._end_calls()
            self.lines.follow_running_frames()
            self.resume()

    def switch_off(self) -> None:
        self.stop()
        self._is_off = True

    def run_untraced(self, action: Callable[[], object]) -> None:
        """Run lengthy work of our own with tracing paused."""
        go_on = self.suspend()
        try:
            action()
        finally:
            go_on()

    def stop(self) -> None:
        self.pause()
        self.lines.stop()
        self._onlooker = None
        self._end_calls()

    def result(self, epoch_ns: int) -> dict[str, Any]:
        modules = self.called.describe()
        models = {model for model, path, _ in modules if path}
        calls = [
            value
            for start, end, number, caller in self._module_calls
            # A bare module made on the fly inside another has no path of its own, so its time is its caller's.
            if caller is None or modules[number][0] in models
            # A compiled module and its wrapper are one.
            if caller is None or caller == number or modules[caller] != modules[number]
            for value in (start + epoch_ns, end + epoch_ns, number)
        ]
        thread = {"pid": os.getpid(), "tid": threading.get_native_id()}
        called = {"modules": modules, "module_calls": calls, "tensor_lists": self._lists.result(epoch_ns)}
        return {**thread, **self.lines.result(epoch_ns), **called}

    def _install(self, trace: TraceFunction | None) -> None:
        if not self._is_off and gettrace() in (None, self._installed):  # never displace a debugger
            self._installed = trace
            sys.settrace(trace)

    def _check(self) -> None:
        if self._compiled_since:  # A window must not close inside a range of Dynamo's, so it only stops following.
            if self.is_overfull():
                self.pause()
                self._end_calls()
            return
        if self._transforms and not is_in_backward():  # autograd would turn recording back on
            self._transforms.check()
        self._check_limits()

    def _end_calls(self) -> None:
        if self._transforms:
            self._transforms.leave()
        while self._calling:
            self._leave_module()

    @holding
    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        follow = None
        try:
            self.lines.note_event(perf_counter_ns())
            code = frame.f_code
            if id(code) not in self._entries:
                self._code_in_use.append(code)
                in_library = self._enter_list_function if code.co_name in _LIST_OF else None
                of_lines = self.lines.tracer_for(code) if is_users(code.co_filename) else None
                self._entries[id(code)] = self.crossings.around(code, of_lines) or in_library
            enter = self._entries[id(code)]
            if self._onlooker and not is_users(code.co_filename) and self._onlooker.follows_library_call(frame):
                follow = _on_return(frame, self._library_returns)
            if enter and self._installed:
                follow = enter(frame, event, argument) or follow
        except Exception:  # an error would surface in the program, at the recursion limit for instance
            pass
        if held:
            raise_held_soon()
        return follow

    def _enter_module(self, frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
        if self._compiled_since and is_made_by_the_compiler(frame.f_locals["self"]):
            return None
        number = self.called.number(frame.f_locals["self"])
        if self._onlooker:
            self._onlooker.module_called(frame, is_outermost=not self._calling)
        self._calling.append((perf_counter_ns(), number))
        return _on_return(frame, self._leave_module)

    def _library_returns(self, frame: FrameType, result: object) -> None:
        if self._onlooker:
            self._onlooker.call_returns(frame, result)

    def _leave_module(self, *_: object) -> None:
        if self._calling:
            start, number = self._calling.pop()
            self._module_calls.append((start, perf_counter_ns(), number, self.enclosing_module()))

    def _enter_list_function(self, frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
        return _on_return(frame, self._lists.leave) if self._lists.enter(frame) else None

    def _enter_transform(self, frame: FrameType, event: str, argument: Any) -> TraceFunction | None:
        if not self._transforms or self._transforms.is_inside:
            return None
        self._transforms.enter()
        return _on_return(frame, self._transforms.leave)

    def _enter_import(self, frame: FrameType, event: str, argument: Any) -> TraceFunction:
        """Ignore an import, which makes millions of calls and hardly an operator."""
        self._install(_ignore)
        return _on_return(frame, lambda *_: self.resume() if self._installed is _ignore else None)


# Dynamo would compile these when they run inside a compiled function. Closures share their code.
for _function in (Tracer._on_call, _ignore, _on_return(sys._getframe(), print)):
    hide_from_compiler(_function, callees_too=True)


class _TensorLists:
    """Notes the lists that torch's optimizers and gradient clipping pass to foreach and fused operators.

    torch's profiler records no type for a list of tensors, and no shapes for one of over 30.
    """

    def __init__(self) -> None:
        self._started = 0
        self._calls: list[tuple[int, int, int, int, str]] = []

    def enter(self, frame: FrameType) -> bool:
        """Say whether the function is torch's, in which case `leave` is to be called."""
        self._started = perf_counter_ns()
        return str(frame.f_globals.get("__name__")).startswith("torch.")

    def result(self, epoch_ns: int) -> list[list[object]]:
        """List each call's start and end, and its list's length, elements and type."""
        return [[start + epoch_ns, end + epoch_ns, *rest] for start, end, *rest in self._calls]

    def leave(self, frame: FrameType, _: object) -> None:
        end, variables = perf_counter_ns(), frame.f_locals
        tensors = variables.get(_LIST_OF[frame.f_code.co_name])
        # A capturable optimizer computes on its step counters too.
        if variables.get("capturable") is True and not frame.f_code.co_name.startswith("_fused"):
            return
        # A subclass, such as a sharded tensor, may hold less than its shape.
        if type(tensors) is list and all(type(each) in (Tensor, Parameter) for each in tensors):
            kinds = {(each.device, each.dtype) for each in tensors}
            if len(kinds) == 1:
                dtype = str(kinds.pop()[1]).removeprefix("torch.")
                self._calls.append((self._started, end, len(tensors), sum(each.numel() for each in tensors), dtype))
