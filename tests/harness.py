"""Runs one program bare and under the real launcher, and demands that it cannot tell the difference."""

import json
import os
import re
import signal
import subprocess
import sys

import programs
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


def compare(folder, body, *flags, prelude=_PRELUDE, more_memory=80 * MIB, drive=None, **options):
    """Returns the recorded run. `drive` is given each process as it starts, and may read its first line."""
    script = programs.write(folder, body, _EPILOGUE + prelude)
    launcher = [*STEPSCOPE, "run", "-o", folder / "run", "--no-report", *map(str, flags)]
    bare, bare_ending = _run([sys.executable, script], folder / "bare.json", drive, options)
    under, ending = _run([*launcher, script], folder / "recorded.json", drive, options)
    run = programs.Recorded(script, folder / "run", under)
    assert (under.stdout, under.returncode) == (bare.stdout, bare.returncode), under.stderr
    assert _messages(run.programs_stderr) == _messages(bare.stderr)
    assert ending.keys() == bare_ending.keys()
    if ending:
        assert ending["random numbers"] == bare_ending["random numbers"]
        assert ending["peak"] - bare_ending["peak"] < more_memory
    return run


def _run(command, ending, drive, options):
    environment = options.get("env", os.environ) | {"ENDING": str(ending)}
    with start_in_own_session(command, **options | {"env": environment}) as process:
        try:
            if drive:
                drive(process)
            printed = process.communicate(timeout=200)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    finished = subprocess.CompletedProcess(command, process.returncode, *printed)
    return finished, json.loads(ending.read_text()) if ending.exists() else {}


def _messages(stderr):
    """Kineto's lines begin with the time and the process. Some come only at its first use, which may be ours."""
    lines = (line for line in stderr.splitlines() if not re.search("External init callback|gpuGetDeviceCount", line))
    return [re.sub(r"^(USDT:|\[W).*?\] ", "", line) for line in lines]
