"""Hugging Face's Trainer, Accelerate and Lightning, under `stepscope run` and through the adapters."""

import os
import pickle
import traceback

import pytest
import torch

import framework_jobs as jobs
import programs
import stepscope
import support
from stepscope.capture import current
from stepscope.launch import folder

PRELUDE = programs.PRELUDE + f"sys.path.insert(0, {str(support.ROOT / 'tests')!r})\nimport framework_jobs as jobs\n"
EPOCH, EVALUATION = "t12 t12 t6", "e2 e2 e1"
TRAINER_STEPS = f"t12 t12 t6 t12 {EVALUATION} t12 t6 t12 t12 {EVALUATION} t6 {EVALUATION}"
LIGHTNING_STEPS = "e2 e2" + f" {EPOCH} {EVALUATION}" * 3
PHASES = {f"train {phase}": {("train", phase)} for phase in ("input", "forward", "backward", "optimizer")}
PHASES |= {f"eval {phase}": {("eval", phase)} for phase in ("input", "forward")}


def steps_of(profile, rank=0):
    return " ".join(f"{row['kind'][0]}{row['samples']}" for row in profile.steps().rows if row["rank"] == rank)


def places_of_sleeps(profile):
    """The kinds of step and the phases in which each planted sleep was counted."""
    places = {}
    query = "SELECT DISTINCT name, steps.kind, phase FROM annotations JOIN steps USING (process, step)"
    for row in profile.sql(query).rows:
        places.setdefault(row["name"], set()).add((row["kind"], row["phase"]))
    return places


def check_phases(profile, has_metrics=True):
    assert places_of_sleeps(profile) == PHASES | ({"eval metrics": {("eval", "other")}} if has_metrics else {})
    for step in profile.steps().rows:
        if step["kind"] == "train":
            batches = -(-step["samples"] // 4)
            assert step["forward_ns"] >= batches * jobs.FORWARD * 1e9
            assert step["backward_ns"] >= batches * jobs.BACKWARD * 1e9
            assert step["optimizer_ns"] >= jobs.OPTIMIZER * 1e9


def check_windows(profile):
    query = "SELECT step FROM events WHERE phase = 'backward' AND module IS NOT NULL GROUP BY step ORDER BY step"
    training = [row["step"] for row in profile.steps().rows if row["kind"] == "train"]
    assert [row["step"] for row in profile.sql(query).rows] == training[5:8]
    assert profile.memory()["peak_bytes"]


def test_an_unchanged_trainer(tmp_path):
    body = """
        from stepscope.compat.transformers import StepscopeCallback
        trainer = jobs.hugging_face("output", callback := StepscopeCallback())
        print(trainer.state.global_step, callback.folder)
    """
    run = programs.record(tmp_path, body, prelude=PRELUDE, cwd=tmp_path)
    assert run.process.stdout.splitlines()[-1] == f"{run.kinds.count('t')} None"
    assert steps_of(run.profile) == TRAINER_STEPS
    check_phases(run.profile)
    check_windows(run.profile)
    assert not (tmp_path / "output" / "stepscope").exists()


@pytest.mark.slow
def test_unchanged_lightning(tmp_path):
    run = programs.record(tmp_path, "print(jobs.lightning('.', None).global_step)", prelude=PRELUDE, cwd=tmp_path)
    assert int(run.process.stdout) == run.kinds.count("t")
    assert steps_of(run.profile) == LIGHTNING_STEPS
    check_phases(run.profile)
    check_windows(run.profile)


def test_accelerate():
    with stepscope.profile(collectors=[]) as profile:
        updates = jobs.accelerated()
    assert steps_of(profile.load()) == f"{EPOCH} {EVALUATION} {EPOCH} {EVALUATION}"
    assert steps_of(profile.load()).count("t") == updates
    check_phases(profile.load(), has_metrics=False)


def test_an_error_in_a_prepared_loader_has_its_own_traceback():
    from accelerate.data_loader import prepare_data_loader

    def frames():
        loader = prepare_data_loader(torch.utils.data.DataLoader([0], collate_fn=lambda _: 1 / 0))
        with pytest.raises(ZeroDivisionError) as caught:
            list(loader)
        return [frame.name for frame in traceback.extract_tb(caught.tb)]

    with stepscope.profile(collectors=[]):
        recorded = frames()
    assert recorded == frames()


def test_the_callback_gives_the_same_steps_and_changes_no_weight(tmp_path):
    from stepscope.compat.transformers import StepscopeCallback

    trainer = jobs.hugging_face(tmp_path, callback := StepscopeCallback())
    assert callback.folder == tmp_path / "stepscope"
    assert current.watch is None
    profile = stepscope.load(callback.folder)
    assert steps_of(profile) == TRAINER_STEPS
    check_phases(profile)
    check_windows(profile)
    torch.testing.assert_close(
        trainer.model.state_dict(), jobs.hugging_face(tmp_path).model.state_dict(), rtol=0, atol=0
    )


def test_the_callback_stops_when_training_fails(tmp_path):
    from transformers import TrainerCallback

    from stepscope.compat.transformers import StepscopeCallback

    class Failing(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            1 / (2 - state.global_step)

    with pytest.raises(ZeroDivisionError) as raised:
        jobs.hugging_face(tmp_path, callback := StepscopeCallback(), Failing())
    assert current.watch is None and not torch.autograd._profiler_enabled()
    assert "stopping" not in [entry.name for entry in raised.traceback]
    assert steps_of(stepscope.load(callback.folder)) == "t12 t12"


def test_training_goes_on_if_the_folder_cannot_be_made(tmp_path):
    from stepscope.compat.transformers import StepscopeCallback

    (tmp_path / "file").touch()
    with pytest.warns(stepscope.StepscopeWarning, match="cannot create the run folder"):
        trainer = jobs.hugging_face(tmp_path, StepscopeCallback(tmp_path / "file" / "run"), epochs=1)
    assert trainer.state.global_step == 3


def test_the_jobs_own_profiler_comes_first(tmp_path):
    from transformers import TrainerCallback

    from stepscope.compat.transformers import StepscopeCallback

    class Profiling(TrainerCallback):
        def on_step_end(self, *_, **__):
            with torch.profiler.profile() as self.profiler:
                torch.ones(2, 2).mm(torch.ones(2, 2))

    own, callback = Profiling(), StepscopeCallback(schedule=stepscope.cycle(active=3))
    jobs.hugging_face(tmp_path, callback, own, epochs=1)
    assert "aten::mm" in {event.name for event in own.profiler.events()}
    assert steps_of(stepscope.load(callback.folder)) == f"{EPOCH} {EVALUATION}"


def test_steps_are_watched_under_a_profiler_that_was_on_first(tmp_path):
    from stepscope.compat.transformers import StepscopeCallback

    with torch.profiler.profile() as own:
        jobs.hugging_face(tmp_path, callback := StepscopeCallback(), epochs=1)
    assert "aten::embedding" in {event.name for event in own.events()}
    assert steps_of(stepscope.load(callback.folder)) == f"{EPOCH} {EVALUATION}"


def test_all_ranks_leave_the_folder_of_a_smaller_job_alone(tmp_path):
    for rank in range(2):
        assert folder.is_free_for(tmp_path, rank, 2)
        folder.join(tmp_path, rank, 2, force=False, manifest={})
    assert not any(folder.is_free_for(tmp_path, rank, size) for size in (1, 2, 3) for rank in range(size))
    with pytest.raises(stepscope.StepscopeError, match="a run of another job"):
        folder.join(tmp_path, 2, 3, force=False, manifest={})


def test_a_wrong_schedule_is_refused_before_training():
    from stepscope.compat.transformers import StepscopeCallback

    with pytest.raises(stepscope.ScheduleError):
        StepscopeCallback(schedule="often")


@pytest.mark.slow
def test_the_lightning_profiler_records_each_stage(tmp_path):
    from stepscope.compat.lightning import StepscopeProfiler

    profiler = pickle.loads(pickle.dumps(StepscopeProfiler(tmp_path / "run")))
    trainer = jobs.lightning(tmp_path, profiler)
    profile = stepscope.load(tmp_path / "run")
    assert steps_of(profile) == LIGHTNING_STEPS
    check_phases(profile)
    check_windows(profile)

    trainer.test(trainer.lightning_module, torch.utils.data.DataLoader(jobs.Tokens(20, "eval"), 2), verbose=False)
    assert profiler.folder == tmp_path / "run-2"
    assert steps_of(stepscope.load(profiler.folder)).split() == ["i2"] * 10
    assert len(stepscope.load(profiler.folder).sql("FROM events WHERE name = 'aten::embedding'").rows) == 3

    trainer.lightning_module.predict_step = lambda *_: jobs.plant("predict", 0.001)
    trainer.predict(trainer.lightning_module, torch.utils.data.DataLoader(range(3)))
    assert places_of_sleeps(stepscope.load(profiler.folder)) == {"predict": {("inference", "forward")}}

    model = jobs.tiny_gpt().eval()
    trainer.lightning_module.predict_step = lambda batch, *_: model.generate(batch, max_new_tokens=3)
    trainer.predict(trainer.lightning_module, torch.utils.data.DataLoader(torch.ones(2, 5, dtype=int)))
    assert steps_of(stepscope.load(profiler.folder)) == "p1 d1 d1 p1 d1 d1"


def test_the_lightning_profiler_stops_when_training_fails(tmp_path):
    from stepscope.compat.lightning import StepscopeProfiler

    model = jobs.lightning_model()
    model.on_train_batch_start = lambda *_: 1 / (6 - model.global_step) and None
    with pytest.raises(ZeroDivisionError):
        jobs.lightning(tmp_path, StepscopeProfiler(), model)
    assert current.watch is None
    assert steps_of(stepscope.load(tmp_path / "stepscope")).count("t") == 6


@pytest.mark.slow
def test_ranks_share_one_folder(tmp_path):
    body = """
        import transformers.trainer
        from stepscope.compat.lightning import StepscopeProfiler
        from stepscope.compat.transformers import StepscopeCallback

        def train(rank):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
            torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            steps = jobs.hugging_face("output", StepscopeCallback("trainer")).state.global_step
            print(f"steps={steps}", flush=True)

        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
        jobs.lightning(".", StepscopeProfiler("lightning"), strategy="ddp_fork", devices=2)
    """
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    job = programs.plain(programs.write(tmp_path, body, PRELUDE), cwd=tmp_path, env=os.environ | loopback)
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("steps=6") == 2
    for name in ("trainer", "lightning"):
        profile = stepscope.load(tmp_path / name)
        assert [steps_of(profile, rank).count("t") for rank in (0, 1)] == [6, 6]
        assert places_of_sleeps(profile).items() >= PHASES.items()
