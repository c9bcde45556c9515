"""Python stacks, read out of the table `stacks`."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from stepscope.store.database import Database

_LIBRARY = re.compile(r"(?:.*-packages/|.*/lib(?:64)?/python[\d.]+t?/|)([^/.]*)")
_RUN_THE_LOOP = ("transformers", "lightning", "pytorch_lightning", "trl", "diffusers", "ignite", "fastai", "composer")


class StackFrame(NamedTuple):
    function: str
    file: str | None = None
    line: int | None = None
    is_users: bool = False

    @property
    def place(self) -> tuple[str | None, int | None]:
        return self.file, self.line

    @property
    def library(self) -> str:
        return _library_of(self.file)

    @property
    def in_words(self) -> str:
        owner = f"{self.library}'{'s' * (not self.library.endswith('s'))} " * self.library.isidentifier()
        return owner + self.function


class StackTable:
    """Of one process. A stack's frames come outermost first."""

    def __init__(self, database: Database, process: int) -> None:
        self._database, self._process = database, process

    @cached_property
    def _innermost(self) -> dict[int, tuple[int | None, StackFrame]]:
        query = "SELECT stack, parent, function, file, line, user_stack = stack FROM stacks WHERE process = ?"
        rows = self._database.connection.execute(query, [self._process]).fetchall()
        return {
            stack: (parent, StackFrame(function or "", file, line, bool(is_users)))
            for stack, parent, function, file, line, is_users in rows
        }

    def __getitem__(self, stack: int | None) -> tuple[StackFrame, ...]:
        frames = []
        while stack is not None:
            stack, frame = self._innermost[stack]
            frames.append(frame)
        return tuple(reversed(frames))


def below_user_code(frames: Sequence[StackFrame]) -> Sequence[StackFrame]:
    return frames[max((at + 1 for at, frame in enumerate(frames) if frame.is_users), default=0) :]


def library_call(frames: Sequence[StackFrame]) -> StackFrame | None:
    """What the user's line called. Of a framework, which runs the whole loop, it is the innermost function."""
    inner = [frame for frame in below_user_code(frames) if frame.file]
    of_frameworks = [frame for frame in inner if frame.library in _RUN_THE_LOOP and "<" not in frame.function]
    return of_frameworks[-1] if of_frameworks else next(iter(inner), None)


@lru_cache(maxsize=4096)
def _library_of(file: str | None) -> str:
    found = _LIBRARY.match((file or "").replace("\\", "/"))
    return found[1] if found else ""


Line = tuple[str | None, int | None]
NO_LINE: Line = (None, None)
SAMPLES_WITH_LINES = """(
    SELECT samples.*, frame.file, frame.line, frame.function
    FROM samples JOIN stacks USING (process, stack)
    LEFT JOIN stacks frame ON frame.process = stacks.process AND frame.stack = stacks.user_stack
)"""
# A comprehension or lambda goes by the name of the function around it.
FUNCTION_OF_LINE = r"regexp_replace(min(function), '(\.<locals>\.<\w+>)+$', '')"
