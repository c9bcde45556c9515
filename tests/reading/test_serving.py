"""Steps of traces of text generation."""

import pytest

import stepscope
from reading.made_traces import US, annotation, call, kernel, load, op, select, training
from support import TRACES, needs_traces


def steps_of(profile):
    return [(row["kind"], row["duration_ns"] // US) for row in profile.steps().rows]


LABELS = [
    ("execute_context_2(900)_generation_0(0)", "prefill", 2),
    ("execute_context_1(512)_generation_7(7)", "mixed", 8),
    ("execute_context_0(0)_generation_8(8)", "decode", 8),
    ("execute_context_0(0)_generation_0(0)", "other", 0),
    ("execute_context_1(888_788544)_generation_0(0)", "prefill", 1),
    ("execute_40_context_1(sq8sk8sqsq64sqsk64)_generation_32(sq32sk99sqsq32sqsk99)", "mixed", 33),
    ("execute_new_3_cached_0", "prefill", 3),
    ("execute_new_1_cached_3", "mixed", 4),
    ("execute_new_0_cached_4", "decode", 4),
    ("step[EXTEND bs=15 toks=15360]", "prefill", 15),
    ("step[MIXED bs=3]", "mixed", 3),
    ("step[DECODE bs=2 g_sqsq=2 g_sqsk=30 g_sk=30]", "decode", 2),
    ("step[TARGET_VERIFY bs=4]", "decode", 4),
    ("step[DRAFT_EXTEND_V2 bs=4]", "other", 4),
    ("step[IDLE bs=0]", "other", 0),
]


def test_each_label_gives_a_kind_and_a_number_of_requests(tmp_path):
    events = [annotation(label, 100 * at, 50) for at, (label, *_) in enumerate(LABELS)]
    events += [annotation("step[of my own]", 5000, 50), annotation("execute_context_menu", 6000, 50)]
    rows = select(load(tmp_path, events), "SELECT kind, samples FROM steps ORDER BY step")
    assert rows == [(kind, requests) for _, kind, requests in LABELS]


def test_a_step_holds_sampling_and_scheduling_but_not_the_wait_for_a_request(tmp_path):
    events = [annotation("ProfilerStep#0", 0, 20_000)]
    starts = {0: "EXTEND bs=1 toks=9", 500: "DECODE bs=1", 700: "DECODE bs=1", 9000: "EXTEND bs=1 toks=9"}
    for at, mode in starts.items():
        events += [annotation(f"step[{mode}]", at, 100), op("aten::argmax", at + 120, 30)]
        events += [call(at + 130, 10, at + 1), kernel(at + 135, 5, at + 1)]
    assert steps_of(load(tmp_path, events)) == [("prefill", 500), ("decode", 200), ("decode", 140), ("prefill", 140)]


def test_a_prefill_keeps_its_time_when_the_host_waits_for_it_in_the_next_step(tmp_path):
    events = [annotation("execute_context_1(99)_generation_0(0)", 0, 100), call(10, 10, 1), kernel(20, 4980, 1)]
    for link, (at, on_device) in enumerate([(100, 5000), (5010, 5300), (5310, 5600)], 2):
        events += [annotation("execute_context_0(0)_generation_1(1)", at, 50)]
        events += [call(at + 10, 10, link, "cudaGraphLaunch"), kernel(on_device, 300, link)]
    profile = load(tmp_path, events)
    assert steps_of(profile) == [("prefill", 5000), ("decode", 300), ("decode", 300), ("decode", 300)]
    assert profile.summary()["step_ns"] == 300 * US


def test_the_first_step_does_not_wait_for_work_that_the_trace_lacks(tmp_path):
    events = [annotation("step[DECODE bs=1]", 0, 100), call(10, 10, 1, "cudaGraphLaunch"), kernel(400_000, 9000, 1)]
    assert steps_of(load(tmp_path, events)) == [("decode", 9000)]


def test_generation_inside_training_leaves_the_training_steps(tmp_path):
    events = [*training(3), annotation("step[DECODE bs=1]", 975, 20)]
    assert steps_of(load(tmp_path, events)) == [("train", 1000)] * 3


@pytest.mark.parametrize(
    ("lengths", "kinds"),
    [([64] + [1] * 20, ["prefill"] + ["decode"] * 20), ([64, 32, 64], ["inference"] * 3), ([1] * 3, ["inference"] * 3)],
)
def test_a_marked_loop_is_told_apart_by_the_tokens_that_it_embeds(tmp_path, lengths, kinds):
    """Report 23."""
    events = []
    for number, length in enumerate(lengths):
        dims = {"Input Dims": [[1000, 16], [2, length], [], [], []]}
        events += [annotation(f"ProfilerStep#{number}", 100 * number, 100)]
        events += [op("aten::embedding", 100 * number + 5, length, **dims)]
    assert [kind for kind, _ in steps_of(load(tmp_path, events))] == kinds


@needs_traces
@pytest.mark.parametrize(
    ("name", "kind", "requests"),
    [
        ("tl-vllm-decode-fullgraph", "decode", 32),
        ("tl-sglang-decode", "decode", 32),
        ("tl-sglang-prefill-decode", "prefill", 15),
        ("tl-b200-eager", "prefill", 1),
    ],
)
@pytest.mark.slow(keep=1)
def test_public_traces_have_one_step_that_holds_all_their_kernels(name, kind, requests):
    profile = stepscope.load(TRACES / "kineto" / f"{name}.json.gz")
    assert select(profile, "SELECT kind, samples FROM steps") == [(kind, requests)]
    # SGLang's two begin by waiting 0.5 s for the step before, on the stream that does most of the work.
    main = "SELECT stream FROM device_events GROUP BY stream ORDER BY sum(duration_ns) DESC LIMIT 1"
    span = f"SELECT max(start_ns + duration_ns) - min(start_ns) FROM device_events WHERE stream = ({main})"
    ((on_the_device, outside),) = select(profile, f"SELECT ({span}), count(*) - count(step) FROM device_events")
    assert (profile.summary().step_ns, outside) == (pytest.approx(on_the_device, rel=0.05), 0)
