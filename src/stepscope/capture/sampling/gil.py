"""Lets the sampler have the GIL as soon as it wakes, while the program's threads keep their switch interval.

A thread that wants the GIL waits for one switch interval, 5 ms, before it asks for it. Any shorter stretch of plain
Python would then be charged to the next call of torch, which is what releases the GIL. The interval has to be short
from the instant that the sampler wakes, when it cannot run Python. `select` does that: as it times out, the kernel
clears the set of descriptors that it was given, and here that set is the interpreter's own variable.
"""

import contextlib
import ctypes
import functools
import sys
import time

_get_interval, _set_interval = sys.getswitchinterval, sys.setswitchinterval  # the originals, before any patch
_RUNTIME_BYTES = 1 << 19


class SwitchInterval:
    """Keeps the program's switch interval, since the interpreter's is zero for some microseconds in every sample."""

    def __init__(self) -> None:
        self.microseconds = round(_get_interval() * 1e6)
        self._variable = _find_variable()
        self._select = ctypes.CDLL(None).select

    @property
    def variable(self) -> ctypes.c_ulong | None:
        """The variable that a sleep may clear, or None if the interval is odd: `select` would watch a descriptor."""
        return None if self.microseconds % 2 else self._variable

    def sleep(self, seconds: float) -> None:
        """Wake with the interval cleared. Call `restore` only once the stack is read, as the GIL can be lost again."""
        if (variable := self.variable) is None:
            time.sleep(seconds)
        else:
            timeout = (ctypes.c_long * 2)(*divmod(round(seconds * 1e6), 1_000_000))
            self._select(1, None, None, ctypes.byref(variable), timeout)

    def restore(self) -> None:
        if self._variable is not None:
            self._variable.value = self.microseconds


@functools.cache
def _find_variable() -> ctypes.c_ulong | None:
    """Find the one word of Python's runtime state that follows `sys.setswitchinterval`."""
    interval, candidates = round(_get_interval() * 1e6), []
    with contextlib.suppress(OSError, ValueError), open("/proc/self/mem", "rb", buffering=0) as memory:
        start = memory.seek(ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime")))
        state, pattern, at = memory.read(_RUNTIME_BYTES), bytes(ctypes.c_ulong(interval)), 0
        while (at := state.find(pattern, at + 1)) > 0 and interval:
            candidates.append(ctypes.c_ulong.from_address(start + at))
    _set_interval((interval + 2.5) / 1e6)
    found = [each for each in candidates if each.value == interval + 2]
    _set_interval((interval + 0.5) / 1e6)
    return found[0] if len(found) == 1 else None
