"""The measurement of a real GPU, against its published figures."""

import torch

from gpus import real_gpu
from stepscope.peaks.measuring import known_peak, measured_peak
from support import stepscope_json

NEEDS_THE_GPU_ALONE = True


@real_gpu
def test_the_measurement_is_near_the_table_or_is_what_the_gpu_then_gets(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path))
    listed = known_peak(0)
    _, measured = stepscope_json("peaks", "--measure")["rows"]
    assert measured["name"] == torch.cuda.get_device_name(0)
    assert all(measured[figure] for figure in ("fp64", "fp32", "fp16", "bandwidth"))
    if listed:
        # A card can boost beyond the clock of its data sheet, and a power limit holds it well below.
        expected = {
            name: listed.flops[name]
            for name in ("fp32", "tf32", "fp16", "bf16")
            if measured[name] and name in listed.flops
        }
        shares = {name: measured[name] / rate for name, rate in (expected | {"bandwidth": listed.bandwidth}).items()}
        assert all(0.3 < share < 1.15 for share in shares.values()), shares
    else:
        assert known_peak(0) == measured_peak(0)
        assert known_peak(0).bandwidth == measured["bandwidth"]
