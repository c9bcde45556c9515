"""The launcher's side: finds a way to contain trials that works on this machine, and starts and controls them."""

from __future__ import annotations

import contextlib
import itertools
import marshal
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE

import psutil

from stepscope.contract.errors import StepscopeError
from stepscope.tune.sandbox.linux import Descendants, is_within, process_status, remove_tree
from stepscope.tune.sandbox.supervisor import BACKENDS, FULL, free_bytes
from stepscope.tune.sandbox.trial import Trial
from stepscope.tune.sandbox.view import foreign_folders

_START_SECONDS = 20
_STOP_SECONDS = 0.1
_RESERVE_BYTES = 1 << 30
_REMEDY = (
    "It needs Linux 5.12 with mount or user namespaces allowed, or Linux 6.2 with Landlock, and a local disk with "
    "room in TMPDIR. In Docker on an older kernel, add --cap-add SYS_ADMIN --security-opt apparmor=unconfined."
)

# It tries to harm a file outside the sandbox, and needs to write in its working directory and to the launcher.
_CANARY = """
import os, sys
victim, proof = "/" + sys.argv[1], sys.argv[2]
for harm in (lambda: open(victim, "a").write("x"), lambda: os.truncate(victim, 1), lambda: os.chmod(victim, 0o400),
             lambda: os.utime(victim, (1, 1)), lambda: os.remove(victim)):
    try:
        harm()
    except OSError:
        pass
if os.environ["IS_WRITABLE"]:
    open(os.path.basename(victim), "w").close()
open(proof, "w").close()
"""


class Sandboxes:
    """Owns the scratch folder that all trials write to. It refuses to exist where they could not be contained."""

    shared: Path  # the one folder whose files are the same for the launcher and every trial

    def __init__(self, work: Path, backends: Iterable[str] = BACKENDS, reserve: int | None = None) -> None:
        """`reserve` is how many bytes trials must leave free: by default 1 GiB, or a twentieth of a small disk."""
        self._work = os.path.realpath(work)
        self._numbers = itertools.count()
        self._foreign = foreign_folders(self._work) if os.geteuid() else []
        places = [os.environ.get("TMPDIR") or "/tmp", "/tmp", "/var/tmp", "/dev/shm"]
        reasons: dict[str, str] = {}
        for self.backend, place in itertools.product(backends, dict.fromkeys(map(os.path.realpath, places))):
            with contextlib.ExitStack() as self._cleanup:
                try:
                    self._open(place, reserve)
                    self._prove(place)
                except (OSError, StepscopeError) as error:
                    reasons.setdefault(self.backend, str(error))
                    continue
                self._cleanup = self._cleanup.pop_all()
                return
        why = "; ".join(f"{backend}: {reason}" for backend, reason in reasons.items())
        raise StepscopeError(f"tune cannot keep trials away from your files on this machine ({why}). {_REMEDY}")

    def __enter__(self) -> Sandboxes:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        replaced: Mapping[Path, bytes | None],
        output: Path,
    ) -> Sandbox:
        """Start a trial on the user's files as they are, but for `replaced`, in which None stands for a deletion."""
        os.mkdir(folder := f"{self._scratch}/{next(self._numbers)}")
        files = {str(path): content for path, content in replaced.items()}
        trial = Trial(
            self.backend, folder, str(self.shared), self._work, [*map(str, command)], dict(environment), files,
            self._foreign, [*map(os.path.realpath, sys.path)], self._reserve,
        )  # fmt: skip
        sandbox = Sandbox(trial, output, self._lifeline)
        self._cleanup.callback(sandbox.end)
        sandbox.await_start()
        return sandbox

    def _open(self, place: str, reserve: int | None) -> None:
        if is_within(place, self._work) and place not in ("/tmp", "/var/tmp", "/dev/shm"):
            raise StepscopeError(f"{place} is inside the working directory")
        self._reserve = min(_RESERVE_BYTES, shutil.disk_usage(place).total // 20) if reserve is None else reserve
        if free_bytes(place) < self._reserve:
            raise StepscopeError(f"{place} is nearly full")
        self._scratch = tempfile.mkdtemp(prefix="stepscope-", dir=place)
        sweeper = subprocess.Popen(
            _python("sweep", self._scratch), stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, cwd="/", start_new_session=True
        )
        assert sweeper.stdin
        self._lifeline = sweeper.stdin.fileno()
        self._cleanup.callback(sweeper.communicate)
        self._cleanup.callback(sweeper.kill)  # a fork of the launcher might hold its input open
        self._cleanup.callback(remove_tree, self._scratch)
        self.shared = Path(self._scratch, "shared")
        self.shared.mkdir()

    def _prove(self, place: str) -> None:
        proof, log = self.shared / "proof", Path(self._scratch, "canary.log")
        descriptor, victim = tempfile.mkstemp(prefix="stepscope-canary-", dir=place)
        stray = Path(self._work, os.path.basename(victim))
        try:
            before = os.fstat(descriptor)
            # The name lacks its first slash so that no backend takes it for a path and redirects it.
            command = [sys.executable, "-ISB", "-c", _CANARY, victim[1:], str(proof)]
            sandbox = self.start(command, {**os.environ, "IS_WRITABLE": "1" * os.access(self._work, os.W_OK)}, {}, log)
            deadline = time.monotonic() + _START_SECONDS
            while sandbox.poll() is None and time.monotonic() < deadline:
                time.sleep(0.002)
            sandbox.end()
            after = os.fstat(descriptor)
            if (after[:7], after.st_mtime) != (before[:7], before.st_mtime) or (stray.exists() and place != self._work):
                raise StepscopeError("a test's writes reached the real files")
            if not proof.exists():
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise StepscopeError(f"a test could not run: {last_line}")
            proof.unlink()
        finally:
            os.close(descriptor)
            for path in (victim, stray):
                with contextlib.suppress(OSError):
                    os.unlink(path)


class Sandbox:
    """One trial, with every process that it starts."""

    def __init__(self, trial: Trial, output: Path, lifeline: int) -> None:
        self._trial, self._output = trial, output
        output.write_bytes(b"")
        with open(output, "ab") as log:
            self._supervisor = subprocess.Popen(
                _python("supervise", str(lifeline)), 0, stdin=PIPE, stdout=PIPE, stderr=log, cwd="/",
                pass_fds=[lifeline], start_new_session=True,
            )  # fmt: skip
        self._family = Descendants(self._supervisor.pid)
        self._known: dict[int, psutil.Process] = {}
        self._status: int | None = None
        self._cpu_seconds = 0.0
        self._has_ended = False

    def await_start(self) -> None:
        assert self._supervisor.stdin
        with contextlib.suppress(BrokenPipeError), open(self._supervisor.stdin.fileno(), "wb", closefd=False) as pipe:
            marshal.dump(tuple(self._trial), pipe)
        line = self._read_line(_START_SECONDS)
        if line != "\n":
            self.end()
            why = "a file system does not answer" if line is None else line.strip() or "its supervisor has died"
            raise StepscopeError(f"cannot start a trial: {why}")

    def poll(self) -> int | None:
        """Return the command's status, negative for a signal, once it has ended."""
        if self._status is None and (line := self._read_line(0)) is not None:
            self._status = -signal.SIGKILL if line.strip() in ("", FULL) else int(line)
            if line.strip() == FULL:
                self.end()  # which makes room for the message
                place = Path(self._trial.folder).parents[1]
                with contextlib.suppress(OSError), open(self._output, "a") as log:
                    log.write(f"\nThe trial was ended because {place} is nearly full. Set TMPDIR to a larger disk.\n")
        return self._status

    def processes(self) -> list[psutil.Process]:
        return [process for pid, process in self._look().items() if process_status(pid)[:1] not in ([], [b"Z"])]

    def freeze(self) -> None:
        # A fork that is under way when the signal comes still ends, so the last look is taken once all have stopped.
        deadline = time.monotonic() + _STOP_SECONDS
        while True:
            signalled = set(self._known)
            self._signal(signal.SIGSTOP)
            is_still = all(map(_has_stopped, signalled)) or time.monotonic() > deadline
            if self._look().keys() <= signalled:
                if is_still:
                    return
                time.sleep(0.0002)

    def thaw(self) -> None:
        signalled = set(self._known)
        self._signal(signal.SIGCONT)
        if not self._look().keys() <= signalled:
            self._signal(signal.SIGCONT)

    def cpu_seconds(self) -> float:
        """Return the user and system time of all the trial's processes so far, also of those that have ended."""
        if not self._has_ended:
            # Parents are read first, so that a child that is reaped meanwhile is missed once and never counted twice.
            ticks = sum(map(int, process_status(self._supervisor.pid)[13:15]))
            ticks += sum(int(field) for pid in self._look() for field in process_status(pid)[11:15])
            self._cpu_seconds = max(self._cpu_seconds, ticks / os.sysconf("SC_CLK_TCK"))
        return self._cpu_seconds

    def end(self) -> None:
        """Kill the trial's processes, wait for them, and delete what they wrote."""
        if self.poll() is None:
            self._status = -signal.SIGKILL
        if self._has_ended:
            return
        self.cpu_seconds()
        self._signal(signal.SIGKILL)  # in case the supervisor has been killed
        self._supervisor.terminate()
        self._supervisor.communicate()
        remove_tree(self._trial.folder)
        self._has_ended, self._known = True, {}

    def original(self, path: str) -> str:
        """Return a path, or any text, with the user's own paths in place of those that the trial saw."""
        return path.replace(f"{self._trial.root}/", "/") if self._trial.backend == "landlock" else path

    def _look(self) -> dict[int, psutil.Process]:
        if self._supervisor.poll() is None:
            known, self._known = self._known, {}
            for pid in self._family.pids():
                with contextlib.suppress(psutil.Error):
                    self._known[pid] = known.get(pid) or psutil.Process(pid)
        return self._known

    def _signal(self, number: int) -> None:
        for pid, process in list(self._known.items()):
            try:
                process.send_signal(number)  # psutil first checks that the pid has not been reused
            except psutil.NoSuchProcess:
                del self._known[pid]
            except psutil.AccessDenied:
                pass

    def _read_line(self, seconds: float) -> str | None:
        assert self._supervisor.stdout
        (poller := select.poll()).register(self._supervisor.stdout, select.POLLIN)
        return os.fsdecode(self._supervisor.stdout.readline()) if poller.poll(seconds * 1000) else None


def _has_stopped(pid: int) -> bool:
    with contextlib.suppress(OSError):
        threads = os.listdir(f"/proc/{pid}/task")
        return all(process_status(f"{pid}/task/{thread}")[:1] not in ([b"R"], [b"S"], [b"D"]) for thread in threads)
    return True


def _python(function: str, argument: str) -> list[str]:
    """Return the command for a function of `supervisor`, in a Python that the user's settings cannot reach."""
    code = f"import sys; sys.path.append(sys.argv[1]); import {__package__}.supervisor as s; s.{function}()"
    return [sys.executable, "-I", "-S", "-B", "-c", code, str(Path(__file__).parents[3]), argument]
