"""Inductor's code for a GPU: Triton kernels, backward on autograd's own thread, and CUDA graphs."""

import gzip
import json
import shutil

import msgspec
import pytest

import stepscope
from gpus import record
from stepscope.ingest.formats.run.records import PythonTrace
from support import ON_THE_STANDIN

# The stand-in cannot load Triton's kernels, so each launches another. All the generated Python is the real one.
WITHOUT_TRITON = """
import torch._inductor.async_compile, torch.utils._triton
class Kernel:
    def __init__(self, name):
        self.name = name
    def run(self, *arguments, **options):
        with torch._C._profiler._RecordFunctionFast(self.name):
            torch.cuda._sleep(10_000)
torch._inductor.async_compile.AsyncCompile.triton = lambda self, name, *source, **device: Kernel(name)
torch.utils._triton.triton_hash_with_backend = lambda: "0"
torch._inductor.config.compile_threads, torch._inductor.config.shape_padding = 1, False
"""
PROGRAM = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32, bias=False), nn.Linear(32, 8, bias=False)
        self.squash = nn.Tanh()
    def forward(self, x):
        x = self.squash(self.up(x))  # up
        return self.down(x * 2)  # down
def changes_its_input(x):
    return x.add_(1).sin()  # mutation
net = Net().cuda()
model, mutating = (torch.compile(each, mode=MODE) for each in (net, changes_its_input))
for step in range(14):
    torch.compiler.cudagraph_mark_step_begin()
    net.zero_grad()
    if step == 12:
        net.up.weight.data = net.up.weight.data.clone()
    mutating(torch.ones(4, device="cuda"))
    model(torch.ones(24, 16, device="cuda")).sum().backward()  # call
"""
UP, DOWN, STEPS = 2 * 24 * 16 * 32, 2 * 24 * 32 * 8, 3


def recorded(folder, monkeypatch, mode):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
    return record(folder, WITHOUT_TRITON * ON_THE_STANDIN + PROGRAM.replace("MODE", repr(mode)))


def name_the_replayed_kernels(run):
    """On a GPU they have their own names. The stand-in's get those of the graphs' generated kernels, in order."""
    folder = shutil.copytree(run.folder, run.folder.with_name("named"), ignore=shutil.ignore_patterns("tables"))
    for file in folder.rglob("window-*.python.json"):
        work = msgspec.json.decode(file.read_bytes(), type=PythonTrace).compiled
        if work and work.graph_calls:
            calls = (call for each in work.graph_calls for call in work.graphs[each.graph].wrapper.calls)
            names = [call.name for call in calls if call.is_generated]
            trace = file.with_name(file.name.replace("python.json", "trace.json.gz"))
            content = json.loads(gzip.decompress(trace.read_bytes()))
            kernels = [each for each in content["traceEvents"] if "spin_kernel" in each.get("name", "")]
            for each, name in zip(sorted(kernels, key=lambda each: each["ts"]), names, strict=True):
                each["name"] = name
            trace.write_bytes(gzip.compress(json.dumps(content).encode()))
    return stepscope.load(folder)


def check_modules(profile, run):
    rows = {row["path"]: row for row in profile.modules().rows}
    assert {row["calls"] for row in rows.values()} == {STEPS}
    # The input needs no gradient, so the first layer has one product in backward.
    assert (rows["up"]["forward_flops"], rows["up"]["backward_flops"]) == (STEPS * UP, STEPS * UP)
    assert (rows["down"]["forward_flops"], rows["down"]["backward_flops"]) == (STEPS * DOWN, 2 * STEPS * DOWN)
    assert rows["squash"]["forward_device_ns"] > 0 < rows["squash"]["backward_device_ns"]
    fused = [
        row for row in profile.kernels(by_launch=True).rows if "tanh" in row["name"] and row["direction"] == "forward"
    ]
    sources = {
        (each["operator"], each["path"], each["line"], each["share"]) for row in fused for each in row["sources"]
    }
    assert sources == {("tanh", "squash", run.line("up"), 0.5), ("mul", "", run.line("down"), 0.5)}
    assert [row["flops"] for row in fused] == [2 * 24 * 32] * STEPS


@pytest.mark.slow
def test_triton_kernels_have_their_modules_lines_and_flops(tmp_path, monkeypatch):
    run = recorded(tmp_path, monkeypatch, "default")
    check_modules(name_the_replayed_kernels(run) if ON_THE_STANDIN else run.profile, run)


def test_cuda_graphs_are_seen_into_and_say_why_they_were_skipped_or_recorded_again(tmp_path, monkeypatch):
    run = recorded(tmp_path, monkeypatch, "reduce-overhead")
    assert run.calls("cudaGraphLaunch") == 2 * STEPS
    check_modules(name_the_replayed_kernels(run) if ON_THE_STANDIN else run.profile, run)
    causes = {(each["event"], each["line"], each["reason"]) for each in run.profile.compile().cuda_graphs}
    assert causes == {
        ("skipped", run.line("mutation"), "The graph changes one of its inputs in place."),
        ("recorded", run.line("call"), "A parameter or a buffer was replaced by another tensor."),
    }
