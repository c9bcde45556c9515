"""Recognises what a path holds, and lists the files or folders to read."""

import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.run_folder import is_run_folder, is_under_way
from stepscope.ingest.files import MachineError, Progress
from stepscope.ingest.formats.kineto.graph_captures import add_captures, capture_files
from stepscope.ingest.formats.nvidia.captures import journals
from stepscope.ingest.formats.registry import read_file
from stepscope.ingest.formats.run.excerpts import log_beside, read_ring
from stepscope.ingest.formats.run.process import read_process, recorded_processes
from stepscope.ingest.formats.run.ring import is_ring
from stepscope.ingest.recording import Recording, Recordings
from stepscope.ingest.sources.archives import is_archive, unpack
from stepscope.ingest.sources.folders import choose, entries_of
from stepscope.store.memo import depends_on, depends_on_all_in

MAX_NESTED_ARCHIVES = 2  # a CI service puts its own zip around a tar

Reader = Callable[[Path, Progress | None], Recordings]


@dataclass
class Source:
    """What to read. A part is a file or a process's folder, for which `read` yields one process at a time."""

    parts: list[Path]
    files: list[Path]  # all whose change would change the tables
    read: Reader
    variant: str = ""  # tells apart readings of the same files, such as of one stall
    is_growing: bool = False  # whether a job is still writing it
    left_out: dict[Path, str] = field(default_factory=dict)  # a folder's entries, each with the reason

    @property
    def losses(self) -> list[StepscopeError]:
        return [StepscopeError(f"{entry}: {reason}") for entry, reason in self.left_out.items()]

    @property
    def cache_suffix(self) -> str:
        """What sets its tables apart from others that were built from the same files."""
        return f"{self.variant}-{zlib.crc32(ascii(self.left_out).encode()):x}" if self.left_out else self.variant


def recognise(path: Path, graph_capture: Path | None = None) -> Source:
    """Work out how to read a path. `graph_capture` names traces that were taken while CUDA graphs were captured."""
    source = _recognise(path)
    if graph_capture is None:
        return source
    captures = capture_files(graph_capture)
    taken = {file.resolve() for file in (graph_capture, *captures)}
    # A capture that lies among the traces is not one more rank.
    parts = [part for part in source.parts if part == path or part.resolve() not in taken]
    if not parts:
        raise StepscopeError(f"{path}: all its traces are given as graph captures; name the trace of the replays")
    return replace(
        source,
        parts=parts,
        files=[*(file for file in source.files if file.resolve() not in taken), *captures],
        read=partial(_read_with_captures, source.read, captures),
        left_out={
            entry: why for entry, why in source.left_out.items() if not (entry.is_dir() and entry.resolve() in taken)
        },
    )


def _recognise(path: Path, depth: int = 0) -> Source:
    """`depth` is the number of archives from which the path was unpacked."""
    depends_on(path)
    if not path.exists():
        raise StepscopeError(f"{path}: no such file or folder")
    if path.is_file() and is_ring(path):
        if log := log_beside(path):
            _depends_on_run(log.parents[2])
        depends_on(*path.absolute().parents[:3])
        is_growing = bool(log and is_under_way(log.parents[2]))
        return Source([path], [path, log] if log else [path], read_ring, is_growing=is_growing)
    if path.is_file():
        return _source_of_files([path], depth)
    if not path.is_dir():
        raise StepscopeError(f"{path}: not a regular file; save the trace to disk first")
    if is_run_folder(path):
        _depends_on_run(path)
        parts = recorded_processes(path)
        files = [path / layout.MANIFEST, path / layout.ENDING, *(file for part in parts for file in part.rglob("*"))]
        files += (path / layout.MACHINES).glob("*.jsonl")
        files = sorted(file for file in files if file.is_file())
        return Source(parts, files, _read_process, is_growing=is_under_way(path))
    entries = entries_of(path)
    chosen, left_out = choose(entries)
    if chosen:
        return replace(_source_of_files(chosen, depth), left_out=left_out)
    inner = [entry for entry in left_out if entry.is_dir()]
    if depth and len(only := inner or entries) == 1:  # as when a folder or one file of any name was packed
        return _recognise(only[0], depth)
    if inner:
        runs = [entry for entry in inner if is_run_folder(entry)]
        how = "unpack it and name" if depth else "name"
        kind = "run folders" if runs else "its captures in folders"
        raise StepscopeError(f"{path}: holds {kind}; {how} one of them, such as {(runs or inner)[-1]}")
    if not entries:
        raise StepscopeError(f"{path}: the {'archive' if depth else 'folder'} is empty")
    raise StepscopeError(
        f"{path}: it has no run.json, no .json or .json.gz traces, and no Nsight, nvprof or .pickle files"
    )


def _depends_on_run(run: Path) -> None:
    """Analyses read more of a run than its tables are made from, such as its hangs, peaks and trials."""
    depends_on(run, *(run / name for name in (layout.MANIFEST, layout.ENDING, layout.PEAKS, layout.TUNING)))
    depends_on_all_in(*(run / name for name in (layout.PROCESSES, layout.MACHINES, layout.HANGS, layout.TRIGGERS)))


def _source_of_files(captures: list[Path], depth: int) -> Source:
    files = [*captures, *(journal for file in captures for journal in journals(file))]
    return Source(captures, files, partial(_read_file_or_archive, depth))


def _read_file_or_archive(depth: int, path: Path, progress: Progress | None) -> Recordings:
    if not is_archive(path):
        yield from read_file(path, progress)
        return
    if depth >= MAX_NESTED_ARCHIVES:
        raise StepscopeError(f"{path}: archives are nested over {MAX_NESTED_ARCHIVES} deep, which is the limit")
    # Deleted at once, because captures are large and can hold the recorded program's environment.
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:

        def renamed(message: object) -> str:
            return str(message).replace(scratch, str(path))

        yield from unpack(path, Path(scratch))
        try:
            for read in _read_unpacked(Path(scratch), depth + 1, path.stat().st_size, progress):
                if isinstance(read, Recording):
                    read.notices[:] = [each._replace(message=renamed(each.message)) for each in read.notices]
                yield read if isinstance(read, Recording) else StepscopeError(renamed(read))
                del read  # before the next is read
        except StepscopeError as failure:
            raise type(failure)(renamed(failure)) from None


def _read_unpacked(folder: Path, depth: int, size: int, progress: Progress | None) -> Recordings:
    source = _recognise(folder, depth)
    for part in source.parts:
        try:
            yield from source.read(part, None)
        except MachineError:
            raise
        except StepscopeError as failure:
            yield failure
        if progress:
            progress(size // len(source.parts))
    yield from source.losses
    if source.read is _read_process and (peaks := source.parts[0].parents[1] / layout.PEAKS).exists():
        yield StepscopeError(f"{peaks}: a run's measured peaks are used only once it is unpacked")


def _read_with_captures(read: Reader, captures: list[Path], part: Path, progress: Progress | None) -> Recordings:
    for recording in read(part, progress):
        if isinstance(recording, Recording):
            add_captures(recording, captures, progress)
        yield recording
        del recording  # before the next is read


def _read_process(folder: Path, progress: Progress | None) -> Recordings:
    yield read_process(folder, progress)
