"""The replay of real GPU traces."""

from statistics import median

import pytest

import stepscope
from support import TRACES, needs_traces

pytestmark = needs_traces


def load(name):
    return stepscope.load(TRACES / "kineto" / name)


@pytest.mark.slow
def test_unchanged_replays_match_the_measured_steps():
    names = ["hta-diff/test.json.gz", "hta-ns-resolution.json.gz", "param-dlrm-8rank", "tb-resnet50-2021-02.json.gz"]
    names += ["tl-h100-qwen.json.gz", "tl-h100-timesformer.json.gz", "tl-mi300-qwen.json.gz"]
    results = [load(name).whatif() for name in names]
    errors = [abs(result.replay_error) for result in results]
    assert median(errors) < 0.01 and max(errors) < 0.03
    # In these the device decides, so the host's recorded lengths alone could not give the step.
    assert all(any(row["on"] == "device" and row["replay_ns"] > 1e6 for row in each.rows) for each in results[:2])


def test_the_syncs_of_a_second_gpu_are_its_own_though_nsight_gives_them_device_0():
    profile = stepscope.load(TRACES / "nsys" / "nsysai-h100-2gpu-1s.sqlite")
    query = "SELECT rank, device, stream, count(*) FROM syncs WHERE kind = 'stream' GROUP BY ALL ORDER BY rank"
    assert [tuple(row.values()) for row in profile.sql(query).rows] == [(0, 0, 7, 4), (1, 1, 15, 4)]


@pytest.mark.slow
def test_without_input_one_process_predicts_four_workers():
    predicted = load("tb-resnet50-2021-06-workers0").whatif(remove="phase=input").predicted_ns
    assert predicted == pytest.approx(load("tb-resnet50-2021-06-workers4").summary().step_ns, rel=0.15)


@pytest.mark.parametrize(("name", "left"), [("tl-h100-bert.json.gz", 1), ("hta-ns-resolution.json.gz", 0.5)])
def test_halving_kernels_helps_only_a_job_that_waits_for_them(name, left):
    result = load(name).whatif(speedup="kernel=all:2")
    assert result.predicted_ns / result.replay_ns == pytest.approx(left, abs=0.02)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("tb-resnet50-2021-06-workers0", "input_wait"),
        ("tl-h100-bert.json.gz", "tiny_ops"),
        ("hta-ns-resolution.json.gz", "dtype"),
    ],
)
@pytest.mark.slow(keep=1)
def test_the_top_finding(name, kind):
    assert load(name).summary().findings[0]["kind"] == kind


def test_setting_up_the_device_is_not_taken_for_slow_copies_or_launches():
    assert load("hta-alexnet-sync.json.gz").summary().findings == []
