"""FLOPs, kernels and MFU on a GPU."""

import pytest
import torch

import stepscope
from gpus import real_gpu
from programs import record

NEEDS_THE_GPU_ALONE = True


@real_gpu
def test_a_large_product_runs_on_tensor_cores_below_the_peak():
    x = torch.ones(4096, 4096, device="cuda", dtype=torch.half)
    (x @ x).sum().item()
    with stepscope.profile() as profile:
        for _ in range(5):
            torch.mm(x, x)
        torch.cuda.synchronize()
    row = profile.load().kernels(peak="local").rows[0]
    assert (row["flops"], row["tensor_cores"], row["bound"]) == (5 * 2 * 4096**3, True, "compute")
    assert row["efficiency"] > 0.3


def test_training_with_a_foreach_optimizer_is_covered():
    layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    with stepscope.profile(schedule=stepscope.cycle(wait=2, active=1, repeat=1)) as profile:
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.half):
                model(torch.ones(8, 128, 256, device="cuda")).float().sum().backward()
            optimizer.step()
            profile.step()
    summary = profile.load().summary(peak="local")
    assert summary.flops_coverage > 0.95
    assert 0 < summary.mfu < summary.hfu < 1


@real_gpu
def test_mfu_is_the_known_work_over_the_programs_own_step_time_and_the_peak(tmp_path):
    body = """
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(4))).to("cuda", torch.half)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        x, ends = torch.ones(8192, 4096, device="cuda", dtype=torch.half), []
        for _ in range(60):
            optimizer.zero_grad()
            model(x).float().mean().backward()
            optimizer.step()
            torch.cuda.synchronize()
            ends.append(time.perf_counter())
        print((ends[-1] - ends[9]) / 50)
    """
    run = record(tmp_path, body)
    flops = 11 * 2 * 8192 * 4096 * 4096  # three products a layer, less the gradient of the first layer's input
    summary = run.profile.summary(peak="fp16=1e15")
    assert summary.matrix_flops_per_step == flops
    assert summary.mfu == summary.hfu == pytest.approx(flops / float(run.process.stdout) / 1e15, rel=0.15)
