"""The drop-in's events, averages and tables, against torch's own for the same work."""

import gc
import gzip
import inspect
import json
import pickle
import subprocess
import sys
import threading
from collections import Counter, defaultdict

import pytest
import torch
from torch import nn
from torch.autograd.profiler_util import EventList as TorchsEventList
from torch.autograd.profiler_util import MemRecordsAcc
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

from profiles import Training, multiply
from stepscope.compat import torch_profiler as ours
from stepscope.compat.torch_profiler import DeviceType, profile, record_function
from stepscope.compat.torch_profiler.results import Results
from support import TRACES, needs_traces

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

# Older versions round an event to microseconds before they look for its allocations.
TORCH_PLACES_ALLOCATIONS_EXACTLY = "start_ns" in inspect.signature(MemRecordsAcc.in_interval).parameters
MEMORY = ("cpu_memory_usage", "self_cpu_memory_usage") * TORCH_PLACES_ALLOCATIONS_EXACTLY
VERBOSE = {"experimental_config": ours._ExperimentalConfig(verbose=True)}


def training():
    model = nn.Sequential(nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), nn.Flatten(2), nn.Linear(16, 8))
    model.append(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    optimizer = torch.optim.Adam(model.parameters())
    for images in DataLoader(torch.randn(4, 4, 8, 8), batch_size=2):
        with record_function("a step"):
            output = model(images)
            (torch.cat([output, output]) * 2 + 1).sum().backward()
            optimizer.step()
        optimizer.zero_grad()
    torch.baddbmm(torch.ones(2, 3, 5), torch.ones(2, 3, 4), torch.ones(2, 4, 5))
    nn.functional.conv2d(torch.ones(1, 2, 9, 7), torch.ones(3, 2, 3, 2), dilation=(2, 1))
    nn.functional.conv2d(torch.ones(1, 2, 9, 7), torch.ones(3, 2, 3, 3), padding="same")


def under_both(work, **options):
    profiles = []
    for module in (ours, torch.profiler):
        gc.collect()
        with module.profile(**options) as prof:
            work()
        profiles.append(prof)
    return profiles


def figures(rows, *attributes):
    return [tuple(getattr(row, name) for name in attributes) for row in rows]


def named(rows, name):
    return next(row for row in rows if row.key == name)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    training()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPSCOPE_RUNS", str(tmp_path_factory.mktemp("runs")))
        gc.disable()  # or memory would be freed at different moments
        try:
            return under_both(training, record_shapes=True, profile_memory=True, with_flops=True)
        finally:
            gc.enable()


@pytest.mark.parametrize("by_shape", [False, True])
def test_averages_have_torchs_rows_in_torchs_order(both, by_shape):
    attributes = ("key", "count", "input_shapes", "device_type", "is_user_annotation", "scope", *MEMORY)
    mine, torchs = (figures(prof.key_averages(group_by_input_shape=by_shape), *attributes) for prof in both)
    assert mine == torchs
    assert {"[memory]", "a step", "aten::conv2d"} < {row[0] for row in mine}


def test_events_have_torchs_arguments_and_nesting(both):
    newer = [name for name in ("input_dtypes", "structured_input_shapes") if hasattr(both[1].events()[0], name)]

    def described(event):
        children = [child.name for child in event.cpu_children if child.name != "[memory]"]
        plain = ("name", "input_shapes", "concrete_inputs", *newer, "scope", *MEMORY)
        parent = event.cpu_parent and event.cpu_parent.name
        return figures([event], *plain, "is_async"), parent, children, event.sequence_nr >= 0

    mine, torchs = ([described(event) for event in prof.events() if event.name != "[memory]"] for prof in both)
    assert mine == torchs


def test_times_add_up(both):
    prof = both[0]
    events = prof.events()
    for event in events:
        assert event.time_range.elapsed_us() == pytest.approx(event.cpu_time_total, abs=1e-3)
        in_children = sum(child.cpu_time_total for child in event.cpu_children)
        assert event.self_cpu_time_total == pytest.approx(event.cpu_time_total - in_children, abs=1e-3)
        assert all(child.cpu_parent is event for child in event.cpu_children)
    assert prof.self_cpu_time_total == pytest.approx(sum(e.cpu_time_total for e in events if not e.cpu_parent))
    assert (prof.total_average().key, prof.total_average().count) == ("Total", len(events))
    for fast, slow in zip(prof.key_averages(True), events.key_averages(True), strict=True):
        attributes = ("count", "cpu_time_total", "self_cpu_time_total", "cpu_time", "flops", *MEMORY)
        assert figures([fast], *attributes)[0] == pytest.approx(figures([slow], *attributes)[0])


def test_a_backward_node_names_its_forward_operator(both):
    events = both[0].events()
    node = named(events, "ConvolutionBackward0")
    alike = [e.name for e in events if (e.sequence_nr, e.thread) == (node.sequence_nr, node.fwd_thread)]
    assert alike[-3:] == ["aten::convolution", node.cpu_parent.name, node.name]  # on a CPU, all on one thread


TABLES = [
    {},
    {"sort_by": "self_cpu_time_total", "row_limit": 7},
    {"sort_by": "cpu_memory_usage", "row_limit": -1, "time_unit": "ms"},
    {"sort_by": "self_cuda_time_total", "header": "A title", "top_level_events_only": True, "time_unit": "s"},
    {"sort_by": "count", "max_name_column_width": 20, "max_shapes_column_width": 15, "max_src_column_width": 20},
    {"max_name_column_width": None, "max_shapes_column_width": None, "max_src_column_width": None, "row_limit": 0},
]


def assert_laid_out_as_torch_would(rows, **settings):
    for options in TABLES:
        assert rows.table(**options) == TorchsEventList(rows, **settings).table(**options)


def test_tables_are_torchs_to_the_character(both):
    mine, torchs = both
    for rows in (mine.key_averages(), mine.key_averages(group_by_input_shape=True), mine.events()):
        assert_laid_out_as_torch_would(rows, profile_memory=True, with_flops=True)
    titles = (prof.key_averages().table().splitlines()[1].rpartition("Total")[0].rstrip() for prof in (mine, torchs))
    assert next(titles) == next(titles) != ""
    assert str(mine) == mine.table() == str(mine.profiler.function_events)


def test_cuda_and_device_names_are_the_same_figures(both):
    row = both[0].key_averages()[0]
    row.device_time_total, row.self_device_memory_usage = 3.0 * row.count, 5
    assert (row.cuda_time, row.cuda_time_str, row.self_cuda_memory_usage) == (3.0, "3.000us", 5)
    with pytest.raises(AttributeError, match="speed"):
        both[0].key_averages().table(sort_by="speed")


def test_averages_can_be_pickled(both):
    averages = both[0].key_averages()
    assert pickle.loads(pickle.dumps(averages)).table() == averages.table()


def test_an_empty_profile_has_an_empty_table():
    with profile(with_stack=True, profile_memory=True) as prof:
        pass
    assert (prof.events(), prof.key_averages().table(), prof.total_average().count) == ([], "", 0)


@pytest.mark.parametrize("mkldnn", [False, True])
def test_memory_is_signed_and_what_is_outside_ranges_has_its_own_row(mkldnn):
    if mkldnn and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no MKL-DNN")

    def work():
        with record_function("allocate"):
            tensor = torch.rand(10, 10).to_mkldnn() if mkldnn else torch.rand(10, 10)
        with record_function("free"):
            del tensor
        torch.ones(3)

    mine, torchs = (prof.key_averages() for prof in under_both(work, profile_memory=True))
    assert figures(mine, "key", "count", *MEMORY) == figures(torchs, "key", "count", *MEMORY)
    assert [named(mine, key).cpu_memory_usage for key in ("allocate", "free", "[memory]")] == [400, -400, -12]


def forked_datapipes():
    for branch in IterableWrapper(range(3)).fork(2):
        list(branch.map(str))


def nested_and_sparse_tensors():
    nn.functional.linear(torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)]), torch.ones(5, 4))
    torch.eye(3).to_sparse() @ torch.ones(3, 3)


class OwnOptimizer(torch.optim.SGD):
    def step(self):
        super().step()


def an_unpickled_optimizer():
    pickle.loads(pickle.dumps(OwnOptimizer([nn.Parameter(torch.ones(2))]))).step()


class Doubling(torch.autograd.Function):
    forward = backward = staticmethod(lambda context, tensor: tensor * 2)


@record_function("decorated")
def a_custom_function():
    Doubling.apply(torch.ones(2, requires_grad=True)).sum().backward()


def a_range_that_a_future_ends():
    future = torch.futures.Future()
    with record_function("pending") as pending:
        ended = pending._call_end_callbacks_on_future(future)
    future.set_result(torch.ones(2))
    ended.wait()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (forked_datapipes, "Mapper("),
        (nested_and_sparse_tensors, "aten::linear"),
        (an_unpickled_optimizer, "Optimizer.step#OwnOptimizer.step"),
        (a_custom_function, "DoublingBackward"),
        (a_range_that_a_future_ends, "pending"),
    ],
)
def test_less_usual_work_has_torchs_rows_and_an_id_for_each_event(work, expected):
    work()  # some of it is set up on first use
    profiles = under_both(work, record_shapes=True)
    mine, torchs = (figures(prof.key_averages(True), "key", "count", "input_shapes") for prof in profiles)
    assert mine == torchs
    assert any(key.startswith(expected) for key, _, _ in mine)
    ids = [event.id for event in profiles[0].events()]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("all_threads", [False, True])
def test_other_threads_are_recorded_when_torch_would(all_threads):
    def work():
        (thread := threading.Thread(target=multiply)).start()
        thread.join()
        multiply(2)

    profiles = under_both(work, experimental_config=ours._ExperimentalConfig(profile_all_threads=all_threads))
    assert [named(prof.key_averages(), "aten::mm").count for prof in profiles] == [2 + all_threads] * 2


def test_overloads_can_be_told_apart():
    def work():
        torch.add(torch.ones(2), torch.ones(2), out=torch.ones(2).sum(0, keepdim=True).resize_(0))
        (torch.ones(2) + torch.ones(2)).sum()

    profiles = under_both(work, experimental_config=ours._ExperimentalConfig(capture_overload_names=True))
    for grouped in (False, True):
        mine, torchs = (prof.key_averages(group_by_overload_name=grouped) for prof in profiles)
        assert figures(mine, "key", "overload_name", "count") == figures(torchs, "key", "overload_name", "count")
    assert {row.overload_name for row in mine if row.key == "aten::add"} == {"out", "Tensor"}
    assert_laid_out_as_torch_would(mine)


def test_stacks_are_those_of_torchs_verbose_mode():
    train = Training()
    with profile(with_stack=True) as mine:
        train()
    with torch.profiler.profile(with_stack=True, **VERBOSE) as torchs:
        train()
    for name in ("aten::addmm", "AddmmBackward0", "aten::mm"):
        stack, expected = (named(prof.events(), name).stack for prof in (mine, torchs))
        assert stack[:6] == expected[:6]
        assert any("profiles.py" in frame for frame in stack)
    assert not any("stepscope/" in frame for event in mine.events() for frame in event.stack)
    grouped = mine.key_averages(group_by_stack_n=4)
    assert [row.stack[3] for row in grouped if row.key == "aten::addmm"] == [f"nn.Module: Linear_{n}" for n in (0, 1)]
    assert [row.count for row in mine.key_averages(group_by_stack_n=2) if row.key == "aten::addmm"] == [2]
    assert_laid_out_as_torch_would(grouped)
    assert {row["path"] for row in mine.load().modules().rows} == {"", "0", "1", "2"}


def test_scripted_work_and_its_backward_have_the_callers_stack():
    @torch.jit.script
    def scripted(x):
        return (x + x).sum()

    with profile(with_stack=True, use_kineto=True) as prof:
        scripted(torch.ones(3, requires_grad=True)).backward()
    additions = [event for event in prof.function_events if event.name == "aten::add" or "AddBackward" in event.name]
    assert len(additions) >= 3
    assert all(any("test_scripted_work" in frame for frame in event.stack) for event in additions)


def test_flops_and_stacks_are_under_their_own_headings():
    with profile(with_stack=True, with_flops=True) as prof:
        multiply()
    _, titles, _, row, *_ = prof.key_averages(group_by_stack_n=1).table(sort_by="flops").splitlines()
    assert row[titles.index("Total FLOPs") :].split()[0] == "128.000"
    assert row[titles.index("Source Location") :].startswith("<built-in method mm")


def test_ranges_keep_their_arguments_and_any_label():
    label, tensor = 'naïve "quoted" \\ 層', torch.ones(3, 4, 5)
    with profile(record_shapes=True) as prof, record_function("outer", "1, 2"):
        handle = ours._record_function_with_args_enter(label, 1, False, 2.5, [tensor, tensor], "text", tensor)
        with record_function(label * 2):
            pass
        ours._record_function_with_args_exit(handle)
        left_open = ours.record_function_with_args_enter("left open")
    with profile():
        ours.record_function_with_args_exit(left_open)
    assert figures(prof.events(), "name", "input_shapes") == [
        ("outer", [[]]),
        (label, [[], [], [], [], [], [3, 4, 5]]),
        (label * 2, []),
        ("left open", []),
    ]
    assert prof.events()[1].concrete_inputs[:3] == [1, False, 2.5]


def test_forked_tasks_are_recorded_on_their_own_threads():
    @torch.jit.script
    def task(x):
        return torch.mm(x, x)

    @torch.jit.script
    def forking(x):
        return [torch.jit._wait(future) for future in [torch.jit._fork(task, x) for _ in range(3)]]

    with profile() as prof, record_function("caller"):
        forking(torch.ones(4, 4))
    products = [event for event in prof.events() if event.name == "aten::mm"]
    assert len(products) == 3
    assert named(prof.events(), "caller").thread not in {event.thread for event in products}


def test_a_collective_is_asynchronous_and_the_trace_names_the_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        profiles = under_both(lambda: torch.distributed.all_reduce(torch.ones(4)))
    finally:
        torch.distributed.destroy_process_group()
    described = []
    for prof in profiles:
        row = named(prof.key_averages(), "gloo:all_reduce")
        prof.export_chrome_trace(str(tmp_path / "trace.json"))
        info = json.loads((tmp_path / "trace.json").read_text())["distributedInfo"]
        described.append((row.is_async, row.self_cpu_time_total, row.cpu_time_total > 0, info))
    assert described[0] == described[1]
    assert described[0][0]
    assert_laid_out_as_torch_would(profiles[0].key_averages())


@needs_traces
@pytest.mark.parametrize("name", ["tl-h100-bert", "tl-mi300-bert", "tl-h100-vit", "tl-compile-triton"])
def test_device_time_is_charged_by_the_ids_in_a_gpu_trace(name):
    path = TRACES / "kineto" / f"{name}.json.gz"
    events = [event for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if event["ph"] == "X"]
    work = [event for event in events if event["cat"] in ("kernel", "gpu_memcpy", "gpu_memset")]
    operators = {e["args"]["External id"]: e["name"] for e in events if e["cat"] in ("cpu_op", "user_annotation")}
    expected = defaultdict(float)
    for event in work:
        expected[operators.get(event["args"].get("External id"))] += event["dur"]
    expected.pop(None, None)

    results = Results("cuda", profile_memory=False, with_flops=False)
    results.traces.append(path)
    averages = results.key_averages(False, 0, False)
    on_host = [row for row in averages if row.device_type == DeviceType.CPU]
    assert {row.key: row.self_cuda_time_total for row in on_host if row.self_cuda_time_total} == pytest.approx(expected)
    on_device = [row for row in averages if row.device_type == DeviceType.CUDA]
    assert {row.key: row.count for row in on_device if not row.is_user_annotation} == Counter(e["name"] for e in work)
    for event in results.events():
        if event.device_type == DeviceType.CPU:
            below = sum(k.duration for k in event.kernels) + sum(c.device_time_total for c in event.cpu_children)
            assert event.device_time_total == pytest.approx(below)
    assert "Self CUDA time total" in averages.table()
    assert_laid_out_as_torch_would(averages)


@needs_traces
def test_ranges_have_the_device_rows_that_kineto_draws():
    path = TRACES / "kineto" / "hta-ns-resolution.json.gz"
    expected = defaultdict(float)
    for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]:
        if event.get("cat") == "gpu_user_annotation":
            expected[event["name"]] += event["dur"]
    results = Results("cuda", profile_memory=False, with_flops=False)
    results.traces.append(path)
    found = defaultdict(float)
    for event in results.events():
        if event.device_type == DeviceType.CUDA and event.is_user_annotation:
            found[event.trace_name] += event.device_time_total
    assert expected
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_a_table_loads_no_database_and_none_of_torchs_python_events():
    program = """
import sys, torch
from stepscope.compat.torch_profiler import profile
torch.autograd.profiler.FunctionEvent = None
with profile() as prof:
    torch.ones(2)
    assert "stepscope.ingest.derive" not in sys.modules
print(prof.key_averages().table())
assert not {"duckdb", "pyarrow", "rich"} & set(sys.modules)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    assert "aten::ones" in finished.stdout
