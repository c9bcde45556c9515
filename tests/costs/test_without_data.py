"""Work on meta and fake tensors never ran, so it is in no step's FLOPs and no MFU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import stepscope
from support import warning_counts


def work(device):
    rows, image = torch.ones(16, 16, device=device), torch.ones(1, 2, 8, 8, device=device)
    functional.linear(rows @ rows, rows, rows[0])
    functional.conv2d(image, torch.ones(2, 2, 3, 3, device=device))
    functional.scaled_dot_product_attention(image, image, image)


@pytest.mark.skipif(torch.__version__.startswith("2.9."), reason="its traces do not show where Python takes a call")
def test_only_real_work_counts(tmp_path):
    with stepscope.profile(tmp_path) as profile:
        work("cpu")
        profile.step()
        work("meta")
        with FakeTensorMode():
            work("cpu")
        with FlopCounterMode(display=False):  # a mode whose operators do run
            work("cpu")
        profile.step()
    query = """
        SELECT sum(flops) AS every, sum(flops) FILTER (time_ns NOT NULL) AS ran FROM costs
        WHERE family IN ('matmul', 'convolution', 'attention') GROUP BY step ORDER BY step
    """
    alone, mixed = profile.load().sql(query).rows
    assert alone["every"] == alone["ran"] == mixed["ran"] == pytest.approx(mixed["every"] / 3, rel=0.05)
    summary = profile.load().summary(peak="fp32=1T")
    assert summary.matrix_flops_per_step == alone["ran"] and "flops_without_kernels" in warning_counts(summary)
