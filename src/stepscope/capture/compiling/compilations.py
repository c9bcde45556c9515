"""Logs each compilation, graph break and recording of a CUDA graph, and keeps the graphs that Dynamo traced.

It wraps functions that run only while torch compiles. torch's structured log would tell as much, but turning it on
makes torch do more work, and prints the program's source.
"""

import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType
from typing import Any

from stepscope.capture.compiling.assignments import line_that_changes
from stepscope.capture.process.log import Log, now
from stepscope.capture.process.patches import End, Listener
from stepscope.capture.process.user_code import file_name, innermost_user_frame, is_users
from stepscope.capture.process.user_functions import users_modules
from stepscope.capture.torch_internals import dynamo, features
from stepscope.capture.torch_internals.compiler import outermost_compiled_call
from stepscope.capture.torch_internals.dynamo import Obstacle, TracedGraph
from stepscope.capture.tracing.tracer import Tracer
from stepscope.contract.compiled import Compilation, CudaGraphNote, Fallback, Outcome, Place

Arguments = tuple[Any, ...]

_FOUND_AT = re.compile(r'File "(.+)", line (\d+)')
_SKIP_PREFIX = re.compile(r"^skipping cudagraphs? due to ")


@dataclass
class _Attempt:
    """One attempt of Dynamo's to compile a function."""

    code: CodeType
    reasons_before: int  # the length of torch's list of graph breaks as it began
    module: str | None = None  # its class, if the function only calls a module
    obstacle: Obstacle | None = None
    compilation: Compilation | None = None
    failed_guard: str | None = None


class Compiler:
    """What is known of the compiler's work in this process. Dynamo compiles under a lock, so one state will do."""

    def __init__(self) -> None:
        self.total_ns = self.count = self.repeats = 0
        self.break_lines: defaultdict[str, set[int]] = defaultdict(set)  # by file
        self._traced: dict[int, tuple[weakref.ref[Any], TracedGraph]] = {}
        self._being_lowered: TracedGraph | None = None
        self._attempt: _Attempt | None = None
        self._cache_counts = dynamo.cache_counts()
        self._logged: set[object] = set()
        self._recorded: dict[tuple[str, str], set[int]] = {}  # A part of a region has a function for each set of sizes.

    def listeners(self, log: Callable[[], Log | None], tracer: Callable[[], Tracer | None]) -> dict[str, Listener]:
        """The arguments give the process's log, and the tracer that follows the calling thread, at any time."""
        self._current_log, self._tracer = log, tracer
        self._cache_counts, self._logged = dynamo.cache_counts(), set()
        listeners: dict[str, Callable[..., End | None]] = {
            "function_compiles": self._function_compiles,
            "compilation_measured": self._measured,
            "obstacle_met": lambda args, kwargs: self._meet(args[1], kwargs.get("real_stack") or None),
            "user_error_met": lambda args, kwargs: self._meet(args[2] if args[2:] else kwargs["msg"], None),
            "break_logged": lambda _, kwargs: self._meet(kwargs.get("reason"), kwargs.get("user_stack")),
            "graph_traced": self._graph_traced,
            "graph_lowered": self._graph_lowered,
            "cuda_graph_skipped": self._cuda_graph_skipped,
            "cuda_graph_recorded": self._cuda_graph_recorded,
        }
        return {name: partial(self._guarded, listener) for name, listener in listeners.items()}

    def _guarded(self, action: Callable[..., Any], *arguments: object) -> End | None:
        """Call a listener or its end, so that a failure is not taken for one of the watch."""
        try:
            return (end := action(*arguments)) and partial(self._guarded, end)
        except Exception as error:
            if log := self._current_log():
                log.failure("record of compilations", error)
            return None

    def _log(self, record: tuple[str, object]) -> None:
        if log := self._current_log():
            log.add(record)

    def log_earlier(self, log: Log) -> None:
        """Log what torch still knows of the time before a profile began."""
        if features.COMPILATIONS.missing():
            return
        for metrics in dynamo.recent_metrics():
            if compilation := dynamo.compilation_of(metrics, None):
                log.add(("compilations", compilation))
        obstacles = (dynamo.obstacle_of(each.reason, each.user_stack) for each in list(dynamo.break_reasons()))
        for each in filter(None, {dynamo.graph_break_of(obstacle, None, None, None) for obstacle in obstacles}):
            log.add(("graph_breaks", each))

    def traced_for(self, lowered: object) -> TracedGraph | None:
        reference, traced = self._traced.get(id(lowered), (None, None))
        return traced if reference and reference() is lowered else None

    def _function_compiles(self, args: Arguments, kwargs: dict[str, Any]) -> End:
        attempt = _Attempt(args[0], len(dynamo.break_reasons()), dynamo.wrapped_module(args[0], args[2]))
        outer, wants_one_graph = self._attempt, bool(args[6] if args[6:] else kwargs["one_graph"])
        self._attempt, tracer = attempt, self._tracer()
        go_on = tracer.suspend() if tracer else None  # Compiling makes millions of calls.

        def end(result: object, error: BaseException | None) -> None:
            self._attempt = outer
            try:
                has_failed = dynamo.is_raised_to_the_program(error, wants_one_graph)
                self._log_attempt(
                    attempt, "failed" if has_failed else "compiled" if dynamo.has_code(result) else "eager"
                )
            finally:
                if go_on:
                    go_on()

        return end

    def _meet(self, message: object, stack: Any) -> None:
        if self._attempt and not dynamo.is_a_consequence(obstacle := dynamo.obstacle_of(message, stack)):
            self._attempt.obstacle = obstacle

    def _measured(self, args: Arguments, _: object) -> None:
        if not (compilation := dynamo.compilation_of(args[0], self._attempt.code if self._attempt else None)):
            return
        before, self._cache_counts = self._cache_counts, dynamo.cache_counts()
        hits, misses = (max(after - earlier, 0) for earlier, after in zip(before, self._cache_counts, strict=True))
        compilation = compilation._replace(cache_hits=hits, cache_misses=misses)
        self.total_ns += compilation.duration_ns
        if self._attempt and compilation.part == "forward":
            self._attempt.compilation, self._attempt.failed_guard = compilation, args[0].recompile_reason
        else:
            self._log(("compilations", compilation))

    def _log_attempt(self, attempt: _Attempt, outcome: Outcome) -> None:
        if not (compilation := attempt.compilation):
            return
        self.count, self.repeats = self.count + 1, self.repeats + bool(compilation.earlier)
        if compilation.outcome != "limit":
            compilation = compilation._replace(outcome=outcome)
            if outcome != "failed":
                self._log_break(attempt, has_code=outcome == "compiled")
        files = [attempt.code.co_filename, *(str(each["__file__"]) for each in users_modules() if attempt.failed_guard)]
        places = {
            "guard": dynamo.place_of_guard(attempt.failed_guard, files),
            "change": line_that_changes(compilation.reason),
            "caller": _calling_line(outermost_compiled_call()),
        }
        for name, place in places.items():
            known: dict[str, Any] = dict(zip((f"{name}_file", f"{name}_line"), _logged_as(place), strict=True))
            compilation = compilation._replace(**known)
        if attempt.module and compilation.caller_file:
            compilation = compilation._replace(
                file=compilation.caller_file, line=compilation.caller_line, function=attempt.module
            )
        self._log(("compilations", compilation))

    def _log_break(self, attempt: _Attempt, has_code: bool) -> None:
        """Dynamo gets past some obstacles. The last one is a break if it ended the graph, or the attempt."""
        reasons = dynamo.break_reasons()[attempt.reasons_before :]
        if not attempt.obstacle or (has_code and not reasons):
            return
        fallback: Fallback | None = (
            "function" if not has_code else "rest" if dynamo.cannot_resume(reasons[-1]) else None
        )
        found = dynamo.graph_break_of(attempt.obstacle, attempt.code, fallback, _calling_line())
        if found and found not in self._logged:
            self._logged.add(found)
            self.break_lines[found.file].add(found.line or 0)
            self._log(("graph_breaks", found))

    def _graph_traced(self, args: Arguments, _: object) -> End:
        """The graph is described before it is compiled, and also when the cache holds its code."""
        outer, self._being_lowered = self._being_lowered, dynamo.traced_graph(args[1])
        return lambda *_: setattr(self, "_being_lowered", outer)

    def _graph_lowered(self, args: Arguments, _: object) -> None:
        if self._being_lowered:
            self._traced = {key: each for key, each in self._traced.items() if each[0]() is not None}
            self._traced[id(args[0])] = weakref.ref(args[0]), self._being_lowered

    def _cuda_graph_skipped(self, args: Arguments, _: object) -> None:
        reason = _SKIP_PREFIX.sub("", args[0]).partition("Found from")[0].partition("\n")[0].strip(" .")[:160]
        places = [(file, int(line), None) for file, line in _FOUND_AT.findall(args[0]) if is_users(file)]
        note = (dynamo.current_region(), reason, *_logged_as(places[-1] if places else _calling_line()))
        if note not in self._logged:
            self._logged.add(note)
            self._log(("cuda_graph_notes", CudaGraphNote(now(), "skipped", *note)))

    def _cuda_graph_recorded(self, args: Arguments, _: object) -> None:
        manager, function = args[0], args[2]
        if dynamo.is_backward(manager, function):  # It is recorded again whenever its forward is.
            return
        region, reason = str(manager.compile_id), dynamo.failed_invariant()
        known = self._recorded.setdefault((region, dynamo.partition_of(manager, function)), set())
        if known and not reason:
            reason = "another order of calls" if function.id in known else "new sizes"
        known.add(function.id)
        caller = _calling_line(outermost_compiled_call())
        self._log(("cuda_graph_notes", CudaGraphNote(now(), "recorded", region, reason, *_logged_as(caller))))


compiler = Compiler()


def _calling_line(inside: FrameType | None = None) -> Place | None:
    frame = innermost_user_frame(inside or sys._getframe())
    return (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else None


def _logged_as(place: Place | None) -> tuple[str | None, int | None]:
    return (file_name(place[0]), place[1]) if place else (None, None)
