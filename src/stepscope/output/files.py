"""Writes a file that the user named, without harm to the captures or to what was there."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import duckdb

from stepscope.contract.errors import StepscopeError
from stepscope.contract.run_folder import is_run_folder


@contextlib.contextmanager
def atomic_output(named: str | os.PathLike[str], sources: Sequence[Path], is_folder: bool = False) -> Iterator[Path]:
    """Yield the path of a draft, which takes the output's place only once it is whole."""
    output = Path(named).expanduser()
    try:
        for source in sources:
            _keep_apart(output, source)
        if output.is_dir() and (not is_folder or any(output.iterdir())):
            raise StepscopeError(f"{output} is an existing folder; name a new {'one' if is_folder else 'file'}")
        if output.exists() and not output.is_dir() and not output.is_file():
            raise StepscopeError(f"{output} is not a regular file; name one")
        with tempfile.TemporaryDirectory(dir=output.parent, prefix=".stepscope-") as scratch:
            draft = Path(scratch, "draft")
            yield draft
            draft.replace(output)
    except (OSError, duckdb.IOException) as error:
        raise StepscopeError(f"cannot write {output}: {getattr(error, 'strerror', error)}") from None


def _keep_apart(output: Path, source: Path) -> None:
    is_inside = source.resolve() in output.resolve().parents and output.suffix != ".html"
    if output.exists() and (output.samefile(source) or is_inside):
        raise StepscopeError(f"{output} is part of the capture being read; name another")
    if output.parent.resolve() == source.resolve() and output.suffix in (".json", ".gz") and not is_run_folder(source):
        raise StepscopeError(f"{output} would be read as one more trace of {source}; write it to another folder")
