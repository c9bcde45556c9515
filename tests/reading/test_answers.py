"""What each question says of hand-made traces."""

import io
import json

import pytest

import stepscope
from reading.made_traces import (
    US,
    annotation,
    call,
    frame,
    kernel,
    load,
    op,
    ops_by_name,
    select,
    training,
    training_step,
    write,
)
from stepscope.output.exports.results import write_json
from support import warning_counts


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    return load(tmp_path_factory.mktemp("training"), training(3))


def in_us(row, *keys):
    return tuple(row[f"{key}_ns"] / US for key in keys)


def test_steps_and_their_parts(profile):
    rows = profile.steps().rows
    assert [(row["step"], row["kind"]) for row in rows] == [(0, "train"), (1, "train"), (2, "train")]
    for row in rows:
        parts = in_us(row, "duration", "input", "forward", "backward", "optimizer", "other")
        assert parts == (1000, 100, 200, 400, 150, 150)


def test_summary(profile):
    summary = profile.summary()
    assert (summary.steps, summary.step_ns, summary.step_mean_ns) == (3, 1000 * US, 1000 * US)
    assert in_us(summary.phases, "input", "forward", "backward", "optimizer", "other") == (100, 200, 400, 150, 150)
    assert in_us(summary.device_phases, "forward", "backward", "optimizer") == (30, 80, 20)
    assert [(row["name"], row["amount_ns"]) for row in summary.ops] == [("aten::mm", 110 * US), ("aten::add_", 20 * US)]


def test_shares_are_of_all_device_work_and_not_only_of_what_has_a_cause(tmp_path):
    caused = [frame("a.py(1): f", 0, 50), frame("nn.Module: Net_0", 0, 50), op("aten::mm", 5, 20), call(10, 5, 1)]
    summary = load(tmp_path, [*caused, kernel(20, 25, 1), kernel(50, 75)]).summary()
    assert [[row["share"] for row in summary[key]] for key in ("ops", "modules", "device_lines")] == [[0.25]] * 3


def test_a_trace_of_annotations_alone_is_summarised_by_them(tmp_path):
    summary = load(tmp_path, [annotation("load", 0, 30), annotation("compute", 30, 90)]).summary()
    assert [(row["name"], row["share"]) for row in summary.ops] == [("compute", 0.75), ("load", 0.25)]


def test_step_time_is_the_median(tmp_path):
    marks = [annotation(f"ProfilerStep#{n}", 1000 * n, length) for n, length in enumerate([100, 200, 900])]
    summary = load(tmp_path, marks + [op("aten::mm", 1000 * n, 50) for n in range(3)]).summary()
    assert (summary.kind, summary.step_ns, summary.step_mean_ns) == ("inference", 200 * US, 400 * US)


def test_steps_are_inferred_from_the_optimizer_where_none_is_marked(tmp_path):
    result = load(tmp_path, [each for each in training(3) if "ProfilerStep" not in each["name"]]).steps()
    assert [in_us(row, "duration", "forward", "backward") for row in result.rows[1:]] == [(1000, 200, 400)] * 2
    assert [row["steady"] for row in result.rows] == [False, True, True]  # the trace may have begun in the first
    assert "steps_inferred" in warning_counts(result)


def test_without_steps_the_step_time_is_unknown(tmp_path):
    summary = load(tmp_path, [op("aten::mm", 0, 50)]).summary()
    assert (summary.steps, summary.step_ns, summary.step_mean_ns) == (0, None, None)
    assert "no_steps" in warning_counts(summary)


def test_operators(profile):
    row = ops_by_name(profile)["aten::mm"]
    assert (row["calls"], *in_us(row, "self_cpu", "total_cpu", "self_device")) == (6, 1440, 1500, 330)


def test_operators_by_shape(profile):
    rows = [row for row in profile.ops(by_shape=True).rows if row["name"] == "aten::mm"]
    assert [(row["input_shapes"], row["calls"], row["self_device_ns"]) for row in rows] == [
        ([[4, 8], [8, 2]], 3, 240 * US),
        ([[8, 4], [4, 2]], 3, 90 * US),
    ]


def test_modules_include_their_children_and_their_backward(profile):
    times = ("forward", "backward", "forward_device", "backward_device")
    assert {row["path"]: in_us(row, *times) for row in profile.modules().rows} == {
        "": (660, 1200, 90, 240),
        "Linear_0": (600, 1200, 90, 240),
    }


def test_lines_carry_their_backward_and_add_up_to_the_steps(profile):
    assert [(row["file"], row["line"], *in_us(row, "time", "device")) for row in profile.lines().rows] == [
        ("model.py", 20, 1800, 330),
        ("train.py", 10, 900, 60),
        ("data.py", 5, 300, 0),
    ]


def test_a_librarys_frames_are_charged_to_the_line_that_called_them(tmp_path):
    library = [frame("torch/nn/functional.py(9): relu", 10, 80), frame("/x/site-packages/lib/a.py(3): f", 20, 60)]
    rows = load(tmp_path, [frame("train.py(1): main", 0, 100), *library, op("aten::relu", 30, 40)]).lines().rows
    assert [(row["file"], row["time_ns"]) for row in rows] == [("train.py", 100 * US)]


def test_a_range_that_straddles_python_frames_keeps_its_operators(tmp_path):
    frames = [frame("a.py(1): main", 0, 200), frame("a.py(7): enter", 5, 10), frame("a.py(9): exit", 100, 20)]
    profile = load(tmp_path, [*frames, annotation("block", 10, 100), op("aten::mm", 20, 30), op("aten::add", 60, 30)])
    assert in_us(ops_by_name(profile)["block"], "total_cpu", "self_cpu") == (100, 40)
    assert {row["line"]: row["time_ns"] / US for row in profile.lines().rows} == {1: 170, 7: 10, 9: 20}


def test_self_time_subtracts_the_union_of_overlapping_children(tmp_path):
    ops = ops_by_name(load(tmp_path, [op("parent", 0, 100), op("first", 5, 70), op("second", 25, 70)]))
    assert {name: row["self_cpu_ns"] / US for name, row in ops.items()} == {"parent": 10, "first": 70, "second": 70}


def test_a_negative_duration_is_set_aside_and_a_zero_one_kept(tmp_path):
    result = load(tmp_path, [op("parent", 0, 10), op("negative", 5, -1), op("zero", 5, 0)]).ops()
    assert [(row["name"], row["self_cpu_ns"]) for row in result.rows] == [("parent", 10 * US), ("zero", 0)]
    assert warning_counts(result) == {"negative_durations": 1}


def test_two_traces_without_a_rank_are_both_kept(tmp_path):
    write(tmp_path / "a.json", [kernel(0, 10)])
    write(tmp_path / "b.json", [kernel(0, 20)])
    write(tmp_path / "c.json", [kernel(0, 30)], distributedInfo={"rank": 1})
    profile = stepscope.load(tmp_path)
    assert [(row["rank"], row["busy_ns"] / US) for row in profile.device().rows] == [(0, 10), (1, 30), (2, 20)]
    assert warning_counts(profile.device())["rank_assumed"] == 2
    assert [row["busy_ns"] / US for row in profile.device(rank=2).rows] == [20]


def test_two_windows_of_one_rank_add_up_without_the_time_between_them(tmp_path):
    for number in (1, 50):
        write(tmp_path / f"{number}.json", training_step(number), distributedInfo={"rank": 0})
    profile = stepscope.load(tmp_path)
    (row,) = profile.device().rows
    assert in_us(row, "span", "busy") == (1400, 260)
    assert profile.summary().steps == 2
    assert warning_counts(profile.device()) == {"windows_of_one_process": 2}


@pytest.mark.slow
def test_a_long_trace_is_read_in_pieces_and_its_summary_stays_small(profile, tmp_path):
    def as_json(result):
        write_json(text := io.StringIO(), result)
        return text.getvalue()

    reported = []
    path = write(tmp_path / "long.json", training(500))
    long = stepscope.load(path, on_progress=lambda done, total: reported.append(done / total))
    assert reported == sorted(reported) and reported[0] < 0.5 and reported[-1] == 1
    assert select(long, "SELECT count(*), sum(duration_ns) FROM device_events") == [(1500, 500 * 130 * US)]
    assert len(as_json(long.summary())) < 1.1 * len(as_json(profile.summary()))
    assert json.loads(as_json(long.summary()))["phases"] == profile.summary().phases
