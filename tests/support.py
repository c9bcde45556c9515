"""What tests of every area share."""

import ctypes
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
TRACES = ROOT.parent / "shared" / "traces"
SKILL = ROOT / "src" / "stepscope" / "SKILL.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md")), SKILL]
STEPSCOPE = [sys.executable, "-m", "stepscope"]
ON_THE_STANDIN = hasattr(ctypes.CDLL(None), "standin_freeze")

needs_traces = pytest.mark.skipif(not TRACES.is_dir(), reason="the public traces are not in ../shared/traces")


def stepscope(*arguments, **options):
    """Run the command line as its own process."""
    return subprocess.run([*STEPSCOPE, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)


def start_in_own_session(command, **options):
    """With Ctrl-C as a terminal's job has it, even where the tests run in the background and ignore it."""
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def stepscope_json(*arguments):
    finished = stepscope(*arguments, "--format", "json")
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def warning_counts(result):
    return {warning["code"]: warning["count"] for warning in result["warnings"]}
