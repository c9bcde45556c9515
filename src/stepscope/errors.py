"""The one exception that stepscope raises on purpose."""


class StepscopeError(Exception):
    """Bad usage or input. The message is one line that names the cause."""
