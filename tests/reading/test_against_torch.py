"""Traces that the installed torch exports, against what torch itself says of them."""

import json
import subprocess
import sys

import pytest

import stepscope
from reading.made_traces import ops_by_name, select
from support import warning_counts

PROGRAM = """
import json
import torch
from torch import nn
from torch.profiler import profile, record_function, schedule

torch.set_num_threads(1)
model = nn.Sequential(
    nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 2)
)
optimizer = torch.optim.AdamW(model.parameters())
with profile(record_shapes=True, schedule=schedule(wait=0, warmup=1, active=3, repeat=1)) as profiler:
    for step in range(4):
        with record_function("forward"):
            loss = model(torch.randn(2 + step % 2, 4, 10)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        profiler.step()
profiler.export_chrome_trace("training.json")
for by_shape in (False, True):
    averages = profiler.key_averages(group_by_input_shape=by_shape)
    rows = [(e.key, e.input_shapes, e.count, e.self_cpu_time_total, e.cpu_time_total) for e in averages]
    with open(f"averages-{by_shape}.json", "w") as file:
        json.dump(rows, file)

def two_operators(label):
    with record_function(label):
        torch.mm(x, x).relu()

x = torch.ones(4, 4)
with profile() as profiler:
    two_operators('say "hi"')
    two_operators("plain")
profiler.export_chrome_trace("quoted.json")

with profile(with_stack=True) as profiler:
    two_operators("block")
profiler.export_chrome_trace("stacks.json")
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    (folder / "program.py").write_text(PROGRAM)
    finished = subprocess.run([sys.executable, "program.py"], cwd=folder, capture_output=True, text=True, timeout=200)
    assert finished.returncode == 0, finished.stderr
    return folder


def as_torch_groups_them(shapes):
    """The export spells out a list of tensors, which key_averages() shows as []."""
    return str([[] if shape and isinstance(shape[0], list) else shape for shape in shapes or []])


@pytest.mark.parametrize("by_shape", [False, True])
@pytest.mark.slow(keep=1)
def test_operators_agree_with_key_averages(exported, by_shape):
    theirs = {
        (name, as_torch_groups_them(shapes if by_shape else None)): (calls, round(own * 1000), round(total * 1000))
        for name, shapes, calls, own, total in json.loads((exported / f"averages-{by_shape}.json").read_text())
    }
    ours = {}
    for row in stepscope.load(exported / "training.json").ops(by_shape=by_shape).rows:
        key = row["name"], as_torch_groups_them(row.get("input_shapes"))
        figures = row["calls"], row["self_cpu_ns"], row["total_cpu_ns"]
        ours[key] = tuple(map(sum, zip(figures, ours.get(key, (0, 0, 0)), strict=True)))
    assert len(theirs) > 50
    assert ours == theirs


def test_steps_of_a_real_trace(exported):
    rows = stepscope.load(exported / "training.json").steps().rows
    assert [(row["step"], row["kind"]) for row in rows] == [(1, "train"), (2, "train"), (3, "train")]
    assert all(row["forward_ns"] and row["backward_ns"] and row["optimizer_ns"] for row in rows)


def test_a_label_with_quotes_is_kept_with_everything_else(exported):
    try:
        json.loads((exported / "quoted.json").read_text())
        repairs = {}  # a later torch may escape them
    except ValueError:
        repairs = {"repaired_events": 1}
    profile = stepscope.load(exported / "quoted.json")
    ops = ops_by_name(profile)
    quoted = "say 'hi'" if "say 'hi'" in (exported / "quoted.json").read_text() else 'say "hi"'  # torch 2.14 swaps them
    assert [ops[name]["calls"] for name in (quoted, "plain", "aten::mm")] == [1, 1, 2]
    assert warning_counts(profile.ops()) == repairs


def test_a_range_keeps_its_operators_among_python_frames(exported):
    profile = stepscope.load(exported / "stacks.json")
    query = "SELECT own.name, own.function FROM events own JOIN events range ON own.parent = range.id"
    assert select(profile, f"{query} WHERE range.name = 'block' ORDER BY own.id") == [
        ("aten::mm", "two_operators"),
        ("aten::relu", "two_operators"),
    ]
