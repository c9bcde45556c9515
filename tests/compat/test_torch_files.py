"""The files that the drop-in writes: traces, stacks, memory timelines and execution traces; and its examples."""

import gzip
import json
import re
import runpy
import warnings
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

import stepscope
from profiles import Training, calls, multiply
from stepscope.compat import torch_profiler as ours
from stepscope.compat.torch_profiler import exports, profile, record_function, schedule
from support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

LABEL = 'étape "{}"'


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path):
    data = Path(path).read_bytes()
    return json.loads(gzip.decompress(data) if str(path).endswith(".gz") else data)


def names(trace):
    return Counter(event["name"] for event in trace["traceEvents"])


def test_a_trace_has_what_torchs_has_and_can_be_exported_again():
    traces = []
    for module in (torch.profiler, ours):
        with module.profile(profile_memory=True, record_shapes=True, custom_trace_id_callback=lambda: "mine") as prof:
            multiply(2)
            prof.add_metadata("text", "a word")
            prof.add_metadata_json("numbers", "[1, 2]")
        prof.export_chrome_trace("trace.json")
        traces.append(read("trace.json"))
    prof.export_chrome_trace(Path("again.json.gz"))
    assert read("again.json.gz") == traces[1] | {"traceName": "again.json.gz"}
    torchs, mine = (
        trace
        | {
            "traceEvents": [
                (e["name"], sorted(e["args"])) for e in trace["traceEvents"] if e["ph"] in "Xi" and "args" in e
            ]
        }
        for trace in traces
    )
    assert mine == torchs
    assert (names(traces[1])["[memory]"], prof.get_trace_id()) == (12, "mine")
    assert calls("again.json.gz")["aten::mm"] == 2


def test_a_trace_keeps_failed_allocations_and_the_arrows_to_backward():
    with profile(profile_memory=True) as prof:
        torch.ones(2, requires_grad=True).sum().backward()
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(1 << 60, dtype=torch.uint8)
    prof.export_chrome_trace("trace.json")
    events = read("trace.json")["traceEvents"]
    assert [event["args"]["Bytes"] for event in events if event["name"] == "[OutOfMemory]"] == [1 << 60]
    starting_at = {event["ts"]: event["name"] for event in events if event.get("cat") == "cpu_op"}
    arrow = {event["ph"]: starting_at[event["ts"]] for event in events if event.get("cat") == "fwdbwd"}
    assert arrow == {"s": "aten::sum", "f": "SumBackward0"}


def test_metadata_may_come_at_any_time_and_never_breaks_the_file():
    prof = profile()
    prof.preset_metadata_json("before", '{"a": 1}')
    with prof:
        torch.autograd._add_metadata_json("unchecked", "{")
        with pytest.warns(UserWarning, match="not JSON"):
            prof.add_metadata_json("during", "{")
    prof.add_metadata("after", '"C:\\data"\n')
    prof.export_chrome_trace("trace.json")
    trace = read("trace.json")
    assert (trace["before"], trace["during"], trace["after"]) == ({"a": 1}, "{", '"C:\\data"\n')
    assert trace["baseTimeNanoseconds"] > 0


def test_each_cycle_has_its_own_id_and_trace():
    seen = []

    def handler(prof):
        prof.export_chrome_trace("trace.json")
        seen.append((prof.get_trace_id(), read("trace.json")["trace_id"], names(read("trace.json"))["aten::mm"]))

    with profile(schedule=schedule(wait=0, warmup=1, active=1), on_trace_ready=handler, acc_events=True) as prof:
        prof.set_custom_trace_id_callback(lambda: "second")
        for _ in range(4):
            multiply()
            prof.step()
    assert re.fullmatch("[0-9A-F]{32}", seen[0][0])
    assert seen == [(seen[0][0], seen[0][0], 1), ("second", "second", 1)]


def test_names_that_torch_garbles_are_mended_wherever_a_chunk_ends(monkeypatch):
    with profile() as prof:
        for _ in range(200):
            with record_function("garbled"), record_function(LABEL):
                pass
    (window,) = prof.folder.glob("processes/*/*.trace.json")
    window.write_bytes(window.read_bytes().replace(b"garbled", b'a"b\x9f\n\\q'))
    monkeypatch.setattr(exports, "_CHUNK_BYTES", 8191)
    prof.export_chrome_trace("trace.json")
    assert (names(read("trace.json"))['a"b\ufffd\n\\q'], names(read("trace.json"))[LABEL]) == (200, 200)


def test_a_trace_that_is_cut_short_is_not_passed_off_as_whole():
    with profile() as prof:
        multiply(20)
    (window,) = prof.folder.glob("processes/*/*.trace.json")
    window.write_bytes(window.read_bytes()[:20_000])
    with pytest.raises(stepscope.StepscopeError, match="did not finish"):
        prof.export_chrome_trace("trace.json")
    with pytest.warns(UserWarning, match="incomplete"):
        prof.key_averages()


def test_a_list_of_events_exports_itself():
    with profile() as prof:
        multiply(2)
    ours.EventList(event for event in prof.events() if event.name == "aten::mm").export_chrome_trace("trace.json")
    assert calls("trace.json") == {"aten::mm": 2}


def test_scripted_modules_are_named_in_the_trace():
    model = torch.jit.script(nn.Sequential(nn.ReLU()))
    with profile(with_modules=True) as prof:
        model(torch.ones(2))
    prof.export_chrome_trace("trace.json")
    hierarchies = [event.get("args", {}).get("Module Hierarchy", "") for event in read("trace.json")["traceEvents"]]
    assert any("(ReLU)::forward" in each for each in hierarchies)


@pytest.mark.parametrize("module", [ours, torch.profiler])
@pytest.mark.parametrize("use_gzip", [False, True])
def test_the_tensorboard_handler_writes_a_file_a_cycle(module, use_gzip):
    handler = ours.tensorboard_trace_handler("log/run", "worker", use_gzip)
    with module.profile(schedule=schedule(wait=1, warmup=1, active=2, repeat=3), on_trace_ready=handler) as prof:
        for _ in range(18):
            multiply()
            prof.step()
    files = list(Path("log/run").iterdir())
    assert all(re.fullmatch(r"worker\.\d+\.pt\.trace\.json" + r"\.gz" * use_gzip, file.name) for file in files)
    assert [names(read(file))["aten::mm"] for file in files] == [2, 2, 2]


def test_stacks_are_folded_for_a_flame_graph():
    train = Training()
    with profile(with_stack=True) as prof:
        train()
    prof.export_stacks("stacks.txt")
    lines = [line.split(" ") for line in Path("stacks.txt").read_text().splitlines()]
    assert sum(int(time) for _, time in lines) == pytest.approx(prof.self_cpu_time_total, abs=len(prof.events()))
    assert any(re.search(r"profiles.py\(\d+\):___call__;.*;<built-in_function_linear>$", stack) for stack, _ in lines)
    prof.export_chrome_trace("trace.json")
    assert names(read("trace.json"))["nn.Module: Linear_0"] == 1
    with pytest.raises(ValueError, match="metric"):
        prof.export_stacks("stacks.txt", "count")
    with pytest.raises(AssertionError, match="with_stack"):
        profile().export_stacks("stacks.txt")


def test_the_memory_timeline_has_torchs_totals():
    def written(module):
        with module.profile(profile_memory=True, record_shapes=True, with_stack=True) as prof:
            first, second = torch.ones(1000), torch.ones(500)
            del first
            torch.ones(1)
            del second
        for name in ("timeline.json", "timeline.json.gz", "timeline.raw.json.gz"):
            prof.export_memory_timeline(name, "cpu")
        times, sizes = read("timeline.json.gz")
        assert [times, sizes] == read("timeline.json")
        changes = [(action, size) for _, action, size, _ in read("timeline.raw.json.gz") if action in (2, 4)]
        return prof, (len(sizes[0]), max(map(sum, sizes)), sum(sizes[-1]), changes)

    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch has deprecated its own
        _, expected = written(torch.profiler)
    prof, found = written(ours)
    assert found == expected
    prof.export_memory_timeline("timeline.html", "cpu")
    assert "at most 5.86 KB" in Path("timeline.html").read_text()
    prof.export_memory_timeline("unused.json", "cuda:3")
    assert read("unused.json") == [[], []]
    with pytest.raises(ValueError, match="profile_memory"):
        profile().export_memory_timeline("timeline.json")


def labelled_steps(path):
    return [
        int(found[1]) for node in read(path)["nodes"] if (found := re.fullmatch(LABEL.format(r"(\d)"), node["name"]))
    ]


def run_steps(prof):
    for step in range(8):
        with record_function(LABEL.format(step)):
            multiply()
        prof.step()


@pytest.mark.parametrize("path", ["graph.json", "graph.json.gz"])
@pytest.mark.parametrize("era", ["Trace", "Graph"])
def test_an_observer_that_is_started_by_hand_ignores_the_schedule(era, path):
    observer = getattr(ours, f"Execution{era}Observer")().register_callback(path)
    with profile(schedule=schedule(wait=1, warmup=1, active=2)) as prof:
        observer.start()
        run_steps(prof)
        observer.stop()
    observer.unregister_callback()
    assert (labelled_steps(path), observer.get_output_file_path()) == ([*range(8)], path)
    roots = {node["name"] for node in read(path)["nodes"] if node["name"].startswith("[pytorch")}
    assert roots == {f"[pytorch|profiler|execution_{era.lower()}|{root}]" for root in ("process", "thread")}


@pytest.mark.parametrize("module", [ours, torch.profiler])
def test_a_profiles_observer_follows_the_schedule(module):
    observer = module.ExecutionTraceObserver().register_callback("graph.json")
    with profile(schedule=schedule(wait=1, warmup=1, active=2), execution_trace_observer=observer) as prof:
        run_steps(prof)
    assert (labelled_steps("graph.json"), observer.is_registered) == ([2, 3, 6, 7], False)


def test_the_old_observer_has_its_attributes_and_sees_arguments():
    observer, tensor, states = ours.ExecutionGraphObserver(), torch.ones(3, 4), []
    observer.register_callback(Path("graph.json"))
    for change in (observer.stop, observer.start, observer.stop, observer.start, observer.unregister_callback):
        change()
        states.append(observer._execution_graph_running)
        ours._record_function_with_args_exit(ours._record_function_with_args_enter("call", 2.5, "text", tensor))
    assert states == [False, True, False, True, False]
    inputs = [node["inputs"] for node in read("graph.json")["nodes"] if node["name"] == "call"]
    assert [(each["values"][:2], each["shapes"][2]) for each in inputs] == [([2.5, "text"], [3, 4])] * 2


def test_an_observer_that_never_started_leaves_its_root():
    ours.ExecutionGraphObserver().register_callback("graph.json").unregister_callback()
    assert [node["name"] for node in read("graph.json")["nodes"]] == ["[pytorch|profiler|execution_graph|process]"]


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_the_tensorboard_example(capsys):
    run_example("tensorboard_traces")
    assert [calls(trace)["aten::conv2d"] for trace in Path("log").iterdir()] == [3, 3]
    assert "12 training steps" in capsys.readouterr().out


def test_the_memory_example(capsys):
    sizes = {row.key: row.cpu_memory_usage >> 20 for row in run_example("memory_per_range")["prof"].key_averages()}
    assert [sizes[key] for key in ("allocate", "temporary", "free", "[memory]")] == [5, 0, -4, -1]
    assert "-4.00 MB" in capsys.readouterr().out


def test_the_execution_graph_example(capsys):
    run_example("execution_graph")
    expected = [f"step {step} ['aten::randn', 'aten::linear', 'aten::relu']" for step in (2, 3, 7)]
    assert capsys.readouterr().out.splitlines() == expected
