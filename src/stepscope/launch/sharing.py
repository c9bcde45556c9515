"""Lets the launchers of one job, on several hosts, record into one folder on shared storage.

They do not talk. Each keeps a file in the folder fresh while it runs, by which the others tell it from the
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

from stepscope.errors import StepscopeError
from stepscope.launch import folder
from stepscope.store import layout

_HEARTBEAT_SECONDS = 10
_STALE_SECONDS = 120  # NFS may show a file's old time for a minute
_LOCK = ".lock"
_COUNTS_OF_LAUNCHERS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PET_NNODES")
_COUNT_OF_HOSTS = re.compile(r"--(?:nnodes|num[_-]machines|num[_-]nodes)[= ](?:\d+:)?(\d+)")


def has_peers(command: Sequence[str], environment: Mapping[str, str]) -> bool:
    counts = _COUNT_OF_HOSTS.findall(" ".join(command)) + [environment.get(name, "") for name in _COUNTS_OF_LAUNCHERS]
    return any((most := count.rpartition(":")[2]).isdecimal() and int(most) > 1 for count in counts)


def agreed_folder(name: str, environment: Mapping[str, str]) -> Path | None:
    """A name that every launcher of the job arrives at by itself."""
    if not ((job := environment.get("SLURM_JOB_ID")) and (step := environment.get("SLURM_STEP_ID"))):
        return None
    restart = environment.get("SLURM_RESTART_COUNT")
    return folder.default_parent() / folder.safe_name(f"{name}-{job}.{step}" + f"-{restart}" * bool(restart))


class Seat:
    """One launcher's place in a shared run folder."""

    def __init__(self, run: Path, *, force: bool, manifest: dict[str, Any]) -> None:
        self.run, self._file = run, Path(layout.launcher_file(str(run), os.getpid()))
        self._has_left = threading.Event()
        try:
            run.mkdir(parents=True, exist_ok=True)
            with self._locked():
                if not self._others_at_work():
                    folder.create(run, "", force=force, manifest=manifest | {"launcher_pid": None}, spared=_LOCK)
                    self._file.parent.mkdir()
                self._file.write_text("")
        except OSError as error:
            raise StepscopeError(f"cannot create the run folder {run}: {error.strerror}") from None

    def keep_fresh(self) -> None:
        def beat() -> None:
            while not self._has_left.wait(_HEARTBEAT_SECONDS):
                with contextlib.suppress(OSError):
                    os.utime(self._file)

        threading.Thread(target=beat, daemon=True).start()

    def leave(self, status: int, description: str) -> bool:
        """Says whether this was the last launcher, which closes the run with the first failure of any."""
        self._has_left.set()
        with self._locked():
            self._file.write_text(json.dumps({"status": status, "description": description}))
            if self._others_at_work():
                return False
            files = sorted(self._file.parent.iterdir(), key=os.path.getmtime)
            lost = {"status": 1, "description": "a host's launcher was lost"}
            endings = [json.loads(file.read_text() or "null") or lost for file in files]
        folder.close(self.run, **next((ending for ending in endings if ending["status"]), endings[0]))
        return True

    def _others_at_work(self) -> bool:
        # The lock's time is the file server's, so the hosts' clocks need not agree.
        return any(file != self._file for file in _at_work(self.run, (self.run / _LOCK).stat().st_mtime))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Making a folder is atomic on every shared file system, and `flock` is not."""
        lock, deadline = self.run / _LOCK, time.monotonic() + _STALE_SECONDS
        while True:
            try:
                lock.mkdir()
                break
            except FileExistsError:
                if time.monotonic() > deadline:  # its holder was killed
                    os.utime(lock)
                    break
                time.sleep(0.02)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                lock.rmdir()


def refuse_if_in_use(run: Path) -> None:
    """For a launcher that is about to replace the run."""
    with contextlib.suppress(OSError):  # the attempt to replace it will say what is wrong
        if file := next(_at_work(run, time.time()), None):
            raise StepscopeError(f"{run} is in use by the launcher {file.name}; name another, or share it with --join")


def _at_work(run: Path, now: float) -> Iterator[Path]:
    for file in (run / layout.LAUNCHERS).glob("*"):
        if not (folder.has_ended_here(file.name) or file.read_text()) and now - file.stat().st_mtime < _STALE_SECONDS:
            yield file
