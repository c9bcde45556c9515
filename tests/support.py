"""What tests of every area share."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
TRACES = ROOT.parent / "shared" / "traces"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
STEPSCOPE = [sys.executable, "-m", "stepscope"]

needs_traces = pytest.mark.skipif(not TRACES.is_dir(), reason="the public traces are not in ../shared/traces")


def stepscope(*arguments, **options):
    """Run the command line as its own process."""
    return subprocess.run([*STEPSCOPE, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options)


def stepscope_json(*arguments):
    finished = stepscope(*arguments, "--format", "json")
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def warning_counts(result):
    return {warning["code"]: warning["count"] for warning in result["warnings"]}
