"""The drop-in for PyProf's annotations: the run that it saves, and the markers that it gives Nsight."""

import ast
import contextlib
import shutil
import sys
import types

import pytest
import torch
from torch import nn

import programs
import stepscope
from nvtx_listener import listen
from profiles import Training, calls, multiply
from stepscope.capture import current
from stepscope.cli.main import main
from stepscope.compat import pyprof
from stepscope.compat.pyprof import profiler

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::stepscope.StepscopeWarning")


@pytest.fixture(autouse=True)
def as_if_the_process_ended():
    yield
    if current.session:
        current.session.stop()


@pytest.fixture
def the_run(private_runs):
    def only():
        (folder,) = private_runs.iterdir()
        return folder

    return only


def annotations(folder):
    return [row["name"] for row in stepscope.load(folder).sql("SELECT name FROM annotations ORDER BY start_ns").rows]


def outside():
    with stepscope.annotate("outside"):
        nn.Tanh()(torch.ones(1, requires_grad=True)).backward()


def test_init_ignores_its_arguments_and_leaves_torch_alone(capsys):
    from stepscope.compat.pyprof.nvtx import init, wrap

    assert (init, wrap) == (pyprof.init, pyprof.wrap) == (pyprof.nvtx.init, pyprof.nvtx.wrap)
    owners = (torch, torch.Tensor, torch.nn.functional, nn.LSTM)
    before = [dict(vars(owner)) for owner in owners]
    assert pyprof.init(1, enable_function_stack=True) is None
    assert capsys.readouterr().out == "Initializing NVTX monkey patches\nDone with NVTX monkey patching\n"
    assert all(vars(owner)[name] is old[name] for owner, old in zip(owners, before, strict=True) for name in old)


def test_init_wraps_apex_once_and_passes_over_broken_parts(tmp_path, monkeypatch, the_run):
    files = {
        "fused_layer_norm_cuda.py": "from math import sqrt as forward, exp as _private\nversion = 1",
        "amp_C.py": "raise OSError('undefined symbol')",
        "apex/__init__.py": "",
        "apex/optimizers.py": "from torch.nn import Tanh\nclass FusedAdam:\n    def step(self): return 7",
    }
    (tmp_path / "apex").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        pyprof.init()
        pyprof.init()
        extension, optimizers = sys.modules["fused_layer_norm_cuda"], sys.modules["apex.optimizers"]
    finally:
        for name in ("fused_layer_norm_cuda", "apex", "apex.optimizers"):
            sys.modules.pop(name, None)
    with pyprof.emit_nvtx():
        assert (extension.forward(4), extension._private(0), optimizers.FusedAdam().step()) == (2, 1, 7)
        optimizers.Tanh()(torch.ones(1))
    assert annotations(the_run()) == ["fused_layer_norm_cuda.forward", "FusedAdam.step"]


def test_wrap_takes_functions_modules_and_scripted_objects(the_run):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    scripted, traced = torch.jit.script(nn.ReLU()), torch.jit.trace(lambda x: x + 1, x)
    traced.__name__ = "plus_one"
    assert [pyprof.wrap(target, "forward") for target in (Twice, layer, scripted, traced, layer)] == [None] * 5
    pyprof.wrap(Twice, "backward")
    with pytest.raises(AttributeError):
        pyprof.wrap(layer, "missing")
    with pyprof.emit_nvtx():
        traced(scripted(layer(Twice.apply(x)))).sum().backward()
    assert annotations(the_run()) == ["Twice.forward", "Linear.forward", "ReLU.forward", "plus_one", "Twice.backward"]


def test_without_a_region_the_whole_block_is_the_run(the_run):
    outside()
    with pytest.raises(KeyError), pyprof.emit_nvtx(record_shapes=True):
        multiply()
        profiler.stop()
        with pyprof.emit_nvtx():
            multiply()
        multiply()
        raise KeyError
    outside()
    assert (calls(the_run())["aten::mm"], annotations(the_run())) == (3, [])
    assert current.session is None


def test_a_disabled_block_saves_nothing(private_runs):
    with pyprof.emit_nvtx(enabled=False):
        multiply()
    profiler.stop()
    assert not private_runs.exists()


@pytest.mark.parametrize("blocks", ["none", "around all", "around each", "inside each"])
@pytest.mark.slow(keep=1)
def test_regions_accumulate_in_one_run_that_holds_nothing_else(blocks, the_run, capfd):
    train = Training()
    with pyprof.emit_nvtx(blocks == "around all"):
        for steps in (2, 3):
            with pyprof.emit_nvtx(blocks == "around each"):
                outside()
                profiler.start()
                for _ in range(steps):
                    profiler.start()
                    with pyprof.emit_nvtx(blocks == "inside each"), stepscope.annotate("inside"):
                        train()
                profiler.stop()
                profiler.stop()
                outside()
    assert capfd.readouterr().err.count("recording to") == 1
    for has_ended in (False, True):
        if has_ended:
            current.session.stop()
        found = calls(the_run())
        assert found["aten::addmm"] == 10 and "aten::tanh" not in found
        assert annotations(the_run()) == ["inside"] * 5
        assert [step["kind"] for step in stepscope.load(the_run()).steps().rows] == ["train"] * 5
    assert len(list((the_run() / "processes").iterdir())) == 1


@pytest.mark.slow
def test_every_command_reads_the_run(the_run):
    with profiler.profile():
        Training()()
    for command in ("summary", "steps", "ops", "modules", "lines", "device"):
        assert main([command, str(the_run())]) == 0


def test_a_region_may_outlast_its_block(the_run):
    with pyprof.emit_nvtx():
        multiply(5)
        profiler.start()
        multiply()
    multiply()
    profiler.stop()
    assert calls(the_run())["aten::mm"] == 2


def test_a_block_outside_the_regions_says_that_it_is_not_recorded(the_run):
    with profiler.profile():
        multiply()
    with pytest.warns(stepscope.StepscopeWarning, match="not recorded"), pyprof.emit_nvtx():
        multiply()
    assert calls(the_run())["aten::mm"] == 1


def test_another_profile_is_refused_in_a_region_and_ends_the_run_after_one(private_runs):
    for _ in range(2):
        with profiler.profile(), pytest.raises(stepscope.ProfilerBusy):
            multiply()
            stepscope.profile().start()
    with stepscope.profile():
        multiply(3)
        with pytest.raises(stepscope.ProfilerBusy):
            profiler.start()
    with profiler.profile():
        multiply(4)
    assert sorted(calls(folder)["aten::mm"] for folder in private_runs.iterdir()) == [2, 3, 4]


def test_a_region_gets_a_new_run_if_the_last_was_deleted(the_run):
    with profiler.profile():
        multiply()
    shutil.rmtree(the_run())
    with profiler.profile():
        multiply(2)
    assert calls(the_run())["aten::mm"] == 2


def test_under_stepscope_run_wrapped_calls_show_and_a_region_is_saved_at_exit(tmp_path, the_run):
    body = """
        from stepscope.compat import pyprof
        pyprof.init()
        model = mlp()
        pyprof.wrap(model, "forward")
        for (batch,) in batches(3):
            model(batch).sum().backward()
        pyprof.profiler.start()
        model(batch)
    """
    recorded = programs.record(tmp_path, body)
    assert annotations(recorded.folder) == ["Sequential.forward"] * 4
    assert annotations(the_run()) == ["Sequential.forward"]
    assert calls(the_run())["aten::addmm"] == 2


UNDER_NSIGHT = """
    import contextlib, warnings
    import numpy
    from stepscope.compat import pyprof
    warnings.simplefilter("ignore", DeprecationWarning)
    pyprof.init()

    class kernels:
        @staticmethod
        def launch(*args, **kwargs):
            if kwargs.get("fail"):
                raise KeyError

    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    def gate(x):
        return torch.sigmoid(x)

    x = torch.ones(3, 8, requires_grad=True)
    cell, layer, scripted = nn.LSTMCell(8, 4), nn.Linear(8, 2), torch.jit.script(nn.ReLU())
    function = torch.jit.script(gate)
    for _ in range(2):
        pyprof.wrap(kernels, "launch")
        pyprof.wrap(Twice, "backward")
        for target in (nn.LSTMCell, layer, scripted, function, Twice):
            pyprof.nvtx.wrap(target, "forward")

    def outer():
        kernels.launch()  # inner
    part("stack")
    outer()  # outer

    part("kinds")
    kernels.launch(
        torch.ones(2, 3, dtype=torch.bfloat16), numpy.zeros(4, "int16"), torch.float32, 1, True, None, "é'\\0",
        float("-inf"), torch.tensor(2.5), torch.empty((), device="meta"), [], x.shape, [1.5, float("nan"), x],
        (x, [torch.ones(1).long(), object()]), eps=0.1,
    )
    part("endless")
    endless = []
    endless.append(endless)
    kernels.launch(endless)
    part("exception")
    with contextlib.suppress(KeyError):
        kernels.launch(fail=True)
    for name, target in [("class", cell), ("instance", layer), ("scripted", scripted), ("function", function)]:
        part(name)
        target(x)
    part("autograd")
    Twice.apply(x).sum().backward()

    part("compiled")
    model = nn.Sequential(layer, nn.Sigmoid())
    results = [torch.compile(model, fullgraph=True, backend="eager")(x), torch.jit.script(model)(x)]
    results.append(torch.jit.trace(model, x, check_trace=False)(x))
    part("eager")
    assert all(torch.equal(result, model(x)) for result in results)

    part("region")
    with pyprof.emit_nvtx(), pyprof.profiler.profile():
        pyprof.profiler.start()
        nvtx.mark("work")
    pyprof.profiler.stop()

    part("tensor method")
    for name in ("__add__", "tolist"):
        pyprof.wrap(torch.Tensor, name)
    x + torch.tensor(1)
"""

X = {"name": "", "type": "tensor", "shape": (3, 8), "dtype": "float32"}


@pytest.fixture(scope="module")
def heard(tmp_path_factory):
    return listen(tmp_path_factory.mktemp("markers"), UNDER_NSIGHT)


def markers(heard, part):
    """Those of one call, after its stack."""
    kinds, texts = zip(*heard.parts[part], strict=True)
    count = len(kinds) // 2
    assert kinds == ("push",) * count + ("pop",) * count
    stack, *others = map(ast.literal_eval, texts[:count])
    assert list(stack) == ["traceMarker"]
    return others


@pytest.mark.slow
def test_the_first_marker_is_the_programs_stack_and_the_text_is_pyprofs(heard):
    stack = [f"{heard.program.script}:{heard.program.line(marker)}" for marker in ("outer", "inner")]
    assert heard.parts["stack"][:2] == [
        ("push", str({"traceMarker": stack})),
        ("push", "{'mod': 'kernels', 'op': 'launch', 'args': []}"),
    ]


def test_each_kind_of_argument_is_a_literal(heard):
    (marker,) = markers(heard, "kinds")
    assert marker["args"] == [
        {"name": "", "type": "tensor", "shape": (2, 3), "dtype": "bfloat16"},
        {"name": "", "type": "ndarray", "shape": (4,), "dtype": "int16"},
        {"name": "", "type": "int", "value": 1},
        {"name": "", "type": "bool", "value": True},
        {"name": "", "type": "NoneType", "value": None},
        {"name": "", "type": "str", "value": "é'\0"},
        {"name": "", "type": "float", "value": "-inf"},
        {"name": "", "type": "float", "value": 2.5},
        {"name": "", "type": "tensor", "shape": (), "dtype": "float32"},
        {"name": "", "type": "list", "value": []},
        {"name": "", "type": "tuple", "value": (3, 8)},
        {"name": "", "type": "list", "value": [1.5, "nan", None]},
        X,
        {"name": "", "type": "tensor", "shape": (1,), "dtype": "int64"},
        {"name": "eps", "type": "float", "value": 0.1},
    ]


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        ("class", [{"mod": "LSTMCell", "strRepr": "8, 4"}, {"mod": "LSTMCell", "op": "forward", "args": [X]}]),
        (
            "instance",
            [
                {"mod": "Linear", "strRepr": "in_features=8, out_features=2, bias=True"},
                {"mod": "Linear", "op": "forward", "args": [X]},
            ],
        ),
        ("scripted", [{"mod": "ReLU", "op": "forward", "args": [X]}]),
        ("function", [{"mod": "gate", "op": "forward", "args": [X]}]),
        ("tensor method", [{"mod": "Tensor", "op": "__add__", "args": [X, {"name": "", "type": "int", "value": 1}]}]),
        ("exception", [{"mod": "kernels", "op": "launch", "args": [{"name": "fail", "type": "bool", "value": True}]}]),
        ("endless", [{"mod": "kernels", "op": "launch", "args": []}]),
    ],
)
def test_the_markers_of_each_kind_of_call(heard, part, expected):
    assert markers(heard, part) == expected


def test_an_autograd_function_has_markers_in_both_directions(heard):
    pushed = [ast.literal_eval(text) for kind, text in heard.parts["autograd"] if kind == "push"]
    assert pushed[1::2] == [{"mod": "Twice", "op": op, "args": [X]} for op in ("forward", "backward")]


def test_compiling_scripting_and_tracing_work_and_make_no_markers(heard):
    assert heard.parts["compiled"] == []
    warned = [line for line in heard.program.process.stderr.splitlines() if "Warning" in line]
    assert [line for line in warned if "FutureWarning: `torch.jit." not in line] == []  # from torch 2.14 on


def test_under_nsight_a_region_is_a_range_and_no_run_is_saved(heard):
    assert heard.parts["region"] == [("start", "stepscope"), ("mark", "work"), ("end", "stepscope")]
    assert heard.left_open == []
    assert not heard.program.folder.exists()


@pytest.mark.parametrize("whose", ["ours", "torch's"])
def test_under_nsight_on_a_gpu_torch_makes_the_ranges_and_the_capture(whose, monkeypatch, private_runs):
    events = []

    @contextlib.contextmanager
    def emit_nvtx(record_shapes):
        events.append(f"emit {record_shapes}")
        yield
        events.append("quiet")

    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.autograd.profiler, "emit_nvtx", emit_nvtx)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", lambda text: events.append(next(iter(ast.literal_eval(text)))))
    for owner, name in [(torch.cuda.nvtx, "range_pop"), (torch.cuda.profiler, "start"), (torch.cuda.profiler, "stop")]:
        monkeypatch.setattr(owner, name, lambda name=name: events.append(name))

    kernels = types.SimpleNamespace(launch=lambda: events.append("work"))
    pyprof.init()
    pyprof.wrap(kernels, "launch")
    block, capture = (pyprof, profiler) if whose == "ours" else (torch.autograd.profiler, torch.cuda.profiler)
    with block.emit_nvtx(record_shapes=True), capture.profile():
        kernels.launch()
    assert events == ["emit True", "start", "traceMarker", "mod", "work", "range_pop", "range_pop", "stop", "quiet"]
    assert not private_runs.exists()
