"""The five drop-ins and the frameworks' adapters, on a GPU."""

import gzip
import json
from textwrap import dedent

import pytest
import torch

import programs
import stepscope
import support
from gpus import LOOP, cupti_is_attached, record, sines_by_step
from stepscope.capture import current
from stepscope.compat import mxnet as mx
from stepscope.compat import pyprof, torch_profiler, xformers


@pytest.fixture
def x():
    matrix = torch.ones(512, 512, device="cuda")
    matrix.sin().sum().item()
    yield matrix
    assert not cupti_is_attached()


def sines(source):
    return sum(sines_by_step(stepscope.load(source)).values())


def alone(folder, body):
    """In a process of its own, so that the first session of torch's profiler is the one under test."""
    finished = programs.bare(programs.write(folder, LOOP + dedent(body)), cwd=folder)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])


def test_torchs_profiler_has_torchs_kernels_and_calls(x):
    def rows(make_profile):
        with make_profile() as profile:
            for _ in range(3):
                x.sin()
            torch.cuda.synchronize()
        averages = profile.key_averages()
        return {(row.key, row.count, row.self_device_time_total > 0) for row in averages if "sin" in row.key}

    assert rows(torch.profiler.profile) == (ours := rows(torch_profiler.profile))
    assert [row[1:] for row in ours] == [(3, True)] * 2  # the operator and its kernel


def test_each_cycle_of_torchs_schedule_has_its_kernels(x):
    counts, schedule = [], torch_profiler.schedule(wait=0, warmup=1, active=2, repeat=3)

    def count(profile):
        counts.append(sum("sin_kernel" in event.name for event in profile.events()))

    with torch_profiler.profile(schedule=schedule, on_trace_ready=count) as profile:
        for _ in range(20):
            x.sin()
            profile.step()
        assert not cupti_is_attached()
    assert counts == [2, 2, 2]


@pytest.mark.parametrize("first", ["train(1)", "torch.ones(1).sin"], ids=["GPU in use", "GPU untouched"])
def test_a_first_profile_of_the_cpu_alone_costs_later_ones_no_kernels(tmp_path, private_runs, first):
    body = f"""
        from stepscope.compat import torch_profiler
        step = {first}
        with torch_profiler.profile(activities=[torch_profiler.ProfilerActivity.CPU]):
            step()
        say(is_attached() or False, sines_in_own_profile(make_step()))
    """
    assert alone(tmp_path, body) == [False, 1]
    (run,) = private_runs.iterdir()
    assert "kernels_lost" not in support.warning_counts(stepscope.load(run).summary())


def test_xformers_gets_kernels_after_its_memory_profiler(tmp_path):
    body = """
        from stepscope.compat import xformers
        step = make_step()
        schedule = [(xformers.profiler.MemSnapshotsProfiler, 0, 2), (xformers.profiler.PyTorchProfiler, 3, 5)]
        with xformers.profiler.profile("output", schedule=schedule):
            for _ in range(6):
                step()
                xformers.profiler.step()
        say(is_attached() or False)
    """
    assert alone(tmp_path, body) == [False]
    (trace,) = tmp_path.glob("output/**/*.pt.trace.json.gz")
    assert sines(trace) == 2
    assert len(list(tmp_path.glob("output/**/*memory_trace_plot*.html"))) == 1


def test_xformers_finds_slow_operators_by_their_kernels(x, tmp_path):
    with xformers.profiler.profile(tmp_path, schedule=[(xformers.profiler.DetectSlowOpsProfiler, 0, 1)]):
        x.sin()
        xformers.profiler.step()
    (table,) = tmp_path.glob("**/*ops*.json")
    assert [row["total_time_ms"] > 0 for row in json.loads(table.read_text()) if "sin" in row["op"]] == [True]


def test_mxnets_profiler_writes_the_kernels(x, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mx.profiler.set_config(filename=str(tmp_path / "profile.json"), aggregate_stats=True)
    mx.profiler.set_state("run")
    x.sin()
    mx.profiler.pause()
    x.sin()
    mx.profiler.resume()
    x.sin()
    mx.profiler.set_state("stop")
    mx.profiler.dump()
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    gpus = {each["pid"] for each in events if each["ph"] == "M" and each["args"]["name"].startswith("gpu")}
    assert sum(each["ph"] == "B" and each["pid"] in gpus and "sin" in each["name"] for each in events) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pyprofs_profiler_saves_the_kernels_between_start_and_stop(x, private_runs):
    pyprof.init()
    with pyprof.emit_nvtx():
        x.sin()
        pyprof.profiler.start()
        x.sin()
        pyprof.profiler.stop()
    current.session.stop()  # as the process's exit would
    (run,) = private_runs.iterdir()
    assert sines(run) == 1


@pytest.mark.slow
def test_rays_worker_profiler_hands_over_the_kernels(tmp_path):
    pytest.importorskip("ray", reason="needs Ray")
    body = """
        from pathlib import Path
        from stepscope.compat import torch_profiler
        from stepscope.compat.ray import TorchWorkerProfiler
        step, worker = train(1), TorchWorkerProfiler("traces")
        with torch_profiler.profile(on_trace_ready=worker.trace_handler):
            step()
        (((_, content),),) = worker.get_and_clear_profile_traces().values()
        say(Path("handed.json.gz").write_bytes(content))
    """
    alone(tmp_path, body)
    assert sines(tmp_path / "handed.json.gz") == 1
    assert b"cuda_sync" not in gzip.decompress((tmp_path / "handed.json.gz").read_bytes())


FRAMEWORKS = {
    "transformers": """
def fit(is_adapted):
    from transformers import Trainer, TrainingArguments
    from stepscope.compat.transformers import StepscopeCallback
    class Model(nn.Sequential):
        def forward(self, x, labels):
            return {"loss": super().forward(x).sum()}
    data = [{"x": torch.ones(4), "labels": 0}] * 80
    arguments = TrainingArguments("output", num_train_epochs=1, report_to=[], save_strategy="no", disable_tqdm=True)
    arguments._n_gpu = 1
    callbacks = [StepscopeCallback("adapted")] * is_adapted
    Trainer(Model(nn.Linear(4, 4), Sine()), arguments, train_dataset=data, callbacks=callbacks).train()
""",
    "lightning": """
def fit(is_adapted):
    import lightning
    from stepscope.compat.lightning import StepscopeProfiler
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), Sine())
        def training_step(self, batch):
            return self.layers(batch[0]).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "devices": 1}
    profiler = StepscopeProfiler("adapted") if is_adapted else None
    lightning.Trainer(max_epochs=1, accelerator="cuda", profiler=profiler, **options).fit(Model(), batches(10))
""",
    "accelerate": """
def fit(_):
    from accelerate import Accelerator
    accelerator, model = Accelerator(), nn.Sequential(nn.Linear(4, 4), Sine())
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01), batches(10))
    for (x,) in loader:
        accelerator.backward(model(x).sum())
        optimizer.step()
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("library", FRAMEWORKS)
def test_an_unchanged_framework(tmp_path, library):
    pytest.importorskip(library, reason=f"needs {library}")
    run = record(tmp_path, FRAMEWORKS[library] + "fit(False); say(is_attached() or False)", cwd=tmp_path)
    assert (run.kinds, run.process.stdout.splitlines()[-1]) == ("t" * 10, "[false]")
    assert sines_by_step(run.profile) == {5: 1, 6: 1, 7: 1}


@pytest.mark.slow
@pytest.mark.parametrize("library", ["transformers", "lightning"])
def test_a_frameworks_adapter_gets_kernels_after_its_memory_window(tmp_path, library):
    pytest.importorskip(library, reason=f"needs {library}")
    assert alone(tmp_path, FRAMEWORKS[library] + "fit(True); say(is_attached() or False)") == [False]
    profile = stepscope.load(tmp_path / "adapted")
    assert sines_by_step(profile) == {5: 1, 6: 1, 7: 1}
    assert profile.memory().device == 0
    assert "kernels_lost" not in support.warning_counts(profile.summary())
