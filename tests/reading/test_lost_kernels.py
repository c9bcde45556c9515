"""A stored run of a real GPU, with what a failing CUPTI would have left out of its trace."""

import gzip
import json
import shutil

import pytest

import stepscope
from reading.terminal import command
from support import ROOT, warning_counts

OF_THE_DEVICE = {"kernel", "gpu_memcpy", "gpu_memset", "gpu_user_annotation"}


@pytest.mark.parametrize(
    "missing", [set(), OF_THE_DEVICE, OF_THE_DEVICE | {"cuda_runtime", "cuda_driver"}], ids=["none", "kernels", "all"]
)
@pytest.mark.slow(keep=1)
def test_a_window_without_kernels_is_a_failed_recording(tmp_path, missing):
    run = shutil.copytree(ROOT / "tests/fixtures/demo-on-h200", tmp_path / "run")
    (path,) = run.glob("processes/*/window-0.trace.json.gz")
    trace = json.loads(gzip.decompress(path.read_bytes()))
    trace["traceEvents"] = [event for event in trace["traceEvents"] if event.get("cat") not in missing]
    path.write_bytes(gzip.compress(json.dumps(trace).encode()))
    assert ("kernels_lost" in warning_counts(stepscope.load(run).summary())) == bool(missing)
    assert not missing or "No known fault" not in command("summary", run)[1]
