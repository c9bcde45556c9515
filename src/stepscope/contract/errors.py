"""The exceptions and the warning that stepscope raises on purpose."""


class StepscopeError(Exception):
    """Bad usage or input. The message is one line that names the cause."""


class ScheduleError(StepscopeError, ValueError):
    """A schedule that cannot be followed."""


class ProfilerBusy(StepscopeError, RuntimeError):
    """A second profiler was started while one is running."""


class CollectorUnavailable(StepscopeError):
    """A collector raises this, with the reason, where it cannot work on this machine."""


class StepscopeWarning(UserWarning):
    """Something is not being recorded, and the program goes on."""
