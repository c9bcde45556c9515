"""The work that TraceLens states for real GPU traces."""

import ast
import json
from collections import Counter

import pytest

import stepscope
from reading.made_traces import select
from reading.test_published_figures import load, report
from support import TRACES, needs_traces, warning_counts

pytestmark = needs_traces

MEGABYTE = 2**20
RESNET = "tl-mi300-resnet-act-checkpoint"
TRANSFORMERS = ("tl-h100-bert", "tl-h100-qwen", "tl-h100-vit", "tl-mi300-bert", "tl-mi300-qwen", "tl-mi300-vit")


def published(name, table, column):
    return sum(float(row[f"{column}_first"]) * int(row["name_count"]) for row in report(name, table))


def ours(name, condition):
    return select(
        load(name), f"SELECT count(*), sum(flops) / 1e9, sum(bytes) / {MEGABYTE} FROM costs WHERE {condition}"
    )[0]


def assert_agrees(name, table, condition):
    calls, gigaflops, megabytes = ours(name, condition)
    assert calls == sum(int(row["name_count"]) for row in report(name, table))
    assert gigaflops == pytest.approx(published(name, table, "GFLOPS"), rel=0.005)
    assert megabytes == pytest.approx(published(name, table, "Data Moved (MB)"), rel=0.005)


@pytest.mark.parametrize("name", [*TRANSFORMERS, "tl-compile-triton", "tl-h100-timesformer", RESNET])
@pytest.mark.slow(keep=1)
def test_matrix_products(name):
    assert_agrees(name, "GEMM", "family = 'matmul'")


@pytest.mark.parametrize("name", [*TRANSFORMERS, "tl-compile-triton"])
def test_attention(name):
    """TraceLens halves a causal mask, which leaves out half of its diagonal."""
    assert_agrees(name, "SDPA_fwd", "family = 'attention'")


@pytest.mark.parametrize("name", ["tl-h100-vit", "tl-mi300-vit", "tl-h100-timesformer", RESNET])
def test_forward_convolutions(name):
    assert_agrees(name, "CONV_fwd", "family = 'convolution' AND name NOT LIKE '%backward'")


def test_backward_convolutions_differ_only_where_a_gradient_is_not_computed():
    expected = Counter()
    for row in report(RESNET, "CONV_bwd"):
        gradients = ast.literal_eval(ast.literal_eval(row["Concrete Inputs_first"])[-1])[:2]
        shapes = json.dumps(json.loads(row["Input Dims_first"]))
        expected[shapes] += float(row["GFLOPS_first"]) * int(row["name_count"]) * sum(gradients) / 2
    query = "SELECT shapes, sum(flops) / 1e9 FROM events WHERE name = 'aten::convolution_backward' GROUP BY 1"
    assert dict(select(load(RESNET), query)) == pytest.approx(dict(expected))


def test_recomputed_convolutions_and_their_effect_on_mfu():
    again = [row for row in report(RESNET, "CONV_fwd") if row["is_recompute"] == "True"]
    expected = sum(float(row["GFLOPS_first"]) * int(row["name_count"]) for row in again)
    profile = load(RESNET)
    ((redone, whole),) = select(
        profile, "SELECT sum(recomputed_flops), sum(flops) FROM costs WHERE family = 'convolution'"
    )
    assert redone / 1e9 == pytest.approx(expected)
    summary = profile.summary()
    assert summary.mfu / summary.hfu == pytest.approx(1 - redone / whole, rel=0.001)


def test_a_trace_without_strides_gets_its_convolutions_from_their_results():
    """ResNet-50 takes 4.09 billion multiply-adds an image, of which 0.002 are in its last layer."""
    profile = load("tb-resnet50-2021-06-workers0/span1")
    ((flops,),) = select(profile, "SELECT sum(flops) FROM costs WHERE name = 'aten::cudnn_convolution'")
    assert flops / 2 / (6 * 32) == pytest.approx(4.087e9, rel=0.001)
    ops = profile.ops()
    assert ops.flops_coverage > 0.95
    assert "costs_assumed" in warning_counts(ops)


def test_one_row_in_full():
    rows = load("tl-h100-bert").kernels(by_launch=True).rows
    alike = [row for row in rows if row["sizes"] == {"M": 141, "N": 512, "K": 512}]
    assert (len(alike), sum(row["duration_ns"] for row in alike)) == (17, pytest.approx(98_718, abs=10))
    assert {(row["operator"], row["dtype"], row["tensor_cores"], row["bytes"]) for row in alike} == {
        ("aten::addmm", "bfloat16", True, 0.7763671875 * MEGABYTE)
    }
    assert all(row["module_type"] == "Linear" and row["line"] and row["stack"] for row in alike)


def test_fused_kernels_have_bytes_but_no_flops():
    kernels = load("tl-compile-triton").kernels()
    (row,) = (row for row in kernels.rows if row["fused"] == "_unsafe_view_mul_silu")
    assert (row["flops"], row["bytes"], row["bound"]) == (None, 2 * 8 * 4096 * 8192 * 2, None)
    assert "fused_kernels" in warning_counts(kernels)


@pytest.mark.parametrize("name", ["tl-h100-timesformer", "tl-mi300-vit", "tb-resnet50-2021-06-workers0/span1", RESNET])
def test_kernels_add_up_to_their_operators_and_none_beats_the_peak(name):
    profile = load(name)
    kernels = profile.kernels()
    ((launched,),) = select(profile, "SELECT sum(flops) FROM costs WHERE device IS NOT NULL")
    assert sum(row["flops"] or 0 for row in kernels.rows) == launched
    assert max(row["flops_per_second"] or 0 for row in kernels.rows) < kernels.peaks[0]["flops"]["fp16"]


def test_graph_replays_are_rows_without_work():
    kernels = stepscope.load(TRACES / "nsys" / "cs336-zx-compile-graphs.sqlite").kernels()
    assert sum(row["share"] for row in kernels.rows) == pytest.approx(1)
    assert {row["flops"] for row in kernels.rows} == {None}
