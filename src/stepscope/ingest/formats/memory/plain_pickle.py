"""Loads a pickle of plain data. One that names a class or function is refused, so nothing in it can run."""

import contextlib
import gc
import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from stepscope.contract.errors import StepscopeError
from stepscope.ingest.files import Content, Progress


class _NamesCode(Exception):
    pass


class _TooLarge(StepscopeError, MemoryError):
    """The fault may be this machine's, so tables built without the file must not be kept."""


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NamesCode(f"{module}.{name}"[:100])


def is_pickle(path: Path) -> bool:
    with Content(path) as content:
        head = content.read(2)
    return head[:1] == pickle.PROTO and head[1:2] in (b"\2", b"\3", b"\4", b"\5", b"")


def load_plain_data(path: Path, progress: Progress | None) -> tuple[Any, int]:
    """The first pickle in the file, and how many bytes follow it."""
    try:
        with Content(path, progress) as content:
            data = io.BytesIO(content.read_all())
        return _PlainData(data).load(), len(data.read().strip(b"\0\r\n"))
    except MemoryError:
        raise _TooLarge(f"{path}: the pickle asks for more memory than this machine has free") from None
    except (StepscopeError, OSError):
        raise
    except _NamesCode as code:
        raise StepscopeError(f"{path}: the pickle names code ({code}), which a memory snapshot never does") from None
    except Exception as error:  # damage shows as nearly any of them
        cause = "cut short" if isinstance(error, EOFError) or "truncated" in str(error) else "damaged"
        raise StepscopeError(f"{path}: the pickle is {cause}, and none of it can be read") from None


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """For as long as a large pickle's data lives: the collector would walk its millions of dicts again and again."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
