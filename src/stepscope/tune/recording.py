"""The first run of `tune`: an ordinary recording, in a sandbox and cut short, with a survey of the program."""

import contextlib
import json
import shutil
import time
from pathlib import Path

import msgspec

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.trials import SURVEY, Survey, TrialPlan
from stepscope.ingest.formats.run.log import LogFile, WatchLog
from stepscope.tune.measuring.process import Launcher, Process, TrialFailure, Version

_GRACE_SECONDS = 5  # for the other ranks, and for the logs' last lines
_SHOWN_LINES = 15
_WITH_PATHS = ("*.python.json", "*.memory.json", "*.inspection.json")


class ProgramFailed(StepscopeError):
    """The unchanged program did not get through a trial. `output` is the end of what it wrote."""

    def __init__(self, failure: TrialFailure) -> None:
        hint = "Raise --budget, or shorten its start." if failure.status == "timed_out" else ""
        super().__init__(f"the unchanged program did not get through a trial. {failure.cause} {hint}".strip())
        self.output = "\n".join(failure.details.splitlines()[-_SHOWN_LINES:])


def record(launcher: Launcher, run: Path, seconds: float, deadline: float) -> Survey:
    """Record into `run`. This takes about `seconds` of steps, and so does every trial after it."""
    least = max(seconds, 1.5)
    most_stretch = (deadline - time.monotonic()) / 25 / least
    plan = TrialPlan(enough=[(least, 40), (2.5 * least, 10), (8 * least, 4)], most_stretch=most_stretch)
    process = launcher.start(Version(), plan, layout.DEFAULT_WINDOW)
    try:
        _await_survey(process, deadline)
    except TrialFailure as failure:
        raise ProgramFailed(failure) from None
    finally:
        process.sandbox.end()
        _keep(process, run)
    texts = [process.sandbox.original(file.read_text()) for file in process.run.glob(f"*/{SURVEY}")]
    if not texts:
        raise StepscopeError("the program ended without a step that tune could find; mark them with stepscope.step()")
    surveys = [msgspec.convert(json.loads(text), Survey) for text in texts]
    return max(surveys, key=lambda each: (each.step_source[0], -each.rank))


def _await_survey(process: Process, deadline: float) -> None:
    while not any(process.run.glob(f"*/{SURVEY}")):
        if process.sandbox.poll() == 0:
            return
        process.check(deadline, "to reach its steps")
        time.sleep(0.05)
    grace = time.monotonic() + _GRACE_SECONDS
    while process.sandbox.poll() is None and time.monotonic() < grace and not _have_all_ended(process.run):
        time.sleep(0.05)


def _have_all_ended(run: Path) -> bool:
    """A process that runs no model, such as torchrun, goes on recording, and is not waited for."""
    logs = (WatchLog([LogFile(path)]) for path in run.glob(f"{layout.PROCESSES}/*/{layout.LOG}"))
    return all("end_ns" in log.facts for log in logs if len(log.rows("calls")))


def _keep(process: Process, run: Path) -> None:
    """Move the recording into the user's run folder, with the user's own paths in it."""
    for folder in (process.run / layout.PROCESSES).glob("[!.]*"):
        for file in (*folder.rglob("*.jsonl"), *(each for kind in _WITH_PATHS for each in folder.glob(kind))):
            with contextlib.suppress(ValueError):
                file.write_text(process.sandbox.original(file.read_text()))
        shutil.move(folder, run / layout.PROCESSES)
