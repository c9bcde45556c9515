"""A trace's steps, timed by when the host and the device are both done. Times are in microseconds."""

import pytest

import stepscope
from properties.one_clock import assert_one_clock
from reading import made_traces as made
from reading.made_traces import US, annotation, call, kernel, op, select
from support import TRACES, needs_traces, warning_counts


def lengths(profile):
    return [round(row["duration_ns"] / US) for row in profile.steps().rows]


def launching(steps, host, device, backlog=0):
    """Each step launches one kernel, which waits for the one before."""
    events = []
    for number in range(steps):
        at = number * host
        events += [annotation(f"ProfilerStep#{number}", at, host), op("aten::mm", at, 20), call(at, 10, number + 1)]
        events.append(kernel(backlog + max(at, number * device), device, number + 1))
    return events


@pytest.mark.parametrize(("host", "device", "step"), [(100, 5000, 5000), (5000, 100, 5000)], ids=["device", "host"])
def test_a_step_takes_as_long_as_the_slower_side(tmp_path, host, device, step):
    profile = made.load(tmp_path, launching(4, host, device))
    assert lengths(profile) == [step] * 4
    assert profile.summary().step_ns == profile.whatif().step_ns == step * US
    assert profile.whatif().replay_ns == pytest.approx(step * US, rel=0.01)


@pytest.mark.parametrize("earlier", [[kernel(0, 12_000)], []], ids=["recorded", "unseen"])
def test_work_from_before_the_trace_is_in_no_step(tmp_path, earlier):
    profile = made.load(tmp_path, launching(1, 100, 5000, backlog=12_000) + earlier)
    replayed = profile.whatif()
    assert lengths(profile) == [5000] and replayed.replay_ns == pytest.approx(5000 * US, rel=0.01)
    assert sum(row["replay_ns"] for row in replayed.rows) == pytest.approx(5000 * US, rel=0.01)


def test_steps_whose_kernels_the_trace_did_not_wait_for_are_not_steady(tmp_path):
    events = [each for each in launching(5, 100, 5000) if each["cat"] != "kernel" or each["ts"] < 10_000]
    summary = made.load(tmp_path, events).summary()
    assert (summary.step_ns, summary.steady_steps) == (5000 * US, 2)


def test_overlapping_work_is_counted_once_and_a_transfer_that_runs_ahead_sets_no_pace(tmp_path):
    beside = [op("c10d::allreduce_", 30, 20), call(30, 10, 9), kernel(1000, 9000, 9, "ncclKernel_AllReduce", stream=8)]
    profile = made.load(tmp_path, launching(2, 100, 5000) + beside)
    assert lengths(profile) == [5000, 5000]
    assert [(row["name"], row["amount_ns"]) for row in profile.summary().kernels] == [("gemm", 5000 * US)]


def test_a_share_is_of_all_device_time_also_where_launches_are_missing(tmp_path):
    events = [annotation("ProfilerStep#0", 0, 1000), op("aten::copy_", 0, 20), call(0, 10, 1), made.copy(0, 330, 1)]
    events += [kernel(330, 610, name="unlaunched"), op("aten::add_", 900, 20), call(900, 10, 2), kernel(940, 60, 2)]
    summary = made.load(tmp_path, events).summary()
    assert [(row["name"], round(row["share"], 2)) for row in summary.ops] == [
        ("aten::copy_", 0.33),
        ("aten::add_", 0.06),
    ]
    assert (summary.kernels[0]["name"], summary.device_coverage) == ("unlaunched", pytest.approx(0.39))
    assert "Operators, by device time, at least" in str(summary)


LAYER = "layer_norm linear scaled_dot_product_attention linear add linear gelu linear add"
PASSES = {
    "tokens": ("arange embedding embedding " + f"{LAYER} " * 2 + "linear argmax cat", 12),
    "an encoder": ("embedding embedding embedding " + f"{LAYER} " * 12 + "tanh", 5),
    "tables": ("embedding " * 8 + "cat linear relu linear", 5),
    "images": ("conv2d relu max_pool2d conv2d relu max_pool2d flatten linear", 3),
    "only a head between rows of layers": (f"{LAYER} " * 12 + "linear", 4),
}


def one_after_another(words, length=10):
    return [op(f"aten::{word}", at * length, length - 1) for at, word in enumerate(words.split())]


@pytest.mark.parametrize(("words", "count"), PASSES.values(), ids=PASSES)
def test_without_marks_the_repetition_gives_the_steps(tmp_path, words, count):
    profile = made.load(tmp_path, one_after_another("empty uniform_ to " * 5 + f"{words} " * count))
    summary, step = profile.summary(), 10 * len(words.split())
    assert lengths(profile) == [step] * (count - 1) + [step - 1]
    assert (summary.step_ns, summary.startup_ns) == (step * US, 150 * US)
    assert "steps_inferred" in warning_counts(summary)


@pytest.mark.parametrize(
    "words",
    [
        "embedding " + f"{LAYER} " * 24 + "linear argmax",
        f"{LAYER} " * 24,
        f"embedding {LAYER} " * 24,
        "conv2d max_pool2d " * 5 + "linear",
        "conv2d relu max_pool2d " * 4,
        "conv2d " + "conv2d adaptive_avg_pool2d linear linear mul " * 8,
        "embedding " * 8 + "cat linear relu linear",
        "matmul " * 50,
        "select item add_ " * 50,
    ],
    ids=[
        "one pass",
        "only layers",
        "positions in each layer",
        "one image",
        "no head",
        "squeezing",
        "tables",
        "a product",
        "reading elements",
    ],
)
@pytest.mark.slow(keep=1)
def test_layers_and_inner_loops_are_not_steps(tmp_path, words):
    assert made.load(tmp_path, one_after_another(words)).summary().steps == 0


def test_one_time_work_in_the_first_pass_is_warm_up(tmp_path):
    events = one_after_another("conv2d max_pool2d linear " * 4)
    events[0] |= {"ts": -5000, "dur": 5009}
    summary = made.load(tmp_path, events).summary()
    assert (summary.step_mean_ns, summary.warmup_steps, summary.warmup_ns) == (30 * US, 1, 5030 * US)


def test_a_closure_is_forward_even_where_the_mark_falls_inside_it(tmp_path):
    """Lightning's profiler ends a step after `training_step`, before backward."""
    events = []
    for number in range(3):
        at = 1000 * number
        events += [annotation(f"ProfilerStep#{number}", at - 300, 1000), annotation("Optimizer.step#SGD.step", at, 950)]
        events += [annotation("[pl][profile][Strategy]SingleDeviceStrategy.training_step", at + 50, 600)]
        events += [op("aten::linear", at + 500, 100, **{"Sequence number": number})]
        events += [
            op("autograd::engine::evaluate_function: AddmmBackward0", at + 750, 100),
            op("aten::add_", at + 900, 20),
        ]
    found = select(
        made.load(tmp_path, events), "SELECT forward_ns, backward_ns, optimizer_ns FROM steps WHERE step > 0"
    )
    assert found == [(600 * US, 100 * US, 250 * US)] * 2


@needs_traces
@pytest.mark.parametrize(
    ("name", "milliseconds"),
    [
        ("pairs/graphs-batch1", 22.9),
        ("pairs/graphs-batch8", 170),
        ("kineto/tl-vllm-decode-fullgraph", 10.7),
        ("kineto/tl-sglang-decode", 10.45),
        ("kineto/tl-h100-qwen", 47.15 - 11.9),
        ("kineto/hta-alexnet-sync", 36.36),  # the program's own range around its measured pass
    ],
)
@pytest.mark.slow(keep=1)
def test_public_traces_have_their_true_step(name, milliseconds):
    profile = stepscope.load(TRACES / f"{name}.json.gz")
    assert profile.summary().step_ns / 1e6 == pytest.approx(milliseconds, rel=0.01)
    assert profile.whatif().unexplained_ns < 0.05 * milliseconds * 1e6
    assert_one_clock(profile)


@needs_traces
def test_a_gate_fails_a_device_bound_step_that_got_slower():
    result = stepscope.diff(*(TRACES / "pairs" / f"graphs-batch{size}.json.gz" for size in (1, 8)), fail_above="5%")
    assert (result.gate["status"], 1 + result.measured_change) == ("failed", pytest.approx(170 / 22.9, rel=0.02))
