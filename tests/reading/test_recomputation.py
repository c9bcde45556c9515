"""Recomputed operators have their own module and line, also where backward runs on a thread of its own, as on a GPU."""

import json

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepscope
from reading import made_traces as made


class Blocks(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.a, self.b = (nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh()) for _ in "ab")

    def forward(self, x):
        return checkpoint(self.b, checkpoint(self.a, x, use_reentrant=self.reentrant), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_modules_are_the_same_when_backward_has_a_thread_without_stacks(tmp_path, reentrant):
    model, input = Blocks(reentrant), torch.ones(4, 8, requires_grad=True)
    with torch.profiler.profile(record_shapes=True, with_stack=True) as profile:
        model(input).sum().backward()
    profile.export_chrome_trace(str(tmp_path / "cpu.json"))
    events = [each for each in json.loads((tmp_path / "cpu.json").read_text())["traceEvents"] if each["ph"] == "X"]
    begins = min(each["ts"] for each in events if each["name"].startswith("autograd::"))
    moved = [each | {"tid": 1} for each in events if each["ts"] >= begins and each["cat"] == "cpu_op"]
    made_there = {each["args"].get("Sequence number") for each in moved if each["name"].startswith("aten::")}
    for each in moved:
        if each["args"].get("Fwd thread id") and each["args"].get("Sequence number") in made_there:
            each["args"]["Fwd thread id"] = 2
    query = """
        SELECT name, path FROM events
        WHERE name IN ('aten::addmm', 'aten::tanh', 'aten::mm', 'aten::tanh_backward') ORDER BY start_ns
    """
    found = made.select(made.load(tmp_path, [each for each in events if each["ts"] < begins] + moved), query)
    assert found == made.select(stepscope.load(tmp_path / "cpu.json"), query)
    products = [path for name, path in found if name == "aten::addmm"]
    assert len(set(products)) == 4 and products[4:] == products[2:4] + products[:2]


def test_a_block_that_is_not_found_in_forward_has_no_module(tmp_path):
    node, events = "autograd::engine::evaluate_function: SinBackward0", [made.frame("nn.Module: Net_0", 0, 50)]
    events += [
        made.op(name, 10 * at, 5, **{"Sequence number": at}) for at, name in ((1, "aten::cos"), (2, "aten::sin"))
    ]
    for at, number in ((100, 2), (200, 1)):
        events += [made.op(node, at, 90, 1, **{"Sequence number": number, "Fwd thread id": 1})]
        events += [made.op("aten::mul", at + 80, 5, 1)]
    events += [made.op("aten::sin", 100 + 10 * at, 5, 1, **{"Sequence number": 8 + at}) for at in (1, 2)]
    query = "SELECT recomputed, module IS NOT NULL FROM events WHERE name LIKE 'aten::%' ORDER BY start_ns"
    assert made.select(made.load(tmp_path, events), query)[2:5] == [(True, False), (True, False), (False, True)]
