"""Figures that TraceLens, the TensorBoard plugin and Holistic Trace Analysis state for the public traces."""

import csv

import pytest

import stepscope
from reading import oracle
from reading.made_traces import US, ops_by_name, select
from support import TRACES, needs_traces, warning_counts

pytestmark = needs_traces

# TraceLens adds doubles, which lose digits of the timestamps.
ROUNDING_NS = 70
TIMELINE = {
    "compute_ns": "computation_time",
    "exposed_comm_ns": "exposed_comm_time",
    "exposed_copy_ns": "exposed_memcpy_time",
    "busy_ns": "busy_time",
    "idle_ns": "idle_time",
    "span_ns": "total_time",
}
ALL_EVENTS_COUNTED = (
    *("tl-compile-triton", "tl-h100-bert", "tl-h100-timesformer", "tl-h100-vit", "tl-mi210-gpu-only"),
    *("tl-mi300-bert", "tl-mi300-vit", "tl-sglang-decode", "tl-sglang-prefill-decode", "tl-vllm-decode-fullgraph"),
)


def load(name):
    return stepscope.load(TRACES / "kineto" / f"{name}.json.gz")


def report(name, table):
    with (TRACES / "reference" / name / f"{table}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def tracelens_timeline(name):
    figures = {row["type"]: float(row["time ms"]) * 1e6 for row in report(name, "gpu_timeline")}
    return pytest.approx({ours: figures[theirs] for ours, theirs in TIMELINE.items()}, abs=ROUNDING_NS)


def timeline_where(profile, condition):
    query = f"SELECT start_ns, start_ns + duration_ns, role FROM device_events WHERE {condition}"
    return oracle.timeline(select(profile, query))


@pytest.mark.parametrize("name", ALL_EVENTS_COUNTED)
@pytest.mark.slow(keep=1)
def test_tracelens_timeline(name):
    (row,) = load(name).device().rows
    assert {key: row[key] for key in TIMELINE} == tracelens_timeline(name)


@pytest.mark.parametrize(
    ("name", "span_us", "busy_us"), [("tl-h100-qwen", 49652.83, 45647.31), ("tl-mi300-qwen", 47085.80, 43062.79)]
)
def test_work_without_a_launch_counts_though_tracelens_drops_it(name, span_us, busy_us):
    profile = load(name)
    (row,) = profile.device().rows
    assert (row["span_ns"], row["busy_ns"]) == pytest.approx((span_us * US, busy_us * US), abs=ROUNDING_NS)
    assert timeline_where(profile, "launch IS NOT NULL") == tracelens_timeline(name)


def test_memsets_are_computation():
    profile = load("tl-normalization")
    assert profile.device().rows[0]["compute_ns"] == pytest.approx(1018.63 * US, abs=ROUNDING_NS)
    assert timeline_where(profile, "kind != 'memset'") == tracelens_timeline("tl-normalization")


def test_tracelens_exposed_communication():
    figures = timeline_where(load("tl-mi300-resnet-act-checkpoint"), "launch IS NOT NULL")
    stated = [19561.969, 35088.481, 1583.632, 56234.083, 283.521, 56517.603]
    assert [figures[key] for key in TIMELINE] == pytest.approx([each * US for each in stated], abs=ROUNDING_NS)


@pytest.mark.parametrize(
    "name",
    ["tl-compile-triton", "tl-h100-bert", "tl-h100-timesformer", "tl-h100-vit", "tl-mi300-bert", "tl-mi300-vit"],
)
def test_tracelens_kernel_time_by_operator(name):
    stated = {row["name"]: float(row["total_direct_kernel_time_sum"]) * US for row in report(name, "ops_summary")}
    ours = {row["name"]: row["self_device_ns"] for row in load(name).ops().rows if row["self_device_ns"]}
    assert ours == pytest.approx(stated, abs=ROUNDING_NS)


@pytest.mark.parametrize(
    ("name", "kernels", "backward_us", "forward_us"),
    [("workers0", (8772, 591532, 67), 273428, 126619), ("workers4", (8868, 594868, 62), 274794, 128683)],
)
def test_tensorboard_kernels_and_convolutions(name, kernels, backward_us, forward_us):
    profile = load(f"tb-resnet50-2021-06-{name}/span1")
    query = "SELECT count(*), sum(duration_ns) / 1000, count(DISTINCT name) FROM device_events WHERE kind = 'kernel'"
    assert select(profile, query) == [kernels]
    ops = ops_by_name(profile)
    assert ops["aten::cudnn_convolution_backward"]["total_device_ns"] == backward_us * US
    assert ops["aten::cudnn_convolution"]["total_device_ns"] == forward_us * US
    assert [row["step"] for row in profile.steps().rows] == [5, 6, 7, 8, 9, 10]


@pytest.mark.slow
def test_the_known_loader_stall_shows_as_input():
    before, after = (load(f"tb-resnet50-2021-06-workers{workers}/span1").summary() for workers in (0, 4))
    assert before.phases["input_ns"] > 0.3 * before.step_mean_ns
    assert after.phases["input_ns"] < 0.05 * after.step_mean_ns


@pytest.mark.slow
def test_hta_breakdown_of_an_mtia_device():
    # HTA leaves out the copies that name no stream, and shrinks each event to whole microseconds.
    query = """
        SELECT (start_ns + 999) // 1000, (start_ns + duration_ns) // 1000, role FROM device_events
        WHERE stream IN (1, 102)
    """
    in_us = oracle.timeline(select(load("hta-mtia-train"), query))
    assert (in_us["span_ns"], in_us["idle_ns"], in_us["compute_ns"]) == (13328071, 5649476, 7305597)


def test_hta_count_of_nccl_kernels():
    assert select(load("hta-nccl-args"), "SELECT count(*) FROM device_events WHERE role = 'communication'") == [(21,)]


@pytest.mark.parametrize(
    ("name", "missing"), [("tl-h100-qwen", 509), ("tl-mi300-resnet-act-checkpoint", 968), ("hta-queue-length", 872)]
)
def test_missing_launches_are_counted(name, missing):
    assert warning_counts(load(name).device())["kernels_without_launch"] == missing


def test_launches_into_a_graph_being_captured_are_no_loss():
    assert "launches_without_kernel" not in warning_counts(load("tl-sglang-decode-capture").device())
