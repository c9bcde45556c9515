"""Replayed kernels regain their operators from a trace of the graph's capture, or are left alone."""

import csv
import gzip
import json
import pickle
import re
from collections import Counter

import pytest

import stepscope
from reading.made_traces import PID, US, annotation, call, frame, host, kernel, op, ops_by_name, select, write
from stepscope.contract.errors import StepscopeError
from stepscope.ingest.sources.recognition import recognise
from support import TRACES, needs_traces, stepscope_json, warning_counts

GEMM, RELU = "ampere_sgemm_128x64_tn", "void at::native::vectorized_elementwise_kernel<4, launch_clamp_scalar>()"
GRAPH = 7 << 32
KERNELS = "SELECT events.name, device_events.path, device_events.flops FROM device_events LEFT JOIN events ON "
KERNELS += "(events.process, events.id) = (device_events.process, operator) ORDER BY device_events.rank, "
KERNELS += "device_events.start_ns"


def captured(rows=8, at=0, ids=False, names=False, label=None, layers=("Linear_0", "Linear_1")):
    """Linear, ReLU and a wider Linear."""
    events = [call(at + 10, 1, at + 9, "cudaStreamBeginCapture"), call(at + 400, 1, at + 8, "cudaStreamEndCapture")]
    events += [frame("nn.Module: Net_0", at + 50, 340), *([annotation(label, at, 500)] if label else [])]
    nodes = [
        (layers[0], "aten::mm", [[rows, 4], [4, 2]], GEMM),
        ("ReLU_0", "aten::clamp_min", [[rows, 2], []], RELU),
        (layers[1], "aten::mm", [[rows, 2], [2, 16]], GEMM),
    ]
    for node, (module, name, dims, launched) in enumerate(nodes):
        start, types = at + 100 * (node + 1), ["float" if each else "Scalar" for each in dims]
        said = ({"graph node id": GRAPH + node} if ids else {}) | ({"kernel": launched} if names else {})
        events += [frame(f"nn.Module: {module}", start, 80), annotation(f"layer {node}", start + 1, 70)]
        events += [op(name, start + 10, 50, **{"Input Dims": dims, "Input type": types})]
        events += [host("cuda_runtime", "cudaLaunchKernel", start + 20, 5, correlation=at + node, **said)]
    return events


def replayed(number=0, names=(GEMM, RELU, GEMM), order=None, streams=(7, 7, 7), label=None):
    at, events = 10_000 * (number + 1), []
    for place, name in enumerate(names):
        events += [kernel(at + 100 * (place + 1), 10 * (place + 1), at, name, streams[place])]
        events[-1]["args"] |= {"graph node id": GRAPH + order[place]} if order else {}
    return [annotation(label or f"ProfilerStep#{number}", at, 1000), call(at + 10, 20, at, "cudaGraphLaunch"), *events]


def load(folder, replay, capture):
    trace = write(folder / "replay.json", replay)
    return stepscope.load(trace, graph_capture=write(folder / "capture.json", capture))


def restored(rows=8):
    mm, relu = "aten::mm", "aten::clamp_min"
    return [(mm, "Linear_0", 2 * rows * 8), (relu, "ReLU_0", 2 * rows), (mm, "Linear_1", 2 * rows * 32)]


def test_node_ids_join_replays_to_their_capture_in_any_order(tmp_path):
    """Report 22. The two products run on two streams, and the later one first."""
    parallel = replayed(1, order=(2, 1, 0), streams=(8, 7, 7))
    profile = load(tmp_path, [*replayed(0, order=(0, 1, 2)), *parallel], captured(ids=True))
    assert select(profile, KERNELS) == restored() + restored()[::-1]

    products = ops_by_name(profile)["aten::mm"]
    assert [products[key] for key in ("calls", "self_cpu_ns", "self_device_ns", "flops")] == [4, 0, 80 * US, 1280]
    launch = ops_by_name(profile)["cudaGraphLaunch"]
    assert [launch[key] for key in ("self_cpu_ns", "self_device_ns", "total_device_ns")] == [40 * US, 0, 120 * US]
    modules = {row["path"]: (row["calls"], row["forward_device_ns"] // US) for row in profile.modules().rows}
    assert modules == {"": (2, 120), "Linear_0": (2, 40), "ReLU_0": (2, 40), "Linear_1": (2, 40)}
    first = profile.kernels(by_launch=True).rows[0]
    assert (first["labels"], first["input_shapes"]) == (["ProfilerStep#0", "layer 0"], [[8, 4], [4, 2]])
    assert not [code for code in warning_counts(profile.ops()) if code.startswith("graph")]


def test_without_ids_or_names_order_decides_and_says_so(tmp_path):
    replay, capture = write(tmp_path / "replay.json", replayed()), write(tmp_path / "capture.json", captured())
    result = stepscope_json("kernels", replay, "--by-launch", "--graph-capture", capture)
    assert [(row["operator"], row["path"], row["flops"]) for row in result["rows"]] == restored()
    assert warning_counts(result)["graph_matched_by_order"] == 3


@pytest.mark.parametrize(
    ("replay", "capture", "reason"),
    [
        (replayed(names=(GEMM, RELU)), captured(), "has 2 kernels, and the nearest captured graph has 3"),
        (replayed(names=(RELU, GEMM, GEMM)), captured(), "where the capture has a kernel of aten::"),
        (replayed(names=(GEMM, RELU, "other")), captured(names=True), f"runs other where the capture has {GEMM}"),
        (replayed(names="abc"), captured(), "too few kernels' names"),
        (replayed(streams=(7, 8, 7)), captured(names=True), "several streams"),
        (replayed(), captured(8) + captured(16, at=1000), "several captured graphs"),
        (replayed(label="step[DECODE bs=9]"), captured(label="capture_8_DECODE"), "a batch of 9"),
        (replayed(label="step[DECODE bs=4]"), captured(label="capture_8_DECODE"), "a batch of 4"),
    ],
)
def test_a_capture_that_does_not_fit_matches_nothing(tmp_path, replay, capture, reason):
    profile = load(tmp_path, replay, capture)
    kernels = select(profile, KERNELS)
    assert set(kernels) == {(None, None, None)}
    ((count, message),) = select(profile, "SELECT count, message FROM warnings WHERE code = 'graph_kernels_unmatched'")
    assert count == len(kernels)
    assert reason in message


def test_fills_that_ran_nothing_are_passed_over_and_a_doubtful_one_is_counted(tmp_path):
    fills = [call(at, 1, 5000 + at, "cudaMemsetAsync") for at in (112, 212, 312, 314)]
    replay = [*replayed(), kernel(10_150, 1, 10_000, "memset32"), kernel(10_250, 1, 10_000, "memset32")]
    profile = load(tmp_path, replay, captured() + fills)
    operators = [name for name, *_ in select(profile, KERNELS)]
    assert operators == ["aten::mm", "aten::clamp_min", "aten::clamp_min", None, "aten::mm"]
    assert warning_counts(profile.ops())["graph_kernels_unmatched"] == 1


def test_the_batch_chooses_among_graphs_with_the_same_kernels(tmp_path):
    capture = captured(16, label="capture_16_FULL") + captured(8, at=1000, label="capture_8_FULL")
    label = "execute_context_0(0)_generation_{0}({0})".format
    steps = [event for at, size in enumerate((8, 11, 40)) for event in replayed(at, label=label(size))]
    profile = load(tmp_path, steps, capture)
    assert select(profile, KERNELS) == restored(8) + restored(16) + [(None, None, None)] * 3
    counts = warning_counts(profile.ops())
    assert (counts["graph_padded"], counts["graph_kernels_unmatched"]) == (3, 3)


def test_graphs_of_equal_layers_give_operators_but_no_modules(tmp_path):
    profile = load(tmp_path, replayed(), captured() + captured(at=1000, layers=("Linear_2", "Linear_3")))
    assert select(profile, KERNELS) == [(name, None, flops) for name, _, flops in restored()]


def test_a_captured_backward_keeps_its_phase_and_module(tmp_path):
    capture = captured(names=True)
    next(event for event in capture if event["name"] == "aten::mm")["args"]["Sequence number"] = 5
    node = {"Sequence number": 5, "Fwd thread id": 1}
    capture += [op("autograd::engine::evaluate_function: MmBackward0", 392, 6, PID + 1, **node)]
    capture += [op("aten::mm", 393, 4, PID + 1), call(394, 1, 77, tid=PID + 1)]
    profile = load(tmp_path, replayed(names=(GEMM, RELU, GEMM, GEMM), streams=[7] * 4), capture)
    (row,) = [row for row in profile.modules().rows if row["path"] == "Linear_0"]
    assert (row["forward_device_ns"], row["backward_device_ns"]) == (10 * US, 40 * US)


def test_whatif_speeds_up_a_replayed_operator(tmp_path):
    waits = [call(10_040, 910, 99, "cudaDeviceSynchronize"), kernel(10_030, 300, 10_000, GEMM)]
    waits += [kernel(10_330, 20, 10_000, RELU), kernel(10_350, 600, 10_000, GEMM)]
    result = load(tmp_path, replayed(names=()) + waits, captured()).whatif(speedup=["op=aten::mm:2"])
    assert result["replay_ns"] - result["predicted_ns"] == 450 * US


def test_each_rank_gets_its_own_capture_and_a_changed_one_is_read_again(tmp_path):
    traces, captures = tmp_path / "traces", tmp_path / "captures"
    traces.mkdir()
    captures.mkdir()
    for rank in range(3):
        write(traces / f"worker{rank}.json", replayed(), distributedInfo={"rank": rank})
    write(captures / "a.json", captured(16), distributedInfo={"rank": 1})
    write(captures / "bs_8_rank0.json", captured(8))
    (captures / "execution_details.json").write_text("[]")
    profile = stepscope.load(traces, graph_capture=captures)
    assert select(profile, KERNELS) == restored(8) + restored(16) + [(None, None, None)] * 3
    ((rank, message),) = select(profile, "SELECT rank, message FROM warnings WHERE code = 'graph_kernels_unmatched'")
    assert rank == 2
    assert "no graph was captured for worker2.json (rank 2)" in message

    write(captures / "bs_8_rank0.json", captured(128))
    assert select(stepscope.load(traces, graph_capture=captures), KERNELS)[:3] == restored(128)
    assert warning_counts(stepscope.load(traces).ops())["graph_without_capture"] == 9


def test_a_capture_among_the_traces_is_no_rank_and_its_reader_can_be_sent_to_a_worker(tmp_path):
    trace = write(tmp_path / "replay.json", replayed())
    source = recognise(tmp_path, write(tmp_path / "capture.json", captured()))
    assert source.parts == [trace]
    (recording,) = pickle.loads(pickle.dumps(source.read))(trace, None)
    assert [capture.process.origin for capture in recording.graph_captures] == ["capture.json"]


def test_what_is_no_capture_is_refused(tmp_path):
    trace = write(tmp_path / "replay.json", replayed())
    (tmp_path / "empty").mkdir()
    for given, cause in [
        (tmp_path / "absent.json", "absent.json: the graph capture is no file or folder"),
        (tmp_path / "empty", "has no .json or .json.gz traces"),
        (trace, "replay.json: no graph is captured in this trace"),
    ]:
        with pytest.raises(StepscopeError, match=cause):
            stepscope.load(trace, graph_capture=given)
    with pytest.raises(StepscopeError, match="all its traces are given as graph captures"):
        stepscope.load(tmp_path, graph_capture=tmp_path)


def public(name):
    return TRACES / "kineto" / f"{name}.json.gz"


@needs_traces
@pytest.mark.parametrize("name", ["tl-sglang-decode", "tl-vllm-decode-fullgraph"])
def test_public_replays_agree_with_tracelens(name):
    result = stepscope.load(public(name), graph_capture=public(f"{name}-capture")).ops()
    assert not [code for code in warning_counts(result) if code.startswith("graph")]
    # TraceLens drops the counter that SGLang's patch puts after an operator's name.
    ours = Counter()
    for row in result["rows"]:
        ours[re.sub(r"(sglang_profiler::.*)_\d+$", r"\1", row["name"])] += row["self_device_ns"] / US
    theirs = Counter()
    with (TRACES / "reference" / name / "ops_summary.csv").open() as file:
        for row in csv.DictReader(file):
            theirs[row["name"]] += float(row["total_direct_kernel_time_sum"])
    assert dict(+ours) == pytest.approx(dict(theirs), abs=0.05)

    # Its report on GEMMs lists each product twice, once as the operator that wraps it.
    with (TRACES / "reference" / name / "GEMM.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["name"] in ("aten::mm", "aten::addmm")]
    gflop = sum(float(row["GFLOPS_first"]) * int(row["name_count"]) for row in rows)
    products = [row["flops"] for row in result["rows"] if row["name"] in ("aten::mm", "aten::addmm")]
    assert sum(products) == pytest.approx(gflop * 1e9, rel=1e-4)  # it also counts adding the bias


@needs_traces
def test_a_real_eager_step_from_nvidia_is_the_same_as_its_capture_and_replay(tmp_path):
    """NVIDIA's launches name no kernel. The eager trace is the answer, and is split into the two others."""
    events = json.loads(gzip.decompress(public("tl-h100-vit").read_bytes()))["traceEvents"]
    timed = [each for each in events if each.get("ph") == "X" and each["cat"] != "Trace"]
    work = [each for each in timed if each["cat"] in ("kernel", "gpu_memcpy", "gpu_memset")]
    first, last = min(each["ts"] for each in timed), max(each["ts"] + each["dur"] for each in timed)
    capture = [each for each in timed if each["cat"] in ("cpu_op", "cuda_runtime", "cuda_driver", "python_function")]
    capture += [call(first - 9, 1, 0, "cudaStreamBeginCapture"), call(last + 9, 1, 0, "cudaStreamEndCapture")]
    replay = [call(first, 1, 1, "cudaGraphLaunch")]
    replay += [kernel(each["ts"], each["dur"], 1, each["name"], category=each["cat"]) for each in work]
    assert select(load(tmp_path, replay, capture), KERNELS) == select(stepscope.load(public("tl-h100-vit")), KERNELS)
