"""The window: what it records, what bounds it, and how it shares the process."""

import json
import shutil

import pytest

import warm_python
from programs import bare, record

LOOP = """
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def step():
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    body = """
        from torch.utils.checkpoint import checkpoint
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                layer = nn.TransformerEncoderLayer(8, 2, 24, batch_first=True)
                self.encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
                self.recomputed = nn.Sequential(nn.Linear(8, 8), nn.Softplus(), nn.Linear(8, 8))
                self.head = nn.Linear(8, 5)
            def forward(self, x):
                x = self.encoder(x)  # encoder
                x = x.sin()  # sin
                x = x.cos()  # cos
                x = nn.Tanh()(x)
                return checkpoint(self.recomputed, x, use_reentrant=False)
        model, criterion = Model(), nn.L1Loss()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(10):
            with torch.profiler.record_function('load "train" split'):
                x = torch.randn(2, 3, 8)
            output = model.head(model(x))  # head
            criterion(output, torch.zeros(2, 3, 5)).backward()
            optimizer.step()  # update
    """
    return record(tmp_path_factory.mktemp("transformer"), body)


def placed(recorded, name):
    return recorded.sql(f"SELECT path, line, count(*) FROM events WHERE name = '{name}' GROUP BY ALL ORDER BY ALL")


def test_operators_have_their_real_path_and_line_in_both_directions(transformer):
    line = transformer.line
    widening = "SELECT path, line, count(*) FROM events WHERE name = 'aten::addmm' AND shapes LIKE '[[24],%'"
    assert transformer.sql(f"{widening} GROUP BY ALL ORDER BY ALL") == [
        (f"encoder.layers.{layer}.linear1", line("encoder"), 3) for layer in range(4)
    ]
    assert ("encoder.layers.3.linear1", line("encoder"), 3) in placed(transformer, "AddmmBackward0")
    assert ("head", line("head"), 3) in placed(transformer, "AddmmBackward0")
    assert placed(transformer, "SinBackward0") == [("", line("sin"), 3)]
    assert placed(transformer, "CosBackward0") == [("", line("cos"), 3)]
    assert [path for path, _, _ in placed(transformer, "TanhBackward0")] == [""]
    assert placed(transformer, "Optimizer.step#SGD.step") == [(None, line("update"), 3)]
    assert transformer.sql("SELECT count(*) FROM events WHERE line IS NULL") == [(0,)]


def test_a_gradients_accumulation_belongs_to_its_parameters_module(transformer):
    query = "SELECT DISTINCT path FROM events WHERE name = 'torch::autograd::AccumulateGrad' AND shapes = '[[5, 8]]'"
    assert transformer.sql(query) == [("head",)]


def test_recomputation_is_backward_time_of_the_module_recomputed(transformer):
    query = "SELECT phase, path, count(*) FROM events WHERE name = 'aten::softplus' GROUP BY ALL ORDER BY ALL"
    assert transformer.sql(query) == [("backward", "recomputed.1", 3), ("forward", "recomputed.1", 3)]


def test_modules_include_their_children(transformer):
    rows = transformer.profile.modules().rows
    assert {row["model"] for row in rows} == {"Model", "L1Loss"}
    by_path = {row["path"]: row for row in rows if row["model"] == "Model"}
    for direction in ("forward_ns", "backward_ns"):
        layers = [by_path[f"encoder.layers.{layer}"][direction] for layer in range(4)]
        assert by_path[""][direction] > by_path["encoder.layers"][direction] == sum(layers)
        assert layers[3] > by_path["encoder.layers.3.linear1"][direction] > 0
    assert by_path["encoder.layers.3.linear1"]["calls"] == 3


def test_a_label_with_quotes_survives(transformer):
    assert transformer.calls('load "train" split') == 3


def test_flags_move_and_size_the_window(tmp_path):
    recorded = record(tmp_path, LOOP + "for _ in range(14): step()", "--window-start", "9", "--window-steps", "2")
    assert recorded.sql("SELECT step FROM events WHERE name = 'aten::relu' ORDER BY 1") == [(9,), (10,)]


def test_no_window_leaves_torchs_profiler_untouched(tmp_path):
    body = LOOP + "for _ in range(9): step(); assert not torch.autograd._profiler_enabled()"
    recorded = record(tmp_path, body, "--window-steps", "0")
    assert recorded.kinds == "t" * 9
    assert "no_window" in recorded.warnings


def test_a_step_of_very_many_operators_is_cut_off_near_the_limit(tmp_path):
    body = """
for _ in range(8):
    x = torch.ones(1)
    for _ in range(50_000):
        x = x + x
    step()
"""
    recorded = record(tmp_path, LOOP + body, "--window-events", "10000")
    ((events,),) = recorded.sql("SELECT count(*) FROM events")
    # On a fast processor these additions are too short to be noticed, and only the log of lines counts, at a quarter.
    assert 1_500 < events < 45_000
    assert recorded.kinds == "t" * 8
    assert "window_shortened" in recorded.warnings


@pytest.mark.slow
def test_plain_python_does_not_use_up_the_window(tmp_path):
    body = "for _ in range(9):\n    total = 0\n    for number in range(200_000):\n        total += number\n    step()"
    assert record(tmp_path, LOOP + body).calls("aten::relu") == 3


@pytest.mark.slow
def test_the_time_limit_ends_the_window_at_a_whole_step(tmp_path):
    body = LOOP + "for index in range(9): time.sleep(2 if index == 5 else 0); step()"
    recorded = record(tmp_path, body, "--window-seconds", "3.9")
    assert recorded.calls("ReluBackward0") == 1
    assert recorded.sql("SELECT ended_by FROM windows WHERE state = 'saved' AND NOT (only_memory OR inspects)") == [
        ("time",)
    ]


def test_a_range_that_outlives_one_window_and_ends_in_the_next_is_harmless(tmp_path):
    body = """
for epoch in range(3):
    with torch.profiler.record_function("epoch"):
        for _ in range(6):
            step()
"""
    recorded = record(tmp_path, LOOP + body)
    ((length, window),) = recorded.sql(
        "SELECT duration_ns, end_ns - windows.start_ns FROM events, windows "
        "WHERE name = 'epoch' AND state = 'saved' AND NOT (only_memory OR inspects)"
    )
    assert length < window + 1e9
    assert recorded.kinds == "t" * 18


@pytest.mark.parametrize("first", [0, 6], ids=["before ours", "during ours"])
def test_the_programs_own_profiler_keeps_every_event(tmp_path, first):
    body = f"""
for _ in range({first}): step()
with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=7, repeat=1)) as profiler:
    for _ in range(9):
        step(); profiler.step()
print(sorted((event.key, event.count) for event in profiler.key_averages()))
"""
    recorded = record(tmp_path, LOOP + body)
    assert recorded.process.stdout == bare(recorded.script).stdout
    assert "('aten::relu', 7)" in recorded.process.stdout
    assert "profiler_yielded" in recorded.warnings
    assert len(recorded.steps) == first + 9


def test_a_debuggers_trace_function_is_left_in_place(tmp_path):
    body = "mine = lambda *_: None\nsys.settrace(mine)\nfor _ in range(9): step(); assert sys.gettrace() is mine"
    recorded = record(tmp_path, LOOP + body)
    assert recorded.calls("aten::relu") == 3
    assert "lines_not_traced" in recorded.warnings


def test_operators_on_other_threads_are_said_to_be_missing(tmp_path):
    body = """
import threading
for _ in range(9):
    thread = threading.Thread(target=lambda: torch.ones(4).sigmoid())
    thread.start(); thread.join(); step()
"""
    recorded = record(tmp_path, LOOP + body)
    assert (recorded.calls("aten::relu"), recorded.calls("aten::sigmoid")) == (3, 0)
    assert "threads_not_recorded" in recorded.warnings


def test_workers_forked_inside_the_window_do_not_go_on_profiling(tmp_path):
    body = """
def collate(items):
    assert sys.gettrace() is None and not torch.autograd.profiler._is_profiler_enabled
    return items
for _ in range(3):
    for _ in DataLoader(range(3), num_workers=1, collate_fn=collate):
        step()
"""
    recorded = record(tmp_path, LOOP + body)
    assert (recorded.kinds, recorded.calls("aten::relu")) == ("t" * 9, 3)
    assert "threads_not_recorded" not in recorded.warnings


COMPILED = """
import json
graphs, runs = [], []
def backend(graph, inputs):
    graphs.append([node.op + str(node.target).split(" at ")[0] for node in graph.graph.nodes])
    compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
    return lambda *inputs: runs.append(1) or compiled(*inputs)  # graph
model = nn.Sequential(mlp(), mlp())
model[1][0].register_forward_hook(lambda module, inputs, output: output + 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
def step(x):
    loss = forward(x).square().sum()  # call
    loss.backward(); update(); optimizer.zero_grad()
    return loss
forward, update = model, optimizer.step
{how}
for index in range(12):
    loss = step(torch.randn(8 if index < 6 else 9, 4))  # loop
counters = torch._dynamo.utils.counters
print(json.dumps([loss.item(), graphs, len(runs), sum(counters["graph_break"].values())]))
"""
WAYS_TO_COMPILE = {
    "model": ("forward = torch.compile(model, backend=backend, fullgraph=True)", "", "call"),
    "block": ("model[1] = torch.compile(model[1], backend=backend)", "1", "call"),
    "in place": ("model[1].compile(backend=backend)", "1.0", "call"),
    "function": ("forward = torch.compile(lambda x: model(x), backend=backend, fullgraph=True)", None, "call"),
    "whole step": ("step = torch.compile(step, backend=backend)", None, "loop"),
}


@pytest.mark.parametrize(("how", "path", "marker"), WAYS_TO_COMPILE.values(), ids=WAYS_TO_COMPILE)
def test_compiled_code_stays_compiled_even_when_it_recompiles_in_the_window(tmp_path, how, path, marker):
    # In a fresh process Dynamo is imported after stepscope's hooks are in place, and otherwise before.
    recorded = record(tmp_path, COMPILED.format(how=how), fresh=marker == "loop")
    alone = warm_python.run(recorded.script)
    assert json.loads(recorded.process.stdout) == json.loads(alone.stdout)
    assert json.loads(alone.stdout)[2] >= 12
    assert recorded.programs_stderr.count("\n") == alone.stderr.count("\n")
    assert recorded.kinds == "t" * 12
    backward = recorded.sql("SELECT DISTINCT path, line FROM events WHERE name = 'CompiledFunctionBackward'")
    assert backward == [(path, recorded.line("graph"))]


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.slow
def test_inference_through_an_inductor_function_has_steps(tmp_path):
    body = """
        function = torch.compile(lambda x: (x.sin() + 1).relu())
        with torch.no_grad():
            for _ in range(10):
                function(torch.randn(16, 4))  # call
        print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    """
    recorded = record(tmp_path, body)
    assert (recorded.process.stdout, recorded.kinds, recorded.steps[0]["samples"]) == ("1\n", "i" * 10, 16)
    assert recorded.calls("aten::sin") == 0
    regions = recorded.sql("SELECT line, count(*) FROM events WHERE name LIKE 'Torch-Compiled Region%' GROUP BY ALL")
    assert regions == [(recorded.line("call"), 3)]


def test_deleted_models_are_freed_and_still_named_though_a_thread_ran_first(tmp_path):
    body = """
        import threading, weakref
        thread = threading.Thread(target=int)
        thread.start(); thread.join()
        model = mlp()
        model(torch.ones(4))
        reference = weakref.ref(model)
        del model
        print(reference())
    """
    recorded = record(tmp_path, body)
    assert recorded.process.stdout == "None\n"
    assert recorded.sql("SELECT path FROM events WHERE name = 'aten::relu'") == [("1",)]


def test_a_window_can_open_with_torchs_import(tmp_path):
    recorded = record(tmp_path, LOOP + "for _ in range(9): step()", "--window-start", "0")
    assert (recorded.calls("aten::uniform_"), recorded.calls("aten::relu")) == (4, 3)
