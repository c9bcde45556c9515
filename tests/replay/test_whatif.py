"""Predictions for made-up steps, against figures worked by hand."""

import pytest

import stepscope
from made_steps import US, profile_of, trace_of
from reading import made_traces as made
from reading.terminal import command, refusal, widest
from support import ROOT, stepscope_json, warning_counts


def device_bound(t):
    """1000 of input, 20 of launching, 5 of latency, then 3000 + 1000 on the device: 5015 in all."""
    t.load(1000)
    t.launch("aten::mm", 10, 3000)
    t.launch("aten::relu", 10, 1000, "elementwise")
    t.synchronize()


def host_bound(t):
    for _ in range(50):
        t.launch("aten::add", 100, 10, "elementwise")
    t.synchronize()


def predicted(profile, **changes):
    return profile.whatif(**changes).predicted_ns / US


def test_an_unchanged_replay_gives_the_measured_step(tmp_path):
    result = profile_of(tmp_path, device_bound).whatif()
    assert (result.step_ns, result.replay_ns, result.predicted_ns, result.replay_error) == (5015 * US,) * 3 + (0,)


@pytest.mark.parametrize(
    ("changes", "step"),
    [
        ({"remove": "phase=input"}, 4015),
        ({"speedup": "phase=input:4"}, 4265),
        ({"speedup": "kernel=all:2"}, 3015),
        ({"speedup": "kernel=gemm:3"}, 3015),
        ({"speedup": "kernel=*wise:0.5"}, 6015),
        ({"speedup": "op=aten::mm:2"}, 3510),  # its 10 on the host are halved too
        ({"remove": "op=relu"}, 4015),  # its launch was hidden behind the product
        ({"remove": ["phase=input"], "speedup": ["op=aten::mm:2", "op=aten::mm:5"]}, 1306),
    ],
)
def test_changes_to_a_step_that_waits_for_the_device(tmp_path, changes, step):
    assert predicted(profile_of(tmp_path, device_bound), **changes) == step


def test_faster_kernels_gain_almost_nothing_where_the_host_is_the_limit(tmp_path):
    result = profile_of(tmp_path, host_bound).whatif(speedup="kernel=all:2")
    assert (result.replay_ns, result.predicted_ns) == (5015 * US, 5010 * US)
    assert "profiled_steps_only" in warning_counts(result)


def test_a_faster_host_gains_only_until_the_device_is_the_limit(tmp_path):
    def never_waits(t):
        t.load(3000)
        t.launch("aten::mm", 10, 2000)

    result = profile_of(tmp_path, never_waits).whatif(remove="phase=input")
    assert (result.replay_ns, result.predicted_ns) == (3010 * US, 2000 * US)
    assert "device_behind" in warning_counts(result)


def test_removing_a_read_removes_its_wait(tmp_path):
    def reads_the_loss(t):
        t.load(2000)
        t.launch("aten::mm", 10, 3000)
        t.copy("aten::item", 1)

    profile = profile_of(tmp_path, reads_the_loss)
    assert (predicted(profile), predicted(profile, remove="op=aten::item")) == (5016, 3000)


def test_the_replay_is_computed_and_not_copied(tmp_path):
    def starts_late_for_no_reason(t):
        t.launch("aten::mm", 10, 1000, after=t.now + 510)
        t.synchronize()

    result = profile_of(tmp_path, starts_late_for_no_reason).whatif()
    assert (result.step_ns, result.replay_ns) == (1510 * US, 1010 * US)
    assert "poor_replay" in warning_counts(result)


def test_a_long_stall_with_no_recorded_cause_is_kept_and_reported(tmp_path):
    def stalls(t):
        t.launch("aten::mm", 10, 1000, after=t.now + 5010)
        t.synchronize()

    result = profile_of(tmp_path, stalls).whatif(remove="kernel=all")
    # The first of the five is taken for work from before the trace.
    assert (result.unexplained_ns, result.predicted_ns) == (4 * 5000 * US / 5, 5010 * US)
    assert "unexplained_stalls" in warning_counts(result)


def test_a_stream_waits_for_another_and_overlapped_work_is_free(tmp_path):
    def two_streams(t):
        first = t.launch("aten::mm", 10, 1000)
        t.launch("aten::sort", 10, 2000, "radix", stream=8, after=first)
        t.launch("aten::relu", 10, 500, "elementwise")
        t.synchronize()

    profile = profile_of(tmp_path, two_streams)
    changes = [{}, {"speedup": "kernel=gemm:2"}, {"remove": "kernel=elementwise"}, {"remove": "kernel=radix"}]
    assert [predicted(profile, **each) for each in changes] == [3015, 2515, 3015, 1515]


def test_ranks_meet_in_their_collectives(tmp_path):
    """Rank 1 loads for 4000, and rank 0 waits for it inside a collective whose transfer takes 500."""

    def rank(loading, collective):
        def step(t):
            t.load(loading)
            t.launch("c10d::allreduce_", 10, collective, "ncclKernel_AllReduce", stream=9)
            t.synchronize()

        return trace_of(step)

    for number, events in enumerate([rank(1000, 3500), rank(4000, 500)]):
        shifted = [event | {"ts": event["ts"] + 777_000 * number} for event in events]  # the clocks differ
        made.write(tmp_path / f"{number}.json", shifted, distributedInfo={"rank": number, "world_size": 2})
    profile = stepscope.load(tmp_path)
    changes = [{}, {"remove": "phase=input"}, {"speedup": "kernel=communication:2"}]
    assert [predicted(profile, **each) for each in changes] == [4515, 515, 4265]
    alone = profile.whatif(remove="phase=input", rank=0)
    assert alone.predicted_ns == 3515 * US
    assert "collectives_as_recorded" in warning_counts(alone)


def test_the_critical_path_adds_up_to_the_step_and_leaves_out_hidden_work(tmp_path):
    rows = profile_of(tmp_path, device_bound).whatif(speedup="kernel=gemm:2").rows
    assert {(row["on"], row["name"]): (row["replay_ns"] / US, row["predicted_ns"] / US) for row in rows} == {
        ("device", "gemm"): (3005, 1505),
        ("device", "elementwise"): (1000, 1000),
        ("host", "(between operators)"): (1000, 1000),
        ("host", "aten::mm"): (10, 10),
    }


def test_modules_and_lines_include_their_backward(tmp_path):
    profile = made.load(tmp_path, made.training())
    assert profile.whatif().replay_ns == 1000 * US
    for what in ("module=Linear_0", "module=Linear", "line=model.py:20"):
        assert predicted(profile, remove=what) == 400, what
    assert predicted(profile, remove="module=Net_0") == 380


def test_a_recorded_run_is_predicted_without_the_profilers_cost():
    result = stepscope.load(ROOT / "tests" / "fixtures" / "demo-on-h200").whatif(remove="phase=input")
    assert result.recorded_step_ns > 4 * result.step_ns
    assert abs(result.replay_error) < 0.03
    assert result.predicted_ns == pytest.approx(23.1e6, rel=0.05)  # the watched steps' other phases


def test_the_command(tmp_path):
    trace = made.write(tmp_path / "trace.json", trace_of(device_bound))
    result = stepscope_json("whatif", trace, "--remove", "phase=input", "--speedup", "op=aten::mm:2")
    assert [result[key] for key in ("step_ns", "replay_ns", "predicted_ns")] == [5015 * US, 5015 * US, 2510 * US]


def test_the_text_gives_the_replays_error(tmp_path):
    trace = made.write(tmp_path / "trace.json", trace_of(device_bound))
    text = command("whatif", trace, "--remove", "phase=input").out
    assert "Predicted: 4.01 ms, 1.00 ms less (20%), estimated with" in text and "an error of +0.0%" in text
    assert widest(text) <= 80


@pytest.mark.parametrize(
    ("flag", "what", "complaint"),
    [
        ("--remove", "input", "begin with one of phase="),
        ("--remove", "phase=loading", "the phases are input,"),
        ("--remove", "op=aten::mmm", "did you mean aten::mm?"),
        ("--remove", "module=encoder", "matches nothing"),
        ("--speedup", "op=aten::mm", "how many times faster"),
        ("--speedup", "op=aten::mm:0", "a positive number"),
        ("--speedup", "op=aten::mm:nan", "a positive number"),
    ],
)
def test_bad_changes_are_refused(tmp_path, flag, what, complaint):
    trace = made.write(tmp_path / "trace.json", trace_of(device_bound))
    assert complaint in refusal("whatif", trace, flag, what)
