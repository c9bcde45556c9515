"""Recognises what a path holds, and lists the files or folders to read."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from stepscope.errors import StepscopeError
from stepscope.importers.files import Progress
from stepscope.importers.formats import is_capture, read_file
from stepscope.importers.graph_captures import add_captures, capture_files
from stepscope.importers.memory.snapshot import SNAPSHOT_SUFFIXES
from stepscope.importers.moments import log_beside, read_ring
from stepscope.importers.nvidia.recognition import REPORT_SUFFIXES, journals
from stepscope.importers.ring import is_ring
from stepscope.importers.run import read_process, recorded_processes
from stepscope.store import layout
from stepscope.store.recording import Recording
from stepscope.store.run_folder import is_run_folder, is_under_way

Reader = Callable[[Path, Progress | None], Iterator[Recording]]


@dataclass
class Source:
    """`read` gives the processes of a part one at a time. Nothing outside `files` decides what the tables hold."""

    parts: list[Path]
    files: list[Path]
    read: Reader
    variant: str = ""  # tells apart readings of the same files
    is_growing: bool = False


def recognise(path: Path, graph_capture: Path | None = None) -> Source:
    source = _recognise(path)
    if graph_capture is None:
        return source
    captures = capture_files(graph_capture)
    taken = {file.resolve() for file in captures}
    # A capture that lies among the traces is not one more rank.
    parts = [part for part in source.parts if part == path or part.resolve() not in taken]
    if not parts:
        raise StepscopeError(f"{path}: all its traces are given as graph captures; name the trace of the replays")
    files = [*(file for file in source.files if file.resolve() not in taken), *captures]
    return replace(source, parts=parts, files=files, read=partial(_read_with_captures, source.read, captures))


def _recognise(path: Path) -> Source:
    if not path.exists():
        raise StepscopeError(f"{path}: no such file or folder")
    if path.is_file() and is_ring(path):
        log = log_beside(path)
        is_growing = bool(log and is_under_way(log.parents[2]))
        return Source([path], [path, log] if log else [path], read_ring, is_growing=is_growing)
    if path.is_file():
        return _files([path])
    if not path.is_dir():
        raise StepscopeError(f"{path}: not a regular file; save the trace to disk first")
    if is_run_folder(path):
        parts = recorded_processes(path)
        files = [path / layout.MANIFEST, path / layout.ENDING, *(file for part in parts for file in part.rglob("*"))]
        files = sorted(file for file in files if file.is_file())
        return Source(parts, files, _read_process, is_growing=is_under_way(path))
    entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    snapshots = [entry for entry in entries if entry.suffix.lower() in SNAPSHOT_SUFFIXES and entry.is_file()]
    if captures := _without_exported_reports([each for each in entries if each not in snapshots and is_capture(each)]):
        return replace(_files([*sorted(captures, key=_by_numbers), *snapshots]), read=_read_unless_a_snapshot)
    if snapshots:
        return _files(sorted(snapshots, key=_by_numbers))
    if runs := [entry for entry in entries if is_run_folder(entry)]:
        raise StepscopeError(f"{path}: holds run folders; name one of them, such as {runs[-1]}")
    if not entries:
        raise StepscopeError(f"{path}: the folder is empty")
    raise StepscopeError(
        f"{path}: it has no run.json, no .json or .json.gz traces, and no Nsight, nvprof or .pickle files"
    )


def _files(captures: list[Path]) -> Source:
    return Source(captures, [*captures, *(journal for file in captures for journal in journals(file))], read_file)


def _without_exported_reports(files: list[Path]) -> list[Path]:
    """`nsys profile --stats=true` leaves a report and its database side by side, and they are one capture."""
    names = {file.name.removesuffix(".gz") for file in files}
    return [file for file in files if file.suffix.lower() not in REPORT_SUFFIXES or f"{file.stem}.sqlite" not in names]


def _by_numbers(file: Path) -> list[str]:
    """Files that name no rank are numbered in this order, in which `rank2` comes before `rank10`."""
    return [part.zfill(32) if part.isdecimal() else part for part in re.split(r"(\d+)", file.name)]


def _read_with_captures(
    read: Reader, captures: list[Path], part: Path, progress: Progress | None
) -> Iterator[Recording]:
    for recording in read(part, progress):
        add_captures(recording, captures, progress)
        yield recording
        del recording  # before the next is read


def _read_process(folder: Path, progress: Progress | None) -> Iterator[Recording]:
    yield read_process(folder, progress)


def _read_unless_a_snapshot(path: Path, progress: Progress | None) -> Iterator[Recording]:
    if path.suffix.lower() in SNAPSHOT_SUFFIXES:
        raise StepscopeError(f"{path}: beside traces it would be taken for one more rank; name it alone to read it")
    return read_file(path, progress)
