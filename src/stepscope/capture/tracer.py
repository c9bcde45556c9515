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
from typing import Any

from stepscope.capture.line_log import LineLog, Trace
from stepscope.capture.module_paths import CalledModules
from stepscope.capture.tensor_lists import LIST_OF, TensorLists
from stepscope.capture.torch_internals import entry_points, program
from stepscope.capture.user_code import innermost_user_frame, is_users

_IMPORT_CODE: CodeType = importlib._bootstrap._find_and_load.__code__  # type: ignore[attr-defined]
_EVENTS_PER_AUTOGRAD_NODE = 8
_STRETCHES_PER_EVENT = 8  # the log of lines counts towards the limit too, by its size
_CHECK_EVERY_NS = 2_000_000


def _ignore(frame: FrameType, event: str, argument: Any) -> None:
    return None


def _may_run_user_code(thread: threading.Thread) -> bool:
    owner = getattr(vars(thread).get("_target") or type(thread), "__module__", None) or ""
    return not owner.startswith(("multiprocessing.", "torch.", "tqdm."))


class Tracer:
    def __init__(self, check_limits: Callable[[], None], on_thread_start: Callable[[], None]) -> None:
        self.lines = LineLog(self._check_now_and_then)
        self._check_limits = check_limits
        self._next_check = 0
        self._nodes_at_start = program.autograd_nodes_made()
        self._installed: Trace | None = None
        self._is_off = False
        self.called = CalledModules()
        self._lists = TensorLists()
        self._calling: list[tuple[int, int]] = []
        self._module_calls: list[tuple[int, int, int, bool]] = []
        self._code_in_use: list[CodeType] = []  # keeps the ids in `_entries` from being reused
        self._entries: dict[int, Trace | None] = {
            id(entry_points.MODULE_CALL_CODE): self._enter_module,
            id(threading.Thread.start.__code__): lambda frame, *_: (
                on_thread_start() if _may_run_user_code(frame.f_locals["self"]) else None
            ),
            id(_IMPORT_CODE): self._enter_import,
        }

    @property
    def estimated_events(self) -> int:
        nodes = program.autograd_nodes_made() - self._nodes_at_start
        logged = self.lines.stretches // _STRETCHES_PER_EVENT
        return self.lines.estimated_events + nodes * _EVENTS_PER_AUTOGRAD_NODE + logged

    def start(self) -> None:
        if self._is_off or sys.gettrace() is not None:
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
        """The current line and module stay current."""
        self._install(None)

    def resume(self) -> None:
        self._install(self._on_call)

    def switch_off(self) -> None:
        self.stop()
        self._is_off = True

    def unseen(self, action: Callable[[], object]) -> None:
        """For lengthy work of our own."""
        installed = self._installed
        self.pause()
        try:
            action()
        finally:
            self._install(installed)

    def stop(self) -> None:
        self.pause()
        self.lines.stop()
        while self._calling:
            self._close_module_call()

    def result(self, epoch_ns: int) -> dict[str, Any]:
        modules = self.called.describe()
        models = {model for model, path, _ in modules if path}
        calls = [
            value
            for start, end, number, nested in self._module_calls
            # A bare module made on the fly inside another has no path of its own, so its time is its caller's.
            if not nested or modules[number][0] in models
            for value in (start + epoch_ns, end + epoch_ns, number)
        ]
        thread = {"pid": os.getpid(), "tid": threading.get_native_id()}
        called = {"modules": modules, "module_calls": calls, "tensor_lists": self._lists.result(epoch_ns)}
        return {**thread, **self.lines.result(epoch_ns), **called}

    def _install(self, trace: Trace | None) -> None:
        if not self._is_off and sys.gettrace() in (None, self._installed):  # never displace a debugger
            self._installed = trace
            sys.settrace(trace)

    def _check_now_and_then(self, moment: int) -> None:
        if moment > self._next_check:
            self._next_check = moment + _CHECK_EVERY_NS
            self._check_limits()

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        try:
            self.lines.note_event(perf_counter_ns())
            code = frame.f_code
            if id(code) not in self._entries:
                self._code_in_use.append(code)
                in_library = self._lists.enter if code.co_name in LIST_OF else None
                self._entries[id(code)] = self.lines.tracer_for(code) if is_users(code.co_filename) else in_library
            enter = self._entries[id(code)]
            return enter(frame, event, argument) if enter and self._installed else None
        except Exception:  # it would surface in the program, at the recursion limit for instance
            return None

    def _enter_module(self, frame: FrameType, event: str, argument: Any) -> Trace:
        number = self.called.number(frame.f_locals["self"])
        self._calling.append((perf_counter_ns(), number))
        frame.f_trace_lines = False
        return self._leave_module

    def _leave_module(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "return" and self._calling:
            self._close_module_call()

    def _close_module_call(self) -> None:
        start, number = self._calling.pop()
        self._module_calls.append((start, perf_counter_ns(), number, bool(self._calling)))

    def _enter_import(self, frame: FrameType, event: str, argument: Any) -> Trace:
        """An import makes millions of calls and hardly an operator."""
        self._install(_ignore)
        return self._leave_import

    def _leave_import(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "return" and self._installed is _ignore:
            self.resume()
