"""Answers `stepscope trigger`, through files in the run folder.

Ranks agree on a step without talking: the first to see a request names one that all have yet to reach.
"""

import contextlib
import json
import math
import os
from dataclasses import dataclass

from stepscope.capture.log import Log
from stepscope.capture.pacer import Pace, Signal
from stepscope.capture.torch_internals import program
from stepscope.store import layout

_NOTICE_NS = 2_000_000_000  # each rank looks twice a second, perhaps through a network file system


@dataclass
class Request:
    number: int
    steps: int
    start: int  # steps that are to have ended; a rank that is past it sets the number at which it did open


class Triggers:
    """`look` runs on the sampler's thread, and the rest on the one that steps."""

    def __init__(self, run: str, log: Log) -> None:
        self.request: Request | None = None
        self._folder, self._log = os.path.join(run, layout.TRIGGERS), log
        self._pace: Pace = (Signal.NONE, 0)
        self._steps = 0
        self._ends = (0, 0, 0)  # of the last steps
        self._passed: set[str] | None = None

    def step_ended(self, pace: Pace, moment: int) -> Request | None:
        """Returns the request that is due."""
        if pace < self._pace:
            return None
        if pace > self._pace:
            self._pace, self._steps = pace, 0
            if self.request:
                self.request.start = 0
        self._steps += 1
        self._ends = (*self._ends[1:], moment)
        return self.request if self.request and self._steps >= self.request.start else None

    def opened(self, request: Request) -> None:
        request.start = self._steps

    def look(self) -> None:
        try:
            names = set(filter(str.isdecimal, os.listdir(self._folder)))
        except OSError:
            return
        if self._passed is None:  # those that an earlier process of the job has answered
            self._passed = {name for name in names if os.path.exists(self._path(name, layout.TRIGGER_START))}
        if names - self._passed and self._steps > 1 and not self.request:
            name = min(names - self._passed, key=int)
            try:
                self._accept(name)
            except (OSError, ValueError, LookupError, TypeError):
                self._passed.add(name)

    def answer(self, state: str, **details: object) -> None:
        if request := self.request:
            if state != layout.TRIGGER_WAITING:
                self.request = None
            self._answer(request, state, details)

    def _accept(self, name: str) -> None:
        assert self._passed is not None
        with open(self._path(name, layout.TRIGGER_REQUEST), "rb") as file:
            steps = max(int(json.load(file)["steps"]), 1)
        with contextlib.suppress(FileExistsError), open(self._path(name, layout.TRIGGER_START), "x") as proposal:
            proposal.write(str(self._steps + 1 + self._steps_of_notice()))
        with open(self._path(name, layout.TRIGGER_START)) as agreed:
            start = agreed.read()
        if start:  # or its writer has yet to finish
            self._passed.add(name)
            request = Request(int(name), steps, int(start))
            self._answer(request, layout.TRIGGER_WAITING, {})
            self.request = request

    def _steps_of_notice(self) -> int:
        if program.place_among_ranks().get("world_size", 1) == 1:
            return 0
        first, second, third = self._ends
        return math.ceil(_NOTICE_NS / max(min(second - first, third - second), 1))

    def _answer(self, request: Request, state: str, details: dict[str, object]) -> None:
        process = os.path.basename(self._log.folder)
        answer = {"state": state, "start": request.start, **program.place_among_ranks()}
        draft = self._path(str(request.number), f".{process}")
        with contextlib.suppress(OSError):
            with open(draft, "w") as file:
                json.dump(answer | details, file)
            os.replace(draft, self._path(str(request.number), layout.trigger_answer(process)))

    def _path(self, number: str, name: str) -> str:
        return os.path.join(self._folder, number, name)
