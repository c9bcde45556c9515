"""Turns each part of a source into tables: in this process, in local workers, or as Ray tasks."""

import contextlib
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast

from stepscope.contract.errors import StepscopeError
from stepscope.costs.user import REGISTERED
from stepscope.ingest.files import USUAL_RATIO, MachineError, Progress, unpacked_name
from stepscope.ingest.rank_identity import ProcessIdentity, identity_of
from stepscope.ingest.recording import Recording, Recordings
from stepscope.ingest.sources.recognition import Reader
from stepscope.ingest.workers import WorkerPool, possible_workers
from stepscope.store.arrays import Array
from stepscope.store.preloading import meanwhile

_WORTHWHILE_BYTES = 48 << 20  # of plain text; below this, starting the workers takes about as long as they save
_BYTES_LIKE_ONE_PART = 2 << 20  # what deriving and writing a part's tables costs, however small it is
_MOST_WORKERS = 16


class ImportTask(NamedTuple):
    """One part to import. Its processes are numbered from `first` in steps of `stride`, so parts are independent."""

    read: Reader
    part: Path
    first: int
    stride: int
    tables: Collection[str]


@dataclass
class ImportResult:
    identities: list[ProcessIdentity] = field(default_factory=list)
    failures: list[StepscopeError] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # from a Ray worker, by their paths in a folder of tables


def import_all(tasks: Sequence[ImportTask], folder: Path, advance: Progress, ray: str | None) -> list[ImportResult]:
    """Write each task's tables into `folder`. `ray` is the address of a cluster that is to do the work."""
    if ray is not None:
        return _import_on_ray(tasks, folder, advance, ray)
    if not (count := _worth_starting(tasks)):
        return [_import_part(task, folder, advance) for task in tasks]
    results = []
    with WorkerPool(count) as pool:
        for task, result in pool.map(partial(_import_part, folder=folder, advance=None), tasks):
            results.append(result)
            advance(size_of(task.part))
    return results


def import_elsewhere(task: ImportTask) -> ImportResult:
    """Import a part on a Ray worker, which shares only the source with its caller, and so returns the files' bytes."""
    if not task.part.exists():
        failure = StepscopeError(f"{task.part}: a worker cannot see it; use storage that all nodes share")
        return ImportResult(failures=[failure])
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:
        result = _import_part(task, Path(scratch), None)
        result.files = {f"{file.parent.name}/{file.name}": file.read_bytes() for file in Path(scratch).glob("*/*")}
    return result


def remove_process(folder: Path, process: int) -> None:
    for file in folder.glob(f"*/{process}.parquet"):
        file.unlink()


def size_of(part: Path) -> int:
    size = 0
    for file in part.rglob("*.*") if part.is_dir() else [part]:
        with contextlib.suppress(FileNotFoundError):  # a run that is ending compresses its windows
            size += file.stat().st_size
    return size


def _worth_starting(tasks: Sequence[ImportTask]) -> int:
    """Return the number of local workers to use. They would not know the user's formulas."""
    if REGISTERED or len(tasks) == 1:
        return 0
    parts = [task.part for task in tasks]
    text = sum(size_of(part) * (1 if unpacked_name(part.name) == part.name else USUAL_RATIO) for part in parts)
    if text + _BYTES_LIKE_ONE_PART * len(tasks) < _WORTHWHILE_BYTES:
        return 0
    return min(possible_workers(), len(tasks), _MOST_WORKERS)


def _import_on_ray(tasks: Sequence[ImportTask], folder: Path, advance: Progress, address: str) -> list[ImportResult]:
    if REGISTERED:
        raise StepscopeError("formulas of your own cannot be used with Ray; leave out one of the two")
    from stepscope.launch.ray.tasks import map_on_ray

    results = []
    for task, result in zip(tasks, map_on_ray(import_elsewhere, tasks, address), strict=True):
        if isinstance(result, StepscopeError):
            result = ImportResult(failures=[StepscopeError(f"{task.part}: {result}")])
        while result.files:
            name, content = result.files.popitem()
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        results.append(result)
        advance(size_of(task.part))
    return results


def _import_part(task: ImportTask, folder: Path, advance: Progress | None) -> ImportResult:
    result, process = ImportResult(), task.first
    with _noting_failure(task, result):
        for read in _preloading(task.read(task.part, advance)):
            with _noting_failure(task, result):
                if isinstance(read, StepscopeError):
                    raise read
                result.identities.append(_write_process(task, folder, process, read))
                process += task.stride
            if result.failures:
                remove_process(folder, process)  # it may be half written
            del read  # before the next is read
    return result


def _preloading(reads: Recordings) -> Recordings:
    while True:
        with meanwhile("stepscope.ingest.derive.pipeline", "stepscope.store.parquet", "numpy.ma"):
            held = list(islice(reads, 1))
        if not held:
            return
        yield held.pop()  # so that the caller alone keeps it alive


@contextlib.contextmanager
def _noting_failure(task: ImportTask, result: ImportResult) -> Iterator[None]:
    try:
        yield
    except (MachineError, OSError, MemoryError):
        raise
    except StepscopeError as failure:
        result.failures.append(failure.with_traceback(None))
    except Exception as error:
        if task.stride == 1:
            raise
        # Damage that no reader foresaw must not cost the other ranks.
        result.failures.append(StepscopeError(f"{task.part}: it could not be read ({type(error).__name__}: {error})"))


def _write_process(task: ImportTask, folder: Path, process: int, recording: Recording) -> ProcessIdentity:
    # These are imported late, so that decoding starts sooner and cached tables need neither.
    from stepscope.ingest.derive.pipeline import derive_tables
    from stepscope.store.parquet import in_background, write_table

    steps: list[int] = []
    identity = identity_of(process, task.part, recording)
    rank = process if identity.rank is None else identity.rank
    try:
        with meanwhile(), in_background() as run:
            for name, columns in derive_tables(recording):
                if name in task.tables:
                    write_table(folder, name, process, rank, columns, run)
                if name == "steps":
                    steps = cast(Array, columns["step"]).tolist()
                del columns  # before the next table is made
    except StepscopeError as error:
        raise StepscopeError(f"{task.part}: {error}") from None
    start_ns, end_ns = recording.process.start_ns or 0, recording.process.end_ns or 0
    return identity._replace(start_ns=start_ns, end_ns=end_ns, steps=(min(steps), max(steps)) if steps else None)
