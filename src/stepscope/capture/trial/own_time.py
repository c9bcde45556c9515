"""Times the following of a trial's steps, which is no part of the program's speed."""

from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from stepscope.capture.process import patches
from stepscope.capture.process.signals import get_ident, holding
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.watching.watch import Watch


class OwnTime:
    """Sums the time for which listeners hold up the thread that steps."""

    def __init__(self) -> None:
        self._ns = self._since = 0

    def follow(self, watch: Watch) -> None:
        """Put a clock around each way into the watch. It is added only here, so that no recording pays for it."""
        vars(patches)["call_listener"] = self._timed(patches.call_listener, watch)
        for name in ("mark_step", "begin_compiled", "_end"):  # A marked step and a compiled call pass no listener.
            setattr(watch, name, self._timed(getattr(watch, name), watch))

    def take(self) -> int:
        """Return the time since this was last called, which may be from inside a listener."""
        now = perf_counter_ns()
        ns, self._ns = self._ns, 0
        if self._since:
            ns, self._since = ns + now - self._since, now
        return ns

    def _timed(self, entry: Callable[..., Any], watch: Watch) -> Callable[..., Any]:
        device, thread = watch.device, get_ident()

        @holding
        def timed(*args: Any) -> Any:
            start = perf_counter_ns()
            if self._since or get_ident() != thread:
                return entry(*args)
            self._since = start
            try:
                return entry(*args)
            finally:
                if not (device.is_running and device.is_behind()):  # A GPU that still has work has lost no time.
                    self._ns += perf_counter_ns() - self._since
                self._since = 0

        hide_from_compiler(timed, callees_too=True)
        return timed
