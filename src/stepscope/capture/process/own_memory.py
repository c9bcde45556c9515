"""Reads a few stretches of this process's memory, without crashing where those are no longer mapped.

A tensor or an array can outlive its memory, as when a shared segment has been closed. The kernel then refuses the read.
"""

import os

_RUNS, _RUN_BYTES = 16, 4096  # Few runs, since each may have to fetch a page of a mapped file.
_ALIGNMENT = 16  # Every run begins at a whole element.


def sample_bytes(address: int, length: int) -> bytes | None:
    """Return all of a short stretch, or evenly spaced runs of a long one. Return None if it cannot be read."""
    is_short = length <= _RUNS * _RUN_BYTES
    stride = (length - _RUN_BYTES) // (_RUNS - 1) // _ALIGNMENT * _ALIGNMENT
    runs = [(0, length)] if is_short else [(number * stride, _RUN_BYTES) for number in range(_RUNS)]
    try:
        memory = os.open("/proc/self/mem", os.O_RDONLY)
        try:
            data = b"".join(os.pread(memory, size, address + offset) for offset, size in runs)
        finally:
            os.close(memory)
    except (OSError, OverflowError):
        return None
    return data if len(data) == sum(size for _, size in runs) else None
