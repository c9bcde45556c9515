"""Runs the doctor's job on each kind of device that a Python has, recorded as `stepscope run` would record it."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from stepscope.api.after_job import load_finished
from stepscope.contract import __version__
from stepscope.contract.errors import StepscopeError
from stepscope.contract.layout import DEFAULT_WINDOW
from stepscope.contract.results import columns_of
from stepscope.doctor.checks import CHECKS, REPORT_IT, RecordedJob
from stepscope.doctor.result import CheckRow, DoctorResult, Versions
from stepscope.launch import folder, job

if TYPE_CHECKING:
    from stepscope.doctor.job import JobEnvironment, KnownAnswers

_JOB = Path(__file__).with_name("job.py")
_HUNG_SECONDS = 50


class _JobFailed(Exception):
    pass


def examine(python: list[str]) -> DoctorResult:
    """Run every check. `python` is the command that starts the interpreter."""
    versions = Versions(stepscope=__version__, python=None, torch=None, cuda=None, driver=None, rocm=None)
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:
        script = [*python, shutil.copy(_JOB, scratch)]  # Inside the package, its lines would not count as a user's.
        try:
            environment: JobEnvironment = _output_of(script, os.environ)
        except _JobFailed as failure:
            rows = [_row(None, "environment", "fail", str(failure), "Name a Python that can import torch.")]
        else:
            versions = {"stepscope": __version__, **environment["versions"]}
            rows = list(_all_devices(script, environment))
    passed = all(row["result"] != "fail" for row in rows)
    return {"passed": passed, "versions": versions, "columns": columns_of(CheckRow), "rows": rows, "warnings": []}


def _all_devices(script: list[str], environment: JobEnvironment) -> Iterator[CheckRow]:
    if tuple(map(int, environment["versions"]["python"].split(".")[:2])) < (3, 11):
        yield _row(None, "environment", "fail", "this Python is too old to be recorded", "Use Python 3.11 or newer.")
        return
    for name, device in ({"CPU": "cpu"} | environment["gpus"]).items():
        yield from _one_device(script, name, device)
    if not environment["gpus"]:
        is_built = environment["versions"]["cuda"] or environment["versions"]["rocm"]
        yield from _skipped("GPU", "torch sees no GPU" if is_built else "this torch is not built for CUDA or ROCm")
    for name in environment["others"]:
        yield from _skipped(name.upper(), "stepscope does not trace this kind of device")


def _one_device(script: list[str], name: str, device: str) -> Iterator[CheckRow]:
    with tempfile.TemporaryDirectory(prefix="stepscope-") as scratch:
        manifest = {"command": ["doctor"], "launcher_pid": os.getpid(), "window": DEFAULT_WINDOW._asdict()}
        run = folder.create(Path(scratch), "doctor", force=False, manifest=manifest)
        try:
            known: KnownAnswers = _output_of([*script, device], job.environment(run))
            folder.close(run, 0, job.describe(0))
            recorded = RecordedJob(load_finished(run), known, on_gpu=device != "cpu")
        except (_JobFailed, StepscopeError) as failure:
            remedy = f"If other programs of torch run on this device, and it has memory to spare: {REPORT_IT}"
            yield _row(name, "job", "fail", str(failure), remedy)
            yield from _skipped(name, "the job failed")
            return
        for check, judge in CHECKS.items():
            detail, remedy_if_failed = judge(recorded)
            label = "operators" if (check, device) == ("kernels", "cpu") else check
            yield _row(name, label, "fail" if remedy_if_failed else "pass", detail, remedy_if_failed)


def _output_of(command: list[str], environment: Mapping[str, str]) -> Any:
    """Run the script, and return the JSON that it printed."""
    pipe = subprocess.PIPE
    try:
        # The job gets a process group of its own, so that its children are ended with it if it hangs.
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, process_group=0
        )
    except OSError as error:
        raise StepscopeError(f"cannot start {command[0]}: {error.strerror}") from None
    with process:
        try:
            printed, errors = process.communicate(timeout=_HUNG_SECONDS)
        except BaseException as error:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            if isinstance(error, subprocess.TimeoutExpired):
                raise _JobFailed(f"no answer within {_HUNG_SECONDS} s") from None
            raise
    answers = [line for line in printed.splitlines() if line.startswith((b'{"versions"', b'{"steps"'))]
    if process.returncode or not answers:
        error_lines = errors.decode(errors="replace").strip().splitlines()
        cause = next(
            (line for line in reversed(error_lines) if "Error" in line), error_lines[-1] if error_lines else ""
        )
        raise _JobFailed(f"{job.describe(process.returncode)}: {cause or 'it gave no answer'}")
    return json.loads(answers[-1])


def _skipped(device: str, reason: str) -> Iterator[CheckRow]:
    return (_row(device, check, "skipped", reason, None) for check in CHECKS)


def _row(
    device: str | None, check: str, result: Literal["pass", "fail", "skipped"], detail: str, remedy: str | None
) -> CheckRow:
    return {"device": device, "check": check, "result": result, "detail": detail, "remedy": remedy}
