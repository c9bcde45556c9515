"""Each kind of graph break and of recompile is named at its line, in a real program."""

import pytest

import programs
import warm_python
from stepscope import load
from stepscope.capture.torch_internals.dynamo import failed_guard
from support import stepscope

PROGRAM = """
import logging
compiled = lambda function, **options: torch.compile(function, backend="eager", **options)
def branches(x):
    x = x.sin()
    if x.sum() > 0:  # branch
        x = x * 2
    return x.cos()
def reads(x):
    x = x.sin()
    value = x.sum().item()  # item
    return x * value
def masks(x):
    x = x.sin()
    x = x[x > 0]  # shape
    return x.sum()
def prints(x):
    x = x.sin()
    print(  # print
        end=""
    )
    return x.cos()
@torch.compiler.disable
def left_out(x):
    return x + 1
def calls_the_disabled(x):
    return left_out(x.sin()).cos()  # disabled
def breaks(x):
    x = x.sin()
    torch._dynamo.graph_break()  # explicit
    return x.cos()
def sleeps(x):
    x = x.sin()
    try:
        time.sleep(0)  # call
    except ValueError:
        pass
    return x.cos()
lstm = nn.LSTM(4, 4)
def recurs(x):
    return lstm(x.sin())[0].cos()  # recurrent
def loops(x):
    for _ in range(3):
        x = x.sin()
        if x.sum() > 100:  # in a loop
            x = x * 2
    return x
class Layer(nn.Module):
    def forward(self, x):
        x = x.sin()
        if x.max() > 100:  # in a layer
            x = x * 2
        return x.cos()
class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(4, 4), nn.ModuleList([Layer(), Layer()])
    def forward(self, x):  # stack
        x = self.first(x)  # first layer
        for layer in self.layers:
            x = layer(x)
        return x
class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
    def forward(self, x):
        return x * self.calls
    def count(self):
        self.calls += 1  # number
counting, dropout, stack = Counting(), nn.Dropout(), compiled(Stack())
broken = list(map(compiled, (branches, reads, masks, prints, calls_the_disabled, breaks, sleeps, recurs, loops)))
counted, sized = compiled(counting), compiled(lambda x: x.sin(), dynamic=False)
typed = compiled(lambda x: x.cos())
strided = compiled(lambda x: x.tan())
named = compiled(lambda x, name: x.sin() if name == "first" else x.cos())
summed = compiled(lambda items: sum(items))
applied = compiled(lambda x, function: function(x))
masked = compiled(lambda x, mask: x.exp() if mask is None else x * mask)
dropped = compiled(lambda x: dropout(x))
for step in range(14):
    x, odd = torch.full((4, 4), 0.123 + step / 100), step % 2
    for function in broken:
        function(x)
    counting.count()
    counted(x)
    sized(torch.ones(2 + step % 3))  # size
    typed(x.double() if odd else x)  # dtype
    strided(x.t() if odd else x)  # strides
    named(x, "first" if odd else "a private name")  # value
    summed([x] * (1 + odd))  # length
    applied(x, torch.sin if odd else torch.cos)  # object
    masked(x, None if odd else x)  # type
    dropout.train(not odd)  # mode
    dropped(x)
    stack(x).sum().backward()
counters = torch._dynamo.utils.counters
print(dict(counters["frames"]), dict(counters["stats"]), sum(counters["graph_break"].values()))
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return programs.record(tmp_path_factory.mktemp("causes"), PROGRAM, "--window-start", "10", report=True)


@pytest.fixture(scope="module")
def result(run):
    return run.profile.compile()


def test_recording_changes_nothing_that_is_compiled(run):
    alone = warm_python.run(run.script)
    assert run.process.stdout == alone.stdout != ""
    assert run.programs_stderr.count("\n") == alone.stderr.count("\n")


def test_each_break_has_its_line_and_kind_and_is_counted(run, result):
    kinds = ("branch", "item", "shape", "print", "disabled", "explicit", "call", "recurrent")
    expected = {run.line(kind): (kind, 1) for kind in kinds}
    expected |= {run.line("in a loop"): ("branch", 3), run.line("in a layer"): ("branch", 2)}
    assert {each["line"]: (each["kind"], each["crossings"]) for each in result.breaks} == expected
    assert {each["file"] for each in result.breaks} == {str(run.script)}
    assert "time.sleep" in next(each["reason"] for each in result.breaks if each["kind"] == "call")


def test_a_break_in_a_loop_names_the_function_that_runs_eagerly(run, result):
    eager = {each["line"]: each["eager_function"] for each in result.breaks if each["fallback"]}
    assert eager[run.line("in a loop")] == "loops" and run.line("branch") not in eager
    in_a_layer = next(each for each in result.breaks if each["line"] == run.line("in a layer"))
    assert (in_a_layer["function"], in_a_layer["eager_function"]) == ("Layer.forward", "Stack.forward")
    assert in_a_layer["eager_line"] == run.line("stack") and in_a_layer["cost_ns"] > 0 < in_a_layer["eager_ns"]


def test_a_break_is_charged_with_the_regions_that_it_adds(run):
    regions = dict(run.sql("SELECT line, sum(regions) FROM crossings WHERE step = 11 GROUP BY line"))
    # Each of the two layers has a region before its break and one after, and one region would remain.
    assert (regions[run.line("branch")], regions[run.line("in a layer")], regions[run.line("in a loop")]) == (1, 3, 0)


def test_code_that_fell_back_to_eager_has_its_modules_and_lines(run):
    query = "SELECT DISTINCT path, line, left_eager FROM events WHERE name = 'aten::addmm' AND path = 'first'"
    assert run.sql(query) == [("first", run.line("first layer"), True)]


def test_each_recompile_has_the_line_that_caused_it(run, result):
    kinds = ("number", "size", "dtype", "strides", "value", "length", "object", "type", "mode")
    expected = {kind: run.line(kind) for kind in kinds} | {"read_value": run.line("item")}
    assert {each["kind"]: each["line"] for each in result.recompiles} == expected


def test_a_changing_attribute_hits_the_limit_and_is_not_to_be_padded(run, result):
    (past,) = [each for each in result.recompiles if each["hit_limit"]]
    assert (past["kind"], past["count"], past["function"]) == ("number", 7, "Counting.forward")
    (finding,) = [each for each in run.profile.summary().findings if each["kind"] == "recompile"]
    assert finding["line"] == run.line("number") and "Keep it in a tensor" in finding["fix"]
    assert "now runs eagerly" in " ".join(str(result).split())


def test_stages_add_up_to_each_compilation(run, result):
    stages = "tracing_ns + autograd_ns + lowering_ns + kernels_ns"
    assert run.sql(f"SELECT count(*) FILTER ({stages} != duration_ns), min(tracing_ns) >= 0 FROM compilations") == [
        (0, True)
    ]
    assert result.duration_ns == sum(each["duration_ns"] for each in result.rows)


def test_no_value_and_no_source_is_stored(run):
    stored = run.stored
    assert "___stack0 == <number>" in stored and "name == <text>" in stored
    assert "a private name" not in stored and "x.sum() > 0" not in stored and "___stack0 == 1.96" not in stored


def test_a_shared_report_has_the_view_but_quotes_no_guard(run, tmp_path):
    assert "self.calls == " in (run.folder / "report.html").read_text()
    assert stepscope("report", run.folder, "--share", "-o", tmp_path / "shared.html").returncode == 0
    shared = (tmp_path / "shared.html").read_text()
    assert "Graph breaks" in shared and "self.calls == " not in shared and str(run.script.parent) not in shared


@pytest.mark.slow
def test_more_compilations_than_torch_remembers_are_all_kept(tmp_path):
    body = """
        torch._dynamo.config.recompile_limit = 100
        function = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
        for size in range(2, 82):
            function(torch.ones(size))
    """
    assert programs.record(tmp_path, body).profile.compile().compilations == 80


@pytest.mark.parametrize(
    ("reason", "stored"),
    [
        ("0/0: ids[0] == 909091.5  # ids = x.tolist()", "ids[0] == <number>"),
        ("0/1: self.best == -4e-05", "self.best == <number>"),
        ("0/0: G['cfg']['private key'] == True", "G['cfg'][<text>] == True"),
        ("0/0: name == 'it\\'s private  # and cut'", "name == <text>"),
        ('0/0: ___dict_contains("private", batch)', "___dict_contains(<text>, batch)"),
        ("0/0: text == ' will be private'", "text == <text>"),
        ("0/0: table[987654321] is None", "table[<number>] is None"),
        ("0/0: self.param_groups[0]['lr'] == 0.01", "self.param_groups[0]['lr'] == <number>"),
        (
            "0/0: tensor 'batch['private']' size mismatch at index 1. expected 24, actual 32\nUser stack trace: ...",
            "tensor 'batch[<text>]' size mismatch at index 1. expected 24, actual 32",
        ),
    ],
)
def test_a_guard_is_stored_without_the_programs_data(reason, stored):
    assert failed_guard(reason) == stored


@pytest.mark.slow
def test_an_optimizer_an_error_and_a_second_profile_are_not_misread(tmp_path):
    body = """
        import stepscope
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        update = torch.compile(lambda: optimizer.step(), backend="eager")  # update
        forward = torch.compile(model, backend="eager")
        try:
            torch.compile(lambda x: x.sum().item() and print(), backend="eager", fullgraph=True)(torch.ones(2))
        except Exception:
            pass
        def train():
            for _ in range(10):
                forward(torch.ones(4)).sum().backward()
                update()
        train()
        with stepscope.profile(os.path.join(os.path.dirname(__file__), "later")):
            train()
    """
    run = programs.record(tmp_path, body)
    result, later = run.profile.compile(), load(tmp_path / "later").compile()
    assert [(each["kind"], each["line"]) for each in result.breaks] == [("optimizer", run.line("update"))]
    assert {"failed", "compiled"} <= {row["outcome"] for row in result.rows}
    assert "Sequential" in [row["function"] for row in result.rows]
    assert (later.compilations, later.duration_ns, later.break_even_speedup) == (0, None, None)


@pytest.mark.slow
def test_steps_that_compile_before_the_window_are_not_the_step_time(tmp_path):
    body = """
        model = nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))
        forward = torch.compile(model, backend="aot_eager", dynamic=False)
        for step in range(60):
            forward(torch.randn(128 + 8 * (step % 6), 128)).sum().backward()
    """
    run = programs.record(tmp_path, body)
    assert sum(step["steady"] for step in run.steps) > 40


@pytest.mark.slow
def test_the_parts_into_which_ddp_splits_a_graph_are_no_modules(tmp_path):
    body = """
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = nn.Linear(256, 2048), nn.Linear(2048, 256)
            def forward(self, x):
                return self.down(self.up(x))
        model = torch.compile(nn.parallel.DistributedDataParallel(Net(), bucket_cap_mb=1))
        for _ in range(10):
            model(torch.ones(8, 256)).sum().backward()
    """
    rows = {row["path"]: row for row in programs.record(tmp_path, body, fresh=True).profile.modules().rows}
    assert rows.keys() == {"", "module", "module.up", "module.down"}
    assert rows["module.up"]["forward_flops"] == pytest.approx(3 * 2 * 8 * 256 * 2048, rel=0.01)


def test_nested_and_uncompiled_crossings_a_user_error_and_a_reset(tmp_path):
    body = """
        torch._dynamo.config.capture_scalar_outputs = True
        def inner(x):
            x = x.sin()
            print(end="")  # print
            return x.cos()
        def outer(x):
            return inner(x.tan()).exp()
        def guards(x):
            if x.sum().item() > 0:  # guard
                x = x.sin()
            return x.cos()
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))  # before
        torch.compiler.reset()
        model, functions = mlp(), [torch.compile(each, backend="eager") for each in (outer, guards)]
        for _ in range(10):
            for function in (*functions, inner):
                function(torch.ones(4))
            model(torch.ones(4)).sum().backward()
    """
    run = programs.record(tmp_path, body)
    result = run.profile.compile()
    assert {each["line"]: each["crossings"] for each in result.breaks} == {run.line("print"): 1, run.line("guard"): 1}
    # Both functions have a region before the break and one after.
    assert run.sql(f"SELECT DISTINCT regions FROM crossings WHERE line = {run.line('print')}") == [(3,)]
    assert [(row["compilations"], row["calls"]) for row in result.rows if row["line"] == run.line("before")] == [
        (1, None)
    ]


def test_a_long_loop_inside_compiled_code_cannot_overfill_the_window(tmp_path):
    body = """
        @torch.compile(backend="eager")
        def loops(x, turns):
            for _ in range(turns):
                if x.sum() > 100:
                    x = x + 1
        model = mlp()
        for step in range(8):
            loops(torch.ones(2), 60_000 if step == 6 else 1)
            model(torch.ones(4)).sum().backward()
    """
    run = programs.record(tmp_path, body, "--window-events", "10000")
    assert 10_000 < max(file.stat().st_size for file in run.folder.rglob("*.python.json")) < 1_500_000
