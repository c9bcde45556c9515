"""Says who is still recording into a run folder. The rest of this text is a part of docs/reference/run-folder.md.

`--force` and `force=True` refuse a folder that a launcher or a process is still recording into, and change nothing in
it. `stepscope trigger` and launchers that share a folder go by the same signs.

Each launcher and each recorded process touches a file of its own twice a second. For a launcher that has the folder to
itself, that file is `run.json`. Whether it counts as running depends on where it is:

- On this host, it counts while its process exists, even if that is stopped. A later process with the same id does not
  count.
- In a container that has this host's name, it counts while it goes on writing. To be sure of that, replacing a job that
  has just been killed takes up to two seconds.
- On another host, it counts until it has been silent for two minutes by the file server's clock, or the run has an
  ending.

A profile that has stopped does not count, though its process lives on. A rank that joins with `force=True` replaces
only the record of its own number. It is refused if that record is still being written, or if a job of another size is
running in the folder.
"""

import contextlib
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.run_folder import Starter, read_manifest

BEAT_SECONDS = 0.5
SILENT_SECONDS = 120  # NFS may show a file's old time for a minute
_SILENT_HERE_SECONDS = 2  # in a container of the same name it may be alive under another id
_SLACK_SECONDS = 1  # some file systems keep whole seconds
_POLL_SECONDS = 0.05
_LOG_END_BYTES = 1 << 22
_FACTS = re.compile(r'"facts": ?')


class FolderWriter(NamedTuple):
    """A launcher or a recorded process that writes into a run folder."""

    role: str
    name: str  # HOST-PID, and for a process perhaps a number after it
    file: Path
    start_ns: int | None = None

    @property
    def pid_here(self) -> int | None:
        found = re.fullmatch(rf"{re.escape(os.uname().nodename)}-(\d{{1,9}})(?:-\d{{10,}})?", self.name)
        return int(found[1]) if found else None


def starter() -> Starter:
    """Describe this process for the manifest of a run that it is to close."""
    return {"host": os.uname().nodename, "pid": os.getpid(), "start_ns": time.time_ns()}


def find_writer(run: Path) -> FolderWriter | None:
    return next(_active(run, _starter(run), _sharing_launchers(run), _processes(run, None)), None)


def active_launchers(run: Path) -> Iterator[FolderWriter]:
    """Yield the live launchers that share the folder."""
    return _active(run, _sharing_launchers(run))


def active_process(run: Path, name: str) -> FolderWriter | None:
    return next(_active(run, _processes(run, name)), None)


def in_use_error(run: Path, writer: FolderWriter) -> StepscopeError:
    wait = "let it end" if writer.pid_here else f"wait until it has ended or been silent for {SILENT_SECONDS} seconds"
    share = ", share it with --join" if writer.file.parent.name == layout.LAUNCHERS else ""
    return StepscopeError(f"{run} is in use by the {writer.role} {writer.name}; name another{share}, or {wait}")


def _starter(run: Path) -> Iterator[FolderWriter]:
    try:
        manifest = read_manifest(run)
    except (OSError, StepscopeError):  # a damaged run can be replaced too
        return
    known = found if isinstance(found := manifest.get("started_by"), dict) else {}
    pid, start_ns = manifest.get("launcher_pid", known.get("pid")), known.get("start_ns")
    # A launcher goes on to write the tables and the report. A driver of Ray goes on to other things.
    outlasts_the_job = "launcher_pid" in manifest and start_ns
    if isinstance(pid, int) and pid > 0 and (outlasts_the_job or not (run / layout.ENDING).exists()):
        name = f"{known.get('host', os.uname().nodename)}-{pid}"
        yield FolderWriter("launcher", name, run / layout.MANIFEST, start_ns if isinstance(start_ns, int) else None)


def _sharing_launchers(run: Path) -> Iterator[FolderWriter]:
    for file in (run / layout.LAUNCHERS).glob("*"):
        with contextlib.suppress(OSError):
            if not file.read_bytes():  # it leaves its ending there
                yield FolderWriter("launcher", file.name, file)


def _processes(run: Path, name: str | None) -> Iterator[FolderWriter]:
    processes = run / layout.PROCESSES
    for log in processes.glob(f"*/{layout.LOG}") if name is None else [processes / name / layout.LOG]:
        with contextlib.suppress(OSError):
            facts = _first_and_last_facts(log)
            if "end_ns" not in facts:
                start_ns = facts.get("start_ns")
                latest = log.with_name(layout.log_file(layout.segments_in(log.parent)[-1]))
                yield FolderWriter("process", log.parent.name, latest, start_ns if isinstance(start_ns, int) else None)


def _first_and_last_facts(log: Path) -> dict[str, Any]:
    with log.open("rb") as file:
        first = file.readline(_LOG_END_BYTES)
        file.seek(max(os.fstat(file.fileno()).st_size - _LOG_END_BYTES, len(first)))
        text = (first + file.read()).decode(errors="replace")
    facts: dict[str, Any] = {}
    for found in _FACTS.finditer(text):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            for logged in json.JSONDecoder().raw_decode(text, found.end())[0]:
                facts.update(logged)
    return facts


def _active(run: Path, *groups: Iterator[FolderWriter]) -> Iterator[FolderWriter]:
    now, unheard = now_by_files(run), {}
    ended = _last_write(run / layout.ENDING)
    for writer in (each for group in groups for each in group):
        if (written := _last_write(writer.file)) is None:
            continue
        silence = abs(now - written)
        is_running = _is_running(writer, silence)
        if is_running:
            yield writer
        elif ended is not None and written < ended + _SLACK_SECONDS:
            continue
        elif is_running is None and silence < SILENT_SECONDS:
            yield writer
        elif silence < _SILENT_HERE_SECONDS:
            unheard[writer] = written, time.monotonic() + _SILENT_HERE_SECONDS - silence
    while unheard:
        time.sleep(_POLL_SECONDS)
        for writer, (written, deadline) in list(unheard.items()):
            has_written = _last_write(writer.file) not in (written, None)
            if has_written or time.monotonic() > deadline:
                del unheard[writer]
            if has_written:
                yield writer


def _is_running(writer: FolderWriter, silence: float) -> bool | None:
    """Ask the system whether a writer is alive. Return None where it cannot tell."""
    if (pid := writer.pid_here) is None:
        return None
    # This process has one recording at a time, so a log of its own is of an earlier one, even if it has no end.
    if pid == os.getpid() or not is_alive(pid):
        return False
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None if is_alive(pid) else False
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - int(fields[18]) / os.sysconf("SC_CLK_TCK")
    # One that is younger than the record has only been given the same id.
    record_age = silence if writer.start_ns is None else time.time() - writer.start_ns / 1e9
    return state != b"Z" and age > record_age - _SLACK_SECONDS


def is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:  # another user's
        return True
    return True


def _last_write(file: Path) -> float | None:
    try:
        with file.open("rb") as opened:  # opening makes NFS ask its server
            return os.fstat(opened.fileno()).st_mtime
    except OSError:
        return None


def now_by_files(run: Path) -> float:
    """Read the file server's time, so that the hosts' clocks need not agree."""
    try:
        with tempfile.TemporaryFile(dir=run / layout.PROCESSES, prefix=".") as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return time.time()
