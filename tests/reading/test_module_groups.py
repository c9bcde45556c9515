"""Modules are added up by class and by role, and the summary does so where layers repeat."""

import csv
import io

import pytest
import torch
from torch import nn

import stepscope
from reading.made_traces import US, annotation, call, frame, kernel, load, op
from support import stepscope as command


def module(name, ts, dur):
    return frame(f"nn.Module: {name}", ts, dur)


def linear(number, ts, dur):
    return [module(f"Linear_{number}", ts, dur), op("aten::mm", ts, dur, **{"Input Dims": [[8, 4], [4, 2]]})]


def blocks(count, slow=None):
    """A block has 10 us of its own, a Linear of 20, and an Mlp of 70 with two Linears of 30. The head has 150."""
    events, at = [], 0
    for block in range(count):
        more = 1000 if block == slow else 0
        events += [module(f"Block_{block}", at, 100 + more), *linear(3 * block, at + 5, 20)]
        events += [module(f"Mlp_{block}", at + 28, 70), *linear(3 * block + 1, at + 30, 30)]
        events += linear(3 * block + 2, at + 65, 30)
        at += 100 + more
    step = [annotation("ProfilerStep#1", 0, at + 200), module("Net_0", 0, at + 200)]
    return [*step, *events, *linear(3 * count, at + 10, 150)]


def figures(result, *keys):
    return [tuple(row[key] for key in keys) for row in result.rows]


def test_a_class_adds_up_its_copies_and_a_role_tells_their_places_apart(tmp_path):
    profile = load(tmp_path, blocks(8))
    assert figures(profile.modules(by="class"), "type", "parent", "instances", "forward_ns", "self_ns", "flops") == [
        ("Net", None, 1, 1000 * US, 50 * US, 25 * 128),
        ("Block", "Net", 8, 800 * US, 80 * US, 24 * 128),
        ("Linear", None, 25, 790 * US, 790 * US, 25 * 128),
        ("Mlp", "Block", 8, 560 * US, 80 * US, 16 * 128),
    ]
    roles = figures(profile.modules(by="role"), "type", "parent", "attribute", "instances", "self_ns")
    assert [row[1:] for row in roles if row[0] == "Linear"] == [
        ("Mlp", None, 16, 480 * US),
        ("Block", None, 8, 160 * US),
        ("Net", None, 1, 150 * US),
    ]
    assert "Mlp.Linear" in str(profile.modules(by="role"))


def test_a_module_inside_another_of_its_class_counts_once(tmp_path):
    events = [module("Stage_0", 0, 100), module("Glue_0", 10, 80), module("Stage_1", 20, 60), *linear(0, 30, 40)]
    profile = load(tmp_path, [*events, call(35, 2, 1), kernel(50, 7, 1)])
    (stage,) = [row for row in profile.modules(by="class").rows if row["type"] == "Stage"]
    assert (stage["instances"], stage["calls"], stage["forward_ns"], stage["self_ns"]) == (2, 2, 100 * US, 40 * US)
    assert (stage["flops"], stage["forward_device_ns"], stage["self_device_ns"]) == (128, 7 * US, 0)


def test_the_summary_lists_classes_in_place_of_copies(tmp_path):
    summary = load(tmp_path, blocks(8)).summary()
    largest = summary.module_classes[0]
    assert (largest["type"], largest["amount_ns"]) == ("Linear", 790 * US)
    assert largest["share"] == pytest.approx(summary.modules[0]["share"] * 790 / 150)
    parts = [(part["parent"], part["amount_ns"]) for part in largest["parts"]]
    assert parts == [("Mlp", 480 * US), ("Block", 160 * US), ("Net", 150 * US)]
    assert "Linear (25 copies)" in str(summary) and "  in Mlp (16 copies)" in str(summary)
    assert "Modules, by" not in str(summary) and len(summary.modules) == 5


def test_one_slow_copy_is_still_named(tmp_path):
    text = str(load(tmp_path, blocks(8, slow=3)).summary())
    assert "Block (8 copies)" in text and "Net_0.Block_3 " in text and "Block_2" not in text


def test_a_model_that_five_modules_explain_keeps_their_list(tmp_path):
    summary = load(tmp_path, blocks(1)).summary()
    assert summary.module_classes == [] and "Modules, by" in str(summary)


def test_a_runs_roles_are_attributes_whichever_stage_holds_them():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

        def forward(self, x):
            return self.down(self.up(x))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.tail = nn.ModuleList([Block(), Block()]), nn.Sequential(Block())

        def forward(self, x):
            return self.tail(self.layers[1](self.layers[0](x)))

    net = Net()
    with stepscope.profile() as recorded:
        net(torch.ones(2, 4)).sum().backward()
    profile = recorded.load()
    roles = profile.modules(by="role")
    assert sorted(figures(roles, "type", "attribute", "instances", "forward_flops")[1:]) == [
        ("Block", "layers.*", 2, 4 * 128),
        ("Block", "tail.*", 1, 2 * 128),
        ("Linear", "down", 3, 3 * 128),
        ("Linear", "up", 3, 3 * 128),
        ("Sequential", "tail", 1, 2 * 128),
    ]
    assert "Block.up " in str(roles) and "Net.layers.* (Block)" in str(roles)
    classes, single = profile.modules(by="class").rows, profile.modules().rows
    assert sum(row["self_ns"] for row in classes) == sum(row["self_ns"] for row in single)
    assert classes[0]["backward_ns"] == single[0]["backward_ns"] > 0


def test_the_command_groups_too_and_another_grouping_is_refused(tmp_path):
    profile = load(tmp_path, blocks(8))
    printed = command("modules", profile.source, "--by", "class", "--sort", "self", "--limit", 1, "--format", "csv")
    assert [(row["type"], row["instances"]) for row in csv.DictReader(io.StringIO(printed.stdout))] == [
        ("Linear", "25")
    ]
    with pytest.raises(stepscope.StepscopeError, match="module, class or role"):
        profile.modules(by="layer")
