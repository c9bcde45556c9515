"""Gives a file that SQLite can query: the user's own if possible, or else one made in a temporary folder."""

import contextlib
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stepscope.contract.errors import StepscopeError
from stepscope.ingest.files import Content, unpacked_name
from stepscope.ingest.formats.nvidia.database import MAGIC, Database, opened
from stepscope.ingest.formats.nvidia.recognition import is_database, is_report, journals

_BLOCK_BYTES = 8 << 20


class NotConverted(StepscopeError):
    """The fault may be this machine's, so tables built without the report must not be kept."""


@contextlib.contextmanager
def database_of(path: Path) -> Iterator[Database]:
    with contextlib.ExitStack() as stack:
        file = path
        with path.open("rb") as raw:
            is_plain = raw.read(len(MAGIC)) == MAGIC
        if not is_plain or journals(path):
            # Deleted afterwards: it is large, and holds the recorded program's environment.
            file = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stepscope-")), "export.sqlite")
            (_export if is_report(path) else _copy)(path, file)
        yield stack.enter_context(opened(file, path, is_our_copy=file != path))


def _copy(path: Path, copy: Path) -> None:
    with Content(path) as content, copy.open("wb") as written:
        while block := content.read(_BLOCK_BYTES):
            written.write(block)
    if content.damage:
        raise StepscopeError(f"{path}: {content.damage}; copy it again")
    for journal in journals(path):
        shutil.copyfile(journal, f"{copy}-{journal.name.rpartition('-')[2]}")


def _export(report: Path, database: Path) -> None:
    nsys = shutil.which("nsys")
    if nsys is None:
        raise NotConverted(f"{report}: only nsys can read a report, and it is not on the PATH; {_remedy(report)}")
    with Content(report) as content:
        plain = database.with_name(unpacked_name(report.name)) if content.compression else report.absolute()
    if content.compression:
        _copy(report, plain)
    command = [nsys, "export", "--type", "sqlite", "--output", str(database), str(plain)]
    try:
        finished = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise NotConverted(f"{report}: {nsys} could not be started ({error.strerror}); {_remedy(report)}") from None
    if finished.returncode or not database.is_file() or not is_database(database):
        said = " ".join((finished.stderr.strip() or finished.stdout).split())[-300:] or "it gave no reason"
        raise NotConverted(f"{report}: nsys could not export it (exit status {finished.returncode}): {said}")


def _remedy(report: Path) -> str:
    exported = report.with_suffix(".sqlite")
    if exported != report and exported.is_file():
        return f"read {exported} instead, if that was exported from it"
    command = shlex.join(["nsys", "export", "--type", "sqlite", "--output", str(exported), str(report)])
    return f"where it is installed, run `{command}` and read the result"
