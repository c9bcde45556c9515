"""Runs a program under a real Nsight Systems."""

import os
import shutil
import subprocess
import sys

import pytest

import programs

needs_nsys = pytest.mark.skipif(not shutil.which("nsys"), reason="needs nsys on the PATH")


def under_nsys(folder, body, *flags):
    """Gives the program's recording, whose profile is read from Nsight's report."""
    script = programs.write(folder, body, programs.PRELUDE + "import stepscope\n")
    command = ["nsys", "profile", *flags, "-o", folder / "report", sys.executable, script]
    variables = os.environ | {"STEPSCOPE_RUNS": str(folder / "runs")}
    process = subprocess.run(command, capture_output=True, text=True, timeout=240, env=variables)
    assert process.returncode == 0 and "StepscopeWarning" not in process.stdout + process.stderr, process
    return programs.Recorded(script, folder / "report.nsys-rep", process)
