"""`TorchWorkerProfiler`, which keeps a worker's traces until they are reported."""

import gzip
import os
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO, Any

import ray.train

from stepscope.capture.log import tell_user
from stepscope.capture.signals import shielded
from stepscope.compat.ray.traces import PYTORCH_PROFILER_KEY, SUFFIX, CompressedTrace, unused_name
from stepscope.contract.errors import StepscopeError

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
        self._waiting: list[tuple[str, int, int]] = []  # name, start, end
        self._names: set[str] = set()
        self._has_seen_work = False
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """One that was made on the driver starts afresh on each worker."""
        return type(self), (self.trace_dir,)

    @shielded
    def trace_handler(self, p: Any) -> None:
        """Keeps the trace of `p` as `worker_RANK_epoch_STEP.pt.trace.json.gz`."""
        name = f"worker_{_rank()}_epoch_{p.step_num}{SUFFIX}"
        try:
            self.trace_dir.mkdir(parents=True, exist_ok=True)
            with self._lock, tempfile.TemporaryDirectory(dir=self.trace_dir) as scratch:
                exported = Path(scratch, name.removesuffix(".gz"))
                p.export_chrome_trace(str(exported))
                self._keep(name, exported)
        except (OSError, RuntimeError) as error:
            tell_user(f"{name} could not be saved in {self.trace_dir} ({error}). The program goes on.")

    def get_and_clear_profile_traces(self) -> dict[str, list[tuple[str, bytes]]]:
        """The file name and gzip content of each trace since the last call, to add to the reported metrics."""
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
            name = unused_name(name, self._names.__contains__)
            self._names.add(name)
            self._waiting.append((name, start, self._spool.tell()))
        self._has_seen_work |= has_work


def _rank() -> int:
    try:
        return int(ray.train.get_context().get_world_rank())
    except RuntimeError:  # the training function is being tried without Ray Train
        return int(os.environ.get("RANK") or 0)
