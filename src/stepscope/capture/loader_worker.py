"""Samples the stacks of a DataLoader worker, into the folder of the process that it serves."""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from types import CodeType

from stepscope.capture.log import Log
from stepscope.capture.recorder import process_folder
from stepscope.capture.sampler import Sampler
from stepscope.store import layout

# Workers are restarted every epoch, and later ones do what the first did.
_MOST_WORKERS = 32


@contextlib.contextmanager
def sampling_worker(run: str | None, worker_loop: CodeType) -> Iterator[None]:
    log = _log_for_this_worker(run) if run else None
    if log is None:
        yield
        return
    log.add(("facts", {"pid": os.getpid()}))
    sampler = Sampler(log, outermost=worker_loop)  # a fork also inherits its parent's frames
    with log.guarding("stack sampler"):
        sampler.start()
    try:
        yield
    finally:
        sampler.stop()
        log.flush()


def _log_for_this_worker(run: str) -> Log | None:
    parent = multiprocessing.parent_process()
    folder = os.path.join(process_folder(run, parent.pid or 0 if parent else 0), layout.WORKERS)
    try:
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
        return Log(os.path.join(folder, f"{os.getpid()}.jsonl")) if len(os.listdir(folder)) < _MOST_WORKERS else None
    except OSError:  # the parent is not recorded
        return None
