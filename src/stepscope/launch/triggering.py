"""Asks a running job for a window, through its run folder, and waits for the ranks' answers."""

import contextlib
import json
import math
import os
import shlex
import tempfile
import time
from itertools import count
from pathlib import Path
from typing import Any

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.run_folder import is_run_folder, read_ending, read_manifest
from stepscope.contract.warnings import TRIGGER_FAILED, TRIGGER_UNANSWERED, TRIGGER_UNEVEN, warning
from stepscope.launch.liveness import find_writer

_LOOK_SECONDS = 0.1

Answer = dict[str, Any]


def trigger(run: Path, steps: int, timeout: float) -> dict[str, Any]:
    if type(steps) is not int or steps < 1:
        raise StepscopeError(f"steps must be a whole number from 1 up, not {steps}")
    if not 0 <= timeout < math.inf:
        raise StepscopeError(f"timeout must be 0 or more seconds, not {timeout}")
    if not is_run_folder(run):
        raise StepscopeError(f"{run}: " + ("not a run folder" if run.exists() else "no such folder"))
    if "launcher_pid" not in read_manifest(run):
        raise StepscopeError(f"{run}: only a job that `stepscope run` started can be triggered")
    if why := _why_not_running(run):
        raise StepscopeError(f"{run}: {why}")
    request = _request(run, steps)
    deadline = time.monotonic() + timeout
    while not _are_final(answers := _answers(request)) and time.monotonic() < deadline:
        if why := _why_not_running(run):
            answers = [_given_up(each, why) for each in _answers(request) or [{"state": layout.TRIGGER_WAITING}]]
            break
        time.sleep(_LOOK_SECONDS)
    return _outcome(run, int(request.name), answers)


def _why_not_running(run: Path) -> str | None:
    if ending := read_ending(run):
        return f"the job has ended ({ending.get('description')})"
    return None if find_writer(run) else "the job is no longer running"


def _request(run: Path, steps: int) -> Path:
    """It appears whole, and two that are made at once get different numbers."""
    folder = run / layout.TRIGGERS
    draft = Path(tempfile.mkdtemp(dir=folder, prefix="."))
    draft.chmod(folder.stat().st_mode)
    (draft / layout.TRIGGER_REQUEST).write_text(json.dumps({"steps": steps}))
    for number in count(1):
        try:
            return draft.rename(folder / str(number))
        except OSError:
            if not os.path.lexists(folder / str(number)):
                raise
    raise AssertionError


def _answers(request: Path) -> list[Answer]:
    answers = []
    for file in request.glob(layout.trigger_answer("[!.]*")):
        with contextlib.suppress(OSError, ValueError):
            answers.append({"process": file.stem, **json.loads(file.read_bytes())})
    return sorted(answers, key=lambda answer: (answer.get("rank", 0), answer["process"]))


def _expected(answers: list[Answer]) -> int:
    return max([len(answers), 1, *(answer.get("world_size", 1) for answer in answers)])


def _are_final(answers: list[Answer]) -> bool:
    return sum(answer["state"] != layout.TRIGGER_WAITING for answer in answers) == _expected(answers)


def _given_up(answer: Answer, reason: str) -> Answer:
    is_waiting = answer["state"] == layout.TRIGGER_WAITING
    return answer | {"state": layout.TRIGGER_FAILED, "reason": reason} if is_waiting else answer


def _outcome(run: Path, number: int, answers: list[Answer]) -> dict[str, Any]:
    saved = [answer for answer in answers if answer["state"] == layout.TRIGGER_SAVED]
    failed = [answer for answer in answers if answer["state"] == layout.TRIGGER_FAILED]
    if failed and len(failed) == len(answers):
        raise StepscopeError(f"{run}: no window was recorded, because {failed[0]['reason']}")
    waiting = _expected(answers) - len(saved) - len(failed)
    doubts = {
        TRIGGER_FAILED: (len(failed), f"A rank recorded no window, because {failed[0]['reason'] if failed else ''}."),
        TRIGGER_UNANSWERED: (not answers, "No process has answered yet. One does once it has made a few steps."),
        TRIGGER_UNEVEN: (
            len({answer["start"] for answer in saved}) > 1,
            "Some ranks saw the request late, so the windows are of different steps.",
        ),
    }
    columns = ["rank", "process", "state", "steps", "reason"]
    return {
        "trigger": number,
        "state": layout.TRIGGER_WAITING if waiting else layout.TRIGGER_SAVED,
        "saved": len(saved),
        "waiting": waiting,
        "command": f"stepscope summary {shlex.quote(str(run))} --trigger {number}",
        "columns": columns,
        "rows": [{key: answer.get(key) for key in columns} | {"rank": answer.get("rank", 0)} for answer in answers],
        "warnings": [warning(code, text, int(many)) for code, (many, text) in doubts.items() if many],
    }
