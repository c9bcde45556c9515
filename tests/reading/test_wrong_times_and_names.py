"""What profilers record wrongly must not reach the figures."""

import json

import pytest

import stepscope
from reading.made_traces import US, annotation, call, frame, kernel, load, op, ops_by_name, select
from stepscope.ingest.derive.device.activity import report_unseen_device
from stepscope.ingest.derive.nesting import nest_measured
from stepscope.ingest.formats.registry import read_file
from support import TRACES, needs_traces, warning_counts

EPOCH_US = 1_700_000_000_000_000


def recorded(folder, events, **metadata):
    text = events if isinstance(events, str) else json.dumps({**metadata, "traceEvents": events})
    (folder / "trace.json").write_text(text)
    (recording,) = read_file(folder / "trace.json", None)
    return recording


def test_kernels_stamped_zero_are_counted_and_do_not_stretch_the_capture(tmp_path):
    events = [call(EPOCH_US + 100 * at, 10, at) for at in range(6)] + [kernel(0, 0, 4), kernel(0, 0, 5)]
    result = load(tmp_path, events + [kernel(EPOCH_US + 50 + 200 * at, 100, at) for at in range(4)]).device()
    assert [(row["span_ns"], row["busy_ns"], row["kernels"]) for row in result.rows] == [(700 * US, 400 * US, 4)]
    assert warning_counts(result)["events_without_time"] == 2


@pytest.mark.parametrize(
    ("first", "lost"),
    [(EPOCH_US, op("a", 0, 5)), (9e10, kernel(0, 9e10)), (9e10, call(0, 0, 1)), (20, kernel(-EPOCH_US, 0))],
    ids=["operator", "only its start", "from a time base", "less the time base"],
)
def test_any_event_without_a_time_is_left_out(first, lost, tmp_path):
    recording = recorded(tmp_path, [lost, op("a", first, 5), kernel(first + 9, 5)])
    assert (len(recording.events), len(recording.device_events)) == (1, 1)
    assert [notice[:2] for notice in recording.notices] == [("events_without_time", 1)]


@pytest.mark.parametrize("starts", [[0], [0, 5], [-7, 0, 5], [0, 4e9, 8e9]])
def test_a_trace_may_begin_at_zero(starts, tmp_path):
    assert len(recorded(tmp_path, [kernel(start, 1) for start in starts]).device_events) == len(starts)


def test_a_child_that_ends_just_after_its_parent_is_counted_once(tmp_path):
    events = [annotation("ProfilerStep#1", 0, 1000)]
    for at in range(0, 1000, 200):
        events += [op("aten::linear", at, 150), op("aten::addmm", at + 10, 141)]
    rows = ops_by_name(load(tmp_path, events))
    assert rows["aten::linear"]["self_cpu_ns"] == 50 * US
    assert sum(row["self_cpu_ns"] for row in rows.values()) == 1000 * US


@pytest.mark.parametrize(
    ("spans", "parents", "own"),
    [
        ([(10, 150), (9, 100)], [-1, 0], [51, 99]),
        ([(0, 150), (10, 141), (20, 132)], [-1, 0, 1], [10, 10, 130]),
        ([(0, 9000), (100, 8930)], [-1, 0], [100, 8900]),
        ([(0, 101), (100, 50)], [-1, -1], [101, 50]),
        ([(0, 70), (20, 70)], [-1, -1], [70, 70]),
    ],
)
def test_only_a_slight_overhang_is_trimmed(spans, parents, own, tmp_path):
    tree = nest_measured(recorded(tmp_path, [op("a", *span) for span in spans]).events)
    assert (tree.parent.tolist(), (tree.self_time() // US).tolist()) == (parents, own)


def test_a_frame_that_ends_just_after_its_caller_keeps_it(tmp_path):
    profile = load(tmp_path, [frame("a.py(1): outer", 0, 150), frame("a.py(9): inner", 10, 141)])
    assert select(profile, "SELECT function, parent FROM stacks ORDER BY stack") == [("outer", None), ("inner", 0)]


@pytest.mark.parametrize("file", [r"nets\blocks\tower.py", r"a\new\run\f.py", r"C:\Users\tom\b.py", r"\\host\x\t.py"])
@pytest.mark.parametrize("is_escaped", [False, True])
def test_a_windows_path_is_read_as_it_was_written(file, is_escaped, tmp_path):
    inputs = {"Call stack": "FILE(7): g", "Input Dims": [[2]]}
    text = json.dumps([frame("FILE(12): f", 0, 9), op("aten::mm", 1, 5, **inputs)])
    recording = recorded(tmp_path, text.replace("FILE", json.dumps(file)[1:-1] if is_escaped else file))
    assert sorted(site[:2] for site in recording.sites) == [(file, 7), (file, 12)]
    assert list(recording.inputs)[recording.events.inputs[0]].shapes == "[[2]]"


@needs_traces
def test_ascend_is_named_and_not_said_to_be_idle():
    profile = stepscope.load(TRACES / "other" / "ascend-trace-view.json.gz")
    for result in (profile.device(), profile.kernels()):
        said = {each["code"]: each["message"] for each in result.warnings}
        assert "Ascend NPU" in said["unsupported_device"] and not said.keys() & {"no_device", "no_kernels"}


def reads(long, short):
    lengths = [4000] * long + [1] * short
    return [op("aten::_local_scalar_dense", 5000 * at, length) for at, length in enumerate(lengths)]


@pytest.mark.parametrize(
    ("events", "is_named"),
    [
        ([op("aten::_mps_convolution", 0, 9)], True),
        ([op("aten::max_pool2d_backward", 0, 9)], True),
        ([op("aten::linear_backward", 0, 9)], False),  # nested tensors use it on any device
        (reads(3, 20), True),
        (reads(3, 900), False),
        ([*reads(3, 20), kernel(0, 5)], False),
        ([op("aten::clamps", 0, 9), op("dumps_state", 10, 9)], False),
    ],
)
def test_apples_gpu_is_named(events, is_named, tmp_path):
    report_unseen_device(recording := recorded(tmp_path, events))
    assert ["MPS" in notice.message for notice in recording.notices] == [True] * is_named


def test_sizes_in_quotes_are_still_sizes(tmp_path):
    profile = load(tmp_path, [op("aten::mm", 0, 5, **{"Input Dims": [["8", "4"], ["4", "2"]]})])
    assert ops_by_name(profile)["aten::mm"]["flops"] == 128
