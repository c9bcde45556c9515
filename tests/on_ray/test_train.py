"""A real Ray Train job with two workers, which fails once. It takes long to start, so the tests share it."""

import gzip
import json
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import stepscope
from stepscope.compat.ray import training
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


def fail_once_rank_0_is_on_the_driver(rank, run):
    model = make_model()
    for batch in examples(rank).split(4):
        model(batch).sum().backward()
    while rank == 0 or sum(b'"ended_by":"steps"' in log.read_bytes() for log in run.glob("processes/*/*.jsonl")) < 2:
        time.sleep(0.05)
    raise ValueError("a bad batch")


def train_then_profile(config):
    import ray.train.torch

    from stepscope.compat.ray import TorchWorkerProfiler

    rank = ray.train.get_context().get_world_rank()
    if not (config["folder"] / "error").exists():
        fail_once_rank_0_is_on_the_driver(rank, config["folder"] / "run")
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
def job(ray_train, tmp_path_factory):
    import ray

    from stepscope.compat.ray import TorchTensorboardProfilerCallback, fit

    class KeepError(ray_train.UserCallback):
        def after_exception(self, run_context, worker_exceptions):
            (folder / "error").write_text(repr(worker_exceptions))

    folder, model = tmp_path_factory.mktemp("job"), make_model()
    config = {"folder": folder, "model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    callbacks = [TorchTensorboardProfilerCallback(), KeepError()]
    retry = ray_train.FailureConfig(max_failures=1)
    trainer = make_trainer(train_then_profile, folder, config, callbacks=callbacks, failure_config=retry)
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import this module
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.1")
        patch.setenv("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")
        result = fit(trainer, folder / "run", window_start=4, memory_steps=0)
    traces = folder / "storage" / "job" / "pytorch_profiler"
    return SimpleNamespace(run=folder / "run", traces=traces, trainer=trainer, result=result, **config)


def test_each_trace_is_delivered_once_and_the_one_at_exit_replaces_nothing(job):
    names = [f"worker_{rank}_epoch_{step}.pt.trace.json.gz" for rank in (0, 1) for step in (1, 2, 3)]
    assert sorted(file.name for file in job.traces.iterdir()) == names
    for name in names:
        trace = json.loads(gzip.decompress((job.traces / name).read_bytes()))
        assert trace["distributedInfo"]["rank"] == int(name.split("_")[1])
        assert sum(event.get("name") == "aten::addmm" for event in trace["traceEvents"]) == 2


@pytest.mark.slow
def test_the_delivered_traces_open_as_a_folder(job):
    assert stepscope_json("summary", job.traces)["step_ns"] > 0
    rows = stepscope.load(job.traces).sql("SELECT rank, count(*) AS steps FROM steps GROUP BY rank ORDER BY rank")
    assert [(row["rank"], row["steps"]) for row in rows["rows"]] == [(0, 3), (1, 3)]


def test_traces_stay_out_of_the_result_and_of_rays_record_of_checkpoints(job):
    assert sorted(job.result.metrics) == ["epoch", "weights"]
    assert (job.result.metrics["epoch"], len(job.result.best_checkpoints)) == (2, 3)
    assert (job.traces.parent / "checkpoint_manager_snapshot.json").stat().st_size < 30_000


@pytest.mark.slow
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
    left = {file.parent.name for file in (job.folder / "workers").rglob("*") if file.is_file()}
    assert not left & {"pytorch_profiler_worker_traces", *(each.name for each in job.run.glob("processes/*"))}
    assert len(list(job.folder.glob("workers/stepscope-*"))) == 1  # of the worker that was killed


def test_the_attempt_that_failed_is_readable_with_the_rank_that_ray_killed(job):
    assert (job.folder / "error").read_text() == "{1: ValueError('a bad batch')}"
    profile = stepscope.load(job.run / "attempt-1")
    for rank in (0, 1):
        assert len(profile.steps(rank=rank)["rows"]) == STEPS
        assert {row["name"]: row["calls"] for row in profile.ops(rank=rank)["rows"]}["aten::addmm"] == 2 * 3
    killed = profile.sql("SELECT rank FROM warnings WHERE code = 'unfinished'")["rows"]
    assert killed == [{"rank": 0}]
    assert {place["ranks"][0]: place["error"] for place in profile.ranks().last_places} == {0: None, 1: "ValueError"}
    assert not (job.run / "attempt-2").exists()


def test_a_worker_with_another_stepscope_trains_unrecorded_and_its_traceback_is_its_own(monkeypatch, capfd):
    def train(config):
        return 1 / config

    recorded = training._with_recording(train, None, {})
    monkeypatch.setattr(stepscope, "__version__", "0.0")
    assert recorded(2) == 0.5
    assert "this worker is not recorded: it has stepscope 0.0" in capfd.readouterr().err
    with pytest.raises(ZeroDivisionError) as raised:
        recorded(0)
    assert {entry.path for entry in raised.traceback} == {Path(__file__)}


def test_fit_raises_what_the_trainer_does_and_notes_it(ray_train, tmp_path, capfd):
    from stepscope.compat.ray import fit

    trainer = make_trainer(lambda one, too_many: None, tmp_path)
    with pytest.raises(ValueError, match="0 or 1 required arguments"):
        fit(trainer, tmp_path / "run")
    assert json.loads((tmp_path / "run" / "ending.json").read_text())["description"] == "failed with ValueError"
    assert "no report: no worker sent anything" in capfd.readouterr().err

    with pytest.raises(stepscope.StepscopeError, match="holds a run; name another, or replace it with force=True"):
        fit(trainer, tmp_path / "run")
    with pytest.raises(stepscope.StepscopeError, match="window_steps must be 0 or more, not -1"):
        fit(trainer, window_steps=-1)
    with pytest.raises(TypeError, match="takes a trainer of Ray Train V2, such as a TorchTrainer, not a function"):
        fit(train_then_profile)
