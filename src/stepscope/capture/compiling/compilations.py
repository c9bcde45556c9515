"""Logs each compilation, graph break and recording of a CUDA graph, and keeps the graphs that Dynamo traced.

It wraps functions that run only while torch compiles. torch's structured log would tell as much, but turning it on
makes torch do more work, and prints the program's source.
"""

import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from stepscope.capture.process.log import Log, now
from stepscope.capture.process.patches import End, Listener
from stepscope.capture.process.user_code import file_name, innermost_user_frame, is_users
from stepscope.capture.torch_internals import dynamo
from stepscope.capture.torch_internals.dynamo import Obstacle, TracedGraph
from stepscope.capture.tracing.tracer import Tracer
from stepscope.contract.compiled import CudaGraphNote, Fallback, Place

Arguments = tuple[Any, ...]

_FOUND_AT = re.compile(r'File "(.+)", line (\d+)')
_SKIP_PREFIX = re.compile(r"^skipping cudagraphs? due to ")


class Compiler:
    """What is known of the compiler's work in this process. Dynamo compiles under a lock, so one state will do."""

    def __init__(self) -> None:
        self.total_ns = self.count = self.repeats = 0
        self.break_lines: defaultdict[str, set[int]] = defaultdict(set)  # by file
        self._traced: dict[int, tuple[weakref.ref[Any], TracedGraph]] = {}
        self._being_lowered: TracedGraph | None = None
        self._code: CodeType | None = None
        self._obstacles: list[Obstacle] = []
        self._reasons_before = 0
        self._cache_counts = dynamo.cache_counts()
        self._logged: set[object] = set()
        self._recorded: dict[tuple[str, str], set[int]] = {}  # the functions of each region and direction

    def listeners(
        self, log: Callable[[tuple[str, object]], None], tracer: Callable[[], Tracer | None]
    ) -> dict[str, Listener]:
        self._log, self._tracer = log, tracer
        self._cache_counts, self._logged = dynamo.cache_counts(), set()
        return {
            "function_compiles": self._function_compiles,
            "compilation_measured": self._measured,
            "obstacle_met": lambda args, _: self._meet(args[1], None),
            "break_logged": lambda _, kwargs: self._meet(kwargs.get("reason"), kwargs.get("user_stack")),
            "graph_traced": self._graph_traced,
            "graph_lowered": self._graph_lowered,
            "cuda_graph_skipped": self._cuda_graph_skipped,
            "cuda_graph_recorded": self._cuda_graph_recorded,
        }

    def log_earlier(self, log: Log) -> None:
        """Log what torch still knows of the time before a profile began."""
        for metrics in dynamo.recent_metrics():
            if compilation := dynamo.compilation_of(metrics, None):
                log.add(("compilations", compilation))
        obstacles = (dynamo.obstacle_of(each.reason, each.user_stack) for each in list(dynamo.break_reasons()))
        for each in filter(None, {dynamo.graph_break_of(obstacle, None, None, None) for obstacle in obstacles}):
            log.add(("graph_breaks", each))

    def traced_for(self, lowered: object) -> TracedGraph | None:
        reference, traced = self._traced.get(id(lowered), (None, None))
        return traced if reference and reference() is lowered else None

    def _function_compiles(self, args: Arguments, _: object) -> End:
        outer = self._code, self._obstacles, self._reasons_before
        self._code, self._obstacles, self._reasons_before = args[0], [], len(dynamo.break_reasons())
        tracer = self._tracer()
        go_on = tracer.suspend() if tracer else None  # Compiling makes millions of calls.

        def end(*_: object) -> None:
            self._code, self._obstacles, self._reasons_before = outer
            if go_on:
                go_on()

        return end

    def _meet(self, message: object, stack: Any) -> None:
        if self._code and not dynamo.is_a_consequence(obstacle := dynamo.obstacle_of(message, stack)):
            self._obstacles.append(obstacle)

    def _measured(self, args: Arguments, _: object) -> None:
        if not (compilation := dynamo.compilation_of(args[0], self._code)):
            return
        before, self._cache_counts = self._cache_counts, dynamo.cache_counts()
        hits, misses = (max(after - earlier, 0) for earlier, after in zip(before, self._cache_counts, strict=True))
        compilation, caller = compilation._replace(cache_hits=hits, cache_misses=misses), _calling_line()
        self.total_ns += compilation.duration_ns
        if compilation.part == "forward" and self._code:
            self.count, self.repeats = self.count + 1, self.repeats + bool(compilation.earlier)
            if caller:
                compilation = compilation._replace(caller_file=file_name(caller[0]), caller_line=caller[1])
            if guard := dynamo.place_of_guard(args[0].recompile_reason, _source_files(self._code)):
                compilation = compilation._replace(guard_file=file_name(guard[0]), guard_line=guard[1])
            if compilation.outcome != "limit":
                self._log_break(compilation.outcome == "eager", caller)
        self._log(("compilations", compilation))

    def _log_break(self, has_given_up: bool, caller: Place | None) -> None:
        """Dynamo gets past some obstacles. One is a break if it ended the graph, or the attempt to compile."""
        reasons = dynamo.break_reasons()[self._reasons_before :]
        if not (self._obstacles and (reasons or has_given_up)):
            return
        fallback: Fallback | None = (
            "function" if has_given_up else "rest" if dynamo.cannot_resume(reasons[-1]) else None
        )
        obstacle = self._obstacles[-1]
        if (found := dynamo.graph_break_of(obstacle, self._code, fallback, caller)) and found not in self._logged:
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
        places = [(file, int(line)) for file, line in _FOUND_AT.findall(args[0]) if is_users(file)]
        note = (dynamo.current_region(), reason, *((file_name(places[-1][0]), places[-1][1]) if places else _calling()))
        if note not in self._logged:
            self._logged.add(note)
            self._log(("cuda_graph_notes", CudaGraphNote(now(), "skipped", *note)))

    def _cuda_graph_recorded(self, args: Arguments, _: object) -> None:
        manager, function = args[0], args[2]
        region, reason = str(manager.compile_id), dynamo.failed_invariant()
        known = self._recorded.setdefault((region, str(manager.id_to_mode[function])), set())
        if known and not reason:
            reason = "another order of calls" if function.id in known else "new sizes"
        known.add(function.id)
        self._log(("cuda_graph_notes", CudaGraphNote(now(), "recorded", region, reason, *_calling())))


compiler = Compiler()


def _calling_line() -> Place | None:
    frame: FrameType | None = innermost_user_frame(sys._getframe())
    return (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else None


def _calling() -> tuple[str | None, int | None]:
    return (file_name(place[0]), place[1]) if (place := _calling_line()) else (None, None)


def _source_files(code: CodeType) -> Iterator[str]:
    yield code.co_filename
    for module in list(sys.modules.values()):
        if type(file := getattr(module, "__dict__", {}).get("__file__")) is str and is_users(file):
            yield file
