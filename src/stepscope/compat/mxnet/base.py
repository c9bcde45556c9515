"""`MXNetError`, in the module that code written for MXNet imports it from."""

from stepscope.contract.errors import StepscopeError


class MXNetError(StepscopeError, RuntimeError):
    """A bad setting, or a call that the profiler's state does not allow."""
