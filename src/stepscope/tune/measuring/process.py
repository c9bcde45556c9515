"""One run of the program in a sandbox, which the launcher advances a lap at a time."""

import json
import os
import re
import secrets
import select
import signal
import socket
import struct
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import psutil

from stepscope.contract import layout
from stepscope.contract.machine import free_memory
from stepscope.contract.redaction import redact_text
from stepscope.contract.trials import Evidence, Lap, Override, TrialPlan
from stepscope.launch import folder, job
from stepscope.tune.sandbox.sandboxes import Sandbox, Sandboxes
from stepscope.tune.sandbox.trackers import offline_environment

Message = TypeVar("Message", Lap, Evidence)

_LOOK_SECONDS = 0.1
_EXIT_SECONDS = 3
_LEAST_FREE_BYTES = 256 << 20
_TAIL_BYTES = 6000
_NO_WINDOWS = layout.DEFAULT_WINDOW._replace(steps=0, memory_steps=0)
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?(?:[\w.]+\.)?(\w*(?:Error|Exception|Exit))\b.*", re.MULTILINE)
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|\bMemoryError|out of memory|can't allocate memory|bad_alloc")


@dataclass(frozen=True)
class Version:
    """The program with some changes, or with none."""

    files: Mapping[Path, bytes | None] = field(default_factory=dict)
    overrides: Sequence[Override] = ()
    environment: Mapping[str, str | None] = field(default_factory=dict)
    nudge: float = 0


class TrialFailure(Exception):
    """`cause` is fit to be stored. `details` can hold the program's data, and so are only shown."""

    def __init__(self, status: Literal["failed", "timed_out", "out_of_memory"], cause: str, details: str = "") -> None:
        super().__init__(cause)
        self.status, self.cause, self.details = status, cause, details

    @property
    def last_words(self) -> str:
        return self.details.rpartition("\n")[2][:200] if self.cause.startswith("It raised") else self.cause


class Launcher:
    """Starts the user's command, each time in a new sandbox and with a run folder that is thrown away."""

    def __init__(self, sandboxes: Sandboxes, command: Sequence[str]) -> None:
        self._sandboxes, self._command = sandboxes, command
        # Compiled code is shared between trials, as it would be between the user's own runs.
        caches = {
            name: str(sandboxes.shared / name.lower()) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        }
        self._environment = caches | offline_environment() | {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}

    def start(self, version: Version, plan: TrialPlan, window: layout.WindowLimits = _NO_WINDOWS) -> "Process":
        names = [path.name for path in version.files]
        plan = replace(plan, nudge=version.nudge, changed_files=names, overrides=list(map(asdict, version.overrides)))
        manifest = {"launcher_pid": os.getpid(), "window": window._asdict(), "trial": asdict(plan)}
        run = folder.create(self._sandboxes.shared / secrets.token_hex(4), "", force=False, manifest=manifest)
        variables = {**job.environment(run), **self._environment, **version.environment}
        environment = {name: value for name, value in variables.items() if value is not None}
        return Process(self._sandboxes.start(self._command, environment, version.files, run / "output"), run)


@dataclass(frozen=True)
class Process:
    sandbox: Sandbox
    run: Path

    def check(self, deadline: float, doing: str) -> None:
        """Raise unless the program is still running and has time left."""
        if self.sandbox.poll() is not None:
            raise self.ending()
        if free_memory() < _LEAST_FREE_BYTES:
            raise TrialFailure("out_of_memory", "It was ended because the machine was about to run out of memory.")
        if time.monotonic() > deadline:
            raise TrialFailure("timed_out", f"It took too long {doing}, and was ended.")

    def ending(self) -> TrialFailure:
        """Say why the program has ended."""
        status, output = self.sandbox.poll(), self.output()
        errors = list(_ERROR.finditer(output))
        if _OUT_OF_MEMORY.search(output) or status == -signal.SIGKILL:
            return TrialFailure("out_of_memory", "It ran out of memory or of scratch space.", output)
        if status == 0:
            return TrialFailure("failed", "It ended before it had made as many steps as the unchanged program.", output)
        if own := [each for each in errors if each[1] != "ChildFailedError"]:  # That one is torchrun's report of it.
            return TrialFailure("failed", f"It raised {own[-1][1]}.", output[: own[-1].end()])
        return TrialFailure("failed", f"It ended early ({job.describe(status or 0)}).", output)

    def output(self) -> str:
        with (self.run / "output").open("rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _TAIL_BYTES, 0))
            return redact_text(self.sandbox.original(file.read().decode(errors="replace"))).strip()


class TimedRun:
    """The launcher's end of a timed trial. It is frozen between its laps, unless it has the machine to itself."""

    def __init__(self, launcher: Launcher, version: Version, plan: TrialPlan, is_alone: bool) -> None:
        self.laps: list[Lap] = []
        self.usage = Usage()
        self._is_alone, self._received = is_alone, bytearray()
        self._server = socket.socket(socket.AF_UNIX)
        self._server.bind(address := f"\0stepscope-{secrets.token_hex(16)}")
        self._server.listen()
        self._process = launcher.start(version, replace(plan, socket=address))
        self.folder = self._process.run
        self._connection: socket.socket | None = None
        self._pid = 0
        self._head_start: float | None = None
        self._before: Usage | None = None

    def pause_after(self, cpu_seconds: float) -> bool:
        """Freeze a run that is starting, once it has computed for this long. Say whether it is frozen."""
        if self._head_start is None and (used := self._process.sandbox.cpu_seconds()) >= cpu_seconds:
            self._process.sandbox.freeze()
            self._head_start = used
        return self._head_start is not None

    def warm_up(self, deadline: float) -> int:
        """Return the nanoseconds that the program took to the end of its warm-up."""
        start = time.monotonic() - (self._head_start or 0)
        if self._head_start is not None:
            self._process.sandbox.thaw()
        while self._connection is None:
            self._await(self._server, deadline, "to start")
            connection = self._server.accept()[0]
            self._pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
            if any(each.pid == self._pid for each in self._process.sandbox.processes()):
                self._connection = connection
            else:
                connection.close()
        self._receive(Lap, deadline)
        if not self._is_alone:
            self._process.sandbox.freeze()
        return round(1e9 * (time.monotonic() - start))

    def advance(self, steps: int, deadline: float) -> None:
        self._before = self._before or self._counters()
        self._send(steps)
        self.laps.append(self._receive(Lap, deadline))
        if not self._is_alone:
            self._process.sandbox.freeze()
            self._account()

    def evidence(self, deadline: float) -> Evidence:
        self._account()
        self._send(0)
        return self._receive(Evidence, deadline)

    def close(self) -> None:
        self._process.sandbox.end()
        for each in filter(None, (self._server, self._connection)):
            each.close()

    def _send(self, steps: int) -> None:
        assert self._connection
        if not self._is_alone:
            self._process.sandbox.thaw()
        try:
            self._connection.sendall(b"%d\n" % steps)
        except OSError:
            raise self._lost() from None

    def _receive(self, kind: type[Message], deadline: float) -> Message:
        assert self._connection
        while not self._received.endswith(b"\n"):
            self._await(self._connection, deadline, "over its steps")
            try:
                data = self._connection.recv(1 << 20)
            except OSError:
                data = b""
            if not data:
                raise self._lost()
            self._received += data
        line, self._received = self._received, bytearray()
        return msgspec.convert(json.loads(line), kind)  # Only Python's own parser takes NaN.

    def _await(self, source: socket.socket, deadline: float, doing: str) -> None:
        while not select.select([source], [], [], _LOOK_SECONDS)[0]:
            self._process.check(deadline, doing)

    def _lost(self) -> TrialFailure:
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._process.sandbox.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._process.ending()

    def _account(self) -> None:
        if self._before:
            self.usage, self._before = self.usage.plus(self._counters(), self._before), None

    def _counters(self) -> "Usage":
        cores: list[Any] = psutil.cpu_times(percpu=True)
        ours = [each for number, each in enumerate(cores) if number in os.sched_getaffinity(0)] or cores
        return Usage(
            wall=time.monotonic(),
            own=self._process.sandbox.cpu_seconds(),
            machine=sum(each.user + each.nice + each.system for each in ours) - time.process_time(),
            stolen=sum(each.steal for each in ours) / len(ours),
            queued=_seconds_queued(self._pid),
            processes=len(self._process.sandbox.processes()),
        )


@dataclass(frozen=True)
class Usage:
    """Seconds during a run's laps: by the clock, on a CPU for it and for everyone, and spent waiting for a CPU."""

    wall: float = 0
    own: float = 0
    machine: float = 0
    stolen: float = 0
    queued: float = 0
    processes: int = 0

    def plus(self, after: "Usage", before: "Usage") -> "Usage":
        names = ("wall", "own", "machine", "stolen", "queued")
        sums = {name: getattr(self, name) + max(getattr(after, name) - getattr(before, name), 0) for name in names}
        return Usage(**sums, processes=max(self.processes, after.processes))

    @property
    def lost_share(self) -> float:
        """The share of the time that others took from it. A program can also keep itself waiting, with many threads."""
        # A hypervisor takes nothing from a program that sleeps. One that never does gets all that was not stolen.
        computing = self.own / (self.wall - self.stolen) if self.own < self.wall - self.stolen else 1
        lost = min(self.queued, max(self.machine - self.own, 0)) + computing * self.stolen
        return lost / self.wall if self.wall else 0


def _seconds_queued(pid: int) -> float:
    total = 0
    for file in Path(f"/proc/{pid}/task").glob("*/schedstat"):
        try:
            total += int(file.read_text().split()[1])
        except (OSError, IndexError):  # The thread has ended.
            continue
    return total / 1e9
