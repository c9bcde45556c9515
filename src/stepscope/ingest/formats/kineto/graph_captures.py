"""Reads the traces that were recorded while CUDA graphs were captured, and gives each process its own."""

import re
from dataclasses import replace
from pathlib import Path

from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import GRAPH_CAPTURE_SKIPPED
from stepscope.ingest.files import MachineError, Progress, head_of, unpacked_name
from stepscope.ingest.formats.kineto.trace import add_trace
from stepscope.ingest.recording import Process, Recording
from stepscope.store.arrays import Pool
from stepscope.store.memo import depends_on

_HEAD_BYTES = 1 << 18
_DECLARED_RANK = re.compile(rb'"distributedInfo"\s*:\s*\{[^{}]*?"rank"\s*:\s*(\d{1,9})')
_NAMED_RANK = re.compile(r"rank[_-]?(\d{1,9})")


def capture_files(path: Path) -> list[Path]:
    depends_on(path)
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise StepscopeError(f"{path}: the graph capture is no file or folder")
    depends_on(*(named := sorted(file for file in path.glob("[!.]*") if _is_named_like_a_trace(file.name))))
    files = [file for file in named if file.is_file()]
    if not files:
        raise StepscopeError(f"{path}: the folder of graph captures has no .json or .json.gz traces")
    return files


def add_captures(recording: Recording, files: list[Path], progress: Progress | None) -> None:
    """Give a recording its rank's captures. Another rank's graphs can have the same kernels for other layers."""
    rank = _named_rank(recording.process.origin) if recording.process.rank is None else recording.process.rank
    own = [file for file in files if rank is None or _rank_of(file) in (rank, None)]
    recording.graph_captures, failures = [], []
    for file in own:
        try:
            recording.graph_captures.append(_read(file, recording, progress))
        except MachineError:
            raise
        except StepscopeError as failure:
            failures.append(failure)
    if failures and len(failures) == len(files):
        raise failures[0]
    if failures:
        recording.warn(GRAPH_CAPTURE_SKIPPED, len(failures), f"Graph captures were left out, such as {failures[0]}")


def _is_named_like_a_trace(name: str) -> bool:
    return name.lower().endswith(".json") or unpacked_name(name) != name


def _read(file: Path, recording: Recording, progress: Progress | None) -> Recording:
    shared = recording.sharing_pools()
    capture = replace(shared, process=Process(file.name), threads=Pool(), stacks=Pool(), modules=Pool(), notices=[])
    add_trace(capture, file, progress)

    has_ids = any(rows[:, 1].any() for rows in capture.named_launches) or capture.device_events.node.any()
    begins = [code for code, name in enumerate(capture.names) if "StreamBeginCapture" in name]
    if not (has_ids or any((capture.events.code == code).any() for code in begins)):
        raise StepscopeError(
            f"{file}: no graph is captured in this trace. Profile CPU and CUDA activity around `torch.cuda.graph`"
        )
    recording.notices += [each._replace(message=f"In {file.name}: {each.message}") for each in capture.notices]
    return capture


def _rank_of(file: Path) -> int | None:
    """Tell a file's rank from its first bytes or its name, so that each rank reads only its own files."""
    declared = _DECLARED_RANK.search(head_of(file, _HEAD_BYTES))
    return int(declared[1]) if declared else _named_rank(file.name)


def _named_rank(name: str) -> int | None:
    named = _NAMED_RANK.search(name)
    return int(named[1]) if named else None
