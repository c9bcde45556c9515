"""Runs small programs under `stepscope run`, and under plain Python to compare."""

import gzip
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import stepscope
import support
import warm_python

MS = 1_000_000
# The stand-in shows the same file, but is known to be still asleep when the warm interpreter forks.
HAS_A_DRIVER = os.path.exists("/dev/nvidiactl") and not support.ON_THE_STANDIN

# In so short a program only imports cause full collections, for half a second. The young ones still run.
PRELUDE = """\
import gc, os, sys, time
gc.set_threshold(*gc.get_threshold()[:2], 10**6)
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
torch.set_num_threads(1)
def batches(count, size=8):
    return DataLoader(TensorDataset(torch.randn(count * size, 4)), batch_size=size)
def mlp():
    return nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4))
"""


def write(folder, body, prelude=PRELUDE, name="program.py"):
    script = folder / name
    script.write_text(prelude + textwrap.dedent(body))
    return script


def plain(script, *arguments, **options):
    command = [sys.executable, str(script), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def bare(script, **options):
    """A job's unrecorded twin, for comparing what they print. Its memory and its exit are not a real process's."""
    return plain(script, **options) if HAS_A_DRIVER else warm_python.run(script, **options)


def _complaints(process):
    return process.complaints if isinstance(process, warm_python.Launched) else process.stderr


@dataclass
class Recorded:
    script: Path
    folder: Path
    process: subprocess.CompletedProcess

    @cached_property
    def profile(self):
        return stepscope.load(self.folder)

    @cached_property
    def warnings(self):
        return support.warning_counts(self.profile.summary())

    @property
    def steps(self):
        return self.profile.steps().rows

    @property
    def kinds(self):
        """A letter per step: t for train, e for eval, i for inference, o for other."""
        return "".join(step["kind"][0] for step in self.steps)

    @property
    def programs_stderr(self):
        return _complaints(self.process).partition("\nstepscope\n")[0]

    @property
    def stored(self):
        """All the text that the job wrote."""
        files = (self.folder / "processes").rglob("*.json*")
        return b"".join((gzip.decompress if it.suffix == ".gz" else bytes)(it.read_bytes()) for it in files).decode()

    def sql(self, query):
        return [tuple(row.values()) for row in self.profile.sql(query).rows]

    def calls(self, operator):
        return sum(row["calls"] for row in self.profile.ops().rows if row["name"] == operator)

    def line(self, marker):
        """The number of the script's line that ends in `# marker`."""
        lines = self.script.read_text().splitlines()
        (number,) = [number for number, text in enumerate(lines, 1) if text.endswith(f"# {marker}")]
        return number


def record(folder, body, *flags, status=0, prelude=PRELUDE, may_fail=False, report=False, fresh=False, **options):
    """`fresh` starts real processes, for tests of how stepscope gets into a job and out of it."""
    script = write(folder, body, prelude)
    arguments = "-o", folder / "run", *["--no-report"] * (not report), *flags, script
    if fresh or not prelude.startswith(PRELUDE) or "env" in options or HAS_A_DRIVER:
        process = support.stepscope("run", *arguments, **options)
    else:
        process = warm_python.stepscope_run(*arguments, **options)
    assert process.returncode == status, process.stderr
    assert may_fail or "switched off" not in _complaints(process), process.stderr
    return Recorded(script, folder / "run", process)
