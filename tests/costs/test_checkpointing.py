"""What activation checkpointing really computes again."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from costs.measured import MATRIX, charged, total
from reading import made_traces as made
from stepscope.costs.formulas.pointwise import OPERATIONS, SAVE_A_RESULT

aten = torch.ops.aten
PRODUCT = 2 * 4 * 8 * 8


def step(block, *shape, **settings):
    input = torch.ones(*shape, requires_grad=True)
    return lambda: checkpoint(block, input, **{"use_reentrant": False, **settings}).sum().backward()


def twice(layer):
    return lambda x: layer(layer(x).sin())


@pytest.mark.parametrize("settings", [{}, {"early_stop": False}, {"use_reentrant": True}], ids=str)
def test_an_operator_that_recomputation_stops_in_is_not_charged(tmp_path, settings):
    weight = torch.ones(8, 8, requires_grad=True)
    cases = {
        "linear": step(twice(nn.Linear(8, 8)), 4, 8, **settings),
        "frozen": step(twice(nn.Linear(8, 8).requires_grad_(False)), 4, 8, **settings),
        "mm": step(twice(lambda x: x @ weight), 4, 8, **settings),
        "bmm": step(twice(lambda x: x @ x), 2, 4, 4, **settings),
        "convolution": step(twice(nn.Conv2d(2, 2, 3)), 2, 2, 8, 8, **settings),
        "saves its result": step(lambda x: (x @ weight).tanh(), 4, 8, **settings),
    }
    expected = {}
    for name, run in cases.items():
        with FlopCounterMode(display=False) as counter:
            run()
        expected[name] = counter.get_total_flops()
    found = charged(tmp_path / "run", cases)
    assert {name: total(rows, families=MATRIX) for name, rows in found.items()} == expected
    assert expected["linear"] == (8 if settings else 7) * PRODUCT
    assert [row["flops"] for row in found["saves its result"] if row["name"] == "aten::tanh"] == [32, 32]


def test_calls_that_never_show_their_work_are_all_charged(tmp_path):
    """As on a GPU, if only the host is recorded."""
    product = {"Input Dims": [[4, 8], [8, 8]], "Input type": ["float"] * 2}
    node, first = "autograd::engine::evaluate_function: MmBackward0", {"Sequence number": 1, "Fwd thread id": 1}
    events = [made.op("aten::mm", 0, 10, **product, **{"Sequence number": 1})]
    events += [made.op(node, 20, 30, **first), made.op("aten::mm", 25, 10, **product, **{"Sequence number": 2})]
    events += [made.op("aten::detach", 26, 1), made.op(node, 60, 30, **first), made.op("aten::mm", 65, 10, **product)]
    query = "SELECT sum(flops), sum(recomputed_flops) FROM costs"
    assert made.select(made.load(tmp_path, events), query) == [(3 * PRODUCT, PRODUCT)]


@pytest.mark.parametrize(("saved", "products", "sines"), [(aten.addmm, 0, 1), (aten.sin, 2, 0)])
def test_results_that_selective_checkpointing_saved_are_not_charged_again(tmp_path, saved, products, sines):
    contexts = partial(create_selective_checkpoint_contexts, [saved.default])
    block = twice(nn.Linear(8, 8))
    rows = charged(tmp_path / "run", {"": step(lambda x: block(x).tanh(), 4, 8, context_fn=contexts)})[""]
    assert total(rows, families=MATRIX) == (6 + products) * PRODUCT
    assert total(rows, "recomputed_flops", MATRIX) == products * PRODUCT
    assert sum(row["name"] == "aten::sin" for row in rows) == 1 + sines


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_product_under_no_grad_is_recomputed_with_its_block(tmp_path, reentrant):
    layer, frozen = nn.Linear(8, 8), torch.no_grad()(nn.Linear(8, 8, bias=False))
    block = step(lambda x: (frozen(x) * layer(x)).sin(), 4, 8, use_reentrant=reentrant)
    rows = charged(tmp_path / "run", {"": block})[""]
    assert (total(rows, families=MATRIX), total(rows, "recomputed_flops", MATRIX)) == (6 * PRODUCT, 2 * PRODUCT)


def test_a_pointwise_operator_that_recomputation_stops_in_is_not_charged(tmp_path):
    ends = {"sin": torch.sin, "gelu": nn.functional.gelu, "mul": lambda x: x * x, "exp": torch.exp}
    cases = {name: step(lambda x, end=end: end(x.erf()) + 1, 4, 8) for name, end in ends.items()}
    cases["unstopped"] = step(lambda x: x.erf().sin() + 1, 4, 8, early_stop=False)
    cases["reentrant"] = step(lambda x: x.erf().sin(), 4, 8, use_reentrant=True)
    found = charged(tmp_path / "run", cases)
    again = {name: total(rows, "recomputed_flops") for name, rows in found.items()}
    assert again == {"sin": 32, "gelu": 32, "mul": 32, "exp": 64, "unstopped": 96, "reentrant": 64}


@pytest.mark.parametrize(("length", "again"), [(60, 0), (900, 32)], ids=["stopped", "early_stop=False"])
def test_a_long_pointwise_call_shows_by_its_length_that_it_ran(tmp_path, length, again):
    sine = {"Input Dims": [[4, 8]], "Input type": ["float"]}
    node, events = "autograd::engine::evaluate_function: SinBackward0", []
    events += [made.op("aten::sin", 0, 1000, **sine, **{"Sequence number": 1})]
    events += [made.op(node, 1100, 50, **{"Sequence number": 0, "Fwd thread id": 1}), made.op("aten::neg", 1110, 9)]
    events += [made.op(node, 2000, 1000, **{"Sequence number": 1, "Fwd thread id": 1})]
    events += [made.op("aten::sin", 2010, length, **sine, **{"Sequence number": 2})]
    assert made.select(made.load(tmp_path, events), "SELECT sum(recomputed_flops) FROM costs") == [(again,)]


def test_the_operators_that_save_a_result_are_those_that_torch_says():
    one = torch.ones(1, requires_grad=True)
    for name, (operands, _, _) in OPERATIONS.items():
        with contextlib.suppress(RuntimeError, TypeError):  # It takes other arguments.
            result = getattr(aten, name)(*[one] * operands)
            node = (result[0] if isinstance(result, tuple) else result).grad_fn
            saves = hasattr(node, "_saved_result") or hasattr(node, "_saved_buffer")
            assert saves == (name in SAVE_A_RESULT) or name == "pow", name  # The usual exponent is a number.
