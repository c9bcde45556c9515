"""`TorchTensorboardProfilerCallback`, which writes the traces that workers report."""

import gzip
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from pyarrow import fs
from ray.train import UserCallback

from stepscope.capture.log import tell_user
from stepscope.compat.ray.traces import PYTORCH_PROFILER_KEY, unused_name
from stepscope.contract.errors import StepscopeError


class TorchTensorboardProfilerCallback(UserCallback):  # type: ignore[misc]
    """For `RunConfig(callbacks=[...])`. It never replaces a file.

    `logdir` is on the driver's machine; by default it is `pytorch_profiler` in the run's storage folder.
    `workers_to_log` is a rank or a list of them, and by default all.
    """

    RESERVED_KEYS = (PYTORCH_PROFILER_KEY,)

    def __init__(
        self, logdir: str | os.PathLike[str] | None = None, workers_to_log: int | Iterable[int] | None = None
    ) -> None:
        self.workers_to_log = _ranks(workers_to_log)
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
            # Taken out, or Ray would keep them with every checkpoint and in the result.
            traces = (reported.pop if is_alone else reported.get)(PYTORCH_PROFILER_KEY, ())
            for name, content in traces if self.workers_to_log is None or rank in self.workers_to_log else ():
                try:
                    self._write(config, name, content)
                except OSError as error:
                    tell_user(f"{name} could not be written ({error}). The program goes on.")

    def _write(self, config: Any, name: str, content: bytes | str) -> None:
        if isinstance(content, str):  # from the program's own copy of Ray's old class
            name, content = f"{name}.gz", gzip.compress(content.encode(), 3)
        if self.logdir:
            files, folder = fs.LocalFileSystem(), str(self.logdir)
        else:
            storage = config.storage_context
            files, folder = storage.storage_filesystem, f"{storage.experiment_fs_path}/pytorch_profiler"
        files.create_dir(folder)
        # Workers that are restarted after a failure count their steps from 0 again.
        name = unused_name(PurePosixPath(name).name, lambda each: files.get_file_info(f"{folder}/{each}").is_file)
        # Moved into place, since TensorBoard or stepscope may be reading the folder.
        draft = f"{folder}/.{name}.{os.getpid()}"
        with files.open_output_stream(draft, compression=None) as file:
            file.write(content)
        files.move(draft, f"{folder}/{name}")


def _ranks(given: int | Iterable[int] | None) -> list[int] | None:
    if given is None:
        return None
    ranks = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(rank, int) for rank in ranks):
        raise TypeError(f"workers_to_log is a rank, a list of ranks or None, not {given!r}")
    if not ranks or min(ranks) < 0:
        raise ValueError(f"workers_to_log needs at least one rank, and none below 0, not {given!r}")
    return ranks
