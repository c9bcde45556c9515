"""Standard streams for a command whose reader may be gone, or whose disk may be full."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from stepscope.contract.errors import StepscopeError


class _Forgiving(io.FileIO):
    """Drops all that follows a failure, so that a command still ends with its own status, as under `| head`."""

    holds_the_result = False
    _has_failed = False

    def write(self, data: Any) -> int:
        try:
            return len(data) if self._has_failed else super().write(data)
        except OSError as error:
            self._has_failed = True
            if self.holds_the_result and not isinstance(error, BrokenPipeError):
                raise StepscopeError(f"cannot write the result: {error.strerror}") from None
            return len(data)


def _like(stream: TextIO | None, holds_the_result: bool) -> TextIO:
    """Python gives None for a descriptor that was closed when it started."""
    file = _Forgiving(stream.fileno(), "w", closefd=False) if stream else _Forgiving(os.devnull, "w")
    file.holds_the_result = holds_the_result
    encoding = stream.encoding if stream else "utf-8"
    errors = "replace" if holds_the_result else "backslashreplace"
    is_prompt = file.isatty() or not holds_the_result
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, errors, line_buffering=is_prompt)


@contextlib.contextmanager
def forgiving_streams() -> Iterator[None]:
    with (
        _like(sys.stdout, holds_the_result=True) as results,
        _like(sys.stderr, holds_the_result=False) as notes,
        contextlib.redirect_stdout(results),
        contextlib.redirect_stderr(notes),
    ):
        yield
