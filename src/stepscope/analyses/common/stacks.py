"""Reads Python's stacks out of the table `stacks`, and finds the user's own line in them."""

import re
import sys
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from stepscope.contract.criteria import INSTALLED_OR_GENERATED
from stepscope.store.database import Database

Line = tuple[str | None, int | None]  # file, line number
NO_LINE: Line = (None, None)

# This SQL is the table `samples`, with the innermost frame of the user's own code in each row.
SAMPLES_WITH_LINES = """(
    SELECT samples.*, frame.file, frame.line, frame.function
    FROM samples JOIN stacks USING (process, stack)
    LEFT JOIN stacks frame ON frame.process = stacks.process AND frame.stack = stacks.user_stack
)"""
# This aggregate names a line's function. A comprehension or lambda goes by the name of the function around it.
FUNCTION_OF_LINE = r"regexp_replace(min(function), '(\.<locals>\.<\w+>)+$', '')"

_LIBRARY = re.compile(r"(?:.*-packages/|.*/lib(?:64)?/python[\d.]+t?/|)([^/.]*)")
_FRAMEWORKS = ("transformers", "lightning", "pytorch_lightning", "trl", "diffusers", "ignite", "fastai", "composer")
# A line inside one of these says less than the line that called it.
_PRIMITIVES = {"torch", "functorch", "triton", "numpy", "einops", "typing_extensions", "stepscope"}
_OPERATOR_OVERRIDES = ("__torch_function__", "__torch_dispatch__")  # Every line's operators pass through these.


class StackFrame(NamedTuple):
    function: str
    file: str | None = None
    line: int | None = None
    is_users: bool = False

    @property
    def place(self) -> Line:
        return self.file, self.line

    @property
    def library(self) -> str:
        return _library_of(self.file)

    @property
    def in_words(self) -> str:
        """The function with its library, as in "torch's save"."""
        if not self.library.isidentifier():
            return self.function
        possessive = "'" if self.library.endswith("s") else "'s"
        return f"{self.library}{possessive} {self.function}"


class StackTable:
    """The stacks of one process. Indexing it with a stack's number gives the frames, outermost first."""

    def __init__(self, database: Database, process: int) -> None:
        self._database, self._process = database, process

    def __getitem__(self, stack: int | None) -> tuple[StackFrame, ...]:
        frames = []
        while stack is not None:
            stack, frame = self._parent_and_frame[stack]
            frames.append(frame)
        return tuple(reversed(frames))

    @cached_property
    def _parent_and_frame(self) -> dict[int, tuple[int | None, StackFrame]]:
        query = "SELECT stack, parent, function, file, line, user_stack = stack FROM stacks WHERE process = ?"
        rows = self._database.execute(query, [self._process]).fetchall()
        return {
            stack: (parent, StackFrame(function or "", file, line, bool(is_users)))
            for stack, parent, function, file, line, is_users in rows
        }


def below_user_code(frames: Sequence[StackFrame]) -> Sequence[StackFrame]:
    """The frames that the innermost frame of the user's own code called."""
    return frames[max((at + 1 for at, frame in enumerate(frames) if frame.is_users), default=0) :]


def library_call(frames: Sequence[StackFrame]) -> StackFrame | None:
    """The function that the user's line called. For a framework, which runs the whole loop, it is the innermost one."""
    inner = [frame for frame in below_user_code(frames) if frame.file]
    in_frameworks = [frame for frame in inner if frame.library in _FRAMEWORKS and "<" not in frame.function]
    return in_frameworks[-1] if in_frameworks else next(iter(inner), None)


def library_line(frames: Sequence[StackFrame]) -> StackFrame | None:
    """The innermost frame below the user's code that is a library's, and not torch's or Python's own."""
    for frame in reversed(frames):
        if frame.is_users:
            break
        if _has_telling_lines(frame.file) and not frame.function.endswith(_OPERATOR_OVERRIDES):
            return frame
    return None


@lru_cache(maxsize=4096)
def _has_telling_lines(file: str | None) -> bool:
    library = _library_of(file)
    is_generated = re.search(INSTALLED_OR_GENERATED, (file or "").rpartition("-packages")[2])
    return library.isidentifier() and not (library in _PRIMITIVES or library in sys.stdlib_module_names or is_generated)


@lru_cache(maxsize=4096)
def _library_of(file: str | None) -> str:
    found = _LIBRARY.match((file or "").replace("\\", "/"))
    return found[1] if found else ""
