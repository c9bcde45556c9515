"""Keeps the exceptions of the program's signal handlers out of stepscope's code.

Python runs a handler between any two instructions. Raised inside ours, its exception could be swallowed by a guard,
dropped by the interpreter, or leave torch's profiler half started. So every handler is called through a gate. The
handler runs at once, but its exception is held until the main thread has left the functions that are marked here.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import functools
import os
import sys
import time
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# These are the originals. The program's are patched to hide the gates and our trace function.
_get_handler, _set_handler = _signal.getsignal, _signal.signal
gettrace = sys.gettrace
_SIGNALS = _signal.valid_signals()
_PATIENCE_SECONDS = 3  # after so long, a second Ctrl-C ends whatever of ours is hanging


def _of_real_threads(name: str) -> Any:
    """Look past gevent, which makes threads into greenlets. A sampler that was one would never yield to the program."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original("_thread", name) if monkey else getattr(_thread, name)


get_ident: Callable[[], int] = _of_real_threads("get_ident")
allocate_lock: Callable[[], _thread.LockType] = _of_real_threads("allocate_lock")
_start_new_thread = _of_real_threads("start_new_thread")

held: list[BaseException] = []
_marked: set[CodeType] = set()


def holding(function: Function) -> Function:
    """Hold handlers' exceptions inside a function. Its caller must raise `take_held()`, or call `raise_held_soon`."""
    _marked.add(function.__code__)
    return function


def shielded(function: Function) -> Function:
    """Hold handlers' exceptions until a function returns. It must not run much of the program's own code."""
    holding(function)

    @functools.wraps(function)
    def shield(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        finally:
            if held and (error := take_held()):
                raise error

    return cast(Function, shield)


def take_held() -> BaseException | None:
    """Return the held exception that the caller is to raise, if the caller is the outermost of ours."""
    return held.pop(0) if is_main_thread() and not _is_inside_ours(sys._getframe(1)) and held else None


def raise_held_soon() -> object:
    """Have Python raise a held exception where it would next have run a handler.

    A marked callback calls this last, where its own exception would be dropped or would skip a `finally`. The exception
    must not fall in our trace function, so that is removed, and the window puts it back later.
    """
    if not is_main_thread() or _is_inside_ours(sys._getframe(1).f_back) or not held:
        return None
    if is_our_tracer(gettrace()):
        sys.settrace(None)
    _due.append(held.pop(0))
    return _raising.posted


def is_our_tracer(function: object) -> bool:
    return getattr(function, "__module__", None) == "stepscope.capture.tracing.tracer"


def _post(pending: object) -> Callable[..., object]:
    """Return a built-in that queues `bool(pending)`, whose C function returns 0 or -1 as pending calls must."""
    api = ctypes.pythonapi
    return functools.partial(api.Py_AddPendingCall, api.PyObject_IsTrue, ctypes.py_object(pending))


def _new_raising() -> Any:
    """Make the pending call that raises a held exception.

    It is made of built-ins, and posted by reading a property, since Python runs pending calls after every call.
    """
    finished = (each for each in _due)
    finished.close()
    kind: Any = type("Raising", (), {"__bool__": staticmethod(map(finished.throw, iter(_due.pop, None)).__next__)})
    raising = kind()
    kind.posted = property(functools.partial(next, iter(_post(raising), None)))
    return raising


_due: list[BaseException] = []
_raising = _new_raising()
_posted: set[object] = set()  # Python's queue of pending calls keeps no reference to them


class PendingCall:
    """Has the main thread run an action between two of its instructions, as it runs a signal's handler."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def post(self) -> None:
        """Queue the action, from any thread. A second post while it runs would hang Python 3.11 under a debugger."""
        if self not in _posted:
            _posted.add(self)
            _post(self)()

    def __bool__(self) -> bool:
        try:
            self._action()
        finally:
            _posted.discard(self)
        return False


class Gates:
    """Puts a gate before every handler that is written in Python."""

    def __init__(self) -> None:
        self.on_arrival: Callable[[int], None] | None = None
        self._are_wanted = False
        self._held_since = 0.0
        self._fit_soon = PendingCall(self.fit_all).post

    def switch(self, on: bool) -> None:
        self._are_wanted = on
        self.fit_all()

    @shielded
    def fit_all(self) -> None:
        if not is_main_thread():  # only the main thread may set a handler
            self._fit_soon()
            return
        for number in _SIGNALS:
            self.fit(number)

    def fit(self, number: int) -> None:
        handler = _get_handler(number)
        if callable(handler) and (type(handler) is _Gate) != self._are_wanted:
            # Setting a handler would also undo `siginterrupt`, and displace one that C code has put in front of it.
            sigaction, saved = _libc().sigaction, ctypes.create_string_buffer(512)
            sigaction(number, None, saved)
            try:
                _set_handler(number, _Gate(self, handler) if self._are_wanted else behind_gate(handler))
            finally:
                sigaction(number, saved, None)

    def hold(self, error: BaseException) -> bool:
        """Hold an exception and say so, unless it ends the program and an earlier one has waited too long."""
        if not held:
            self._held_since = time.monotonic()
        elif time.monotonic() > self._held_since + _PATIENCE_SECONDS and not isinstance(error, Exception):
            return False
        held.append(error)
        return True


class _Gate:
    def __init__(self, gates: Gates, handler: Callable[..., object]) -> None:
        self.gates, self.handler = gates, handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            if self.gates.on_arrival:
                self.gates.on_arrival(number)
            self.handler(number, frame)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            if not (_is_inside_ours(frame) and self.gates.hold(error)):
                raise


def behind_gate(handler: object) -> object:
    return handler.handler if type(handler) is _Gate else handler


def start_thread(function: Callable[..., object], *arguments: object) -> None:
    """Start a thread that gets no signal, and that a program which counts or joins its threads does not meet."""
    before = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
    try:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)  # the new thread inherits this mask
        _start_new_thread(function, arguments)
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, before)


def _is_inside_ours(frame: FrameType | None) -> bool:
    """Say whether a marked function is running. A handler is the program's code, even if it has interrupted ours."""
    while frame and frame.f_globals is globals() and frame.f_code not in _marked:
        frame = frame.f_back
    while frame and frame.f_code is not _Gate.__call__.__code__:
        if frame.f_code in _marked:
            return True
        frame = frame.f_back
    return False


def is_main_thread() -> bool:
    return _thread.get_native_id() == os.getpid()


@functools.cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


gates = Gates()

# The interpreter may call these at any moment, also while Dynamo is looking for code to compile.
ENTRIES = (Gates.fit_all, PendingCall.__bool__, take_held, raise_held_soon, _is_inside_ours, Gates.hold)
GATE = _Gate.__call__
