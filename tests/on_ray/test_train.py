"""Real Ray Train jobs with two workers. Each takes seconds to start, so tests share them."""

import gzip
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import stepscope
from support import stepscope_json, warning_counts

STEPS = 12


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))


def examples(rank):
    return torch.randn(STEPS * 4, 8, generator=torch.Generator().manual_seed(rank))


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()


def train_then_profile(config):
    import ray.train.torch

    from stepscope.compat.ray import TorchWorkerProfiler

    rank = ray.train.get_context().get_world_rank()
    model, optimizer = ray.train.torch.prepare_model(config["model"]), config["optimizer"]
    for batch in torch.utils.data.DataLoader(examples(rank), batch_size=4, num_workers=1):
        train_step(model, optimizer, batch)
    weights = model.module[0].weight.tolist()

    stepscope.pause()
    profiler = TorchWorkerProfiler()
    every_step = torch.profiler.schedule(wait=0, warmup=0, active=1)
    with torch.profiler.profile(schedule=every_step, on_trace_ready=profiler.trace_handler) as profile:
        for epoch in range(3):
            train_step(model, optimizer, batch)
            profile.step()
            with tempfile.TemporaryDirectory() as folder:
                checkpoint = ray.train.Checkpoint.from_directory(folder) if rank == 0 else None
                metrics = {"epoch": epoch, "weights": weights}
                ray.train.report({**metrics, **profiler.get_and_clear_profile_traces()}, checkpoint=checkpoint)
    ray.train.report(profiler.get_and_clear_profile_traces())


def make_trainer(function, folder, config=None, **run_options):
    import ray.train.torch

    (folder / "workers").mkdir()
    on_workers = {"env_vars": {"TMPDIR": str(folder / "workers")}}
    return ray.train.torch.TorchTrainer(
        function,
        train_loop_config=config,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig("job", str(folder / "storage"), worker_runtime_env=on_workers, **run_options),
    )


@pytest.fixture(scope="module")
def ray_train(cluster):
    import ray.train

    # Workers cannot import this module.
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.1")
        patch.setenv("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
        yield ray.train
    ray.cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def job(ray_train, tmp_path_factory):
    from stepscope.compat.ray import TorchTensorboardProfilerCallback, fit

    folder, model = tmp_path_factory.mktemp("job"), make_model()
    config = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    trainer = make_trainer(train_then_profile, folder, config, callbacks=[TorchTensorboardProfilerCallback()])
    result = fit(trainer, folder / "run")
    traces = folder / "storage" / "job" / "pytorch_profiler"
    return SimpleNamespace(folder=folder, run=folder / "run", traces=traces, trainer=trainer, result=result, **config)


def test_each_trace_is_delivered_once_and_the_one_at_exit_replaces_nothing(job):
    names = [f"worker_{rank}_epoch_{step}.pt.trace.json.gz" for rank in (0, 1) for step in (1, 2, 3)]
    assert sorted(file.name for file in job.traces.iterdir()) == names
    for name in names:
        trace = json.loads(gzip.decompress((job.traces / name).read_bytes()))
        assert trace["distributedInfo"]["rank"] == int(name.split("_")[1])
        assert sum(event.get("name") == "aten::addmm" for event in trace["traceEvents"]) == 2


def test_the_delivered_traces_open_as_a_folder(job):
    assert stepscope_json("summary", job.traces)["step_ns"] > 0
    rows = stepscope.load(job.traces).sql("SELECT rank, count(*) AS steps FROM steps GROUP BY rank ORDER BY rank")
    assert [(row["rank"], row["steps"]) for row in rows["rows"]] == [(0, 3), (1, 3)]


def test_traces_stay_out_of_the_result_and_of_rays_record_of_checkpoints(job):
    assert sorted(job.result.metrics) == ["epoch", "weights"]
    assert (job.result.metrics["epoch"], len(job.result.best_checkpoints)) == (2, 3)
    assert (job.traces.parent / "checkpoint_manager_snapshot.json").stat().st_size < 30_000


def test_fit_gives_the_driver_every_ranks_steps_operators_lines_and_the_report(job):
    profile = stepscope.load(job.run)
    for rank in (0, 1):
        steps = [row for row in profile.steps(rank=rank)["rows"] if row["kind"] == "train"]
        assert len(steps) == STEPS
        assert all(row["input_ns"] and row["backward_ns"] and row["optimizer_ns"] for row in steps)
        assert {row["name"]: row["calls"] for row in profile.ops(rank=rank)["rows"]}["aten::addmm"] == 2 * 3
        assert __file__ in {row["file"] for row in profile.lines(rank=rank)["rows"]}
    assert not {"unfinished", "window_lost", "truncated", "rank_assumed"} & set(warning_counts(profile.summary()))
    assert len(list(job.run.glob("processes/*/workers/*.jsonl"))) == 2
    assert (job.run / "report.html").stat().st_size > 50_000


def test_fit_changes_neither_the_weights_nor_the_trainer_and_leaves_nothing_on_workers(job):
    for batches in zip(examples(0).split(4), examples(1).split(4), strict=True):
        train_step(job.model, job.optimizer, torch.cat(batches))
    torch.testing.assert_close(torch.tensor(job.result.metrics["weights"]), job.model[0].weight.detach())
    assert job.trainer.train_loop_per_worker is train_then_profile
    assert [file for file in (job.folder / "workers").rglob("*") if file.is_file()] == []


def test_a_killed_worker_and_a_failed_restart_leave_both_attempts_readable(ray_train, tmp_path):
    from stepscope.compat.ray import fit

    run, was_killed = tmp_path / "run", tmp_path / "killed"

    def train():
        rank, model = ray_train.get_context().get_world_rank(), make_model()
        is_first_attempt = not was_killed.exists()
        for _ in range(STEPS):
            model(examples(rank)).sum().backward()
        torch.distributed.barrier()
        if rank == 1 and is_first_attempt:
            # Which also shows that the driver has the data while the job runs.
            while sum(b'"ended_by":"steps"' in log.read_bytes() for log in run.glob("processes/*/watch.jsonl")) < 2:
                time.sleep(0.05)
            was_killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 1:
            raise ValueError("a bad batch")
        time.sleep(600)

    trainer = make_trainer(train, tmp_path, failure_config=ray_train.FailureConfig(max_failures=1))
    with pytest.raises(ray_train.TrainingFailedError, match="a bad batch") as raised:
        fit(trainer, run, window_start=2, memory_steps=0)
    assert str(Path(stepscope.__file__).parent) not in str(raised.value)

    for folder, unfinished in ((run / "attempt-1", 2), (run, 1)):
        profile = stepscope.load(folder)
        assert warning_counts(profile.summary())["unfinished"] == unfinished
        for rank in (0, 1):
            assert len(profile.steps(rank=rank)["rows"]) >= (STEPS if folder == run else 5)
            assert "aten::addmm" in {row["name"] for row in profile.ops(rank=rank)["rows"]}
    assert json.loads((run / "ending.json").read_text())["description"] == "failed with WorkerGroupError"
    assert (run / "report.html").is_file()
