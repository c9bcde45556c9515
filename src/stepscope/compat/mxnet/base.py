"""The exception that code written for MXNet expects, in the module that it imports it from."""

from stepscope.contract.errors import StepscopeError


class MXNetError(StepscopeError, RuntimeError):
    """A bad setting, or a call that the profiler's state does not allow."""
