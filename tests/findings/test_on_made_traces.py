"""Findings on a GPU, where the price comes from the replay. Savings are worked by hand, in microseconds."""

from itertools import count

import pytest

from findings.promises import occasional_ns
from made_steps import US, Timeline, profile_of
from reading import made_traces as made
from stepscope.contract.units import counted
from support import warning_counts

PEAK = "fp64=5T,fp32=10T,bf16=150T,bandwidth=1T"


def product(size=2000, dtype="c10::BFloat16", columns=None):
    return {"Input Dims": [[size, size], [size, columns or size]], "Input type": [dtype] * 2}


def found(folder, step):
    summary = profile_of(folder, step).summary(peak=PEAK)
    for each in summary.findings:
        assert 0 <= each["saving_low_ns"] < each["saving_ns"] <= each["saving_high_ns"]
    return [(each["kind"], each["saving_ns"] / US) for each in summary.findings]


def about(microseconds, within=0.05):
    return pytest.approx(microseconds, rel=within)


def test_a_busy_device_has_nothing_worth_fixing(tmp_path):
    def step(t):
        t.load(900)  # hidden behind the last step's work
        for _ in range(40):
            t.launch("aten::mm", 20, 150, **product())
        t.backward()

    profile = profile_of(tmp_path, step, steps=20)
    assert profile.summary(peak=PEAK).findings == []
    assert "No known fault" in str(profile.summary(peak=PEAK))


def test_a_tiny_blocking_copy_is_not_blamed_for_the_work_that_it_waits_for(tmp_path):
    def step(t):
        t.launch("aten::mm", 10, 30_000)
        t.copy("aten::copy_", 1)
        t.host(200, "aten::add")
        t.backward()

    assert found(tmp_path, step) == []


def test_a_sync_costs_the_time_for_which_the_device_then_idles(tmp_path):
    def step(t):
        t.launch("aten::mm", 10, 30_000)
        t.copy("aten::item", 1)
        t.host(8000, "my::preprocess")
        t.backward()

    assert found(tmp_path, step) == [("sync", about(8000))]


def test_inference_may_read_its_result(tmp_path):
    def step(t):
        t.host(8000, "my::preprocess")
        t.launch("aten::mm", 10, 30_000)
        t.copy("aten::item", 1)

    assert found(tmp_path, step) == []


def test_two_fixes_for_the_same_idle_time_do_not_both_get_it(tmp_path):
    def step(t):
        t.load(8000)
        t.launch("aten::mm", 10, 30_000)
        t.copy("aten::item", 1)
        t.backward()

    ((kind, saving),) = found(tmp_path, step)
    assert kind in ("sync", "input_wait") and saving == about(7300, within=0.12)


def test_input_that_comes_every_fifth_step_is_averaged(tmp_path):
    lengths = iter([100, 100, 50_000, 100, 100])

    def step(t):
        t.load(next(lengths))
        t.launch("aten::mm", 10, 10_000)
        t.synchronize()

    assert found(tmp_path, step) == [("input_wait", about(9500))]


def test_a_pageable_upload(tmp_path):
    def step(t):
        t.copy("aten::to", 5000, "HtoD (Pageable -> Device)", size=50_000_000)
        t.launch("aten::mm", 10, 10_000)
        t.backward()

    assert found(tmp_path, step) == [("copy", about(3000))]


def test_many_small_uploads(tmp_path):
    def step(t):
        for _ in range(20):
            t.copy("aten::to", 100, "HtoD (Pageable -> Device)", size=500_000)
        t.launch("aten::mm", 10, 5000)
        t.backward()

    profile = profile_of(tmp_path, step)
    (finding,) = profile.summary(peak=PEAK).findings
    assert (finding["kind"], finding["saving_ns"] / US) == ("copy", about(1780))
    assert "20 copies" in finding["evidence"][0]


@pytest.mark.parametrize(
    ("length", "inputs", "expected"),
    [
        (2000, product(dtype="float"), [("dtype", about(1600))]),  # a fifth is left
        (4000, product(dtype="double"), [("dtype", about(2000))]),
        (700, product(columns=2001), [("dtype", about(522))]),  # 178 at 60% of the peak
        (200, product(columns=2001), []),
        (2000, product(), [("slow_op", about(1644))]),  # to twice the usual 178
        (300, product(), []),
    ],
    ids=["float32", "float64", "misaligned", "misaligned but quick", "far from the roofline", "healthy"],
)
@pytest.mark.slow(keep=1)
def test_products(tmp_path, length, inputs, expected):
    def step(t):
        t.launch("aten::mm", 10, length, "kernel", **inputs)
        t.synchronize()

    assert found(tmp_path, step) == expected


def test_a_faster_type_is_worth_nothing_while_the_device_waits_for_the_host(tmp_path):
    def step(t):
        t.launch("aten::mm", 10, 2000, "kernel", **product(dtype="float"))
        t.host(5000, "my::work")

    assert found(tmp_path, step) == []


def test_launches_that_block(tmp_path):
    def step(t):
        for _ in range(20):
            t.launch("aten::mm", 100, 200, blocks=True)
        t.backward()

    assert found(tmp_path, step) == [("debug", about(2050))]


def test_small_kernels_that_wait_for_their_launches(tmp_path):
    def step(t):
        for number in range(100):
            t.launch(f"my::op{number}", 50, 20)
        t.synchronize()

    assert found(tmp_path, step) == [("tiny_ops", about(2860))]  # 48.6 without the profiler, down to the kernels' 20


def test_a_host_bound_verdict_that_the_profiler_caused_is_withheld(tmp_path):
    def step(t):
        for number in range(100):
            t.events += [made.op("aten::detach", t.now + at, 1) for at in range(0, 12, 2)]
            t.launch(f"my::op{number}", 16, 9)
        t.synchronize()

    summary = profile_of(tmp_path, step).summary(peak=PEAK)
    assert summary.findings == []
    assert "host_bound_by_profiling" in warning_counts(summary)


def test_a_host_bound_verdict_stands_where_views_show_the_profiler_to_be_cheap(tmp_path):
    def step(t):
        for number in range(100):
            t.events += [made.op("aten::view", t.now + at, 1) for at in range(0, 12, 2)]
            t.launch(f"my::op{number}", 16, 9)
        t.synchronize()

    assert [kind for kind, _ in found(tmp_path, step)] == ["tiny_ops"]


def test_long_gaps_in_a_trace_without_stacks_are_python_with_no_line(tmp_path):
    def step(t):
        t.host(1000, "aten::mm")
        t.host(5000)
        t.host(1000, "aten::mm")

    (finding,) = profile_of(tmp_path, step).summary().findings
    assert (finding["kind"], finding["file"], finding["saving_ns"] / US) == ("python", None, about(4600))


def elementwise(t, name, device):
    t.launch(name, 10, device, **{"Input Dims": [[8000, 8000]] * 2, "Input type": ["c10::BFloat16"] * 2})


def test_a_chain_of_elementwise_kernels_could_take_as_long_as_its_slowest(tmp_path):
    def step(t):
        for _ in range(3):
            t.launch("aten::mm", 10, 150, **product())
            for name, device in (("aten::mul", 400), ("aten::add", 600), ("aten::mul", 400)):
                elementwise(t, name, device)
        t.backward()

    assert found(tmp_path, step) == [("unfused", about(3 * 800))]


def test_elementwise_kernels_between_products_cannot_be_fused_with_each_other(tmp_path):
    def step(t):
        for _ in range(9):
            t.launch("aten::mm", 10, 150, **product())
            elementwise(t, "aten::mul", 400)
        t.backward()

    assert found(tmp_path, step) == []


@pytest.mark.parametrize(
    ("growth", "last", "kinds"),
    [(1, "aten::argmax", ["kv_cache"]), (1, "aten::mean", []), (0, "aten::argmax", []), (3, "aten::argmax", [])],
)
@pytest.mark.slow(keep=1)
def test_only_a_text_that_grows_by_one_token_a_step_lacks_a_cache(tmp_path, growth, last, kinds):
    lengths = count(4001, growth)

    def step(t):
        tokens = next(lengths)
        t.launch(
            "aten::embedding", 10, 10, **{"Input Dims": [[500, 2000], [1, tokens]], "Input type": ["float", "long"]}
        )
        t.launch("aten::mm", 10, 400, **product() | {"Input Dims": [[tokens, 2000], [2000, 2000]]})
        t.launch(last, 10, 10)

    assert [kind for kind, _ in found(tmp_path, step)] == kinds


def test_a_table_of_positions_grows_even_with_a_cache(tmp_path):
    lengths = count(4001)

    def step(t):
        tokens = next(lengths)
        for table, indices in (([500, 2000], [1, 1]), ([32, 8], [1, tokens])):
            t.launch("aten::embedding", 10, 10, **{"Input Dims": [table, indices], "Input type": ["float", "long"]})
        t.launch("aten::mm", 10, 400, **product() | {"Input Dims": [[tokens, 2000], [2000, 2000]]})
        t.launch("aten::argmax", 10, 10)

    assert found(tmp_path, step) == []


def test_one_operator_on_many_tensors_is_no_chain(tmp_path):
    assert found(tmp_path, lambda t: [elementwise(t, "aten::mul", 400) for _ in range(8)]) == []


@pytest.mark.parametrize("waits_at_the_end", [True, False])
def test_a_backlog_from_before_the_trace_is_not_in_the_step(tmp_path, waits_at_the_end):
    def step(t):
        t.events.append(made.kernel(0, 9000, 999))
        t.busy_until[7] = 9000
        t.synchronize()
        t.launch("aten::mm", 10, 9000)
        if waits_at_the_end:
            t.synchronize()

    assert profile_of(tmp_path, step, steps=1).summary().step_ns == pytest.approx(9_000_000, rel=0.02)


def test_a_saving_is_no_more_than_its_cause_where_the_first_step_lacks_it(tmp_path):
    lengths = iter([100, 30_000, 30_000])

    def step(t):
        t.load(next(lengths))
        t.launch("aten::mm", 10, 1000)
        t.synchronize()

    (finding,) = profile_of(tmp_path, step, steps=3).summary().findings
    assert (
        finding["saving_ns"] / US == about(0.95 * (20_033 - 300), within=0.02)
        and finding["saving_high_ns"] / US <= 20_034
    )


def random_numbers(t):
    t.host(610_000, "aten::randn")
    t.launch("aten::mm", 10, 48_000)
    t.synchronize()


def test_a_host_operator_that_starves_the_device(tmp_path):
    assert found(tmp_path, random_numbers) == [("host_op", about(579_500, within=0.01))]


def test_a_host_operator_in_a_trace_without_steps(tmp_path):
    random_numbers(t := Timeline())
    (finding,) = made.load(tmp_path, t.events).summary().findings
    assert "aten::randn" in finding["title"] and "device=" in finding["fix"]
    assert 579_000 < finding["saving_ns"] / US < finding["saving_high_ns"] / US <= 610_000


def test_a_host_operator_behind_the_devices_work_is_free(tmp_path):
    def step(t):
        t.launch("aten::mm", 10, 48_000)
        t.host(40_000, "aten::randn")
        t.synchronize()

    assert found(tmp_path, step) == []


def test_an_operator_that_only_makes_many_views_computes_nothing(tmp_path):
    def step(t):
        t.events += [made.op("aten::narrow", t.now + at, 15) for at in range(1, 4000, 20)]
        t.host(4000, "aten::unflatten_dense_tensors")
        t.launch("aten::mm", 10, 4000)
        t.synchronize()

    assert found(tmp_path, step) == []


def test_values_that_are_read_one_at_a_time_go_with_their_calls(tmp_path):
    def step(t):
        for _ in range(1200):
            began = t.now
            t.host(20)
            t.copy("aten::copy_", 3)
            t.events.append(made.op("aten::to", began, t.now - began))
        t.launch("aten::mm", 10, 10)
        t.backward()

    (finding,) = profile_of(tmp_path, step, steps=2).summary().findings
    assert finding["title"] == "Values are read from the GPU one at a time, in aten::to"
    assert "blocks 1,200 times a step" in finding["evidence"][0]
    assert 28 - 3 * 1.4 < finding["saving_ns"] / US / 1200 < 28  # less the profiler's cost for up to three events


@pytest.mark.parametrize("has_stacks", [False, True])
def test_stacks_are_advised_only_where_there_are_none(tmp_path, has_stacks):
    def step(t):
        t.events += [made.frame("torch/functional.py(5): einsum", t.now, 1000)] * has_stacks
        t.host(1000, "aten::mm")

    profile = profile_of(tmp_path, step)
    notes = [each for result in (profile.lines(), profile.modules()) for each in result.warnings]
    advice = {each["code"]: "with_stack" in each["message"] for each in notes}
    assert (advice["no_lines"], advice["no_modules"]) == (not has_stacks, not has_stacks)


def test_a_line_in_a_minority_of_steps_does_not_shorten_the_median(tmp_path):
    lengths = iter([0, 0, 50_000, 0, 0])

    def step(t):
        t.host(1000, "aten::mm")
        t.host(2000)
        if length := next(lengths):
            t.events.append(made.frame("train.py(7): save", t.now, length))
            t.host(length)

    profile = profile_of(tmp_path, step)
    assert profile.whatif(remove="line=train.py:7").saving_ns == 0
    assert occasional_ns(profile, "train.py:7") / US == about(10_000)


@pytest.mark.parametrize(
    ("count", "words"),
    [(4096, "4,096 times"), (10, "10 times"), (2.5, "2.5 times"), (1, "1 time"), (1 / 3, "0.33 times")],
)
def test_counts_have_no_exponent(count, words):
    assert counted(count, "time") == words


def test_an_emptied_cache_costs_the_time_for_which_the_driver_keeps_the_device_idle(tmp_path):
    def step(t):
        t.cuda("cudaMalloc", until=t.now + 2000)
        ends = t.launch("aten::mm", 10, 6000, **product(8000))
        t.backward()
        t.cuda("cudaFree", until=ends + 1000)

    assert found(tmp_path, step) == [("empty_cache", about(3000))]


def convolution():
    return {"Input Dims": [[64, 256, 56, 56], [256, 256, 3, 3]], "Input type": ["c10::BFloat16"] * 2}


def with_kernels(t, name, *kernels, waits=False):
    """One operator that launches several kernels."""
    start = t.now
    for kernel, length in kernels:
        ends = t.launch("launch", 10, length, kernel)
        del t.events[-3]
        if waits:
            t.cuda("cudaEventSynchronize", until=ends)
    t.events.append(made.op(name, start, t.now - start, **convolution()))


def test_cudnn_that_times_its_algorithms_in_every_step(tmp_path):
    def step(t):
        with_kernels(t, "aten::cudnn_convolution", *[("implicit_gemm", 2000)] * 5, waits=True)
        t.backward()

    assert found(tmp_path, step) == [("autotuning", about(9000))]


def test_kernels_that_only_transpose_are_the_price_of_the_layout(tmp_path):
    def step(t):
        with_kernels(
            t, "aten::cudnn_convolution", ("nchwToNhwcKernel", 600), ("xmma_fprop", 3000), ("nhwcToNchwKernel", 400)
        )
        t.backward()
        t.synchronize()

    assert found(tmp_path, step) == [("layout", about(1000))]


def test_a_gap_on_a_gpu_is_priced_by_the_replay(tmp_path):
    def step(t):
        t.load(900)  # hidden behind the last step's work
        for _ in range(40):
            t.launch("aten::mm", 20, 150, **product())
        t.backward()

    # At the peak, a product of 16 GFLOP takes 106.7.
    summary = profile_of(tmp_path, step, steps=20).summary(peak=PEAK)
    (gap,) = summary.headroom
    assert (gap["name"], gap["efficiency"], gap["saving_ns"] / US) == ("aten::mm", about(0.711), about(40 * 43.3))
    assert "only `stepscope run` looks for" in summary.unchecked[0]
