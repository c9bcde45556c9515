"""In Inductor's code, time and work go to the program's modules and lines. Recording changes none of that code."""

import json
import random
import shutil

import pytest

import programs
from stepscope.ingest.derive.pipeline import derive_tables
from stepscope.ingest.formats.run.process import read_process

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")

ROWS, WIDTH, HIDDEN, STEPS = 24, 16, 32, 3
# Both layers run one graph, whose batch size is a symbol.
PROGRAM = f"""
import json
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        up, down = nn.Linear({WIDTH}, {HIDDEN}, bias=False), nn.Linear({HIDDEN}, {WIDTH}, bias=False)
        self.mlp = nn.Sequential(up, nn.ReLU(), down)
        self.squash = nn.Tanh()
    def forward(self, x):
        y = self.mlp(x)  # mlp
        y = self.squash(y)  # squash
        return x * y  # gate
model = nn.Sequential(Layer(), Layer())
for layer in model:
    layer.compile(dynamic=True)
x = torch.randn({ROWS}, {WIDTH}, requires_grad=True)
for _ in range(12):
    model.zero_grad()
    model(x).sum().backward()
counters = torch._dynamo.utils.counters
kinds = ("frames", "stats", "inductor", "aot_autograd")
print(json.dumps([x.grad.sum().item(), {{kind: dict(counters[kind]) for kind in kinds}}]))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A recording with a cold cache, a bare run after it, and a recording of the program with its lines moved."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        patch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
        cold = programs.record(tmp_path_factory.mktemp("cold"), PROGRAM)
        bare = programs.bare(cold.script)
        return cold, bare, programs.record(tmp_path_factory.mktemp("warm"), "\n" * 7 + PROGRAM)


@pytest.fixture(params=[0, 2], ids=["cold", "warm"])
def run(request, runs):
    return runs[request.param]


def test_a_bare_run_and_a_recorded_one_share_their_cached_code(runs):
    (result, cold), (bare_result, bare), warm = (json.loads(getattr(each, "process", each).stdout) for each in runs)
    assert [bare_result, bare] == warm and result == bare_result
    assert (cold["frames"], cold["stats"]) == (bare["frames"], bare["stats"])
    assert (cold["inductor"]["fxgraph_cache_miss"], bare["inductor"]["fxgraph_cache_hit"]) == (2, 2)
    assert "fxgraph_cache_miss" not in bare["inductor"]
    told = [
        (each.cache_hits, each.cache_misses, each.compilations) for each in (it.profile.compile() for it in runs[::2])
    ]
    assert told == [(0, 2, 1), (2, 0, 1)]


def test_each_module_has_its_flops_forward_and_backward(run):
    rows = {row["path"]: row for row in run.profile.modules().rows}
    product, outer, inner = 2 * ROWS * WIDTH * HIDDEN, ROWS * WIDTH, ROWS * HIDDEN
    # The backward of tanh is 1 - y * y, times the gradient. That of ReLU is a comparison and a choice.
    expected = {
        "mlp.0": (product, 2 * product),
        "mlp.1": (inner, 2 * inner),
        "mlp.2": (product, 2 * product),
        "squash": (outer, 3 * outer),
    }
    for layer in "01":
        for path, (forward, backward) in expected.items():
            row = rows[f"{layer}.{path}"]
            assert row["forward_flops"] == pytest.approx(STEPS * forward, rel=0.01), path
            assert row["backward_flops"] == pytest.approx(STEPS * backward, rel=0.35 * (backward < product) + 0.01), (
                path
            )
            assert row["calls"] == STEPS and row["forward_ns"] > 0 < row["backward_ns"]
    assert run.profile.modules().flops_coverage > 0.99


def test_sharing_neither_adds_nor_loses_time(run):
    (whole,) = [row for row in run.profile.modules().rows if row["path"] == ""]
    assert run.sql(
        "SELECT max(abs(total - 1)) < 1e-6 FROM (SELECT sum(share) AS total FROM compiled_parts GROUP BY event)"
    ) == [(True,)]
    ((in_calls,),) = run.sql("SELECT sum(self_ns) FROM module_calls WHERE phase = 'forward'")
    assert whole["forward_ns"] == pytest.approx(in_calls, abs=200)
    assert min(row["self_ns"] for row in run.profile.modules().rows) >= 0


def test_a_fused_kernel_has_its_sources_and_bytes(run):
    (kernel,) = [
        each
        for each in run.profile.compile().fused_kernels
        if each["name"].startswith("cpp_fused_mul_tanh_") and "backward" not in each["name"]
    ]
    sources = {(each["operator"], each["path"], each["line"]): each["share"] for each in kernel["sources"]}
    squash, gate = run.line("squash"), run.line("gate")
    assert sources.keys() == {
        ("tanh", "0.squash", squash),
        ("tanh", "1.squash", squash),
        ("mul", "0", gate),
        ("mul", "1", gate),
    }
    assert sum(share for (name, *_), share in sources.items() if name == "tanh") == pytest.approx(0.5)
    # It reads the layer's input and the product, and writes its result.
    assert (kernel["calls"], kernel["flops"], kernel["bytes"]) == (6, 6 * 2 * ROWS * WIDTH, 6 * 3 * 4 * ROWS * WIDTH)


def test_lines_are_those_of_the_program_that_ran(run):
    rows = {row["line"]: row for row in run.profile.lines().rows}
    for marker in ("mlp", "squash", "gate"):
        assert rows[run.line(marker)]["function"] == "Layer.forward" and rows[run.line(marker)]["op_cpu_ns"] > 0
    assert run.sql("SELECT DISTINCT line FROM events WHERE name = 'aten::mm'") == [(run.line("mlp"),)]


def test_no_source_is_stored(run):
    assert "cpp_fused" in run.stored and "self.squash(y)" not in run.stored


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow(keep=1)
def test_a_damaged_record_of_graphs_gives_tables_or_a_warning(runs, tmp_path, seed):
    (process,) = shutil.copytree(runs[0].folder, tmp_path / "run").glob("processes/*")
    (file,) = [each for each in process.glob("*.python.json") if "cpp_fused" in each.read_text()]
    text, chance, refused = file.read_text(), random.Random(seed), set()
    for _ in range(40):
        content = json.loads(text)
        holder, key = chance.choice(list(places(content["compiled"])))
        holder[key] = chance.choice([-1, 0, 1, 7, 2**40, 2**70, None, [], "", "0", "s1**s1**99", "getitem", "buf0"])
        file.write_text(json.dumps(content))
        refused.add("window_unreadable" in dict(derive_tables(read_process(process)))["warnings"]["code"])
    assert refused == {True, False}


def places(items):
    for key, each in items.items() if isinstance(items, dict) else enumerate(items):
        yield items, key
        if isinstance(each, list | dict):
            yield from places(each)
