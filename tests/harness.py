"""Runs one program bare and under the real launcher, and demands that it cannot tell the difference."""

import json
import os
import re
import signal
import subprocess
import sys
from unittest import mock

import programs
import warm_python
from support import STEPSCOPE, start_in_own_session

MIB = 1 << 20

TRAINING = """\
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def step():
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""
# The first optimizer imports Dynamo, which takes seconds.
BACKWARD_ONLY = """\
model = mlp()
def step():
    model.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
"""
_PRELUDE = programs.PRELUDE + BACKWARD_ONLY

# What the process has become by its end. Forked children inherit the handler, and stay silent.
_EPILOGUE = """\
import atexit, gc, hashlib, json, os, random, sys
random.seed(0)
def _describe_process(pid=os.getpid()):
    if os.getpid() == pid:
        state = repr((random.getstate(), "torch" in sys.modules and sys.modules["torch"].get_rng_state().tolist()))
        peak = next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM"))
        with open(os.environ["ENDING"], "w") as file:
            json.dump({"random numbers": hashlib.sha256(state.encode()).hexdigest(), "peak": peak}, file)
    if "STEPSCOPE_RUN_FOLDER" not in os.environ:
        gc.freeze()  # which only shortens the bare program's exit
atexit.register(_describe_process)
"""


def compare(folder, body, *flags, prelude=_PRELUDE, more_memory=80 * MIB, drive=None, fresh=True, **options):
    """Returns the recorded run. `drive` is given each process as it starts, and may read its first line.

    Without `fresh`, both are forks that have imported torch. That is for harm that is done between a job's start and
    its end.
    """
    script = programs.write(folder, body, _EPILOGUE + prelude)
    arguments = ["-o", folder / "run", "--no-report", *map(str, flags), script]
    if fresh or programs.HAS_A_DRIVER:
        bare, bare_ending = _with_ending(folder / "bare.json", _run, [sys.executable, script], drive, **options)
        under, ending = _with_ending(folder / "recorded.json", _run, [*STEPSCOPE, "run", *arguments], drive, **options)
    else:
        bare, bare_ending = _with_ending(folder / "bare.json", warm_python.run, script, **options)
        under, ending = _with_ending(folder / "recorded.json", warm_python.stepscope_run, *arguments, **options)
        assert ending
    run = programs.Recorded(script, folder / "run", under)
    assert (under.stdout, under.returncode) == (bare.stdout, bare.returncode), under.stderr
    assert _messages(run.programs_stderr) == _messages(bare.stderr)
    assert ending.keys() == bare_ending.keys()
    if ending:
        assert ending["random numbers"] == bare_ending["random numbers"]
        assert ending["peak"] - bare_ending["peak"] < more_memory
    return run


def _with_ending(file, run, *arguments, **options):
    with mock.patch.dict(os.environ, ENDING=str(file)):
        finished = run(*arguments, **options)
    return finished, json.loads(file.read_text()) if file.exists() else {}


def _run(command, drive, **options):
    with start_in_own_session(command, **options) as process:
        try:
            if drive:
                drive(process)
            printed = process.communicate(timeout=200)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return subprocess.CompletedProcess(command, process.returncode, *printed)


def _messages(stderr):
    """Kineto's lines begin with the time and the process. Some come only at its first use, which may be ours."""
    lines = (line for line in stderr.splitlines() if not re.search("External init callback|gpuGetDeviceCount", line))
    return [re.sub(r"^(USDT:|\[W).*?\] ", "", line) for line in lines]
