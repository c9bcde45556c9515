"""Workloads of known length on a GPU. `torch.cuda._sleep` keeps the device busy and returns at once."""

import json
from statistics import median

import pytest
import torch

from gpus import ON_THE_STANDIN, real_gpu
from programs import MS, PRELUDE, bare, record

NEEDS_THE_GPU_ALONE = True

SPINNING = (
    PRELUDE
    + """
def cycles_per_ms():
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    torch.cuda._sleep(200_000_000)
    start.record(); torch.cuda._sleep(200_000_000); end.record(); end.synchronize()
    return 200_000_000 / start.elapsed_time(end)
RATE = cycles_per_ms()
class Spin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        torch.cuda._sleep(int(20 * RATE))  # launch
        return x.clone()
    @staticmethod
    def backward(ctx, gradient):
        torch.cuda._sleep(int(40 * RATE))
        return gradient
class Slow(nn.Module):
    def forward(self, x):
        return Spin.apply(x)  # spin
model = nn.Sequential(nn.Linear(4, 4), Slow()).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(8, 4, device="cuda")
"""
)


@pytest.fixture(scope="module")
def spinning(tmp_path_factory):
    body = """
        for _ in range(20):
            loss = model(x).sum()
            loss.backward()
            optimizer.step()
            loss.item()
            time.sleep(0.01)
    """
    return record(tmp_path_factory.mktemp("spinning"), body, "--no-inspect", prelude=SPINNING)


def test_phases_are_timed_on_the_device_not_where_the_host_waits(spinning):
    steady = [step for step in spinning.steps if step["steady"]]
    assert len(steady) >= 10
    assert {step["clock"] for step in steady} == {"device"}
    assert median(step["forward_ns"] for step in steady) == pytest.approx(20 * MS, rel=0.15)
    assert median(step["backward_ns"] for step in steady) == pytest.approx(40 * MS, rel=0.15)
    assert median(step["other_ns"] for step in steady) == pytest.approx(10 * MS, rel=0.3)


def test_kernels_get_their_module_and_line_in_both_directions(spinning):
    kernels = spinning.sql(
        "SELECT phase, path, line, count(*) FROM device_events WHERE name LIKE '%spin%' GROUP BY ALL"
    )
    assert sorted(kernels) == [
        ("backward", "1", spinning.line("spin"), 3),
        ("forward", "1", spinning.line("launch"), 3),
    ]
    (slow,) = [row for row in spinning.profile.modules().rows if row["path"] == "1"]
    assert slow["backward_device_ns"] == pytest.approx(3 * 40 * MS, rel=0.15)
    assert not {"launches_without_kernel", "kernels_without_launch"} & spinning.warnings.keys()


def test_idle_time_after_a_blocking_read_goes_to_the_sync(spinning):
    (device,) = spinning.profile.device().rows
    assert device["idle_sync_ns"] >= 2 * 10 * MS
    assert spinning.profile.summary().processes[0]["device_name"] == torch.cuda.get_device_name()


def test_the_watch_never_waits_for_the_device(tmp_path):
    body = """
        def step():
            model(x).sum().backward()
            optimizer.step()
        step(); step(); torch.cuda.synchronize()
        first = torch.cuda.Event()
        torch.cuda._sleep(int(3000 * RATE))
        first.record()
        for _ in range(10):
            step()
            time.sleep(0.05)
        print(first.query())
    """
    recorded = record(tmp_path, body, "--window-steps", "0", prelude=SPINNING)
    assert recorded.process.stdout == "False\n"
    assert [step["clock"] for step in recorded.steps[1:]] == ["device"] * 11


def test_mixed_precision_with_workers_gives_the_same_results(tmp_path):
    body = """
        model = mlp().cuda()
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler(init_scale=2.0**20)
        loader = DataLoader(TensorDataset(torch.randn(48, 4)), 8, num_workers=2, pin_memory=True)
        for _ in range(3):
            for (x,) in loader:
                with torch.autocast("cuda"):
                    loss = model(x.cuda(non_blocking=True)).square().sum()
                scaler.scale(loss).backward()
                scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
        print(loss.item(), scaler.get_scale())
    """
    recorded = record(tmp_path, body)
    assert recorded.process.stdout == bare(recorded.script).stdout
    assert ON_THE_STANDIN or float(recorded.process.stdout.split()[1]) < 2**20  # some updates were skipped
    assert recorded.kinds == "t" * 18


def test_graph_capture_is_left_alone(tmp_path):
    body = """
        import stepscope
        model, x = mlp().cuda(), torch.randn(8, 4, device="cuda")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        def step():
            loss = model(x).square().sum()
            loss.backward()
            optimizer.step()
            return loss.detach()
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            for _ in range(4):
                optimizer.zero_grad(); step()
        torch.cuda.synchronize(); optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = step()
        for _ in range(12):
            graph.replay()
            stepscope.step()
        print(loss.item())
    """
    recorded = record(tmp_path, body)
    assert recorded.process.stdout == bare(recorded.script).stdout
    assert len(recorded.steps) == 12
    assert recorded.calls("cudaGraphLaunch") == 3


@real_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_stays_compiled(tmp_path, mode):
    body = f"""
        import json
        model = torch.compile(mlp().cuda(), mode="{mode}")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for (x,) in batches(14):
            loss = model(x.cuda()).square().sum()  # call
            loss.backward(); optimizer.step(); optimizer.zero_grad()
        counters = torch._dynamo.utils.counters
        print(json.dumps([loss.item(), counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]]))
    """
    recorded = record(tmp_path, body)
    assert json.loads(recorded.process.stdout) == json.loads(bare(recorded.script).stdout)
    assert recorded.kinds == "t" * 14
    fused = recorded.sql("SELECT DISTINCT phase, line FROM device_events WHERE name LIKE 'triton%' ORDER BY 1")
    assert fused == [("backward", recorded.line("call")), ("forward", recorded.line("call"))]
