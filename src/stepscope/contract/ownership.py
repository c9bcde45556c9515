"""Only a process of stepscope's own may be forked, or tuned for speed. `is_ours` is set in a command that reads."""

_KEPT_BYTES = 16 << 20

is_ours = False


def keep_freed_memory() -> None:
    """Stop glibc from handing freed blocks back to the system. It keeps those smaller than one that it has freed."""
    bytes(_KEPT_BYTES)
