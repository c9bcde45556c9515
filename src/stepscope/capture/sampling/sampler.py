"""A background thread that samples one thread's Python stack and the process's memory, and flushes the log."""

import _thread
import contextlib
import dis
import time
from collections.abc import Callable
from functools import lru_cache
from types import CodeType

from stepscope.capture.process import footprint, signals
from stepscope.capture.process.log import Log, now
from stepscope.capture.process.other_threads import Position, line_at, positions
from stepscope.capture.process.signals import allocate_lock, get_ident
from stepscope.capture.process.user_code import is_ours, is_users, site_of
from stepscope.capture.sampling.gil import SwitchInterval
from stepscope.contract.layout import JOURNAL_WORD

# Each sample stops the job briefly. A short run needs many at once; a long one gathers plenty at leisure.
_SHORTEST_PERIOD, _LONGEST_PERIOD = 0.01, 0.1
_PERIOD_PER_SECOND_OF_AGE = 0.005
_FLUSH_NS = 500_000_000
_STACKS_REMEMBERED = 200_000  # deep recursion makes new ones without end
_WAIT_FOR_THREAD_SECONDS = 1
_LOADS_A_NAME = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
_MOST_PARTS = 4  # of a callee's dotted name
_OPERATOR = "operator"  # the callee of `+`, of indexing and the like


class Sampler:
    def __init__(self, log: Log, interval: SwitchInterval, outermost: CodeType | None = None) -> None:
        """The callers of `outermost` are left out of every stack."""
        self.log, self.interval = log, interval
        self.follow_this_thread()
        self.others_run_user_code = False
        self.fresh_since = self.still_since = now()
        self.paused = False
        self.sleep: Callable[[float], None] = interval.sleep
        self.after_sample: Callable[[], bool] | None = None  # says whether it is to be called again soon
        self.before_flush: list[Callable[[], None]] = []
        self._outermost = outermost
        self._running: _thread.LockType | None = None  # held by the thread until it ends
        self._stacks: dict[tuple[int, int, int], int] = {}
        self._stack_count = 0
        self._named: set[int] = set()
        self._sites: dict[tuple[str, int, str], int] = {}
        self._code_in_use: list[CodeType] = []  # keeps the ids in `_stacks` from being reused

    def follow_this_thread(self) -> None:
        self.thread, self.system_thread = get_ident(), _thread.get_native_id()
        # Asking for the clock of a thread that has ended can crash, so each thread asks for its own.
        self._cpu_clock = time.pthread_getcpuclockid(self.thread)

    def start(self) -> None:
        self._running = token = allocate_lock()
        token.acquire()
        signals.start_thread(self._run, token)

    def stop(self, waits: bool = False) -> None:
        token, self._running = self._running, None
        if token and waits:
            token.acquire(timeout=_WAIT_FOR_THREAD_SECONDS)

    def thread_is_alive(self) -> bool:
        return bool(positions(self.thread.__eq__))

    def sample_late_step(self) -> int:
        """Take a sample from inside `sleep`. It is logged apart, or it would overstate what makes steps late."""
        moment = now()
        if (stack := self._sample()) >= 0:
            self.log.add(("late_samples", (moment, stack)))
            self._read_cpu_time(moment)
        return stack

    def _run(self, token: _thread.LockType) -> None:
        with self.log.guarding("stack sampler"):
            self._sample_while(token)
        if journal := self.log.journal:  # The launcher would take the silence for a hang.
            journal[JOURNAL_WORD.is_watching] = 0
        # Others go on adding records, which would pile up in memory.
        while self._running is token and self._outermost is None:
            self.log.flush()
            time.sleep(_FLUSH_NS / 1e9)
        token.release()

    def _sample_while(self, token: object) -> None:
        previous, next_flush, is_urgent, previous_stack = now(), 0, False, -1
        while self._running is token and not self.log.broken:
            if previous >= next_flush:
                self.others_run_user_code = any(is_users(code.co_filename) for code, _ in positions(self.thread.__ne__))
                footprint.log_resident_memory(self.log)
                for action in self.before_flush:
                    action()
                self.log.flush()
                next_flush = previous + _FLUSH_NS
            age = 0 if is_urgent else (previous - self.fresh_since) / 1e9
            self.sleep(min(max(age * _PERIOD_PER_SECOND_OF_AGE, _SHORTEST_PERIOD), _LONGEST_PERIOD))
            # The time since the last sample is the weight: a call that holds the GIL delays this thread.
            moment = now()
            stack = self._sample()
            if stack >= 0 and self._running is token:
                self.log.add(("samples", (previous, moment, stack)))
                self._read_cpu_time(moment)
            is_urgent = bool(self.after_sample and self.after_sample())
            if stack != previous_stack:
                self.still_since = moment
            previous, previous_stack = moment, stack

    def _sample(self) -> int:
        try:
            found = [] if self.paused else positions(self.thread.__eq__)
        finally:
            self.interval.restore()
        return self._stack(found)

    def _read_cpu_time(self, moment: int) -> None:
        with contextlib.suppress(OSError):  # the thread has ended
            self.log.add(("cpu_time", (moment, time.clock_gettime_ns(self._cpu_clock))))

    def _stack(self, from_inside_out: list[Position]) -> int:
        if len(self._stacks) > _STACKS_REMEMBERED:
            self._stacks, self._code_in_use, self._named = {}, [], set()
        stack, known = -1, self._stacks
        for code, offset in reversed(from_inside_out):
            key = (stack, id(code), offset)
            if key not in known:
                known[key] = self._add_stack(-1 if code is self._outermost else stack, code, offset)
            stack = known[key]
        if stack >= 0 and stack not in self._named:
            self._named.add(stack)
            code, offset = next(each for each in from_inside_out if not is_ours(each[0].co_filename))
            if is_users(code.co_filename):
                self.log.add(("callees", (stack, callee_at(code, offset))))
        return stack

    def _add_stack(self, caller: int, code: CodeType, offset: int) -> int:
        self._code_in_use.append(code)
        if is_ours(code.co_filename):
            return caller
        site = site_of(code, line_at(code, offset))
        if site not in self._sites:
            self._sites[site] = len(self._sites)
            self.log.add(("sites", (*site, is_users(code.co_filename))))
        self.log.add(("stacks", (caller, self._sites[site])))
        self._stack_count += 1
        return self._stack_count - 1


def callee_at(code: CodeType, offset: int) -> str | None:
    """Name what an instruction calls, as the source spells it, since a built-in such as `time.sleep` has no frame.

    The result is None where the interpreter itself was at work.
    """
    return next((name for start, name in _instructions(code) if start <= offset), None)


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[tuple[int, str | None]]:
    """List each instruction's offset and callee, last first. A call begins at the same place as its callee's name."""
    named: list[tuple[int, str | None]] = []
    chains: dict[object, list[str]] = {}
    for each in dis.get_instructions(code):
        place = each.positions and (each.positions.lineno, each.positions.col_offset)
        name = None
        if each.opname.startswith(_LOADS_A_NAME) and isinstance(each.argval, str):
            chain = chains.get(place, []) if each.opname in ("LOAD_ATTR", "LOAD_METHOD") else []
            chains[place] = [*chain, each.argval][-_MOST_PARTS:]
        elif each.opname.startswith(("CALL", "PRECALL")):
            name = ".".join(chains.get(place, ())) or _OPERATOR
        elif each.opname.startswith(("BINARY_", "COMPARE_OP", "STORE_SUBSCR", "STORE_SLICE", "UNARY_")):
            name = _OPERATOR
        named.append((each.offset, name))
    return named[::-1]
