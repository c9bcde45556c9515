"""`stepscope.profile`: what it records, when, and what it leaves behind."""

import gc
import json
import sys
import threading
import time
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import stepscope
import support
from profiles import Training, calls, multiply, sql
from reading import made_traces
from stepscope import Memory, Nsight, Operators, cycle

MS = 1_000_000


class Diary:
    def __init__(self):
        self.entries = []

    def start(self, window):
        self.entries.append(f"start {window.first_step}")

    def step(self, window):
        self.entries.append("step")

    def stop(self, window):
        self.entries.append(f"stop {window.steps}")


@pytest.mark.slow
def test_a_profile_gives_steps_phases_modules_and_lines_of_a_program_that_was_under_way(tmp_path):
    train = Training()
    scheduler = torch.optim.lr_scheduler.StepLR(train.optimizer, 1)  # keeps its own reference to step()
    train()
    with stepscope.profile(tmp_path / "run") as profile:
        for _ in DataLoader(range(8), batch_size=2):
            train()
            scheduler.step()
    loaded = profile.load()
    steps = loaded.steps().rows
    assert [(step["kind"], step["samples"]) for step in steps] == [("train", 2)] * 4
    assert all(step[f"{phase}_ns"] > 0 for step in steps for phase in ("input", "forward", "backward", "optimizer"))
    assert {row["path"]: row["calls"] for row in loaded.modules().rows} == {"": 4, "0": 4, "1": 4, "2": 4}
    assert sql(profile, "SELECT DISTINCT function FROM events WHERE name = 'aten::addmm'") == [("Training.__call__",)]
    assert calls(profile)["aten::addmm"] == 8
    assert calls(profile)["AddmmBackward0"] == 8
    for command in ("summary", "steps", "ops", "modules", "lines", "device"):
        assert "--window" not in str(getattr(loaded, command)())
    assert support.stepscope_json("summary", tmp_path / "run")["steps"] == 4


def test_with_nothing_running_the_modules_functions_do_nothing(private_runs):
    stepscope.step(), stepscope.pause(), stepscope.counter("n", 1), stepscope.mark("m")
    with stepscope.profile() as profile:
        multiply()
    stepscope.resume(), profile.step(), profile.stop()
    assert calls(profile)["aten::mm"] == 1
    assert list(private_runs.iterdir()) == [profile.folder]


@pytest.mark.parametrize("by_module", [False, True])
@pytest.mark.slow(keep=1)
def test_a_cycle_records_its_active_steps_and_calls_back_once_a_window(by_module):
    seen = []

    def on_window(window):
        seen.append((window.first_step, window.steps, profile.step_number, calls(window.trace)["aten::mm"]))

    profile = stepscope.profile(schedule=cycle(skip=1, wait=1, warmup=1, active=2, repeat=2), on_window=on_window)
    profile.start()
    for step in range(14):
        multiply(step)
        (stepscope if by_module else profile).step()
    profile.stop()
    assert seen == [(3, 2, 5, 3 + 4), (7, 2, 9, 7 + 8)]
    assert sql(profile, "SELECT step, count(*) FROM events WHERE name = 'aten::mm' GROUP BY 1 ORDER BY 1") == [
        (step, step) for step in (3, 4, 7, 8)
    ]
    assert sql(profile, "SELECT list(step ORDER BY step) FROM steps WHERE recorded > 0") == [([3, 4, 7, 8],)]
    assert profile.load().summary().steps == 14


@pytest.mark.parametrize(("steps", "windows"), [(1, []), (2, []), (3, [1]), (4, [2]), (6, [2]), (8, [2, 2])])
@pytest.mark.slow(keep=1)
def test_a_loop_may_end_anywhere_in_a_cycle(steps, windows):
    seen = []
    with stepscope.profile(schedule=cycle(wait=1, warmup=1, active=2, repeat=0), on_window=seen.append) as profile:
        for _ in range(steps):
            multiply()
            profile.step()
    assert [window.steps for window in seen] == windows
    assert calls(profile).get("aten::mm", 0) == sum(windows)
    assert "window_lost" not in support.warning_counts(profile.load().summary())


def test_the_window_that_a_loops_last_step_opens_leaves_no_warning():
    with stepscope.profile(schedule=cycle(active=1, repeat=0)) as profile:
        multiply()
        profile.step()
    assert len(profile.windows) == 1
    assert not {"window_lost", "window_unreadable"} & set(support.warning_counts(profile.load().ops()))


def test_a_profile_inside_backward_says_that_it_has_no_window():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda gradient: stepscope.profile().start().stop())
    with pytest.warns(match="during backward"):
        x.sin().backward()


def test_a_pause_ends_with_its_profile():
    with stepscope.profile() as profile:
        profile.pause()
    with profile:
        multiply()
    assert calls(profile)["aten::mm"] == 1


def test_collectors_run_over_their_ranges_in_any_order_given():
    diary = Diary()
    with stepscope.profile(schedule=[(diary, 4, 6), (Operators, 0, 1), ([Memory(), diary], 2, 4)]) as profile:
        for _ in range(7):
            multiply()
            profile.step()
    assert diary.entries == ["start 2", "step", "step", "stop 2", "start 4", "step", "step", "stop 2"]
    assert sql(profile, "SELECT collectors, state FROM windows ORDER BY start_ns") == [
        ("Operators", "saved"),
        ("Memory, Diary", "saved"),
        ("Diary", "saved"),
    ]
    assert sql(profile, "SELECT DISTINCT step FROM allocations ORDER BY 1") == [(2,), (3,)]
    assert profile.load().summary().recorded_steps == pytest.approx(3, abs=0.01)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: cycle(active=0), "active must be"),
        (lambda: cycle(active=1, wait=-1), "wait must be"),
        (lambda: cycle(active=1.5), "whole number"),
        (lambda: Operators(max_events="1000"), "max_events must be"),
        (lambda: stepscope.profile(schedule=[(Operators(), 0, 3), (Memory(), 2, 4)]), "overlap"),
        (lambda: stepscope.profile(schedule=[(Operators(), 3, 3)]), "4 or more"),
        (lambda: stepscope.profile(schedule=[(Operators(), -1, 3)]), "first step"),
        (lambda: stepscope.profile(schedule=[(Operators(), 3)]), "an entry of a schedule"),
        (lambda: stepscope.profile(schedule=[("operators", 0, 3)]), "not a collector"),
        (lambda: stepscope.profile(schedule=[(Operators(), 0, 3)], collectors=Memory()), "its own collectors"),
        (lambda: stepscope.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=1)), "a schedule is"),
        (lambda: stepscope.profile(collectors=[Nsight(), Operators()]), "cannot share"),
    ],
)
def test_a_bad_schedule_is_refused_when_it_is_built(build, cause, private_runs):
    with pytest.raises(stepscope.ScheduleError, match=cause):
        build()
    assert not private_runs.exists()


def test_the_memory_collector_ties_each_allocation_to_its_operator():
    with stepscope.profile(collectors=Memory()) as profile:
        kept = torch.empty(1000, dtype=torch.float64)
        del kept
    assert sql(
        profile,
        "SELECT allocations.bytes, name, device FROM allocations LEFT JOIN events ON id = event ORDER BY time_ns",
    ) == [(8000, "aten::empty", None), (-8000, None, None)]


def test_the_stacks_collector_gives_each_operator_its_python_stack():
    def outer():
        multiply()

    with stepscope.profile(collectors=stepscope.Stacks()) as profile:
        outer()
        Training().model(torch.ones(1, 4))
    stacks = {row["stack"]: row for row in profile.load().sql("FROM stacks").rows}
    ((stack, line),) = sql(profile, "SELECT stack, line FROM events WHERE name = 'aten::mm'")
    functions = []
    while stack is not None:
        functions.append(stacks[stack]["function"])
        stack = stacks[stack]["parent"]
    assert functions[1:3] == ["multiply", "outer"]
    assert line == multiply.__code__.co_firstlineno + 2
    assert {row["path"] for row in profile.load().modules().rows} == {"", "0", "1", "2"}


def test_the_execution_graph_has_a_file_per_window():
    with stepscope.profile(
        collectors=stepscope.ExecutionGraph(), schedule=cycle(wait=1, active=1, repeat=2)
    ) as profile:
        for step in range(4):
            with stepscope.annotate('étape "n"'):
                multiply(step)
            profile.step()
    names = [[node["name"] for node in json.loads(window.graph.read_text())["nodes"]] for window in profile.windows]
    assert [(each.count("aten::mm"), each.count('étape "n"')) for each in names] == [(1, 1), (3, 1)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(("collector", "cause"), [(stepscope.DeviceOnly(), "no GPU"), (Nsight(), "not running under")])
def test_a_collector_that_cannot_work_warns_once_and_the_job_goes_on(collector, cause):
    schedule = [(collector, 0, 1), (collector, 1, 2), (Operators(), 2, 3)]
    with (
        pytest.warns(stepscope.StepscopeWarning, match=cause) as caught,
        stepscope.profile(schedule=schedule) as profile,
    ):
        for _ in range(4):
            multiply()
            profile.step()
    assert [warning.filename for warning in caught] == [__file__]
    assert calls(profile)["aten::mm"] == 1
    assert sql(profile, "SELECT list(step) FROM steps WHERE recorded > 0") == [([2],)]
    assert cause in str(profile.load().summary().warnings)


@pytest.mark.parametrize("method", ["start", "step", "stop"])
def test_a_collector_that_raises_is_switched_off_even_where_warnings_are_errors(method, capfd):
    diary = Diary()
    setattr(diary, method, lambda window: 1 / 0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with stepscope.profile(collectors=[diary, Operators()], schedule=cycle(active=1, repeat=3)) as profile:
            for _ in range(3):
                multiply()
                profile.step()
    assert calls(profile)["aten::mm"] == 3
    assert capfd.readouterr().err.count("Diary collector failed") == 1


def test_nothing_in_a_pause_is_counted_and_the_timeline_shows_the_gap(tmp_path):
    train = Training()
    with stepscope.profile() as profile, stepscope.annotate("all"):
        for epoch in range(3):
            if epoch == 1:
                stepscope.pause()
                stepscope.pause()
                time.sleep(0.5)
            for _ in range(2):
                with stepscope.annotate("train"):
                    train()
                stepscope.counter("epoch", epoch)
                stepscope.step()
            stepscope.resume()
    assert (calls(profile)["aten::addmm"], calls(profile)["train"]) == (8, 4)
    assert sql(profile, "SELECT list(step ORDER BY step) FROM steps") == [([0, 1, 4, 5],)]
    assert sql(profile, "SELECT list(value) FROM counters") == [([0, 0, 2, 2],)]
    assert sql(profile, "SELECT ended_by FROM windows ORDER BY start_ns") == [("pause",), ("exit",)]
    ((start, end),) = sql(
        profile, "SELECT min(start_ns), max(start_ns + duration_ns) FROM phases WHERE phase = 'paused'"
    )
    assert end - start > 500 * MS
    assert sql(profile, f"FROM events WHERE start_ns < {end} AND start_ns + duration_ns > {start + 400 * MS}") == []
    assert sql(profile, f"FROM samples WHERE time_ns BETWEEN {start} AND {end}") == []
    assert sql(profile, "SELECT paused_ns > 5e8 FROM annotations WHERE name = 'all'") == [(True,)]
    assert profile.load().summary().user_paused_ns == end - start

    profile.load().export(tmp_path / "timeline.json")
    shown = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert [round(event["dur"] * 1000) for event in shown if event["name"] == "paused"] == [end - start]


def test_a_pause_inside_each_step_is_taken_out_of_it():
    with stepscope.profile() as profile:
        for _ in range(3):
            profile.pause()
            time.sleep(0.05)
            torch.ones(2).sin()
            profile.resume()
            multiply()
            profile.step()
    assert (calls(profile)["aten::mm"], calls(profile).get("aten::sin")) == (3, None)
    paused = dict(sql(profile, "SELECT step, sum(duration_ns) FROM phases WHERE phase = 'paused' GROUP BY 1"))
    steps = sql(profile, "SELECT step, end_ns - start_ns - duration_ns FROM steps")
    assert [left_out >= paused[step] >= 50 * MS for step, left_out in steps] == [True] * 3


def test_a_profile_can_start_paused_and_a_schedule_counts_on_through_a_pause():
    profile = stepscope.profile(schedule=cycle(wait=1, active=4))
    profile.pause()
    with profile:
        for step in range(7):
            if step == 3:
                profile.resume()
            multiply(step)
            profile.step()
    assert calls(profile)["aten::mm"] == 3 + 4


def test_a_pause_during_backward_takes_effect_though_the_window_cannot_close():
    weight = torch.ones(2, requires_grad=True)
    with stepscope.profile() as profile:
        middle = weight.sin()
        middle.register_hook(lambda gradient: profile.pause())
        middle.exp().sum().backward()
        multiply()
    assert {"ExpBackward0", "SinBackward0", "aten::mm"} & calls(profile).keys() == {"ExpBackward0"}


def test_the_device_is_not_idle_between_windows_and_kernels_alone_do_not_dilute_operators():
    with stepscope.profile(schedule=cycle(wait=1, active=1, repeat=2)) as profile:
        for _ in range(4):
            time.sleep(0.01)
            multiply()
            profile.step()
    for window, has_operator in zip(profile.windows, (True, False), strict=True):
        at = 100 * window.number
        events = [made_traces.op("aten::mm", 1000, 900)] * has_operator
        events += [made_traces.call(1100, 10, at + 1), made_traces.kernel(1200, 50, at + 1)]
        events += [made_traces.call(1300, 10, at + 2), made_traces.kernel(1400, 30, at + 2)]
        made_traces.write(window.trace, events, baseTimeNanoseconds=window.start_ns)
    (device,) = profile.load().device().rows
    assert (device["busy_ns"], device["idle_ns"], device["span_ns"]) == (160_000, 300_000, 460_000)
    (operator, *_) = profile.load().summary().ops
    assert (operator["name"], operator["amount_ns"]) == ("aten::mm", 80_000)


def test_a_window_that_grows_too_large_closes_early_and_says_so():
    with pytest.warns(match="closed early"), stepscope.profile(collectors=Operators(max_events=500)) as profile:
        multiply(3000)
    assert 0 < calls(profile)["aten::mm"] < 1500
    assert "window_shortened" in support.warning_counts(profile.load().ops())


def test_forked_script_tasks_are_recorded():
    script = torch.jit.CompilationUnit(
        "def sine(x):\n  return x.sin()\ndef both(x):\n  task = torch.jit._fork(sine, x)\n"
        "  return x.cos() + torch.jit._wait(task)\n"
    )
    with stepscope.profile() as profile:
        script.both(torch.ones(2))
    threads = dict(sql(profile, "SELECT name, thread FROM events WHERE name IN ('aten::sin', 'aten::cos')"))
    assert threads["aten::sin"] != threads["aten::cos"]


def test_the_programs_exception_passes_through_and_what_ran_is_kept():
    with pytest.raises(KeyError) as caught, stepscope.profile() as profile:
        multiply()
        raise KeyError("mine")
    assert len(caught.traceback) == 1
    assert calls(profile)["aten::mm"] == 1


def test_a_callback_may_read_the_results_so_far_raise_or_stop():
    seen = []

    def on_window(window):
        seen.append(calls(profile)["aten::mm"])
        if len(seen) == 1:
            raise KeyError
        profile.stop()

    with stepscope.profile(schedule=cycle(active=1, repeat=0), on_window=on_window) as profile:
        multiply()
        with pytest.raises(KeyError):
            profile.step()
        for _ in range(3):
            multiply(2)
            profile.step()
    assert seen == [1, 3]


def test_profiles_in_a_row_are_independent_and_leave_nothing_behind():
    def state():
        owners = DataLoader, torch.autograd, torch.autograd.profiler, torch.profiler.record_function, torch.nn.Module
        functions = [{name: each for name, each in vars(owner).items() if callable(each)} for owner in owners]
        python = sys.gettrace(), sys.getswitchinterval(), list(gc.callbacks), list(sys.meta_path)
        return functions, torch.nn.Module.__call__.__code__, python, torch.autograd._profiler_enabled()

    train, profile, folders = Training(), stepscope.profile(), set()
    train()
    before = state()
    for times in (1, 3, 2):
        with profile:
            for _ in range(times):
                train()
        assert calls(profile)["aten::addmm"] == 2 * times
        assert state() == before
        folders.add(profile.folder)
    assert len(folders) == 3


def test_an_output_that_holds_a_run_is_kept_unless_forced(tmp_path):
    with stepscope.profile(tmp_path / "run"):
        multiply()
    with pytest.raises(stepscope.StepscopeError, match="force=True"):
        stepscope.profile(tmp_path / "run").start()
    assert calls(tmp_path / "run")["aten::mm"] == 1
    with stepscope.profile(tmp_path / "run", force=True):
        multiply(2)
    assert calls(tmp_path / "run")["aten::mm"] == 2


def test_where_the_default_folder_cannot_be_made_a_temporary_one_is_used(private_runs, tmp_path, monkeypatch):
    private_runs.write_text("a file")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.warns(match="a temporary one"), stepscope.profile() as profile:
        multiply()
    assert calls(profile)["aten::mm"] == 1


def on_another_thread(action):
    raised = []

    def attempt():
        try:
            action()
        except Exception as error:
            raised.append(error)

    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
    if raised:
        raise raised[0]


@pytest.mark.parametrize("where", [lambda action: action(), on_another_thread], ids=["nested", "parallel"])
@pytest.mark.parametrize("second", [stepscope.profile, torch.profiler.profile, torch.autograd.profiler.profile])
def test_a_second_profiler_is_refused_and_the_first_loses_nothing(second, where):
    with stepscope.profile() as profile:
        multiply()
        with pytest.raises(stepscope.ProfilerBusy):
            where(second().__enter__)
        multiply()
    assert calls(profile)["aten::mm"] == 2


@pytest.mark.parametrize("where", [lambda action: action(), on_another_thread], ids=["nested", "parallel"])
def test_a_profile_is_refused_inside_torchs(where):
    with torch.profiler.profile() as theirs:
        with pytest.raises(stepscope.ProfilerBusy, match="torch's profiler"):
            where(stepscope.profile().start)
        multiply()
    assert sum(row.count for row in theirs.key_averages() if row.key == "aten::mm") == 1


def test_a_profile_is_refused_while_torchs_warms_up():
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1)) as theirs:
        with pytest.raises(stepscope.ProfilerBusy):
            stepscope.profile().start()
        theirs.step()
        multiply()
    assert sum(row.count for row in theirs.key_averages() if row.key == "aten::mm") == 1


def test_a_window_that_falls_due_inside_torchs_profiler_is_skipped():
    with stepscope.profile(schedule=cycle(wait=1, active=1, repeat=2)) as profile:
        with torch.profiler.profile(), pytest.warns(match="skipped"):
            for _ in range(2):
                multiply()
                profile.step()
        for _ in range(2):
            multiply(3)
            profile.step()
    assert calls(profile)["aten::mm"] == 3


def test_an_open_window_belongs_to_its_thread():
    with stepscope.profile() as profile:
        with pytest.raises(stepscope.StepscopeError, match="thread that opened it"):
            on_another_thread(profile.stop)
        with pytest.warns(match="another thread"):
            on_another_thread(profile.step)
        multiply()
    assert calls(profile)["aten::mm"] == 1

    later = stepscope.profile()
    on_another_thread(lambda: (later.start(), multiply(2)))
    later.stop()
    assert calls(later)["aten::mm"] == 2


def test_a_model_compiled_earlier_is_not_compiled_again():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    train = Training()
    stepscope.wrap(train.model[0])

    @torch.compile(backend=backend, fullgraph=True)
    def forward(x):
        with stepscope.annotate("inside", x):
            stepscope.mark("here")
            return train.model(x).sum()

    forward(torch.ones(8, 4))
    with stepscope.profile() as profile:
        for _ in range(2):
            forward(torch.ones(8, 4)).backward()
    forward(torch.ones(8, 4))
    assert len(graphs) == 1
    assert calls(profile)["aten::addmm"] == 4
    assert [step["forward_ns"] > 0 for step in profile.load().steps().rows] == [True, True]


def test_a_collector_that_fails_leaves_others_of_its_class_running():
    broken, working = Diary(), Diary()
    broken.entries = None
    schedule = [([broken, working], 0, 1), ([broken, working], 2, 3)]
    with (
        pytest.warns(stepscope.StepscopeWarning, match="switched off"),
        stepscope.profile(schedule=schedule) as profile,
    ):
        for _ in range(3):
            profile.step()
    assert working.entries == ["start 0", "step", "stop 1", "start 2", "step", "stop 1"]


def test_a_collection_while_a_callback_holds_the_job_up_is_in_no_step():
    schedule = stepscope.cycle(wait=1, active=1, repeat=1)
    with stepscope.profile(schedule=schedule, on_window=lambda _: gc.collect()) as profile:
        for _ in range(4):
            multiply()
            profile.step()
    assert sql(profile, "SELECT count(*) > 0 FROM collections WHERE phase = 'profiler'") == [(True,)]
    assert all(step["gc_ns"] <= step["duration_ns"] for step in profile.load().steps().rows)


def test_custom_operators_are_recorded_whenever_they_were_defined():
    def doubling(name):
        @torch.library.custom_op(f"profile_test::{name}", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return x + x

        return double

    earlier = doubling("earlier")
    called_before = earlier._opoverload._op
    with stepscope.profile() as profile:
        result = doubling("later")(earlier(torch.ones(1)))
    assert result.item() == 4
    assert (calls(profile)["profile_test::earlier"], calls(profile)["profile_test::later"]) == (1, 1)
    assert type(earlier._opoverload._op) is type(called_before), "torch's shortcut is back"
