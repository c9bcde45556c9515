"""The drop-in for `mxnet.profiler`."""

import csv
import json
import os
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

import programs
import stepscope
from profiles import Training, calls, multiply
from reading import made_traces
from reading.made_traces import select
from reading.terminal import TABLE_COMMANDS, command
from stepscope.compat import mxnet as mx
from stepscope.compat.mxnet import profiler
from stepscope.compat.mxnet.aggregates import Aggregates, as_json
from stepscope.compat.mxnet.config import Config, SavedWindow, config_of_environment
from stepscope.compat.mxnet.records import TraceFile
from stepscope.compat.mxnet.session import the_profiler
from stepscope.compat.mxnet.trace_reader import LiveBlocks, read_window

FILE = Path("profile.json")
DOMAIN = profiler.Domain("work")


@pytest.fixture(autouse=True)
def as_in_a_new_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if the_profiler._session:
        profiler.dump()
    the_profiler.begin_anew(Config())


def run(**settings):
    profiler.set_config(aggregate_stats=True, **settings)
    profiler.set_state("run")


def report(**options):
    return json.loads(profiler.dumps(format="json", **options))


def counts(category="operator"):
    return {name: row["Count"] for name, row in report()["Time"].get(category, {}).items()}


def events(path=FILE):
    return json.loads(Path(path).read_text())["traceEvents"]


def begun(path=FILE):
    return Counter(each["name"] for each in events(path) if each["ph"] == "B")


def passes(span):
    span.start()
    span.stop()


def on_another_thread(action):
    outcome = []

    def attempt():
        try:
            outcome.append(action())
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()
    return outcome[0]


def only_run(runs):
    (folder,) = runs.iterdir()
    return stepscope.load(folder)


@pytest.mark.slow
def test_the_table_the_file_and_the_run_folder_agree(private_runs):
    train = Training()
    run()
    for _ in range(3):
        train()
    profiler.set_state("stop")
    profiler.dump()

    folder = only_run(private_runs)
    recorded = {row["name"]: row for row in folder.ops().rows if row["kind"] == "operator"}
    assert counts() == begun() == calls(FILE) == {name: row["calls"] for name, row in recorded.items()}
    assert (counts()["aten::linear"], counts()["aten::addmm"], counts()["AddmmBackward0"]) == (6, 6, 6)
    own_ms = {name: row["self_cpu_ns"] / 1e6 for name, row in recorded.items()}
    assert {name: row["Total"] for name, row in report()["Time"]["operator"].items()} == pytest.approx(own_ms, 1e-3)
    assert folder.summary()["steps"] == 3
    for source in (FILE, *private_runs.iterdir()):
        assert [command(name, source).status for name in ("summary", *TABLE_COMMANDS)] == [0] * 6
        assert command("export", source, "-o", "timeline.json").status == 0


@pytest.mark.parametrize(
    ("changes", "operators", "tasks"),
    [
        ("run", 1, 1),
        ("pause run", 1, 1),
        ("run pause", 0, 0),
        ("run pause pause resume", 1, 1),
        ("run pause run", 1, 1),
        ("run run", 1, 1),
        ("run stop", 0, 0),
        ("run stop resume", 0, 1),
        ("run stop run", 1, 1),
        ("", 0, 1),
        ("pause", 0, 0),
        ("stop", 0, 0),
    ],
)
@pytest.mark.slow(keep=3)
def test_the_two_flags_decide_what_is_recorded(changes, operators, tasks, private_runs):
    profiler.set_config(aggregate_stats=True)
    for change in changes.split():
        profiler.set_state(change) if change in ("run", "stop") else getattr(profiler, change)()
    multiply()
    passes(DOMAIN.new_task("task"))
    profiler.set_state("run")
    profiler.dump()
    assert (counts().get("aten::mm", 0), counts("work").get("task", 0)) == (operators, tasks)
    in_folder = "SELECT (SELECT count(*) FROM events WHERE name = 'aten::mm'), (SELECT count(*) FROM annotations)"
    assert select(only_run(private_runs), in_folder) == [(operators, tasks)]


def test_a_span_is_tested_for_the_pause_as_it_ends_and_a_counter_changes_unseen(private_runs):
    kept, lost, counter = DOMAIN.new_task("kept"), DOMAIN.new_task("lost"), DOMAIN.new_counter("n")
    run()
    lost.start()
    profiler.pause()
    lost.stop()
    kept.start()
    counter += 10
    DOMAIN.new_marker("lost").mark()
    time.sleep(0.02)
    profiler.resume()
    kept.stop()
    counter += 1
    profiler.dump()
    rows = report()["Time"]["work"]
    assert rows.keys() == {"kept", "n"} and rows["kept"]["Total"] >= 20
    assert (rows["n"]["Count"], rows["n"]["Min"]) == (1, 11)
    query = "SELECT name, domain FROM annotations UNION ALL SELECT name || value, domain FROM counters"
    assert select(only_run(private_runs), query) == [("kept", "work"), ("n11.0", "work")]


def test_user_objects_are_written_in_mxnets_layout_and_read_back(private_runs):
    name = 'größe "x" \\' + "n" * 200
    counter = profiler.Counter(DOMAIN, name, 4)
    run(profile_memory=False)
    task, frame, event = profiler.Task(DOMAIN, name), DOMAIN.new_frame("frame"), profiler.Event("event")
    task.start(), frame.start(), task.stop(), event.start(), frame.stop(), event.stop()
    passes(task)
    for scope in ("global", "process", "thread", "task", "marker"):
        profiler.Marker(DOMAIN, "mark").mark(scope)
    counter.decrement(5)
    profiler.dump()

    assert [str(each) for each in (DOMAIN, task, frame, event, counter)] == ["work", name, "frame", "event", name]
    assert json.loads(FILE.read_text())["displayTimeUnit"] == "ms"
    processes = {each["pid"]: each["args"]["name"] for each in events() if each["ph"] == "M"}
    timed = [each for each in events() if each["ph"] != "M"]
    assert all(processes[each["pid"]] == each["cat"] and abs(each["ts"] / 1e6 - time.time()) < 3600 for each in timed)
    phases = {category: "".join(e["ph"] for e in timed if e["cat"] == category) for category in processes.values()}
    assert phases == {"cpu/0": "", "work": "CbebeC", "work,frame": "()", "event": "BE", "work,instant_marker": "n" * 5}
    assert "".join(each.get("s", "") for each in timed) == "gptpp"
    assert [each["args"] for each in timed if each["ph"] == "C"] == [{name: 4}, {name: -1}]
    assert counts("work") == {name: 2, f"{name} (counter)": 2}
    from_file, from_folder = stepscope.load(FILE), only_run(private_runs)
    for query, rows in (("kind, name, domain, start_ns, duration_ns FROM annotations", 9), ("value FROM counters", 2)):
        found = select(from_file, f"SELECT {query} ORDER BY ALL")
        assert len(found) == rows and found == select(from_folder, f"SELECT {query} ORDER BY ALL")


def test_counters_have_true_values_under_headings_of_their_own():
    run()
    counter = DOMAIN.new_counter("items", 5000)
    counter += 3000
    counter -= 1000
    DOMAIN.new_counter("debt").decrement()
    rows = report()["Time"]["work"]
    assert rows["items"] == {"Count": 3, "Total": 20000, "Min": 5000, "Max": 8000, "Avg": 20000 / 3}
    assert rows["debt"]["Min"] == -1
    lines = [line.split() for line in profiler.dumps().partition("work\n")[2].splitlines()]
    assert " ".join(lines[1]) == "Name Total Count Last Value Min Value Max Value Avg Value"
    assert lines[3] == ["items", "3", "7000.0000", "5000.0000", "8000.0000", "6666.6667"]


def test_a_counter_loses_no_change_among_threads():
    run()
    counter = DOMAIN.new_counter("items")
    threads = [threading.Thread(target=lambda: [counter.increment() for _ in range(2000)]) for _ in range(4)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert report()["Time"]["work"]["items"]["Max"] == counts("work")["items"] == 8000


def test_the_table_has_mxnets_sections_and_columns():
    run()
    multiply(2)
    passes(DOMAIN.new_frame("frame")), passes(profiler.Event("event")), DOMAIN.new_marker("mark").mark()
    lines = profiler.dumps().splitlines()
    assert lines[1] == "Profile Statistics:"
    titles = {lines[at - 1]: at for at, line in enumerate(lines) if line.startswith("====")}
    assert list(titles) == ["Device Storage", "event", "operator", "work,frame", "work,instant_marker"]
    assert lines[titles["operator"] + 1] == (
        "Name                          Total Count        Time (ms)    Min Time (ms)    Max Time (ms)    Avg Time (ms)"
    )
    assert lines[titles["Device Storage"] + 1].endswith("Count    Min Use  (kB)    Max Use  (kB)    Avg Use  (kB)")
    count, total, least, most, mean = next(map(float, line.split()[1:]) for line in lines if "aten::mm " in line)
    assert count == 2 and (total, mean) == pytest.approx((least + most, total / 2), abs=2e-4)
    assert not any(lines[titles["work,instant_marker"] + 3 :])
    assert report()["Unit"] == {"Time": "ms", "Memory": "kB"}


def test_both_formats_sort_by_every_key_in_both_directions():
    run()
    Training()()
    passes(DOMAIN.new_task("task")), DOMAIN.new_counter("high", 10**9), DOMAIN.new_counter("low", -1)
    profiler.dump()
    for column, key in enumerate(("count", "total", "min", "max", "avg")):
        for ascending in (False, True):
            table = profiler.dumps(sort_by=key, ascending=ascending).partition("operator\n==")[2].partition("\n\n")[0]
            orders = [[float(line.split()[column - 5]) for line in table.splitlines()[3:]]]
            sections = report(sort_by=key, ascending=ascending)["Time"].values()
            orders += [[row[key.title()] for row in rows.values()] for rows in sections]
            assert all(len(order) > 2 and order == sorted(order, reverse=not ascending) for order in orders)


@pytest.mark.parametrize("continuous", [True, False])
@pytest.mark.slow(keep=1)
def test_results_can_be_had_mid_run_and_reset_leaves_the_file_alone(continuous, private_runs):
    run(continuous_dump=continuous)
    multiply(1)
    profiler.dump(finished=False)
    assert begun()["aten::mm"] == 1
    multiply(2)
    assert report(reset=True)["Time"]["operator"]["aten::mm"]["Count"] == begun()["aten::mm"] == 3
    assert report()["Time"] == {}
    multiply(4)
    profiler.dump()
    assert (counts()["aten::mm"], begun()["aten::mm"], calls(*private_runs.iterdir())["aten::mm"]) == (4, 7, 7)


def test_without_aggregation_dumps_is_empty_and_still_writes_the_file():
    profiler.set_state("run")
    multiply()
    assert profiler.dumps(reset=True) == profiler.dumps(format="json") == ""
    assert begun()["aten::mm"] == 1


def test_dump_frees_the_profiler_and_a_later_run_starts_afresh(private_runs):
    run()
    multiply(1)
    with pytest.raises(stepscope.ProfilerBusy):
        stepscope.profile().start()
    profiler.dump()
    profiler.dump()
    with torch.profiler.profile():
        multiply(2)
        with pytest.raises(stepscope.ProfilerBusy):
            profiler.set_state("run")
    assert counts()["aten::mm"] == 1
    profiler.set_state("run")
    multiply(4)
    profiler.dump()
    assert counts()["aten::mm"] == begun()["aten::mm"] == 4
    assert sorted(calls(folder)["aten::mm"] for folder in private_runs.iterdir()) == [1, 4]


def test_set_config_deletes_the_file_resets_other_settings_and_starts_nothing(private_runs):
    FILE.write_text("old")
    profiler.set_config(aggregate_stats="true", profile_memory=0, dump_period="2")
    assert not FILE.exists() and not private_runs.exists() and not torch.autograd._profiler_enabled()
    assert "Profile Statistics" in profiler.dumps()
    profiler.set_config(filename=Path("other.json"))
    assert profiler.dumps() == ""


def test_set_config_mid_run_moves_on_to_another_file_and_other_settings():
    run(profile_memory=False)
    multiply(1)
    assert report()["Memory"] == {}
    profiler.set_config(filename="new/other.json", aggregate_stats=True)
    multiply(2)
    profiler.dump()
    assert (begun()["aten::mm"], begun("new/other.json")["aten::mm"], counts()["aten::mm"]) == (1, 2, 3)
    assert "Device Storage" in report()["Memory"]


NO_OPERATORS = {"profile_symbolic": False, "profile_imperative": False}


@pytest.mark.parametrize(
    ("settings", "has_operators", "has_memory"),
    [
        ({"profile_symbolic": False, "profile_memory": False}, True, False),
        (NO_OPERATORS, False, True),
        ({**NO_OPERATORS, "profile_memory": False}, False, False),
        ({**NO_OPERATORS, "profile_memory": False, "profile_all": True}, True, True),
    ],
)
@pytest.mark.slow(keep=1)
def test_the_settings_choose_what_is_recorded(settings, has_operators, has_memory):
    run(**settings)
    multiply()
    assert ("aten::mm" in counts(), bool(report()["Memory"])) == (has_operators, has_memory)


def test_memory_is_followed_across_windows_and_averaged_over_its_readings():
    older = torch.empty(500_000, dtype=torch.uint8)
    run()
    first = torch.empty(1_000_000, dtype=torch.uint8)
    profiler.pause(), profiler.resume()
    second = torch.empty(3_000_000, dtype=torch.uint8)
    del first, older, second
    assert report()["Memory"] == {"Device Storage": {"Memory: cpu/0": {"Count": 4, "Min": 0, "Max": 4000, "Avg": 2000}}}
    assert [each["args"]["Memory: cpu/0"] for each in events() if each["ph"] == "C"] == [10**6, 4 * 10**6, 3 * 10**6, 0]


def test_scopes_label_the_blocks_that_are_alive_at_the_dump():
    kept = []
    with profiler.scope("net"):
        run(gpu_memory_profile_filename_prefix="blocks")
        kept.append(torch.ones(10))
        with profiler.scope("dense:"):
            kept.append(torch.zeros(20))
            torch.zeros(25)
        with profiler.scope("=alone", append_mode=False):
            kept.append(torch.zeros(30))
    kept.append(torch.zeros(40))
    profiler.dump()
    with open(f"blocks-pid_{os.getpid()}.csv") as file:
        rows = {row["Attribute Name"]: row["Requested Size"] for row in csv.DictReader(file)}
    assert rows == {
        "net:aten::ones": "40",
        "net:dense:aten::zeros": "80",
        "'=alone:aten::zeros": "120",
        "<unk>:aten::zeros": "160",
    }


def test_on_a_gpu_an_operator_is_charged_its_kernels_and_lies_on_its_device(tmp_path):
    def allocation(at, address, size, total):
        args = {"Device Type": 1, "Device Id": 1, "Addr": address, "Bytes": size, "Total Allocated": total}
        return {"ph": "i", "name": "[memory]", "pid": made_traces.PID, "tid": made_traces.PID, "ts": at, "args": args}

    recorded = [
        made_traces.op("aten::linear", 1000, 100),
        made_traces.op("aten::addmm", 1010, 60),
        *(made_traces.call(1020, 5, 1), made_traces.kernel(1100, 300, 1, device=1)),
        *(made_traces.call(1030, 5, 2), made_traces.kernel(1500, 200, 2, device=1)),
        *(made_traces.call(1200, 8, 3, "cudaGraphLaunch"), made_traces.kernel(2000, 70, 3, "fused")),
        *(allocation(1015, 64, 512, 9000), allocation(1016, 1024, 2048, 11048), allocation(1300, 64, -512, 10536)),
    ]
    trace, storage, aggregates = made_traces.write(tmp_path / "window.json", recorded), LiveBlocks(), Aggregates()
    TraceFile(FILE).append(read_window(trace, SavedWindow(Config(), 0, []), storage, aggregates))
    found = json.loads(as_json(aggregates, "total", False))
    assert {
        category: {name: row["Total"] for name, row in rows.items()} for category, rows in found["Time"].items()
    } == {
        "operator": {"aten::addmm": 0.5, "fused": 0.07, "aten::linear": 0.04},
        "MXNET_C_API": {"cudaLaunchKernel": 0.01, "cudaGraphLaunch": 0.008},
    }
    assert found["Memory"]["Device Storage"]["Memory: gpu/1"]["Max"] == 11.05
    query = "SELECT name, pid, duration_ns // 1000 FROM events JOIN threads USING (thread) ORDER BY start_ns"
    placed = [("aten::linear", "cpu/0", 100), ("aten::addmm", "gpu/1", 600), ("fused", "gpu/0", 70)]
    assert select(stepscope.load(FILE), query) == placed
    storage.write_csv(tmp_path / "blocks.csv")
    assert (tmp_path / "blocks.csv").read_text().splitlines()[1:] == ['"<unk>:aten::linear","2048","1","2048","0"']


def test_another_thread_can_pause_and_ask_for_results_but_not_finish():
    run()
    multiply(1)
    on_another_thread(profiler.pause)
    time.sleep(0.01)
    multiply(2)
    time.sleep(0.01)
    on_another_thread(profiler.resume)
    multiply(4)
    assert "Profile Statistics" in on_another_thread(profiler.dumps)
    assert isinstance(on_another_thread(profiler.dump), mx.MXNetError)
    profiler.dump()
    assert counts()["aten::mm"] == 5


def test_user_objects_leave_a_compiled_graph_whole():
    task, counter = DOMAIN.new_task("task"), DOMAIN.new_counter("n")

    @torch.compile(backend="eager", fullgraph=True)
    def doubled(x):
        task.start()
        with profiler.scope("inside"):
            x = x * 2
        counter.increment()
        task.stop()
        return x

    assert doubled(torch.ones(1)).item() == 2


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: profiler.set_config(contiguous_dump=True), mx.MXNetError, "contiguous_dump"),
        (lambda: profiler.set_config(profile_all="maybe"), mx.MXNetError, "True or False"),
        (lambda: profiler.set_config(dump_period=0), mx.MXNetError, "positive"),
        (lambda: profiler.set_config(profile_process="chief"), mx.base.MXNetError, "chief"),
        (lambda: profiler.set_state("start"), KeyError, "start"),
        (lambda: profiler.pause("chief"), KeyError, "chief"),
        (profiler.dump, mx.MXNetError, "set_state"),
        (lambda: profiler.dumps(format="csv"), AssertionError, "format"),
        (lambda: profiler.dumps(sort_by="name"), AssertionError, "sort_by"),
        (lambda: profiler.Domain(""), mx.MXNetError, "empty"),
        (lambda: DOMAIN.new_marker("mark").mark("world"), mx.MXNetError, "world"),
    ],
)
def test_bad_calls_raise_what_they_did_in_mxnet(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_calls_for_servers_warn_once_and_leave_the_worker_alone():
    run()
    with pytest.warns(stepscope.StepscopeWarning, match="parameter servers") as caught:
        profiler.set_config(filename="server.json", profile_process="server")
        profiler.set_state("stop", "server"), profiler.pause("server"), profiler.dump(profile_process="server")
    multiply()
    assert len(caught) == 1 and counts()["aten::mm"] == begun()["aten::mm"] == 1


def test_a_stop_without_start_and_a_file_that_cannot_be_written_only_warn():
    Path("taken").mkdir()
    run(filename="taken")
    multiply()
    with pytest.warns(stepscope.StepscopeWarning, match="without start"):
        DOMAIN.new_task("task").stop()
    with pytest.warns(stepscope.StepscopeWarning, match="Cannot write"):
        profiler.dump()
    assert counts()["aten::mm"] == 1 and counts("work") == {}


def test_the_deprecated_names_warn_and_work():
    with pytest.warns(UserWarning, match="deprecated") as caught:
        mx.profiler_set_config(mode="all", filename="old.json")
        mx.profiler_set_state("run")
        multiply()
        mx.dump_profile()
    assert [each.filename for each in caught] == [__file__] * 3
    assert begun("old.json")["aten::mm"] == 1


@pytest.mark.parametrize(("mode", "wanted"), [("0", (True, False)), ("8", (False, True)), ("15", (True, True))])
def test_the_mode_variable_is_a_mask(mode, wanted, monkeypatch):
    monkeypatch.setenv("MXNET_PROFILER_MODE", mode)
    config = config_of_environment()
    assert (config.wants_operators, config.wants_memory) == wanted


@pytest.mark.slow
def test_autostart_records_under_stepscope_run_and_only_the_parents_exit_writes_the_file(tmp_path, private_runs):
    body = """
        import stepscope.compat.mxnet as mx
        torch.mm(torch.ones(2, 2), torch.ones(2, 2))
        mx.profiler.Domain("work").new_marker("mark").mark()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        assert not os.path.exists("profile.json") and "msgspec" not in sys.modules
    """
    environment = os.environ | {"MXNET_PROFILER_AUTOSTART": "1", "MXNET_PROFILER_MODE": "1"}
    outer = programs.record(tmp_path, body, env=environment)
    assert "Traceback" not in outer.process.stderr
    assert begun()["aten::mm"] == outer.calls("aten::mm") == calls(*private_runs.iterdir())["aten::mm"] == 1
    assert {each["ph"] for each in events()} == set("MBEben")
    assert outer.sql("SELECT name, domain FROM annotations") == [("mark", "work")]
