"""Says what one rank is doing during a silence, and whether that can be expected to end."""

import math
import re
import signal
from typing import NamedTuple

from stepscope.contract.criteria import COMPILER_FILES, waits_for_ranks
from stepscope.contract.layout import Call
from stepscope.contract.units import location, size, wait
from stepscope.launch.hangs.evidence import Process, Rank, Stack, Thread
from stepscope.launch.log_tails import Frame

WAITING = "waiting"  # for other ranks
# For how many times the limit of silence an activity passes for a pause.
STUCK, DOUBTFUL, ADVANCING = 0, 5, math.inf

_MOVING_BYTES_PER_SECOND = 100_000  # Log lines are far fewer.
_LONGEST_UNHEARD_NS = 10e9
_ENGINE = "_engine_run_backward"
_JOINS_THE_GROUP = re.compile(r"torch/distributed/(rendezvous|elastic/utils/store)")
_ASKS_WORKERS = re.compile(r"torch/utils/data/dataloader\.py:.*(_get_data|_reset|_shutdown_workers)$")
_WAITS_FOR_THE_DEVICE = re.compile(r"torch/(cuda|accelerator|xpu)/.*:.*synchronize$")
_WAITS_FOR_A_POOL = re.compile(r"multiprocessing/pool\.py")
_WAITS_FOR_WORK = re.compile(
    r"concurrent/futures/|multiprocessing/|/subprocess\.py|joblib/|threading\.py:(\w+\.)?(join|_shutdown)$"
)
_HAS_ENDED = re.compile(r"/threading\.py:_shutdown$")
_COMPILES = re.compile(rf"{COMPILER_FILES.pattern}|triton/(compiler|runtime/autotuner)|cpp_extension")
_IN_A_DEBUGGER = re.compile(r"/(pdb|bdb)\.py:|pydevd|debugpy")
_PAUSES = (  # Each is matched against `file:function`. The user's own functions are known by their names.
    ("compile", "compiling", _COMPILES),
    (
        "checkpoint",
        "saving or loading a checkpoint",
        re.compile(
            r"torch/(serialization|distributed/checkpoint)|safetensors/"
            r"|:(.*[._])?(save|checkpoint|ckpt|snapshot)(_\w+)?$"
        ),
    ),
    (
        "evaluation",
        "evaluating",
        re.compile(r":(?![^:]*(?<![a-zA-Z])train_)(.*[._])?(eval|evaluat(e|ion)|validat(e|ion)|val|test)(_\w+)?$"),
    ),
    ("start_up", "importing modules", re.compile(r"^<frozen importlib._bootstrap>")),
)
_BLOCKED = {
    "lock": ("lock", "waits for a lock, a queue or another thread"),
    "file_lock": ("lock", "waits for a lock on {target}"),
    "file": ("file_system", "is blocked on {target}"),
    "pipe": ("blocked", "is blocked on {target}"),
    "network": ("network", "waits for the network"),
    "poll": ("blocked", "waits for a socket or a pipe"),
    "sleep": ("sleep", "sleeps"),
    "process": ("blocked", "waits for another process"),
}


class Activity(NamedTuple):
    kind: str
    words: str  # what follows the subject; for a rank that waits for others, the call
    patience: float = STUCK
    stack: Stack = []  # noqa: RUF012

    @property
    def place(self) -> Frame | None:
        return place_in(self.stack)


def place_in(stack: Stack) -> Frame | None:
    """Return the innermost frame of the user's code, or else the innermost of all."""
    return next((frame for frame in reversed(stack) if frame.is_users), stack[-1] if stack else None)


def activity_of(rank: Rank) -> Activity:
    process = rank.process
    if process.state == "ended":
        return Activity("dead_rank", _how_it_ended(process, rank.error), STUCK, rank.last_stack)
    if (rank.unheard_ns or 0) > _LONGEST_UNHEARD_NS:
        words = f"has written nothing for {wait(rank.unheard_ns or 0)}, so it or its host is probably down"
        return Activity("dead_rank", words, STUCK, rank.last_stack)
    thread = _stepping_thread(rank)
    stack = thread.stacks[-1] if thread.stacks else []
    if process.state == "stopped":
        return Activity("stopped", "has been stopped by a signal or a debugger", STUCK, stack)
    if thread.is_busy and not any(frame.is_users for frame in stack):
        stack = rank.last_stack or stack
    if rank.recent_calls:
        compiles = any(_names_a_pause(each, _COMPILES) for each in (*thread.stacks, rank.last_stack))
        return (Activity("compile", "is compiling", ADVANCING) if compiles else _by_calls(rank))._replace(stack=stack)
    if thread.blocker == "terminal" or _has(stack, _IN_A_DEBUGGER):
        return Activity("terminal", "waits at the terminal or in a debugger", ADVANCING, stack)
    found = _of_another_thread(rank, thread) or _at_exit(rank, stack) or _in_torch(rank, thread, stack)
    found = found or _of_thread(rank, process, thread)
    found = found._replace(stack=found.stack if any(frame.is_users for frame in found.stack) else stack)
    if found.patience == STUCK and found.kind != WAITING:
        # Start-up has no usual length, and a program that does not train may be waiting for work.
        if not rank.trains and found.kind in ("blocked", "network", "sleep", "lock") and not _is_in_a_model(stack):
            return found._replace(kind="idle", patience=ADVANCING) if rank.steps else found._replace(patience=DOUBTFUL)
        if not rank.steps and not rank.trains:
            return found._replace(patience=DOUBTFUL)
    return found


def _stepping_thread(rank: Rank) -> Thread:
    threads = rank.process.threads
    own = next((each for each in threads if each.id == rank.thread), threads[0] if threads else Thread(0))
    if not own.stacks:
        return Thread(own.id, own.name, [rank.last_stack] * bool(rank.last_stack), own.is_busy, False, own.blocker)
    # On a GPU, autograd runs hooks and custom backwards on a thread of its own, which Python did not start.
    if own.stacks[-1][-1].function == _ENGINE:
        return next((each for each in threads if each.name.startswith("pt_autograd") and each.stacks), own)
    return own


def _by_calls(rank: Rank) -> Activity:
    if Call.BACKWARD in rank.recent_calls:
        return Activity("computing", "is still running backward passes", ADVANCING)
    if Call.FORWARD not in rank.recent_calls:
        return Activity("data", "is reading data", ADVANCING)
    return Activity("evaluation", "is evaluating" if rank.trains else "is running its model", ADVANCING)


def _of_another_thread(rank: Rank, stepping: Thread) -> Activity | None:
    """A thread that keeps the GIL holds up all others, wherever they seem to be."""
    holder = next((each for each in rank.process.threads if each.holds_gil and each.stacks), None)
    if not (rank.starves_sampler and holder) or holder is stepping:
        return None
    found = _of_thread(rank, rank.process, holder)
    return found._replace(words=f"has a thread, {holder.name}, that {found.words}")


def _at_exit(rank: Rank, stack: Stack) -> Activity | None:
    """Python exits only when its other threads have, so the one that does most is what it waits for."""
    left = [each for each in rank.process.threads if each.stacks and any(frame.is_users for frame in each.stacks[-1])]
    if not (left and _has(stack, _HAS_ENDED)):
        return None
    found, name = max(((_of_thread(rank, rank.process, each), each.name) for each in left), key=lambda e: e[0].patience)
    return found._replace(words=f"has reached its end, but its thread {name} {found.words}")


def _in_torch(rank: Rank, thread: Thread, stack: Stack) -> Activity | None:
    """Recognise a wait for other ranks, for the device or for a loader's workers."""
    if not stack:
        return None
    innermost, has_peers = stack[-1], rank.world_size > 1
    is_waiting = len(thread.stacks) == 1 and not thread.holds_gil
    pending = next((each.name for each in rank.collectives if each.is_pending), None)
    if is_waiting and (waits_for_ranks(innermost.file, innermost.function) or _has(stack, _JOINS_THE_GROUP)):
        called = next((each for each in stack if each.file.endswith("distributed_c10d.py")), innermost)
        name = called.function if called.file.endswith("distributed_c10d.py") else pending or "a collective of DDP"
        return Activity(WAITING, name)
    # The driver may spin, sleep or block while it waits, so only the call shows a wait for the device.
    syncs = (
        rank.device_is_behind
        or (rank.uses_gpu and thread.line_does == "sync")
        or _has(stack[-1:], _WAITS_FOR_THE_DEVICE)
    )
    is_in_native_code = innermost.is_users or "/torch/" in innermost.file
    if is_waiting and is_in_native_code and (thread.blocker in ("lock", None) or syncs):
        may_be_collective = innermost.function == _ENGINE or thread.line_does == "wait"
        if pending and (syncs or may_be_collective or ("/torch/" in innermost.file and not thread.is_busy)):
            return Activity(WAITING, pending)
        if rank.is_still and syncs:
            return Activity("device", "waits for its GPU, which does not finish the work that it was given")
        if has_peers and may_be_collective and not (rank.collectives or thread.is_busy):
            return Activity(WAITING, "all_reduce" if innermost.function == _ENGINE else "a collective")
        if has_peers and thread.line_does == "wait" and not thread.is_busy:
            return Activity(WAITING, "a send or a receive")
    return _of_workers(rank) if _has(stack, _ASKS_WORKERS) else None


def _of_workers(rank: Rank) -> Activity:
    workers = [each for each in rank.descendants if _is_worker(each)]
    for worker in workers:
        if worker.state != "alive":
            words = "has been stopped" if worker.state == "stopped" else _how_it_ended(worker, None)
            return Activity("loader_worker", f"waits for its DataLoader's worker {worker.pid}, which {words}")
    at_work = [(each, each.threads[0]) for each in workers if each.threads and not _awaits_an_index(each.threads[0])]
    if not at_work:
        return Activity("loader_worker", "waits for its DataLoader, none of whose workers is making a batch")
    # Batches are handed over in order, so one stuck worker holds the loop up, whatever the others do.
    found, worker = min(((_of_thread(rank, *each), each[0]) for each in at_work), key=lambda each: each[0].patience)
    kind = "data" if found.patience == ADVANCING else "loader_worker"
    found = found._replace(stack=_since_fork(found.stack))
    return found._replace(kind=kind, words=f"waits for its DataLoader's worker {worker.pid}, which {found.words}")


def _of_thread(rank: Rank, process: Process, thread: Thread) -> Activity:
    stack = thread.stacks[-1] if thread.stacks else []
    found = _by_system(rank, process, thread)._replace(stack=stack)
    if found.kind == "file_system" and not found.patience:
        return found
    for kind, words, pattern in _PAUSES:
        if any(_names_a_pause(each, pattern) for each in thread.stacks):
            is_at_work = found.patience == ADVANCING or (found.patience and kind == "compile")
            # A lock is no part of such work, unless another thread or process is doing it.
            if found.kind != "lock" or kind == "compile":
                where = "" if is_at_work else f", where it {found.words}"
                return Activity(kind, f"is {words}{where}", ADVANCING if is_at_work else DOUBTFUL, stack)
    return found


def _by_system(rank: Rank, process: Process, thread: Thread) -> Activity:
    """Go by what the system says of a thread: whether it runs, moves bytes or is blocked."""
    if thread.bytes_per_second > _MOVING_BYTES_PER_SECOND:
        return Activity("files", f"is reading or writing {size(round(thread.bytes_per_second))} a second", ADVANCING)
    if thread.blocker == "file" and thread.bytes_per_second:
        words = f"moves only {size(round(thread.bytes_per_second))} a second through {thread.target or 'a file'}"
        return Activity("file_system", words, DOUBTFUL)
    keeps_gil = rank.starves_sampler and process is rank.process and thread.holds_gil and len(thread.stacks) == 1
    if keeps_gil and not process.allocates and thread.blocker != "file":
        return Activity("gil", "holds the GIL in one call into C, which does not return")
    if thread.is_busy:
        if thread.line_does == "loop" and thread.holds_gil and not process.allocates:
            return Activity("loop", "spins in a loop that cannot end by itself")
        return Activity("computing", "is computing", ADVANCING if process.allocates else DOUBTFUL)
    helper = None if thread.blocker in ("file", "file_lock") else _busy_helper(rank, process)
    if helper and (thread.blocker in ("process", "pipe") or any(_has(each, _WAITS_FOR_WORK) for each in thread.stacks)):
        return helper._replace(words=f"waits for the work of {helper.words}")
    if thread.blocker in ("network", "poll") and process.allocates:
        return Activity("files", "is receiving data", ADVANCING)
    if thread.stacks and _has(thread.stacks[-1], _WAITS_FOR_A_POOL):
        lost = ", whose processes are all idle: one may have been killed with its task"
        return Activity("pool", f"waits for a pool{_idle_child(rank, process, only_users=True) or lost}")
    kind, words = _BLOCKED.get(thread.blocker or "", ("blocked", "is blocked"))
    words = words.format(target=thread.target or ("a pipe" if thread.blocker == "pipe" else "a file"))
    if kind == "lock" and (others := _others_at_locks(process, thread)):
        words += f", and so does the thread {others}"
    if helper:  # It may be doing what is waited for, or be a mere uploader or monitor.
        return Activity(kind, f"{words}, beside the work of {helper.words}", DOUBTFUL)
    return Activity(kind, words + (_idle_child(rank, process) if thread.blocker in ("process", "poll", "pipe") else ""))


def _busy_helper(rank: Rank, process: Process) -> Activity | None:
    """A thread that waits may have handed its work to other threads or processes, which the words name."""
    children = [each for each in _below(rank, process) if not _is_worker(each)]
    for each in (process, *children):
        moves_bytes = each.bytes_per_second > _MOVING_BYTES_PER_SECOND
        if each.is_busy or moves_bytes:
            who = "other threads" if each is process else f"process {each.pid} ({each.name})"
            advances = moves_bytes or each.allocates or each is not process
            return Activity("computing", who, ADVANCING if advances else DOUBTFUL)
    return None


def _others_at_locks(process: Process, thread: Thread) -> str | None:
    for other in process.threads:
        if other is not thread and other.blocker == "lock" and other.stacks and other.stacks[-1][-1].is_users:
            return f"{other.name} at {location(*other.stacks[-1][-1][:2], None)}"
    return None


def _idle_child(rank: Rank, process: Process, only_users: bool = False) -> str:
    """Name the process that is probably being waited for."""
    for child in reversed(_below(rank, process)):
        stack = child.threads[0].stacks[-1] if child.threads and child.threads[0].stacks else []
        own = place_in(_since_fork(stack))
        if child.state == "alive" and not _is_worker(child) and (own.is_users if own else not only_users):
            return f", while its child {child.pid} ({child.name}) idles" + (f" at {location(*own[:3])}" if own else "")
    return ""


def _since_fork(stack: Stack) -> Stack:
    """A forked process has its parent's frames below its own."""
    return stack[
        max((at for at, frame in enumerate(stack) if frame.function.endswith("Process._bootstrap")), default=0) :
    ]


def _below(rank: Rank, process: Process) -> list[Process]:
    return rank.descendants if process is rank.process else [e for e in rank.descendants if e.parent == process.pid]


def _how_it_ended(process: Process, error: str | None) -> str:
    if process.signal in signal.valid_signals() and process.signal < signal.SIGRTMIN:
        return f"was killed by {signal.Signals(process.signal).name}"
    return f"has ended with {error}" if error else "has ended"


def _names_a_pause(stack: Stack, pattern: re.Pattern[str]) -> bool:
    """Activation checkpointing is no checkpoint, and importing the compiler is no compilation."""
    named = (each for each in stack if pattern.search(f"{each.file}:{each.function}") and each.function != "<module>")
    return any(not each.file.endswith("torch/utils/checkpoint.py") for each in named)


def _has(stack: Stack, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(f"{frame.file}:{frame.function}") for frame in stack)


def _is_in_a_model(stack: Stack) -> bool:
    return any("torch/nn/modules/" in frame.file for frame in stack)


def _is_worker(process: Process) -> bool:
    stacks = process.threads[0].stacks if process.threads else []
    return process.name == "pt_data_worker" or any(
        frame.function == "_worker_loop" for each in stacks for frame in each
    )


def _awaits_an_index(thread: Thread) -> bool:
    if not thread.stacks:
        return thread.blocker == "poll"
    stack = thread.stacks[-1]
    loop = max((at for at, frame in enumerate(stack) if frame.function == "_worker_loop"), default=0)
    return len(stack) == loop + 1 or "multiprocessing/" in stack[loop + 1].file or "is_alive" in stack[-1].function
