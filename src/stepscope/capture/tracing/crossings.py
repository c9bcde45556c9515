"""Notes each time that a window's thread crosses a graph break."""

from collections import defaultdict
from time import perf_counter_ns
from types import CodeType, FrameType
from typing import Any

from stepscope.capture.process.signals import held, holding, raise_held_soon
from stepscope.capture.process.user_code import file_name
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.tracing.line_log import TraceFunction
from stepscope.contract.compiled import RESUMES

_Line = tuple[str, int]


class Crossings:
    """After most breaks Dynamo calls a function that is named for the line. Of the others, the line itself shows."""

    def __init__(self, break_lines: dict[str, set[int]]) -> None:
        self._break_lines = break_lines
        self._resumed: defaultdict[_Line, list[int]] = defaultdict(list)
        self._reached: defaultdict[tuple[_Line, int, int], list[int]] = defaultdict(list)  # by code and instruction

    def around(self, code: CodeType, inner: TraceFunction | None) -> TraceFunction | None:
        """Return a trace function for this code, which also calls `inner`."""
        resumes = RESUMES.match(code.co_name)
        if not (resumes or self._break_lines):
            return inner
        file, resumed_at = file_name(code.co_filename), int(resumes[2]) if resumes else 0
        lines = self._break_lines.get(file, set()) - {resumed_at}
        if not (resumes or (lines and any(line in lines for _, _, line in code.co_lines()))):
            return inner

        @holding
        def trace(frame: FrameType, event: str, argument: Any) -> TraceFunction:
            try:
                if event == "call" and resumed_at:
                    self._resumed[file, resumed_at].append(perf_counter_ns())
                elif event == "line" and frame.f_lineno in lines:
                    self._reached[(file, frame.f_lineno), id(code), frame.f_lasti].append(perf_counter_ns())
                if inner:
                    inner(frame, event, argument)
            except Exception:  # an error would surface in the program, at the recursion limit for instance
                pass
            if held:
                raise_held_soon()
            return trace

        hide_from_compiler(trace, callees_too=True)
        return trace

    def result(self, epoch_ns: int) -> list[tuple[int, str, int]]:
        found, counted = [(moment, *line) for line, moments in self._resumed.items() for moment in moments], set()
        # A statement of several lines comes back to its first one, so only its first instruction counts.
        for (line, code, _), moments in sorted(self._reached.items()):
            if line not in self._resumed and (line, code) not in counted:
                counted.add((line, code))
                found += [(moment, *line) for moment in moments]
        return sorted((moment + epoch_ns, file, line) for moment, file, line in found)
