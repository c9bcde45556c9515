"""The profiler classes of Ray 1.13, which carry each worker's torch.profiler traces to the driver.

`TorchWorkerProfiler` puts the traces into the metrics that a worker reports, and `TorchTensorboardProfilerCallback`
takes them out and writes them.
"""

import gzip
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path, PurePosixPath
from typing import IO, Any

import ray.train
from pyarrow import fs
from ray.train import UserCallback

from stepscope.capture.process.log import tell_user
from stepscope.capture.process.signals import shielded
from stepscope.contract.errors import StepscopeError

PYTORCH_PROFILER_KEY = "_train_torch_profiler"
_SUFFIX = ".pt.trace.json.gz"
_BLOCK_BYTES = 1 << 20
_SIGNS_OF_WORK = (b'"cpu_op"', b'"kernel"', b'"gpu_memcpy"')


class TorchWorkerProfiler:
    """Give `trace_handler` to a profile as `on_trace_ready`, and report `get_and_clear_profile_traces()`.

    Traces wait in `trace_dir`, compressed, in a file without a name: no other job can overwrite it, and it goes
    when the worker does.
    """

    WORKER_TRACE_DIR_NAME = "pytorch_profiler_worker_traces"

    def __init__(self, trace_dir: str | os.PathLike[str] | None = None) -> None:
        self.trace_dir = Path(trace_dir or Path(tempfile.gettempdir(), self.WORKER_TRACE_DIR_NAME)).absolute()
        try:
            self.trace_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StepscopeError(f"cannot create trace_dir {self.trace_dir}: {error.strerror}") from None
        self._spool: IO[bytes] | None = None
        self._waiting: list[tuple[str, int, int]] = []  # Each is a trace's name, and its start and end in the spool.
        self._names: set[str] = set()
        self._has_seen_work = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A profiler that was made on the driver starts afresh on each worker."""
        return type(self), (self.trace_dir,)

    @shielded
    def trace_handler(self, p: Any) -> None:
        """Keep the trace of `p` as `worker_RANK_epoch_STEP.pt.trace.json.gz`."""
        name = f"worker_{_own_rank()}_epoch_{p.step_num}{_SUFFIX}"
        try:
            self.trace_dir.mkdir(parents=True, exist_ok=True)
            with self._lock, tempfile.TemporaryDirectory(dir=self.trace_dir) as scratch:
                exported = Path(scratch, name.removesuffix(".gz"))
                p.export_chrome_trace(str(exported))
                self._keep(name, exported)
        except (OSError, RuntimeError) as error:
            tell_user(f"{name} could not be saved in {self.trace_dir} ({error}). The program goes on.")

    def get_and_clear_profile_traces(self) -> dict[str, list[tuple[str, bytes]]]:
        """Return the name and gzip content of each trace since the last call, to add to the reported metrics."""
        traces: list[tuple[str, bytes]] = []
        with self._lock:
            if spool := self._spool:
                for name, start, end in self._waiting:
                    spool.seek(start)
                    traces.append((name, CompressedTrace(spool.read(end - start))))
                self._waiting.clear()
                spool.truncate(0)
        return {PYTORCH_PROFILER_KEY: traces}

    def _keep(self, name: str, exported: Path) -> None:
        if not self._spool:
            self._spool = tempfile.TemporaryFile(buffering=0, dir=self.trace_dir)  # noqa: SIM115
            weakref.finalize(self, self._spool.close)
        start, has_work = self._spool.seek(0, os.SEEK_END), False
        with exported.open("rb") as plain, gzip.GzipFile("", "wb", 3, self._spool) as compressed:
            while block := plain.read(_BLOCK_BYTES) + plain.readline():
                has_work = has_work or any(sign in block for sign in _SIGNS_OF_WORK)
                compressed.write(block)
        # torch calls the handler once more on exit, for a step that has barely begun.
        if has_work or not (self._has_seen_work or name in self._names):
            name = _unused_name(name, self._names.__contains__)
            self._names.add(name)
            self._waiting.append((name, start, self._spool.tell()))
        self._has_seen_work |= has_work


class TorchTensorboardProfilerCallback(UserCallback):  # type: ignore[misc]
    """A callback for `RunConfig(callbacks=[...])` that writes the reported traces. It never replaces a file.

    `logdir` is on the driver's machine; by default it is `pytorch_profiler` in the run's storage folder.
    `workers_to_log` is a rank or a list of them, and by default all.
    """

    RESERVED_KEYS = (PYTORCH_PROFILER_KEY,)

    def __init__(
        self, logdir: str | os.PathLike[str] | None = None, workers_to_log: int | Iterable[int] | None = None
    ) -> None:
        self.workers_to_log = _checked_ranks(workers_to_log)
        # Ray runs callbacks in another process on this machine, whose working folder may differ.
        self.logdir = None if logdir is None else Path(logdir).expanduser().absolute()
        try:
            if self.logdir:
                self.logdir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StepscopeError(f"cannot create logdir {self.logdir}: {error.strerror}") from None
        self._has_checked_ranks = False

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any = None) -> None:
        config = run_context.run_config
        if not self._has_checked_ranks and (absent := [n for n in self.workers_to_log or () if n >= len(metrics)]):
            tell_user(f"workers_to_log names {absent}, but the ranks are 0 to {len(metrics) - 1}")
        self._has_checked_ranks = True
        is_alone = sum(isinstance(each, TorchTensorboardProfilerCallback) for each in config.callbacks) < 2
        for rank, reported in enumerate(metrics):
            traces = reported.get(PYTORCH_PROFILER_KEY, ())
            if is_alone:  # Ray would otherwise keep the traces with every checkpoint and in the result.
                reported.pop(PYTORCH_PROFILER_KEY, None)
            if self.workers_to_log is not None and rank not in self.workers_to_log:
                continue
            for name, content in traces:
                try:
                    self._write(config, name, content)
                except OSError as error:
                    tell_user(f"{name} could not be written ({error}). The program goes on.")

    def _write(self, config: Any, name: str, content: bytes | str) -> None:
        if isinstance(content, str):  # The program has its own copy of Ray's old class, which gives text.
            name, content = f"{name}.gz", gzip.compress(content.encode(), 3)
        if self.logdir:
            files, folder = fs.LocalFileSystem(), str(self.logdir)
        else:
            storage = config.storage_context
            files, folder = storage.storage_filesystem, f"{storage.experiment_fs_path}/pytorch_profiler"
        files.create_dir(folder)
        # Workers that are restarted after a failure count their steps from 0 again.
        name = _unused_name(PurePosixPath(name).name, lambda each: files.get_file_info(f"{folder}/{each}").is_file)
        # The file is moved into place, since TensorBoard or stepscope may be reading the folder.
        draft = f"{folder}/.{name}.{os.getpid()}"
        with files.open_output_stream(draft, compression=None) as file:
            file.write(content)
        files.move(draft, f"{folder}/{name}")


@dataclass(init=False, eq=False)
class CompressedTrace(bytes):
    """The content of a `.gz` file.

    Ray logs every report, and saves one that has a checkpoint as JSON, which plain bytes would crash. Of a dataclass
    it writes only the fields.
    """

    size: int

    def __init__(self, content: bytes) -> None:
        self.size = len(content)

    def __str__(self) -> str:
        return repr(self)


def _unused_name(name: str, is_taken: Callable[[str], bool]) -> str:
    stem = name.removesuffix(_SUFFIX)
    names = chain([name], (f"{stem}_{number}{_SUFFIX}" for number in count(2)))
    return next(each for each in names if not is_taken(each))


def _own_rank() -> int:
    try:
        return int(ray.train.get_context().get_world_rank())
    except RuntimeError:  # The training function is being tried without Ray Train.
        return int(os.environ.get("RANK") or 0)


def _checked_ranks(given: int | Iterable[int] | None) -> list[int] | None:
    if given is None:
        return None
    ranks = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(rank, int) for rank in ranks):
        raise TypeError(f"workers_to_log is a rank, a list of ranks or None, not {given!r}")
    if not ranks or min(ranks) < 0:
        raise ValueError(f"workers_to_log needs at least one rank, and none below 0, not {given!r}")
    return ranks
