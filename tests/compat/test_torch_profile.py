"""The drop-in's arguments, schedules and pauses."""

import inspect
import json
import warnings

import pytest
import torch

import stepscope
from profiles import Training, calls, multiply
from stepscope.compat import torch_profiler as ours
from stepscope.compat.torch_profiler import ProfilerAction, ProfilerActivity, profile, record_function, schedule

pytestmark = pytest.mark.filterwarnings("ignore:.*(using warmup|clears events)")
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
needs_filters = pytest.mark.skipif(
    "activity_filters" not in inspect.signature(torch.autograd.profiler.profile).parameters,
    reason="this torch cannot filter activities",
)

CPU, CUDA = ProfilerActivity.CPU, ProfilerActivity.CUDA
TRACE_ONLY = {"trace_only": True} if torch.__version__ >= "2.13" else {}


def counts(prof):
    return {row.key: row.count for row in prof.key_averages()}


def handler_calls(module, steps, **options):
    seen = []

    def handler(prof):
        found = counts(prof)
        seen.append((prof.step_num, prof.current_action, found.get("aten::mm"), found.get("ProfilerStep*")))

    with module.profile(on_trace_ready=handler, **options) as prof:
        for step in range(steps):
            multiply(step + 1)
            prof.step()
    return seen


@pytest.mark.parametrize(
    ("steps", "plan", "accumulate"),
    [
        (3, {"wait": 0, "warmup": 0, "active": 1}, False),
        (8, {"wait": 1, "warmup": 1, "active": 2}, False),
        (8, {"wait": 1, "warmup": 1, "active": 2}, True),
        (10, {"skip_first": 3, "wait": 1, "warmup": 1, "active": 2}, False),
        (9, {"wait": 0, "warmup": 1, "active": 2, "repeat": 2}, False),
        (9, {"skip_first": 1, "skip_first_wait": 1, "wait": 3, "warmup": 1, "active": 1}, False),
        (2, None, False),
    ],
)
def test_the_handler_is_called_when_torchs_is_with_the_same_results(steps, plan, accumulate):
    options = {"schedule": plan and schedule(**plan), "acc_events": accumulate}
    seen = handler_calls(ours, steps, **options)
    assert seen
    assert seen == handler_calls(torch.profiler, steps, **options)


def test_the_run_folder_holds_every_cycle_and_every_step():
    train = Training()
    with profile(schedule=schedule(wait=1, warmup=1, active=2, repeat=2)) as prof:
        for _ in range(10):
            train()
            prof.step()
    assert [e.trace_name for e in prof.events() if e.name == "ProfilerStep*"] == ["ProfilerStep#6", "ProfilerStep#7"]
    assert (counts(prof)["aten::addmm"], calls(prof.folder)["aten::addmm"]) == (4, 8)
    assert len(prof.load().steps().rows) == 10


def test_a_loop_that_ends_in_warm_up_keeps_the_last_results():
    with profile(schedule=schedule(wait=0, warmup=1, active=2)) as prof:
        for _ in range(3):
            multiply()
            stepscope.step()
    assert (prof.current_action, counts(prof)["aten::mm"]) == (ProfilerAction.WARMUP, 2)


def test_asking_too_early_says_why(tmp_path):
    prof = profile(schedule=schedule(wait=5, warmup=1, active=1))
    with pytest.raises(AssertionError, match="not started"):
        prof.events()
    with prof:
        prof.step()
    assert prof.profiler is None
    with pytest.raises(AssertionError, match="still waiting at step 1"):
        prof.key_averages()
    with profile() as prof:
        assert "unfinished" in str(prof)
        with pytest.raises(stepscope.StepscopeError, match="still recording"):
            prof.export_chrome_trace(tmp_path / "trace.json")


def test_a_schedule_of_ones_own_is_asked_once_a_step_and_may_drop_a_cycle():
    actions = iter([ProfilerAction[name] for name in ("RECORD", "NONE", "RECORD_AND_SAVE", "NONE")])
    with pytest.warns(UserWarning, match="RECORD followed by NONE"):
        assert handler_calls(ours, 3, schedule=lambda step: next(actions)) == [(3, ProfilerAction.NONE, 3, 1)]
    with pytest.raises(ValueError, match="a schedule returns"):
        profile(schedule=lambda step: "record")


def test_a_scheduled_profile_that_is_only_stepped_starts_by_itself():
    prof = profile(schedule=schedule(wait=2, warmup=1, active=1, repeat=1))
    for step in range(5):
        multiply(step)
        prof.step()
    prof.stop()
    prof.step()
    assert (counts(prof)["aten::mm"], prof.step_num) == (3, 6)


@pytest.mark.parametrize(("accumulate", "expected"), [(False, 2), (True, 3)])
def test_a_profile_can_be_started_again(accumulate, expected):
    prof = profile(acc_events=accumulate)
    for times in (1, 2):
        prof.start()
        multiply(times)
        prof.stop()
        prof.stop()
        assert prof.events()
    assert counts(prof)["aten::mm"] == sum(event.name == "aten::mm" for event in prof.events()) == expected


def test_what_was_switched_off_is_on_again_at_the_next_start():
    with profile(activities=[CPU]) as prof:
        prof.toggle_collection_dynamic(False, [CPU])
    with prof:
        multiply()
    assert counts(prof)["aten::mm"] == 1


def test_an_exception_in_the_block_or_the_handler_leaves_the_profiler_free():
    with pytest.raises(KeyError), profile() as prof:
        multiply()
        raise KeyError
    assert counts(prof)["aten::mm"] == 1
    failing = profile(schedule=schedule(wait=0, warmup=0, active=1, repeat=1), on_trace_ready=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError), failing:
        failing.step()
    assert handler_calls(ours, 1) == [(1, ProfilerAction.RECORD, 1, None)]


def test_a_second_profiler_is_refused_and_the_first_goes_on():
    with profile() as prof:
        for other in (profile(), prof, torch.profiler.profile()):
            with pytest.raises(RuntimeError, match="stepscope profile"):
                other.start()
        multiply()
    assert counts(prof)["aten::mm"] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"activities": []},
        {"activities": ours.supported_activities()},
        {"activities": iter([CPU])},
        pytest.param({"activities": [{CPU: ["CPU_OP"]}]}, marks=needs_filters),
        {"use_cuda": False, "use_kineto": False},
        {"use_cpu": True, "use_device": None, "use_kineto": ours.kineto_available()},
        {"post_processing_timeout_s": 0, "experimental_config": ours._ExperimentalConfig(**TRACE_ONLY)},
    ],
)
def test_old_and_new_arguments_record_the_cpu_without_a_warning(options):
    with warnings.catch_warnings(record=True, action="always") as warned, profile(**options) as prof:
        multiply()
    assert (counts(prof)["aten::mm"], warned) == (1, [])


@without_a_gpu
@pytest.mark.parametrize(
    "options",
    [
        {"activities": [CUDA]},
        {"activities": [CPU, CUDA]},
        {"use_cuda": True},
        {"use_device": "cuda", "use_cpu": False, "use_kineto": True},
    ],
)
def test_cuda_without_a_gpu_warns_and_records_the_cpu(options):
    with pytest.warns(UserWarning, match="CUDA is not available"), profile(**options) as prof:
        multiply()
    assert "aten::mm" in prof.key_averages().table(sort_by="self_cuda_time_total")


def test_bad_activities_are_refused():
    with pytest.raises(TypeError, match="not 'cpu'"):
        profile(activities=["cpu"])
    with pytest.raises(ValueError, match="more than once"):
        profile(activities=[CPU, {CPU: []}])
    with pytest.raises(TypeError, match="activities="):
        profile([CPU])
    with pytest.warns(UserWarning, match="'gpu' is not a device"):
        profile(use_device="gpu")


def test_a_disabled_profile_does_nothing(private_runs):
    with profile(False, use_cuda=True) as prof:
        assert not torch.autograd._profiler_enabled()
    assert prof is None
    assert not private_runs.exists()


@pytest.mark.parametrize("with_toggle", [True, False])
def test_a_pause_counts_nothing_and_the_cycle_goes_on(with_toggle, tmp_path):
    def switch(on):
        if with_toggle:
            prof.toggle_collection_dynamic(on, [CPU, CUDA])
        else:
            (stepscope.resume if on else stepscope.pause)()

    handled = []
    with profile(profile_memory=True, on_trace_ready=handled.append) as prof:
        multiply(1)
        switch(False)
        switch(False)
        with record_function("hidden"):
            multiply(10)
        switch(True)
        multiply(2)
    switch(True)
    assert handled == [prof]
    assert (counts(prof)["aten::mm"], counts(prof)["[memory]"], calls(prof)["aten::mm"]) == (3, 9, 3)
    starts = [event.time_range.start for event in prof.events()]
    assert starts == sorted(starts)
    prof.export_chrome_trace(tmp_path / "trace.json")
    names = [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert (names.count("aten::mm"), names.count("hidden")) == (3, 0)


def test_a_pause_before_the_start_holds_and_a_paused_cycle_is_empty(tmp_path):
    seen = []

    def handler(prof):
        prof.export_chrome_trace(tmp_path / "trace.json")
        seen.append(
            (counts(prof).get("aten::mm"), len(json.loads((tmp_path / "trace.json").read_text())["traceEvents"]))
        )

    prof = profile(schedule=schedule(wait=0, warmup=1, active=1, repeat=3), on_trace_ready=handler)
    prof.toggle_collection_dynamic(False, prof.activities)
    with prof:
        for step in range(6):
            if step in (2, 4):
                prof.toggle_collection_dynamic(step == 2, prof.activities)
            multiply()
            prof.step()
    assert [(products, bool(events)) for products, events in seen] == [(None, False), (1, True), (None, False)]


def test_switching_off_the_device_leaves_the_cpu_on():
    with profile() as prof:
        prof.toggle_collection_dynamic(False, [CUDA])
        multiply()
    assert counts(prof)["aten::mm"] == 1
