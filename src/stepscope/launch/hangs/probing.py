"""Looks at processes from outside, without stopping them: py-spy reads their stacks, and /proc what they wait for."""

import ast
import contextlib
import os
import platform
import re
import shutil
import stat
import subprocess
import time
import tokenize
from collections import Counter
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from stepscope.contract.criteria import is_library_file
from stepscope.contract.redaction import redact_text
from stepscope.launch.hangs.evidence import Blocker, Process, Stack, Thread
from stepscope.launch.log_tails import Frame

_LOOKS, _SECONDS_BETWEEN_LOOKS = 5, 0.3
_LOOKS_WITH_STACKS = (0, 2, 4)
_SAMPLERS_AT_ONCE = 4
_SAMPLER_SECONDS = 20
_ATTEMPTS = 3  # A stack that changes while it is read makes the sampler fail.
_BUSY = 0.15  # of a core
_ALLOCATING_FAULTS_PER_SECOND = 20
_FRAMES_AT_EACH_END = 100
_OURS = str(Path(__file__).parents[2]) + os.sep
_SPINS_WHILE_WAITING = re.compile(r"NCCL|nccl|gloo|cuda|pt_")
_WAITS, _SYNCS = re.compile(r"\.wait\("), re.compile(r"\.(item|cpu|tolist|synchronize)\(|_synchronize\(")

# Each system call that can block, with its number on x86-64 and on 64-bit Arm. "descriptor" depends on what that is.
_SYSTEM_CALLS: dict[Blocker | Literal["descriptor", "open"], tuple[tuple[int, ...], tuple[int, ...]]] = {
    "descriptor": ((0, 1, 3, 17, 18, 19, 20, 40, 74, 75, 217), (57, 61, 63, 64, 65, 66, 67, 68, 71, 82, 83)),
    "open": ((257, 262, 332), (56, 79, 291)),
    "file_lock": ((72, 73), (25, 32)),
    "lock": ((202,), (98,)),
    "sleep": ((34, 35, 130, 230), (101, 115, 133)),
    "poll": ((7, 23, 232, 270, 271, 281), (22, 72, 73)),
    "network": ((42, 43, 44, 45, 46, 47, 288), (202, 203, 206, 207, 211, 212, 242)),
    "process": ((61, 247), (95, 260)),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(platform.machine())
_KIND_OF_CALL = {n: kind for kind, each in _SYSTEM_CALLS.items() for n in (() if _COLUMN is None else each[_COLUMN])}


class _SpiedFrame(msgspec.Struct):
    filename: str
    line: int
    name: str


class _SpiedThread(msgspec.Struct):
    os_thread_id: int | None
    thread_name: str | None
    owns_gil: bool
    frames: list[_SpiedFrame]  # innermost first


class _Task(NamedTuple):
    """One look at a thread, or at a whole process."""

    name: str
    state: str
    parent: int
    faults: int
    cpu_seconds: float
    exit_code: int
    bytes: int
    wakeups: int
    blocked: tuple[Blocker, str | None] | None


class _Look(NamedTuple):
    time: float
    whole: _Task
    tasks: dict[int, _Task]


def probe(pids: Collection[int], users_files: Mapping[str, bool]) -> dict[int, Process]:
    """Watch the processes for a second or two. `users_files` has the files that the job itself has classified."""
    looks: dict[int, list[_Look]] = {pid: [] for pid in pids}
    dumps: dict[int, list[list[_SpiedThread] | Literal["forbidden", "failed"]]] = {pid: [] for pid in pids}
    with ThreadPoolExecutor(_SAMPLERS_AT_ONCE) as pool:
        for number in range(_LOOKS):
            time.sleep(_SECONDS_BETWEEN_LOOKS if number else 0)
            for pid in pids:
                with contextlib.suppress(OSError, ValueError, IndexError):
                    looks[pid].append(_look(pid))
            if number in _LOOKS_WITH_STACKS:
                wanted = [pid for pid in pids if looks[pid] and (not number or _has_run(looks[pid]))]
                for pid, dump in zip(wanted, pool.map(_dump, wanted), strict=True):
                    dumps[pid].append(dump)
    return {pid: _process(pid, looks[pid], dumps[pid], users_files) for pid in pids}


def _has_run(looks: list[_Look]) -> bool:
    first, last = looks[0], looks[-1]
    return last.whole.cpu_seconds > first.whole.cpu_seconds or any(task.state == "R" for task in last.tasks.values())


@cache
def _sampler() -> str | None:
    """Find py-spy beside its package, since the environment's scripts need not be on PATH."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("py-spy") or ():
            if file.name == "py-spy" and os.access(path := str(file.locate()), os.X_OK):
                return path
    return shutil.which("py-spy")


def _dump(pid: int) -> list[_SpiedThread] | Literal["forbidden", "failed"]:
    """Without --nonblocking the sampler would stop the process, and interrupt its system calls."""
    if not (sampler := _sampler()):
        return "failed"
    command = [sampler, "dump", "--nonblocking", "--json", "--full-filenames", "--pid", str(pid)]
    with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
        for _ in range(_ATTEMPTS):
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SAMPLER_SECONDS)
            if not done.returncode:
                return msgspec.json.decode(done.stdout, type=list[_SpiedThread])
            if re.search(rb"(?i)permission denied|not permitted", done.stdout + done.stderr):
                return "forbidden"
            if b"find python version" in done.stderr:
                break
    return "failed"


def _look(pid: int) -> _Look:
    tasks = {}
    for folder in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError, ValueError, IndexError):
            tasks[int(folder.name)] = _task(folder)
    return _Look(time.monotonic(), _task(Path(f"/proc/{pid}")), tasks)


def _task(folder: Path) -> _Task:
    before, _, after = (folder / "stat").read_text(errors="replace").rpartition(")")
    state, *numbers = after.split()
    field = dict(enumerate(map(int, numbers), 4))  # numbered as in the manual of proc
    counters: Counter[str] = Counter()
    for name in ("status", "io"):
        with contextlib.suppress(OSError):
            text = (folder / name).read_text(errors="replace")
            counters.update({key: int(value) for key, value in re.findall(r"(?m)^(\w+):\s+(\d+)$", text)})
    moved = max(counters["rchar"] + counters["wchar"], counters["read_bytes"] + counters["write_bytes"])
    cpu_seconds = (field[14] + field[15]) / os.sysconf("SC_CLK_TCK")
    blocked = None if state == "R" else _blocker(folder) or (("file", None) if state == "D" else None)
    facts = field[4], field[10] + field[12], cpu_seconds, field.get(52, 0), moved, counters["voluntary_ctxt_switches"]
    return _Task(before.partition("(")[2], state, *facts, blocked)


def _blocker(task: Path) -> tuple[Blocker, str | None] | None:
    with contextlib.suppress(OSError, ValueError, OverflowError):
        number, first, second, *_ = (int(word, 0) for word in (task / "syscall").read_text().split())
        kind = _KIND_OF_CALL.get(number)
        if kind == "open":
            with (task / "mem").open("rb", buffering=0) as memory:
                return "file", os.pread(memory.fileno(), 512, second).partition(b"\0")[0].decode(errors="replace")
        if kind == "poll" and not first:  # it waits on no descriptor
            return "sleep", None
        if kind != "descriptor" and kind != "file_lock":
            return kind and (kind, None)
        # Asking for the file's status instead would block on the very file system that is stuck.
        target = os.fsencode(os.readlink(task / "fd" / str(first))).decode(errors="replace")
        if target.startswith("socket:"):
            return "network", None
        if target.startswith(("/dev/pts/", "/dev/tty")) or (first == 0 and kind == "descriptor"):
            return "terminal", None
        if target.startswith("pipe:"):
            return "pipe", {1: "its standard output", 2: "its standard error"}.get(first)
        return "file" if kind == "descriptor" else kind, target
    return None


def _process(
    pid: int,
    looks: list[_Look],
    dumps: list[list[_SpiedThread] | Literal["forbidden", "failed"]],
    users_files: Mapping[str, bool],
) -> Process:
    if len(looks) < _LOOKS:
        return Process(pid, looks[0].whole.parent if looks else 0, state="ended")
    first, last = looks[0], looks[-1]
    process = Process(pid, last.whole.parent, redact_text(last.whole.name))
    if last.whole.state in "ZX":
        process.state, process.signal = "ended", last.whole.exit_code & 0x7F
        return process
    process.state = "stopped" if all(each.whole.state in "Tt" for each in looks) else "alive"
    spied: dict[int, list[_SpiedThread]] = {}
    for dump in dumps:
        for each in [] if isinstance(dump, str) else dump:
            spied.setdefault(each.os_thread_id or pid, []).append(each)
    if not spied:
        process.unreadable = "forbidden" if "forbidden" in dumps else "failed"
    for number in last.tasks.keys() & first.tasks.keys():
        thread = _thread(number, looks, spied.get(number, []), users_files)
        is_ours = number in spied and not thread.stacks and spied[number][-1].frames
        if is_ours or (number not in spied and number != pid and _SPINS_WHILE_WAITING.search(thread.name)):
            continue
        process.is_busy |= thread.is_busy
        process.bytes_per_second += thread.bytes_per_second
        if thread.stacks or number == pid:
            process.threads.append(thread)
    process.threads.sort(key=lambda each: (each.id != pid, each.id))
    process.allocates = last.whole.faults - first.whole.faults > _ALLOCATING_FAULTS_PER_SECOND * (
        last.time - first.time
    )
    return process


def _thread(number: int, looks: list[_Look], spied: list[_SpiedThread], users_files: Mapping[str, bool]) -> Thread:
    tasks = [look.tasks[number] for look in looks if number in look.tasks]
    first, last, seconds = tasks[0], tasks[-1], looks[-1].time - looks[0].time
    stacks = {tuple(stack): stack for each in spied[::-1] if (stack := _stack(each, users_files))}
    # A stack that changes while it is read can lose its outer frames.
    stacks = {key: stack for key, stack in stacks.items() if any(frame.is_users for frame in stack)} or stacks
    thread = Thread(
        number,
        redact_text((spied[-1].thread_name if spied else None) or last.name),
        stacks=list(stacks.values())[::-1],
        # On a crowded machine a thread that wants to run may get little time.
        is_busy=last.cpu_seconds - first.cpu_seconds > _BUSY * seconds or all(each.state == "R" for each in tasks),
        holds_gil=bool(spied) and all(each.owns_gil for each in spied),
        bytes_per_second=max(last.bytes - first.bytes, 0) / seconds,
        wakeups_per_second=max(last.wakeups - first.wakeups, 0) / seconds,
    )
    blockers = Counter(each.blocked[0] for each in tasks if each.blocked)
    if blockers.total() > len(tasks) / 2:
        thread.blocker = blockers.most_common(1)[0][0]
        targets = [each.blocked[1] for each in tasks if each.blocked and each.blocked[0] == thread.blocker]
        thread.target = targets[-1] and redact_text(targets[-1])
    if thread.stacks and (innermost := thread.stacks[-1][-1]).is_users:
        with contextlib.suppress(OSError, ValueError, SyntaxError, IndexError, RecursionError):
            thread.line_does = _read_line(innermost)
    return thread


def _stack(thread: _SpiedThread, users_files: Mapping[str, bool]) -> Stack:
    """Leave out our own frames, and all of a thread of our own."""
    if not thread.frames or thread.frames[-1].filename.startswith(_OURS):
        return []
    frames, most = thread.frames[::-1], _FRAMES_AT_EACH_END
    return [
        Frame(each.filename, each.line, each.name, users_files.get(each.filename, not is_library_file(each.filename)))
        for each in (frames if len(frames) <= 2 * most else frames[:most] + frames[-most:])
        if not each.filename.startswith(_OURS)
    ]


def _read_line(frame: Frame) -> Literal["wait", "sync", "loop"] | None:
    """A built-in has no frame, so only the source tells what a line is calling."""
    if not stat.S_ISREG(os.stat(frame.file).st_mode):
        return None
    with tokenize.open(frame.file) as file:
        source = file.read()
    text = source.split("\n")[frame.line - 1]
    if _WAITS.search(text) or _SYNCS.search(text):
        return "wait" if _WAITS.search(text) else "sync"
    loops = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.While | ast.For))
    around = [loop for loop in loops if loop.lineno <= frame.line <= (loop.end_lineno or 0)]
    return "loop" if around and _cannot_end_itself(around[-1]) else None


def _cannot_end_itself(loop: ast.While | ast.For) -> bool:
    if not isinstance(loop, ast.While):
        return False
    has_exit = any(isinstance(node, ast.Break | ast.Return | ast.Raise | ast.Yield) for node in ast.walk(loop))
    only_waits = all(isinstance(node, ast.Pass | ast.Continue) for node in loop.body)
    asks = any(isinstance(node, ast.Call) for node in ast.walk(loop.test))
    return (isinstance(loop.test, ast.Constant) and not has_exit) or (only_waits and not asks)
