"""Whole models against torch's own counter, and the formulas' parameters against torch's own signatures."""

import json

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import stepscope
from costs.measured import MATRIX, charged, total
from stepscope.costs.arguments import RecordedInputs
from stepscope.costs.evaluation import TensorInfo, evaluate, formula_for
from stepscope.costs.model import BUILT_IN
from support import warning_counts

PEAK = "fp32=1T,bandwidth=100G"


def convolutional():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)),
        *(nn.ConvTranspose2d(8, 4, 3, 2), nn.GroupNorm(2, 4), nn.SiLU(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(4, 10)),
    )
    return model, torch.randn(2, 3, 32, 32), torch.tensor([1, 2])


def transformer():
    """With dropout, attention on a CPU is made of products, which torch's counter sees."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(50, 16), layer, nn.Linear(16, 50), nn.Flatten(0, 1))
    return model, torch.randint(50, (2, 6)), torch.randint(50, (12,))


@pytest.mark.parametrize("build", [convolutional, transformer])
@pytest.mark.slow
def test_training_equals_torchs_counter_and_every_operator_is_explained(tmp_path, build):
    model, inputs, labels = build()
    optimizer = torch.optim.AdamW(model.parameters())
    with FlopCounterMode(display=False) as counter:
        nn.functional.cross_entropy(model(inputs), labels).backward()
    with stepscope.profile(tmp_path / "run") as profile:
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    loaded = profile.load()
    by_step = loaded.sql(f"SELECT sum(flops) AS flops FROM costs WHERE family IN {MATRIX} GROUP BY step").rows
    assert by_step == [{"flops": counter.get_total_flops()}] * 3
    assert loaded.summary(peak=PEAK).matrix_flops_per_step == counter.get_total_flops()
    assert loaded.sql("SELECT DISTINCT name FROM events WHERE kind = 'operator' AND NOT flops_known").rows == []
    ops = loaded.ops(peak=PEAK)
    assert sum(row["flops"] or 0 for row in ops.rows) == ops.total_flops
    assert sum(row["flops"] or 0 for row in loaded.ops(by_shape=True, peak=PEAK).rows) == ops.total_flops


def test_modules_have_their_own_work_and_their_childrens(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Sequential(nn.Linear(8, 2, bias=False)))
    with stepscope.profile(tmp_path / "run") as profile:
        model(torch.ones(3, 4)).backward(torch.ones(3, 2))
    rows = profile.load().modules(peak=PEAK).rows
    found = {row["path"]: (row["forward_flops"], row["backward_flops"], row["flops"]) for row in rows}
    assert found == {"": (288, 384, 672), "0": (192, 192, 384), "1": (96, 192, 288), "1.0": (96, 192, 288)}


def test_recomputation_is_told_from_a_second_derivative(tmp_path):
    layers = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
    head, input = nn.Linear(8, 1), torch.ones(4, 8, requires_grad=True)

    def penalty():
        (slope,) = torch.autograd.grad(head(layers(input)).sum(), input, create_graph=True)
        slope.square().sum().backward()

    cases = {
        "plain": lambda: head(layers(input)).sum().backward(),
        "reentrant": lambda: head(checkpoint(layers, input, use_reentrant=True)).sum().backward(),
        "hooks": lambda: head(checkpoint(layers, input, use_reentrant=False)).sum().backward(),
        "penalty": penalty,
    }
    found = {name: total(rows, "recomputed_flops", MATRIX) for name, rows in charged(tmp_path / "run", cases).items()}
    assert found == {"plain": 0, "reentrant": 2 * 512, "hooks": 2 * 512, "penalty": 0}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_computes_a_result_as_well_as_its_tangent(tmp_path):
    left, right = torch.ones(4, 8), torch.ones(8, 8)

    def with_tangents(function, *inputs):
        with forward_ad.dual_level():
            function(*(forward_ad.make_dual(each, each) for each in inputs))

    cases = {
        "mm": lambda: with_tangents(torch.mm, left, right),
        "linear": lambda: with_tangents(nn.functional.linear, left, right, right[0]),
        "jvp": lambda: torch.func.jvp(torch.mm, (left, right), (left, right)),
        "sin": lambda: with_tangents(torch.sin, left),
    }
    found = charged(tmp_path / "run", cases)
    assert [total(found[name], families=MATRIX) for name in ("mm", "linear", "jvp")] == [3 * 512] * 3
    assert total(found["sin"]) == 3 * 32  # the sine, a cosine and a product


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        (torch.optim.AdamW, {"amsgrad": True}),
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (torch.optim.RMSprop, {"centered": True}),
        (torch.optim.Adadelta, {}),
    ],
)
def test_a_long_list_costs_what_its_tensors_cost_one_by_one(tmp_path, optimizer, settings):
    """A CPU runs a foreach operator tensor by tensor, which shows what a GPU's single kernel does."""
    parameters = [nn.Parameter(torch.ones(size, dtype=torch.float64)) for size in range(2, 42)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    stepping = optimizer(parameters, lr=0.1, foreach=True, **settings)
    stepping.step()
    with stepscope.profile(tmp_path / "run") as profile:
        stepping.step()
    query = """
        SELECT list_op.name, list_op.shapes, list_op.types, list_op.arguments, sum(inside.flops) AS flops
        FROM events list_op JOIN events inside ON inside.start_ns - list_op.start_ns BETWEEN 1 AND list_op.duration_ns
        WHERE list_op.name LIKE 'aten::_foreach%' GROUP BY list_op.id, 1, 2, 3, 4
    """
    rows = profile.load().sql(query).rows
    assert len(rows) > 2
    for row in rows:
        recorded = RecordedInputs(
            *(json.loads(row[key]) if key else [] for key in ("shapes", "types", None, "arguments"))
        )
        cost = evaluate(row["name"], formula_for(row["name"]), recorded, TensorInfo(40, 860, "float64"))
        assert cost.flops == row["flops"], row


def test_a_compiled_model_stays_compiled_and_its_fused_code_is_reported(tmp_path):
    runs = []

    def backend(graph, _):
        return lambda *inputs: (runs.append(1), graph(*inputs))[1]

    model = torch.compile(nn.Linear(100, 100, bias=False), backend=backend)
    with stepscope.profile(tmp_path / "run") as profile:
        model(torch.ones(1, 100))
    model(torch.ones(1, 100))
    ops = profile.load().ops(peak=PEAK)
    assert len(runs) == 2
    assert {row["name"]: row["flops"] for row in ops.rows}["aten::mm"] == 20_000
    assert "fused_kernels" in warning_counts(ops)


def test_a_collective_is_charged_once(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        gradient = torch.ones(1000)
        with stepscope.profile(tmp_path / "run") as profile:
            torch.distributed.all_reduce(gradient)
    finally:
        torch.distributed.destroy_process_group()
    rows = [row for row in profile.load().ops(peak=PEAK).rows if row["bytes"]]
    assert [(row["name"], row["flops"], row["bytes"], row["bound"], row["lost_ns"]) for row in rows] == [
        ("gloo:all_reduce", 1000, 4000, "link", None)
    ]


# What torch calls the arguments that decide a figure.
IN_TORCH = {
    **{name: {name} for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups", "query")},
    **{name: {name} for name in ("is_causal", "key", "value", "kernel_size", "ceil_mode", "output_size", "input_size")},
    **{name: {name} for name in ("weight_decay", "amsgrad", "momentum", "nesterov", "mode", "bidirectional", "beta")},
    **{name: {name} for name in ("reduction", "target", "indices", "index", "accumulate")},
    "dim": {"dim", "dims"},
    "wanted": {"output_mask"},
    "mask": {"custom_mask_type"},
    "dropout": {"dropout_p"},
    "before": {"window_size_left"},
    "after": {"window_size_right"},
    "window": {"window_size"},
    "attn_mask": {"attn_mask", "attn_bias", "bias"},
    "starts": {"cum_seq_q", "cu_seqlens_q"},
    "used": {"seqused_k"},
    "longest": {"max_q", "max_seqlen_q"},
    "longest_key": {"max_k", "max_seqlen_k"},
    "result_type": {"out_dtype"},
    "hidden": {"hidden_size"},
    "projected": {"proj_size"},
    "layers": {"num_layers"},
    "rows": {"num_weights"},
    "gradient": {"grad", "grad_out", "grad_output", "grad_w"},
    "weight": {"weight", "mat2", "g", "saved_g"},
    "offsets": {"offs", "offsets"},
    "training": {"training", "use_input_stats"},
}


def test_parameters_are_in_the_order_of_torchs_signatures():
    checked, wrong = 0, []
    for name, formula in BUILT_IN.items():
        schemas = torch._C._jit_get_schemas_for_operator(name) if name.startswith("aten::") else []
        named = {at: each for at, each in enumerate(formula.parameters or ()) if each in IN_TORCH}
        if schemas and named:
            checked += 1
            signatures = [dict(enumerate(argument.name for argument in schema.arguments)) for schema in schemas]
            if not any(all(each.get(at) in IN_TORCH[ours] for at, ours in named.items()) for each in signatures):
                wrong.append((name, named, signatures[0]))
    assert wrong == []
    assert checked > 150
