"""Answers `stepscope trigger`, through files in the run folder.

Ranks agree on a step without talking: the first to see a request names one that all have yet to reach.
"""

import contextlib
import json
import os

from stepscope.capture.process.log import Log
from stepscope.capture.torch_internals import program
from stepscope.capture.windows.policies import Triggered, TriggerRequest
from stepscope.capture.windows.window import ProfilerWindow
from stepscope.contract import layout


class Triggers:
    """Finds requests and reports on them. `look` runs on the sampler's thread, and the rest on the one that steps."""

    def __init__(self, run: str, log: Log, policy: Triggered) -> None:
        self.policy = policy
        self._folder, self._log = os.path.join(run, layout.TRIGGERS), log
        self._handled: set[str] | None = None

    def opened(self, window: ProfilerWindow) -> None:
        if request := self.policy.request:
            window.note(trigger=request.number)

    def closed(self, window: ProfilerWindow) -> None:
        if window.trace:
            self._conclude(layout.TRIGGER_SAVED, steps=window.steps, ended_by=window.ended_by)
        elif not window.is_saved:
            self.refuse("the window could not be saved")
        elif window.ended_by != "shapes":  # a window that shapes have ended is tried again without them
            self.refuse("the program ended or paused just as the window opened")

    def refuse(self, reason: str) -> None:
        self._conclude(layout.TRIGGER_FAILED, reason=reason)

    def look(self) -> None:
        try:
            names = set(filter(str.isdecimal, os.listdir(self._folder)))
        except OSError:
            return
        if self._handled is None:  # skip those that an earlier process of the job has taken
            self._handled = {name for name in names if os.path.exists(self._path(name, layout.TRIGGER_START))}
        if names - self._handled and self.policy.progress.steps > 1 and not self.policy.request:
            name = min(names - self._handled, key=int)
            try:
                self._accept(name)
            except (OSError, ValueError, LookupError, TypeError):
                self._handled.add(name)

    def _conclude(self, state: str, **details: object) -> None:
        if request := self.policy.request:
            self.policy.request = None
            self._report(request, state, details)

    def _accept(self, name: str) -> None:
        assert self._handled is not None
        with open(self._path(name, layout.TRIGGER_REQUEST), "rb") as file:
            steps = max(int(json.load(file)["steps"]), 1)
        with contextlib.suppress(FileExistsError), open(self._path(name, layout.TRIGGER_START), "x") as proposal:
            proposal.write(str(self.policy.start_for(program.place_among_ranks().get("world_size", 1))))
        with open(self._path(name, layout.TRIGGER_START)) as agreed:
            start = agreed.read()
        if start:  # it is empty until its writer has finished
            self._handled.add(name)
            request = TriggerRequest(int(name), steps, int(start))
            self._report(request, layout.TRIGGER_WAITING, {})
            self.policy.request = request

    def _report(self, request: TriggerRequest, state: str, details: dict[str, object]) -> None:
        process = os.path.basename(self._log.folder)
        report = {"state": state, "start": request.start, **program.place_among_ranks()}
        draft = self._path(str(request.number), f".{process}")
        with contextlib.suppress(OSError):
            with open(draft, "w") as file:
                json.dump(report | details, file)
            os.replace(draft, self._path(str(request.number), layout.trigger_answer(process)))

    def _path(self, number: str, name: str) -> str:
        return os.path.join(self._folder, number, name)
