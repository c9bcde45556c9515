"""Asks a running job for a window, through its run folder, and waits for the ranks' replies."""

import contextlib
import json
import math
import os
import shlex
import tempfile
import time
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.results import Rank, TableResult, table_of
from stepscope.contract.run_folder import is_run_folder, read_ending, read_manifest
from stepscope.contract.warnings import TRIGGER_FAILED, TRIGGER_UNANSWERED, TRIGGER_UNEVEN, warning
from stepscope.launch.liveness import find_writer

_POLL_SECONDS = 0.1

_Reply = dict[str, Any]  # as a process has written it into the request's folder


class TriggerRow(TypedDict):
    """What one rank has done about the request."""

    rank: Rank
    process: Annotated[str | None, "Its folder under `processes/`"]
    state: Annotated[Literal["waiting", "saved", "failed"], "How far its window has come"]
    steps: Annotated[int | None, "The number of steps in its window, once that is saved"]
    reason: Annotated[str | None, "Why it recorded no window, if it failed"]


class TriggerResult(TableResult[TriggerRow]):
    """What came of a request for a window, with a row for each rank that has replied."""

    trigger: Annotated[int, "The request's number, which `--trigger` takes"]
    state: Annotated[Literal["saved", "waiting"], "`waiting` if the time ran out first, and the request still stands"]
    saved: Annotated[int, "The number of ranks that have saved their window"]
    waiting: Annotated[int, "The number of ranks whose window is still to come"]
    command: Annotated[str, "The command that reads the window"]


def trigger(run: Path, steps: int, timeout: float) -> TriggerResult:
    """Ask every rank for a window of `steps` steps, and wait up to `timeout` seconds for them to save it."""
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
    while not _are_final(replies := _replies(request)) and time.monotonic() < deadline:
        if why := _why_not_running(run):
            replies = [_given_up(each, why) for each in _replies(request) or [{"state": layout.TRIGGER_WAITING}]]
            break
        time.sleep(_POLL_SECONDS)
    return _outcome(run, int(request.name), replies)


def _why_not_running(run: Path) -> str | None:
    if ending := read_ending(run):
        return f"the job has ended ({ending.get('description')})"
    return None if find_writer(run) else "the job is no longer running"


def _request(run: Path, steps: int) -> Path:
    """Write a request. It appears whole, and two that are made at once get different numbers."""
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


def _replies(request: Path) -> list[_Reply]:
    replies = []
    for file in request.glob(layout.trigger_answer("[!.]*")):
        with contextlib.suppress(OSError, ValueError):
            replies.append({"process": file.stem, **json.loads(file.read_bytes())})
    return sorted(replies, key=lambda reply: (reply.get("rank", 0), reply["process"]))


def _expected_replies(replies: list[_Reply]) -> int:
    return max([len(replies), 1, *(reply.get("world_size", 1) for reply in replies)])


def _are_final(replies: list[_Reply]) -> bool:
    return sum(reply["state"] != layout.TRIGGER_WAITING for reply in replies) == _expected_replies(replies)


def _given_up(reply: _Reply, reason: str) -> _Reply:
    is_waiting = reply["state"] == layout.TRIGGER_WAITING
    return reply | {"state": layout.TRIGGER_FAILED, "reason": reason} if is_waiting else reply


def _outcome(run: Path, number: int, replies: list[_Reply]) -> TriggerResult:
    saved = [reply for reply in replies if reply["state"] == layout.TRIGGER_SAVED]
    failed = [reply for reply in replies if reply["state"] == layout.TRIGGER_FAILED]
    if failed and len(failed) == len(replies):
        raise StepscopeError(f"{run}: no window was recorded, because {failed[0]['reason']}")
    waiting = _expected_replies(replies) - len(saved) - len(failed)
    warnings = []
    if failed:
        message = f"A rank recorded no window, because {failed[0]['reason']}."
        warnings.append(warning(TRIGGER_FAILED, message, len(failed)))
    if not replies:
        message = "No process has answered yet. One does once it has made a few steps."
        warnings.append(warning(TRIGGER_UNANSWERED, message))
    if len({reply["start"] for reply in saved}) > 1:
        message = "Some ranks saw the request late, so the windows are of different steps."
        warnings.append(warning(TRIGGER_UNEVEN, message))
    return {
        "trigger": number,
        "state": "waiting" if waiting else "saved",
        "saved": len(saved),
        "waiting": waiting,
        "command": f"stepscope summary {shlex.quote(str(run))} --trigger {number}",
        **table_of(TriggerRow, list(map(_row, replies)), warnings),
    }


def _row(reply: _Reply) -> TriggerRow:
    return {
        "rank": reply.get("rank", 0),
        "process": reply.get("process"),
        "state": reply["state"],
        "steps": reply.get("steps"),
        "reason": reply.get("reason"),
    }
