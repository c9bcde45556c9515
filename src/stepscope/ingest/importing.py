"""Turns each part of a source into tables: in this process, in local workers, or as Ray tasks."""

import contextlib
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

from stepscope.contract.errors import StepscopeError
from stepscope.costs.user import REGISTERED
from stepscope.ingest.files import USUAL_RATIO, Progress, unpacked_name
from stepscope.ingest.formats.nvidia.captures import NotConverted
from stepscope.ingest.rank_identity import ProcessIdentity, contents_of, identity_of
from stepscope.ingest.recording import Recording
from stepscope.ingest.sources.recognition import Reader
from stepscope.ingest.workers import WorkerPool, possible_workers
from stepscope.store.arrays import Array

_WORTHWHILE_BYTES = 48 << 20  # of plain text; below this, starting the workers takes about as long as they save
_BYTES_LIKE_ONE_PART = 2 << 20  # what deriving and writing a part's tables costs, however small it is
_MOST_WORKERS = 16


class ImportTask(NamedTuple):
    """A part's processes are numbered from `first` in steps of `stride`, so no part needs to know of another."""

    read: Reader
    part: Path
    first: int
    stride: int
    tables: Collection[str]


@dataclass
class ImportResult:
    identities: list[ProcessIdentity] = field(default_factory=list)
    failures: list[StepscopeError] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # by their paths in a folder of tables


def import_all(tasks: Sequence[ImportTask], folder: Path, advance: Progress, ray: str | None) -> Iterator[ImportResult]:
    """Writes each task's tables into `folder`."""
    if ray is not None and REGISTERED:
        raise StepscopeError("formulas of your own cannot be used with Ray; leave out one of the two")
    workers = 0 if REGISTERED or len(tasks) == 1 else _worth_starting(tasks)
    if ray is None and not workers:
        yield from (import_part(task, folder, advance) for task in tasks)
        return
    for task, imported in zip(tasks, _locally(tasks, workers) if ray is None else _on_ray(tasks, ray), strict=True):
        if isinstance(imported, StepscopeError):
            imported = ImportResult(failures=[StepscopeError(f"{task.part}: {imported}")])
        while imported.files:
            name, content = imported.files.popitem()
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        advance(size_of(task.part))
        yield imported


def _locally(tasks: Sequence[ImportTask], count: int) -> Iterator[ImportResult]:
    with WorkerPool(count) as workers:
        yield from (imported for _, imported in workers.map(import_elsewhere, iter(tasks)))


def _on_ray(tasks: Sequence[ImportTask], address: str) -> Iterator[ImportResult | StepscopeError]:
    from stepscope.launch.ray.tasks import map_on_ray

    return map_on_ray(import_elsewhere, tasks, address)


def import_elsewhere(task: ImportTask) -> ImportResult:
    """For a worker, which may share nothing with its caller but the source."""
    if not task.part.exists():
        return ImportResult(
            failures=[StepscopeError(f"{task.part}: a worker cannot see it; use storage that all nodes share")]
        )
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:
        imported = import_part(task, Path(scratch), None)
        imported.files = {f"{file.parent.name}/{file.name}": file.read_bytes() for file in Path(scratch).glob("*/*")}
    return imported


def import_part(task: ImportTask, folder: Path, advance: Progress | None) -> ImportResult:
    imported, process = ImportResult(), task.first
    with _noting_failure(task, imported):
        for read in task.read(task.part, advance):
            with _noting_failure(task, imported):
                if isinstance(read, StepscopeError):
                    raise read
                imported.identities.append(_write_process(task, folder, process, read))
                process += task.stride
            if imported.failures:
                remove_process(folder, process)  # it may be half written
            del read  # before the next is read
    return imported


def remove_process(folder: Path, process: int) -> None:
    for file in folder.glob(f"*/{process}.parquet"):
        file.unlink()


@contextlib.contextmanager
def _noting_failure(task: ImportTask, imported: ImportResult) -> Iterator[None]:
    try:
        yield
    except (NotConverted, OSError, MemoryError):
        raise
    except StepscopeError as failure:
        imported.failures.append(failure.with_traceback(None))
    except Exception as error:
        if task.stride == 1:
            raise
        # Damage that no reader foresaw must not cost the other ranks.
        imported.failures.append(StepscopeError(f"{task.part}: it could not be read ({type(error).__name__}: {error})"))


def _write_process(task: ImportTask, folder: Path, process: int, recording: Recording) -> ProcessIdentity:
    # Late, so that decoding starts sooner and stored tables need neither.
    from stepscope.ingest.derive.pipeline import derive_tables
    from stepscope.store.parquet import in_background, write_table

    steps: list[int] = []
    contents = contents_of(recording)  # before deriving adds to it
    try:
        with in_background() as run:
            for name, columns in derive_tables(recording):
                if name in task.tables:
                    write_table(folder, name, process, recording.process.rank or 0, columns, run)
                if name == "steps":
                    steps = cast(Array, columns["step"]).tolist()
                del columns  # before the next table is made
    except StepscopeError as error:
        raise StepscopeError(f"{task.part}: {error}") from None
    return identity_of(process, task.part, recording.process, steps, contents)


def _worth_starting(tasks: Sequence[ImportTask]) -> int:
    parts = [task.part for task in tasks]
    text = sum(size_of(part) * (1 if unpacked_name(part.name) == part.name else USUAL_RATIO) for part in parts)
    is_worthwhile = text + _BYTES_LIKE_ONE_PART * len(tasks) >= _WORTHWHILE_BYTES
    return min(possible_workers(), len(tasks), _MOST_WORKERS) * is_worthwhile


def size_of(part: Path) -> int:
    size = 0
    for file in part.rglob("*.*") if part.is_dir() else [part]:
        with contextlib.suppress(FileNotFoundError):  # a run that is ending compresses its windows
            size += file.stat().st_size
    return size
