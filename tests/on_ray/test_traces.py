"""The two classes of Ray's former profiler, on real traces but without a Train job."""

import gzip
import json
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from stepscope import StepscopeError
from stepscope.compat import torch_profiler

KEY = "_train_torch_profiler"


@pytest.fixture
def compat(ray_train):
    import stepscope.compat.ray

    return stepscope.compat.ray


def record(worker, steps, at_exit=lambda: None, profile=torch.profiler.profile):
    every_step = torch.profiler.schedule(wait=0, warmup=0, active=1)
    with profile(schedule=every_step, on_trace_ready=worker.trace_handler) as profiler:
        for _ in range(steps):
            torch.ones(2).neg()
            profiler.step()
        at_exit()


def operators(traces):
    def named(content):
        return {event.get("name") for event in json.loads(gzip.decompress(content))["traceEvents"]}

    return {name.split(".")[0]: named(content) & {"aten::neg", "aten::cos"} for name, content in traces}


def report(ray_train, callbacks, metrics):
    context = SimpleNamespace(run_config=ray_train.RunConfig(callbacks=callbacks))
    for callback in callbacks:
        callback.after_report(context, metrics, None)


@pytest.mark.parametrize("profile", [torch.profiler.profile, torch_profiler.profile])
def test_traces_are_handed_over_once_and_work_after_the_last_step_is_kept_apart(compat, tmp_path, profile):
    worker = compat.TorchWorkerProfiler(tmp_path / "traces")
    assert worker.get_and_clear_profile_traces() == {KEY: []}
    record(worker, 2, profile=profile)
    neg = {"aten::neg"}
    assert operators(worker.get_and_clear_profile_traces()[KEY]) == {"worker_0_epoch_1": neg, "worker_0_epoch_2": neg}
    assert worker.get_and_clear_profile_traces() == {KEY: []}

    record(worker, 1, torch.ones(2).cos, profile)
    later = {"worker_0_epoch_1_2": neg, "worker_0_epoch_1_3": {"aten::cos"}}
    assert operators(worker.get_and_clear_profile_traces()[KEY]) == later
    assert list(worker.trace_dir.iterdir()) == []


def test_jobs_that_share_a_folder_keep_their_own_traces(compat, tmp_path):
    first = compat.TorchWorkerProfiler(tmp_path)
    record(first, 1)
    second = pickle.loads(pickle.dumps(first))
    record(second, 0, torch.ones(2).cos)
    assert operators(first.get_and_clear_profile_traces()[KEY]) == {"worker_0_epoch_1": {"aten::neg"}}
    assert operators(second.get_and_clear_profile_traces()[KEY]) == {"worker_0_epoch_0": {"aten::cos"}}


def test_a_trace_is_small_in_rays_log(compat, tmp_path):
    worker = compat.TorchWorkerProfiler(tmp_path)
    record(worker, 1)
    assert len(repr(pickle.loads(pickle.dumps(worker.get_and_clear_profile_traces())))) < 120


def test_callbacks_write_their_ranks_and_replace_nothing(compat, ray_train, tmp_path, capfd):
    def metrics(content):
        return [{"loss": 1, KEY: [(f"worker_{rank}_epoch_1.pt.trace.json.gz", content)]} for rank in range(2)]

    second_rank = compat.TorchTensorboardProfilerCallback(tmp_path / "second", workers_to_log=[1, 5])
    every_rank = compat.TorchTensorboardProfilerCallback(tmp_path / "every")
    report(ray_train, [second_rank, every_rank], metrics(b"before"))
    report(ray_train, [second_rank], restarted := metrics(b"after"))
    report(ray_train, [every_rank], [{"loss": 1}, {KEY: [("worker_1_epoch_2.pt.trace.json", "{}")]}])

    assert restarted == [{"loss": 1}] * 2
    assert {file.name: file.read_bytes() for file in second_rank.logdir.iterdir()} == {
        "worker_1_epoch_1.pt.trace.json.gz": b"before",
        "worker_1_epoch_1_2.pt.trace.json.gz": b"after",
    }
    assert len(list(every_rank.logdir.iterdir())) == 3
    assert gzip.decompress((every_rank.logdir / "worker_1_epoch_2.pt.trace.json.gz").read_bytes()) == b"{}"
    assert capfd.readouterr().err.count("workers_to_log names [5], but the ranks are 0 to 1") == 1


def test_a_folder_that_cannot_be_written_is_refused_at_first_and_only_reported_later(
    compat, ray_train, tmp_path, capfd
):
    folder = tmp_path / "folder"
    worker, callback = compat.TorchWorkerProfiler(folder), compat.TorchTensorboardProfilerCallback(folder)
    folder.rmdir()
    folder.touch()
    record(worker, 1)
    report(ray_train, [callback], [{KEY: [("name", b"")]}])
    told = capfd.readouterr().err
    assert "worker_0_epoch_1.pt.trace.json.gz could not be saved" in told
    assert "name could not be written" in told
    for kind in (compat.TorchWorkerProfiler, compat.TorchTensorboardProfilerCallback):
        with pytest.raises(StepscopeError, match=f"cannot create .* {folder}: File exists"):
            kind(folder)


@pytest.mark.parametrize(("given", "error"), [("0", TypeError), (1.5, TypeError), ([], ValueError), (-1, ValueError)])
def test_bad_ranks_are_refused(compat, given, error):
    with pytest.raises(error, match="workers_to_log"):
        compat.TorchTensorboardProfilerCallback(workers_to_log=given)


def test_without_ray_the_import_gives_one_error_that_names_the_extra():
    program = "import sys; sys.modules['ray'] = None; import stepscope.compat.ray"
    told = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60).stderr
    assert told.count("Traceback") == 1
    assert told.splitlines()[-1].startswith("ImportError: stepscope.compat.ray needs Ray Train V2; install stepscope")
