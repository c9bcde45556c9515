"""Recognises the files of Nsight Systems and nvprof, and reads each of their processes.

SQLite queries the user's own file if it can. A report, a compressed file or a database that was not closed is first
exported or copied into a temporary folder.
"""

import contextlib
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import NO_KERNELS, NO_OPERATORS
from stepscope.ingest.files import Content, MachineError, Progress, head_of, unpacked_name
from stepscope.ingest.formats.nvidia import nsight, nvprof
from stepscope.ingest.formats.nvidia.sqlite import MAGIC, SqliteFile, opened
from stepscope.ingest.recording import DeviceKind, EventKind, Recording
from stepscope.store.memo import depends_on

REPORT_SUFFIXES = (".nsys-rep", ".qdrep")
DATABASE_SUFFIXES = (".sqlite", ".nvvp", ".nvprof")

_REPORT_MAGIC = b"NVIDIA Tegra Profiler Report"
_BLOCK_BYTES = 8 << 20


def is_database(path: Path) -> bool:
    return head_of(path).startswith(MAGIC)


def is_report(path: Path) -> bool:
    head = head_of(path)
    if head.startswith(_REPORT_MAGIC):
        return True
    # The format is not published, so its first bytes may change.
    return path.suffix.lower() in REPORT_SUFFIXES and not head.lstrip().startswith((MAGIC, b"{", b"["))


def journals(path: Path) -> list[Path]:
    """Find the files beside a database that was not closed, which hold its last changes."""
    beside = [Path(f"{path.resolve()}-{ending}") for ending in ("wal", "journal")]
    depends_on(*beside)
    return [file for file in beside if len(file.name) < 256 and file.is_file() and file.stat().st_size]


def read_capture(path: Path, progress: Progress | None) -> Iterator[Recording]:
    with _database_of(path) as database:
        tool = nvprof if nvprof.wrote(database) else nsight if nsight.wrote(database) else None
        if tool is None:
            raise StepscopeError(f"{path}: a SQLite database, but not one from Nsight Systems or nvprof")
        progress = progress or (lambda size: None)
        row_progress = _RowProgress(path.stat().st_size, sum(map(database.likely_rows, tool.TABLES)), progress)
        database.on_rows = row_progress.advance
        for recording in tool.recordings(database, path.name):
            _report_gaps(recording, path)
            yield recording
            del recording  # before the next is read
        progress(row_progress.left)


def _report_gaps(recording: Recording, path: Path) -> None:
    if not np.isin(recording.device_events.kind, (DeviceKind.KERNEL, DeviceKind.GRAPH)).any():
        whose = f"Process {recording.process.pid} in {path.name}" if recording.process.pid else path.name
        cause = "Nothing ran on a GPU while the profiler was on, or CUDA was not traced."
        recording.warn(NO_KERNELS, 1, f"{whose} has no kernels. {cause}")
    elif EventKind.OPERATOR not in recording.events.kind:
        recording.warn(
            NO_OPERATORS,
            1,
            "No operators were recorded, so device work is charged to launch calls. For torch's operators, run the "
            "program under torch.autograd.profiler.emit_nvtx(record_shapes=True).",
        )


class _RowProgress:
    """Reports progress in bytes, by letting each row stand for its share of the file."""

    def __init__(self, size: int, rows: int, progress: Progress) -> None:
        self.left, self._per_row, self._progress = size, size // max(rows, 1), progress

    def advance(self, rows: int) -> None:
        size = min(self.left, rows * self._per_row)
        self.left -= size
        self._progress(size)


@contextlib.contextmanager
def _database_of(path: Path) -> Iterator[SqliteFile]:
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
        raise MachineError(f"{report}: only nsys can read a report, and it is not on the PATH; {_remedy(report)}")
    with Content(report) as content:
        plain = database.with_name(unpacked_name(report.name)) if content.compression else report.absolute()
    if content.compression:
        _copy(report, plain)
    command = [nsys, "export", "--type", "sqlite", "--output", str(database), str(plain)]
    try:
        finished = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise MachineError(f"{report}: {nsys} could not be started ({error.strerror}); {_remedy(report)}") from None
    if finished.returncode or not database.is_file() or not is_database(database):
        said = " ".join((finished.stderr.strip() or finished.stdout).split())[-300:] or "it gave no reason"
        raise MachineError(f"{report}: nsys could not export it (exit status {finished.returncode}): {said}")


def _remedy(report: Path) -> str:
    exported = report.with_suffix(".sqlite")
    if exported != report and exported.is_file():
        return f"read {exported} instead, if that was exported from it"
    command = shlex.join(["nsys", "export", "--type", "sqlite", "--output", str(exported), str(report)])
    return f"where it is installed, run `{command}` and read the result"
