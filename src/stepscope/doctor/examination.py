"""Runs the doctor's job on each kind of device that a Python has, recorded as `stepscope run` would record it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from stepscope.analyses.table import Data
from stepscope.api.after_job import load_finished
from stepscope.contract import __version__
from stepscope.contract.errors import StepscopeError
from stepscope.doctor.checks import CHECKS, REPORT_IT, RecordedJob
from stepscope.launch import folder, job
from stepscope.store.database import Row

_JOB = Path(__file__).with_name("job.py")
_HUNG_SECONDS = 50
_COLUMNS = ("device", "check", "result", "detail", "remedy")


class _JobFailed(Exception):
    pass


def examine(python: list[str], window: Data) -> Data:
    """`python` is the command that starts the interpreter, and `window` the settings of a default run."""
    versions = {"stepscope": __version__} | dict.fromkeys(("python", "torch", "cuda", "driver", "rocm"))
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:
        script = [*python, shutil.copy(_JOB, scratch)]  # within stepscope its lines would not count as a user's
        try:
            described = _answer_of(script, os.environ)
        except _JobFailed as failure:
            rows = [_row(None, "environment", "fail", str(failure), "Name a Python that can import torch.")]
        else:
            versions |= described["versions"]
            rows = list(_all_devices(script, window, described))
    passed = all(row["result"] != "fail" for row in rows)
    return {"passed": passed, "versions": versions, "columns": list(_COLUMNS), "rows": rows, "warnings": []}


def _all_devices(script: list[str], window: Data, described: Data) -> Iterator[Row]:
    if tuple(map(int, described["versions"]["python"].split(".")[:2])) < (3, 11):
        yield _row(None, "environment", "fail", "this Python is too old to be recorded", "Use Python 3.11 or newer.")
        return
    for name, device in ({"CPU": "cpu"} | described["gpus"]).items():
        yield from _one_device(script, window, name, device)
    if not described["gpus"]:
        is_built = described["versions"]["cuda"] or described["versions"]["rocm"]
        yield from _skipped("GPU", "torch sees no GPU" if is_built else "this torch is not built for CUDA or ROCm")
    for name in described["others"]:
        yield from _skipped(name.upper(), "stepscope does not trace this kind of device")


def _one_device(script: list[str], window: Data, name: str, device: str) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:
        manifest = {"command": ["doctor"], "launcher_pid": os.getpid(), "window": window}
        run = folder.create(Path(scratch), "doctor", force=False, manifest=manifest)
        try:
            known = _answer_of([*script, device], job.environment(run))
            folder.close(run, 0, job.describe(0))
            evidence = RecordedJob(load_finished(run), known, on_gpu=device != "cpu")
        except (_JobFailed, StepscopeError) as failure:
            remedy = f"If other programs of torch run on this device, and it has memory to spare: {REPORT_IT}"
            yield _row(name, "job", "fail", str(failure), remedy)
            yield from _skipped(name, "the job failed")
            return
        for check, judge in CHECKS.items():
            detail, remedy_if_failed = judge(evidence)
            label = "operators" if (check, device) == ("kernels", "cpu") else check
            yield _row(name, label, "fail" if remedy_if_failed else "pass", detail, remedy_if_failed)


def _answer_of(command: list[str], environment: Mapping[str, str]) -> Data:
    pipe = subprocess.PIPE
    try:
        # In a group of its own, so that a child of a job that hangs is ended with it.
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, process_group=0
        )
    except OSError as error:
        raise StepscopeError(f"cannot start {command[0]}: {error.strerror}") from None
    with process:
        try:
            printed, complaints = process.communicate(timeout=_HUNG_SECONDS)
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                raise _JobFailed(f"no answer within {_HUNG_SECONDS} s") from None
            raise
    answers = [line for line in printed.splitlines() if line.startswith((b'{"versions"', b'{"steps"'))]
    if process.returncode or not answers:
        last_words = complaints.decode(errors="replace").strip().splitlines()
        cause = next((line for line in reversed(last_words) if "Error" in line), last_words[-1] if last_words else "")
        raise _JobFailed(f"{job.describe(process.returncode)}: {cause or 'it gave no answer'}")
    answer: Data = json.loads(answers[-1])
    return answer


def _skipped(device: str, reason: str) -> Iterator[Row]:
    return (_row(device, check, "skipped", reason, None) for check in CHECKS)


def _row(*values: str | None) -> Row:
    return dict(zip(_COLUMNS, values, strict=True))
