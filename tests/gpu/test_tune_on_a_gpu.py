"""The remedies for a GPU are found, edited into the source, and take effect. What they gain is not tested."""

import sys

import pytest

from gpus import real_gpu
from tuning import surveyed

PROGRAM = """
    import json

    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = nn.Conv2d(3, 4, 3)
            self.layer = nn.Linear(8, 8)

        def forward(self, rows):
            seen["autocast"] = torch.is_autocast_enabled("cuda")
            return (self.layer.weight * rows.mean()).sin()

    seen, model = {}, Net().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader([(torch.randn(8), 0) for _ in range(24)], batch_size=2)
    for rows, labels in loader:
        seen["pinned"] = loader.pin_memory
        rows, labels = rows.to("cuda"), labels.cuda()
        loss = model(rows).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.empty(1 << 26, device="cuda")
        torch.cuda.empty_cache()
        print(json.dumps(seen | {
            "keeps_cache": torch.cuda.memory_reserved() > 1 << 28, "fused": bool(optimizer.defaults["fused"]),
            "tf32": torch.get_float32_matmul_precision() == "high", "benchmark": torch.backends.cudnn.benchmark,
            "channels_last": not model.unused.weight.is_contiguous(),
        }), flush=True)
        optimizer.step()
"""
ADDED = {
    "pin_memory=True": [
        "loader = torch.utils.data.DataLoader([(torch.randn(8), 0) for _ in range(24)], batch_size=2, pin_memory=True)",
        'rows, labels = rows.to("cuda", non_blocking=True), labels.cuda(non_blocking=True)',
    ],
    "fused=True": ["optimizer = torch.optim.AdamW(model.parameters(), fused=True)"],
    "TF32": ['torch.set_float32_matmul_precision("high")'],
    "bf16 autocast": ['with torch.autocast("cuda", torch.bfloat16):', "loss = model(rows).mean()"],
    "cudnn.benchmark": ["torch.backends.cudnn.benchmark = True"],
    "channels_last": ["model.to(memory_format=torch.channels_last)"],
    "no empty_cache()": [],
}
COMPILED = {
    "torch.compile": ["model.compile()"],
    'torch.compile(mode="reduce-overhead")': ['model.compile(mode="reduce-overhead")'],
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    with surveyed(tmp_path_factory.mktemp("tuned"), PROGRAM, [sys.executable]) as found:
        yield found


def test_each_remedy_has_its_edit(program):
    expected = ADDED | COMPILED
    assert {label: [line[2:] for line in program.lines(label) if line[0] == "+"] for label in expected} == expected
    assert {"flush_denormals", "malloc", "foreach"}.isdisjoint(each.remedy for each in program.contenders)


@pytest.mark.slow
@pytest.mark.parametrize("by_hand", [False, True])
def test_the_changes_take_effect(program, by_hand):
    state = program.printed(program.entry(*ADDED, by_hand=by_hand))
    assert len(state) == len(ADDED) and all(state.values()), state


@pytest.mark.slow
def test_none_of_that_is_so_in_the_baseline(program):
    assert not any(program.printed(program.bench.baseline).values())


@real_gpu
def test_the_results_are_checked_on_the_device(program):
    entries = [program.entry(label) for label in ("fused=True", "pin_memory=True", "bf16 autocast")]
    program.bench.measure(entries)
    assert [each.verdict.results for each in entries] == ["same", "same", "close"]
