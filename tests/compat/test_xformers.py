"""The drop-in for `xformers.profiler`."""

import csv
import gzip
import json
import logging
import os
import re
import socket
import threading
from decimal import Decimal
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity

import stepscope
import stepscope.compat.xformers as xprof
from profiles import Training, calls, multiply, sql
from reading.made_traces import read_trace
from stepscope.capture.torch_internals.kineto import Kineto
from stepscope.cli.main import main
from stepscope.compat.xformers.profiler.profiler import _write_trace_files

WORKER = f"{socket.gethostname()}_{os.getpid()}"
(GPU_TRACE,) = (Path(__file__).parent.parent / "fixtures").glob("demo-on-h200/processes/*/window-0.trace.json.gz")

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this is about machines with no GPU")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "profile" / "data"


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "xformers")
    return caplog


def run(output, schedule, steps, work=multiply):
    with xprof.profile(output, schedule=schedule) as profiler:
        for _ in range(steps):
            work()
            xprof.step()
    return profiler


def telling(name, events):
    """A scheduled class that adds what happens to it, and at which step, to `events`."""

    class Telling:
        def __init__(self, main_profiler):
            self.main = main_profiler
            self.tell("made")

        def __enter__(self):
            self.tell("enter")

        def step(self):
            self.tell("step")

        def __exit__(self, kind, error, traceback):
            self.tell(f"exit {kind.__name__}" if kind else "exit")
            self.main.summary.append((name, self.main.done_steps))

        def tell(self, what):
            events.append(f"{self.main.done_steps} {name} {what}")

    return Telling


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def summaries(log):
    return [message for message in log.messages if "profiler done" in message]


def test_every_way_to_import_it_gives_the_same_things():
    from stepscope.compat import xformers
    from stepscope.compat.xformers.profiler import profile
    from stepscope.compat.xformers.profiler.profiler import PyTorchProfiler_CUDAOnly

    assert xformers.profiler.profile is profile is xprof.profile
    assert (
        (xprof.MemSnapshotsProfiler, 0, 2),
        (xprof.NsightProfiler, 4, 6),
        (xprof.PyTorchProfiler, 6, 7),
        (PyTorchProfiler_CUDAOnly, 7, 8),
    ) == xformers.profiler.api.DEFAULT_SCHEDULE


@without_a_gpu
@pytest.mark.slow
def test_the_default_schedule_on_a_cpu(output, log, private_runs):
    train = Training()
    with pytest.warns(stepscope.StepscopeWarning) as warned, xprof.profile(str(output), train.model) as profiler:
        for _ in range(10):
            train()
            xprof.step()
    nsight, cuda_only = (str(each.message) for each in warned)
    assert "Nsight" in nsight and "PyTorchProfiler_CUDAOnly" in cuda_only and "no GPU" in cuda_only

    assert names_in(output) == ["000002_memory_trace_plot.html", "profile_CPU_CUDA_000007"]
    (trace,), (kernels,) = (list(output.glob(f"*/*.{ending}")) for ending in ("gz", "csv"))
    assert re.fullmatch(rf"{WORKER}\.\d{{19}}\.pt\.trace\.json\.gz", trace.name)
    assert re.fullmatch(rf"kernels_{WORKER}\.\d{{19}}\.csv", kernels.name)
    assert kernels.read_text() == ""
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    shapes = [event["args"]["Input Dims"][1] for event in events if event["name"] == "aten::addmm"]
    assert shapes == [[8, 4], [8, 16]]
    assert any(event["name"] == "[memory]" for event in events)
    assert any(event["name"] == "nn.Module: Linear_0" for event in events if event.get("cat") == "python_function")
    (summary,) = summaries(log)
    assert re.fullmatch(r".*summary:\n  MemTrace      : \S+\n  Step time \(ms\): \d+(\n  .{14}: \S+){4}", summary)

    assert list(private_runs.iterdir()) == [profiler.folder]
    assert calls(profiler)["aten::addmm"] == calls(trace)["aten::addmm"] == 2
    assert sql(profiler, "SELECT step, round(recorded, 1) FROM steps WHERE recorded > 0") == [(0, 1), (1, 1), (6, 1)]
    assert len(profiler.load().steps().rows) == 10
    assert {row["path"] for row in profiler.load().modules().rows} >= {"0", "2"}
    for command in ("summary", "steps", "ops", "modules", "lines", "device", "memory"):
        assert main([command, str(profiler.folder)]) == 0


def test_the_memory_page_needs_no_network_and_keeps_names_as_text(output):
    model = torch.nn.ModuleDict({"<script>&": torch.nn.Linear(2048, 4096, bias=False)})
    with xprof.profile(output, schedule=[(xprof.MemSnapshotsProfiler, 0, 1)]) as profiler:
        model["<script>&"](torch.ones(1, 2048)).sum().backward()
        xprof.step()
    path = output / "000001_memory_trace_plot.html"
    assert profiler.summary == [("MemTrace", str(path))]
    page = path.read_text()
    assert "default-src 'none'" in page and "<script>&" not in page and "&lt;script&gt;&amp;" in page
    (view,) = json.loads(re.search(r'id="content">(.*?)</script>', page)[1])["views"].values()
    at_peak = {each["name"]: each["at_peak"] for each in view["history"]["categories"]}
    assert "of step 0" in view["lead"] and at_peak["inputs"] == 8 << 10
    (table,) = view["tables"]
    keys = [each["key"] for each in table["columns"]]
    owners = [dict(zip(keys, row, strict=True)) for row in table["rows"]]
    for category in ("parameters", "gradients"):
        owner = next(each for each in owners if each["category"] == category)
        assert (at_peak[category], owner["bytes"], owner["owner"]) == (32 << 20, 32 << 20, "ModuleDict.<script>&")
        assert "test_xformers" in owner["place"]


def test_a_memory_window_without_allocations_says_so(output):
    with xprof.profile(output, schedule=[(xprof.MemSnapshotsProfiler, 0, 1)]) as profiler:
        xprof.step()
    assert (profiler.summary, names_in(output)) == ([("MemTrace", "(No allocation recorded)")], [])


def test_classes_live_in_the_order_of_an_unsorted_schedule(output, log):
    events = []
    first, second, third = (telling(name, events) for name in ("a", "long name", "c"))
    profiler = run(output, [(first, 0, 2), (third, 4, 5), (second, 2, 3)], 7)
    assert events == [
        *("0 a made", "0 a enter", "1 a step", "2 a step", "2 a exit"),
        *("2 long name made", "2 long name enter", "3 long name step", "3 long name exit"),
        *("4 c made", "4 c enter", "5 c step", "5 c exit"),
    ]
    assert profiler.format_summary() == "summary:\n  a        : 2\n  long name: 3\n  c        : 5"
    assert summaries(log) == [f"xFormers profiler done. {profiler.format_summary()}"]


def test_leaving_early_passes_the_exception_on_and_logs_no_summary(output, log):
    events = []
    with pytest.raises(KeyError), xprof.profile(output, schedule=[(telling("a", events), 0, 5)]) as profiler:
        profiler.step()
        raise KeyError
    profiler.stop()
    profiler.step()
    assert events[2:] == ["1 a step", "1 a exit KeyError"]
    assert summaries(log) == []


def test_a_window_that_is_left_early_is_written(output):
    profiler = run(output, [(xprof.PyTorchProfiler, 1, 9)], 3)
    assert calls(output / "profile_CPU_CUDA_000003")["aten::mm"] == calls(profiler)["aten::mm"] == 2


def test_what_a_class_may_use(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(1, 1)
    profiler = xprof.profile("new/folder", model)
    assert profiler.output_dir == tmp_path / "new" / "folder" and profiler.output_dir.is_dir()
    assert (profiler.done_steps, profiler.worker_name, profiler.summary, profiler.module()) == (0, "", [], model)
    assert profiler.format_summary() == ""
    assert profiler._create_output_filename("ops.json") == profiler.output_dir / "000000_ops.json"


def test_names_hold_the_rank_under_torch_distributed(output, monkeypatch):
    for name, value in {"is_initialized": True, "get_rank": 3, "get_world_size": 100}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    profiler = run(output, [(xprof.PyTorchProfiler, 0, 1)], 2)
    assert profiler.worker_name == f"rank03_{WORKER}"
    assert len(list(output.glob(f"profile_CPU_CUDA_000001/*rank03_{WORKER}.*"))) == 2
    file = profiler._create_output_filename("ops.json")
    assert file == output / "ops" / f"000002_rank03_{WORKER}.json" and file.parent.is_dir()


def test_a_subclass_records_between_its_calls_of_the_base_class(output):
    written = []

    class HostOnly(xprof.PyTorchProfiler):
        ACTIVITIES = (ProfilerActivity.CPU,)

        def __enter__(self):
            torch.ones(1).sin()
            super().__enter__()
            torch.ones(1).cos()

        def __exit__(self, *exception):
            torch.ones(1).tan()
            super().__exit__(*exception)
            torch.ones(1).exp()
            written.append((self.num_steps, names_in(self.main_profiler.output_dir)[-1]))

    run(output, [(HostOnly, 1, 3), (HostOnly, 3, 4)], 5)
    assert written == [(2, "profile_CPU_000003"), (1, "profile_CPU_000004")]
    found = calls(output / "profile_CPU_000003")
    assert [found.get(f"aten::{name}") for name in ("sin", "cos", "mm", "tan", "exp")] == [None, 1, 2, 1, None]


def test_a_class_may_run_torchs_profiler_next_to_ours(output):
    counts = []

    class Own:
        def __init__(self, main_profiler):
            self.profile = torch.profiler.profile(activities=[ProfilerActivity.CPU], acc_events=True)
            self.__enter__, self.step = self.profile.start, self.profile.step

        def __exit__(self, *exception):
            self.profile.stop()
            counts.append(sum(event.name == "aten::mm" for event in self.profile.events()))

    profiler = run(output, [(xprof.PyTorchProfiler, 0, 1), (Own, 1, 4), (xprof.PyTorchProfiler, 4, 5)], 5)
    assert (counts, calls(profiler)["aten::mm"]) == ([3], 2)


@pytest.mark.parametrize("steps", [[(-1, 2)], [(2, 2)], [(3, 1)], [(0, 3), (2, 4)], [(0, 9), (10, 11), (4, 5)]])
def test_a_bad_schedule_is_refused_when_it_is_built(output, steps):
    with pytest.raises(AssertionError):
        xprof.profile(output, schedule=[(xprof.PyTorchProfiler, *each) for each in steps])
    assert not output.exists()


def test_an_empty_schedule_warns_and_times_the_steps(output, log):
    profiler = run(output, [], 3, Training())
    assert [record.levelname for record in log.records if "empty schedule" in record.message] == ["WARNING"]
    assert len(profiler.load().steps().rows) == 3


def test_a_second_profiler_is_refused_and_the_first_goes_on(output):
    second = xprof.profile(output, schedule=[(xprof.PyTorchProfiler, 0, 1)])
    with xprof.profile(output, schedule=[(telling("a", []), 0, 5)]) as first:
        for refused in (second, first):
            with pytest.raises(ValueError) as caught:
                refused.start()
            assert isinstance(caught.value, stepscope.ProfilerBusy)
        second.stop()
        xprof.step()
    assert (first.done_steps, second.done_steps) == (1, 0)


def test_a_failed_start_leaves_room_for_the_next(output):
    class Broken(xprof.PyTorchProfiler):
        def __enter__(self):
            super().__enter__()
            raise KeyError

    with pytest.raises(KeyError):
        xprof.profile(output, schedule=[(Broken, 0, 1)]).start()
    assert calls(run(output, [(xprof.PyTorchProfiler, 0, 1)], 1))["aten::mm"] == 1


def test_a_class_that_cannot_work_here_warns_once(output):
    class NeedsHardware:
        def __init__(self, main_profiler):
            raise stepscope.CollectorUnavailable("there is no meter")

    with pytest.warns(stepscope.StepscopeWarning, match="NeedsHardware.*no meter") as warned:
        profiler = run(output, [(NeedsHardware, 0, 2), (NeedsHardware, 2, 3), (xprof.PyTorchProfiler, 3, 4)], 4)
    assert len(warned) == 1
    assert calls(profiler)["aten::mm"] == 1


def test_step_moves_only_an_xformers_profiler(output):
    xprof.step()
    with stepscope.profile() as other:
        xprof.step()
    assert other.step_number == 0
    with xprof.profile(output, schedule=[(xprof.PyTorchProfiler, 1, 2)]):
        stepscope.step()
        stepscope.step()
    assert names_in(output) == ["profile_CPU_CUDA_000002"]


def test_a_step_on_another_thread_leaves_the_open_window_alone(output):
    with (
        pytest.warns(stepscope.StepscopeWarning, match="another thread"),
        xprof.profile(output, schedule=[(xprof.PyTorchProfiler, 0, 1)]) as profiler,
    ):
        thread = threading.Thread(target=xprof.step)
        thread.start()
        thread.join()
        multiply()
        xprof.step()
    assert (profiler.done_steps, calls(profiler)["aten::mm"]) == (1, 1)


def test_the_trigger_file_replays_the_schedule_eleven_steps_after_it_is_seen(output, log):
    events = []
    with xprof.profile(output, schedule=[(telling("a", events), 0, 2), (telling("b", events), 3, 4)]) as profiler:
        (output / "trigger").touch()
        for _ in range(9):
            xprof.step()
        assert names_in(output) == ["trigger"]
        xprof.step()
        assert names_in(output) == ["trigger.000000020"]
        for _ in range(40):
            xprof.step()
    assert [event for event in events if "enter" in event] == ["0 a enter", "3 b enter", "21 a enter", "24 b enter"]
    assert profiler.summary == [("a", 23), ("b", 25)]
    assert len(summaries(log)) == 2


def test_a_trigger_waits_for_the_schedule_and_reaches_other_ranks(output):
    output.mkdir(parents=True)
    (output / "trigger").touch()
    finder, other = [], []
    run(output, [(telling("a", finder), 9, 10)], 41)
    run(output, [(telling("a", other), 9, 10)], 41)
    assert names_in(output) == ["trigger.000000030"]
    assert finder == other and finder[-1] == "41 a exit"


def recording_on_a_gpu(monkeypatch, trace):
    monkeypatch.setattr(Kineto, "save", lambda self, path: Path(path).write_bytes(trace))


def test_the_kernel_list_and_step_time_of_a_real_gpu_trace(output, monkeypatch):
    trace = gzip.decompress(GPU_TRACE.read_bytes())
    events = json.loads(trace, parse_float=Decimal)["traceEvents"]
    work = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    span_ms = (max(event["ts"] + event["dur"] for event in work) - min(event["ts"] for event in work)) / 1000
    assert span_ms > 4 and any("," in event["name"] for event in work)

    recording_on_a_gpu(monkeypatch, trace)
    profiler = run(output, [(xprof.PyTorchProfiler, 0, 2)], 2)
    with next(output.glob("*/kernels_*.csv")).open(newline="") as file:
        rows = [(name, Decimal(microseconds)) for name, microseconds in csv.reader(file)]
    assert rows == [(event["name"], event["dur"]) for event in work]
    assert profiler.summary[0] == ("Step time (ms)", str(int(span_ms / 2)))


def test_any_kernel_name_makes_valid_csv(tmp_path):
    names = ['say "a, b"', "two\nlines\r", "größe"]
    kernel = {"ph": "X", "cat": "kernel", "pid": 0, "tid": 7, "dur": 1.5}
    events = [kernel | {"name": name, "ts": 10 * at} for at, name in enumerate(names)]
    events.append(kernel | {"cat": "gpu_user_annotation", "name": "not work", "ts": 90})
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    _write_trace_files(tmp_path / "trace.json", tmp_path, "worker", lambda: read_trace(tmp_path / "trace.json"))
    with next(tmp_path.glob("kernels_*.csv")).open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [[name, "1.5"] for name in names]


def test_a_trace_that_cannot_be_analysed_is_an_entry_in_the_summary(output, monkeypatch, log):
    recording_on_a_gpu(monkeypatch, b'{"traceEvents": [{"cat": "kernel"')
    assert run(output, [(xprof.PyTorchProfiler, 0, 1)], 2).summary == [("TraceAnalysis", "Error")]
    assert any(record.levelname == "WARNING" for record in log.records)


def test_the_job_and_its_run_outlive_an_unwritable_output(output):
    output.mkdir(parents=True)
    (output / "profile_CPU_CUDA_000001").touch()
    with pytest.warns(stepscope.StepscopeWarning, match="Cannot write"):
        profiler = run(output, [(xprof.PyTorchProfiler, 0, 1)], 2)
    assert calls(profiler)["aten::mm"] == 1


def test_on_a_gpu_nsight_gets_its_capture_range(output, monkeypatch):
    events = []
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("start", "stop"):
        monkeypatch.setattr(torch.cuda.profiler, name, lambda name=name: events.append(name))
    run(output, [(xprof.NsightProfiler, 1, 3)], 4, lambda: events.append("work"))
    assert events == ["work", "start", "work", "work", "stop", "work"]


def test_on_a_gpu_cuda_only_asks_torch_for_no_operators(output, monkeypatch):
    asked, prepare = [], Kineto.__init__
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        Kineto, "__init__", lambda self, options, *_, **__: asked.append(options) or prepare(self, {}, False)
    )
    recording_on_a_gpu(monkeypatch, gzip.decompress(GPU_TRACE.read_bytes()))
    profiler = run(output, [(xprof.PyTorchProfiler_CUDAOnly, 0, 1)], 1)
    assert [(options["use_cpu"], options["use_device"]) for options in asked] == [(False, "cuda")]
    assert next(output.glob("profile_CUDA_000001/kernels_*.csv")).stat().st_size
    assert profiler.summary == []
