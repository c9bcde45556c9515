"""Logs the settings that slow a whole program, and the lines that made them."""

import sys
from _tracemalloc import is_tracing

from stepscope.capture.log import Log
from stepscope.capture.user_code import innermost_user_frame, site_of


class Settings:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._logged: set[tuple[object, ...]] = set()

    def made_here(self, name: str) -> None:
        if frame := innermost_user_frame(sys._getframe()):
            self._log_once(name, *site_of(frame.f_code, frame.f_lineno))

    def look(self, is_traced_by_us: bool) -> None:
        """On the stepping thread, as a step ends."""
        if is_tracing():
            self._log_once("tracemalloc", None, None, None)
        if sys.getprofile() is not None or (not is_traced_by_us and sys.gettrace() is not None):
            self._log_once("tracer", None, None, None)

    def _log_once(self, *setting: object) -> None:
        if setting not in self._logged:
            self._logged.add(setting)
            self._log.add(("settings", setting))
