"""A launcher's lease on its run folder, which the launchers of one job on several hosts can share.

Launchers do not talk. Each keeps a file in the folder fresh while it runs, by which the others tell it from the
remains of an earlier job.
"""

import contextlib
import json
import os
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.run_folder import is_run_folder
from stepscope.launch import folder, liveness
from stepscope.launch.companions import start_thread

_LOCK = ".lock"
_COUNTS_OF_LAUNCHERS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PET_NNODES")
_COUNT_OF_HOSTS = re.compile(r"--(?:nnodes|num[_-]machines|num[_-]nodes)[= ](?:\d+:)?(\d+)")


def has_peers(command: Sequence[str], environment: Mapping[str, str]) -> bool:
    counts = _COUNT_OF_HOSTS.findall(" ".join(command)) + [environment.get(name, "") for name in _COUNTS_OF_LAUNCHERS]
    return any((most := count.rpartition(":")[2]).isdecimal() and int(most) > 1 for count in counts)


def agreed_folder(name: str, environment: Mapping[str, str]) -> Path | None:
    """Under Slurm, return a folder whose name every launcher of the job arrives at by itself."""
    if not ((job := environment.get("SLURM_JOB_ID")) and (step := environment.get("SLURM_STEP_ID"))):
        return None
    restart = environment.get("SLURM_RESTART_COUNT")
    suffix = f"-{restart}" if restart else ""
    return folder.default_parent() / folder.safe_name(f"{name}-{job}.{step}{suffix}")


class Lease:
    """The lease of a launcher that has a run folder to itself."""

    def __init__(self, run: Path, kept_fresh: Path) -> None:
        self.run, self._file = run, kept_fresh
        self._has_left = threading.Event()

    def keep_fresh(self) -> None:
        def beat() -> None:
            while not self._has_left.wait(liveness.BEAT_SECONDS):
                with contextlib.suppress(OSError):
                    os.utime(self._file)

        start_thread(beat)

    def leave(self, status: int, description: str) -> bool:
        """Give the lease up, and say whether this was the last launcher, which closes the run."""
        self._has_left.set()
        folder.close(self.run, status, description)
        return True


def exclusive_lease(requested: Path | None, name: str, *, force: bool, manifest: dict[str, Any]) -> Lease:
    with contextlib.ExitStack() as stack:
        # Of two that replace one run at once, the second must find the first at work.
        with contextlib.suppress(OSError):  # the attempt to replace it will say what is wrong
            if force and requested and is_run_folder(requested):
                stack.enter_context(_locked(requested))
        run = folder.create(requested, name, force=force, manifest=manifest)
    return Lease(run, run / layout.MANIFEST)


class SharedLease(Lease):
    """One launcher's lease on a shared run folder."""

    def __init__(self, run: Path, *, force: bool, manifest: dict[str, Any]) -> None:
        super().__init__(run, Path(layout.launcher_file(str(run), os.getpid())))
        try:
            run.mkdir(parents=True, exist_ok=True)
            with _locked(run):
                if not self._has_active_peers():
                    folder.create(run, "", force=force, manifest=manifest | {"launcher_pid": None}, spared=_LOCK)
                    self._file.parent.mkdir()
                self._file.write_text("")
        except OSError as error:
            raise StepscopeError(f"cannot create the run folder {run}: {error.strerror}") from None

    def leave(self, status: int, description: str) -> bool:
        """Give the lease up. The last launcher closes the run, with the first failure of any."""
        with _locked(self.run):
            self._has_left.set()
            self._file.write_text(json.dumps({"status": status, "description": description}))
            if self._has_active_peers():
                return False
            files = sorted(self._file.parent.iterdir(), key=os.path.getmtime)
            lost = {"status": 1, "description": "a host's launcher was lost"}
            endings = [json.loads(file.read_text() or "null") or lost for file in files]
        return super().leave(**next((ending for ending in endings if ending["status"]), endings[0]))

    def _has_active_peers(self) -> bool:
        return any(launcher.file != self._file for launcher in liveness.active_launchers(self.run))


@contextlib.contextmanager
def _locked(run: Path) -> Iterator[None]:
    """Lock a run by making a folder, which is atomic on every shared file system, as `flock` is not."""
    lock, deadline = run / _LOCK, time.monotonic() + liveness.SILENT_SECONDS
    while True:
        try:
            lock.mkdir()
            break
        except FileExistsError:
            if time.monotonic() > deadline:  # its holder was killed
                break
            time.sleep(0.02)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock.rmdir()
