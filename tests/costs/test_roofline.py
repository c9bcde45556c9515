"""Rates, bounds, MFU and kernels on made-up traces with round numbers."""

import pytest

from reading import made_traces as made
from reading.made_traces import US, annotation, call, kernel, op
from reading.terminal import command, refusal, widest
from stepscope.costs import kernel_names
from support import warning_counts

PEAK = "fp32=10T,tf32=50T,bf16=100T,bandwidth=1T"
TENSOR_CORES = "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x64"
A100 = [{"id": 0, "name": "NVIDIA A100-SXM4-40GB", "totalGlobalMem": 42297524224, "numSms": 108}]


def launched(name, at, shapes, dtype, *kernels, tid=made.PID, **args):
    """An operator of 50 us, with its kernels as pairs of a name and a length."""
    inputs = {"Input Dims": shapes} | ({"Input type": [dtype] * len(shapes)} if dtype else {})
    events, start = [op(name, at, 50, tid, **inputs, **args)], at + 20
    for number, (kernel_name, length) in enumerate(kernels):
        events += [call(at + 1 + 2 * number, 1, at + number, tid=tid), kernel(start, length, at + number, kernel_name)]
        start += length
    return events


def product(at, *kernels, dtype="c10::BFloat16", size=1000, **args):
    """2 GFLOP, and 6 MB in a 16-bit type."""
    return launched("aten::mm", at, [[size, size]] * 2, dtype, *kernels, **args)


def test_bound_and_lost_time(tmp_path):
    events = product(0, (TENSOR_CORES, 80))  # 20 us at the peak
    events += launched("aten::add", 100, [[1_000_000]] * 2, "float", ("elementwise_kernel", 16))  # 12 us
    events += launched("aten::relu", 200, [[1_000_000]], "float", ("elementwise_kernel", 4))  # 8 us, so from a cache
    events += launched("my::secret", 300, [[10]], "float", ("secret", 100))
    ops = made.load(tmp_path, events).ops(peak=PEAK)
    keys = ("flops", "bytes", "flops_per_second", "bound", "efficiency", "lost_ns", "flops_coverage")
    assert {row["name"]: tuple(row[key] for key in keys) for row in ops.rows if row["kind"] == "operator"} == {
        "aten::mm": (2e9, 6e6, 25e12, "compute", 0.25, 60 * US, 1),
        "aten::add": (1e6, 12e6, 62.5e9, "memory", 0.75, 4 * US, 1),
        "aten::relu": (1e6, 8e6, 250e9, "memory", 1, 0, 1),
        "my::secret": (None, None, None, None, None, None, 0),
    }
    assert (ops.total_flops, ops.flops_coverage) == (2.002e9, 0.5)
    assert "50% of the time, most of it in my::secret" in str(ops).replace("\n  ", " ")
    assert "a multiply-add is 2" in str(ops)


def test_float32_is_measured_against_the_cores_that_it_ran_on(tmp_path):
    events = product(0, ("ampere_sgemm_128x64_nn", 400), dtype="float")
    events += product(500, ("cutlass_80_tensorop_s1688gemm_128x128_16x5_nn_align4", 400), dtype="float")
    profile = made.load(tmp_path, events)
    rows = profile.kernels(by_launch=True, peak=PEAK).rows
    assert [(row["tensor_cores"], row["tensor_core_eligible"], row["efficiency"]) for row in rows] == [
        (False, True, 0.5),
        (True, True, 0.1),
    ]
    assert profile.kernels(by_launch=True, peak="v100-sxm").rows[0]["tensor_core_eligible"] is False
    assert profile.kernels(by_launch=True).rows[0]["tensor_core_eligible"] is None


@pytest.mark.parametrize(
    ("peak", "expected"),
    [
        ("p100-sxm", [False, False, False, False]),
        ("v100-sxm", [False, False, True, False]),
        ("v100-sxm,bf16=15T", [False, False, True, False]),
        ("t4", [False, False, True, False]),
        ("l4", [False, True, True, True]),
        ("a100-sxm-40gb", [True, True, True, True]),
        ("h100-sxm", [True, True, True, True]),
        (PEAK, [None, True, True, True]),
        (None, [None, None, None, None]),
    ],
)
@pytest.mark.slow(keep=1)
def test_which_types_suit_tensor_cores_depends_on_the_device(tmp_path, peak, expected):
    types = ("double", "float", "c10::Half", "c10::BFloat16")
    events = [each for at, dtype in enumerate(types) for each in product(100 * at, ("gemv2T_kernel", 9), dtype=dtype)]
    rows = made.load(tmp_path, events).kernels(by_launch=True, peak=peak).rows
    assert [row["tensor_core_eligible"] for row in rows] == expected


def test_an_operators_work_goes_to_the_kernels_that_multiply(tmp_path):
    events = product(0, ("nchwToNhwcKernel", 5), (TENSOR_CORES, 10), (TENSOR_CORES + "_b", 20), size=1001)
    rows = made.load(tmp_path, [annotation("layer:head", 0, 60), *events]).kernels(by_launch=True, peak=PEAK).rows
    assert [(row["sub"], row["labels"], row["aligned"]) for row in rows] == [
        (n, ["layer:head"], False) for n in range(3)
    ]
    assert [row["flops"] for row in rows] == pytest.approx([0, 2 * 1001**3 / 3, 4 * 1001**3 / 3], rel=1e-4)
    assert sum(row["flops"] for row in rows) == 2 * 1001**3


def test_a_row_per_name_keeps_what_its_launches_agree_on(tmp_path):
    events = product(0, (TENSOR_CORES, 30)) + product(100, (TENSOR_CORES, 10), size=500)
    profile = made.load(tmp_path, events)
    (row,) = profile.kernels(peak=PEAK).rows
    assert (row["calls"], row["mean_ns"], row["flops"]) == (2, 20 * US, 2.25e9)
    assert (row["operator"], row["dtype"], row["sizes"]) == ("aten::mm", "bfloat16", None)
    first, slowest = (
        profile.kernels(by_launch=True, limit=1),
        profile.kernels(by_launch=True, sort="duration:asc", limit=1),
    )
    assert [(each.rows[0]["index"], each.total_rows) for each in (first, slowest)] == [(1, 2), (2, 2)]


def test_markers_without_types_get_theirs_from_the_kernel(tmp_path):
    events = product(0, (TENSOR_CORES, 80), dtype=None) + product(100, ("unheard_of", 80), dtype=None)
    rows = made.load(tmp_path, events).kernels(by_launch=True, peak=PEAK).rows
    assert [(row["flops"], row["bytes"], row["efficiency"]) for row in rows] == [(2e9, 6e6, 0.25), (2e9, None, None)]


def training(last_kernels_us=(100, 100)):
    """Two steps of 1 ms, each with a forward product, the same again from a checkpoint, and two in backward."""
    events = []
    for at, kernel_us in zip((0, 1000), last_kernels_us, strict=True):
        node = "autograd::engine::evaluate_function: MmBackward0"
        events += [annotation(f"ProfilerStep#{at // 1000}", at, 1000)]
        events += product(at + 10, (TENSOR_CORES, 100), **{"Sequence number": at})
        events += [op(node, at + 200, 250, 2, **{"Sequence number": at, "Fwd thread id": 1})]
        events += product(at + 210, (TENSOR_CORES, 100), tid=2, **{"Sequence number": 7, "Fwd thread id": 0})
        events += product(at + 390, (TENSOR_CORES, 100), tid=2)
        events += [op(node, at + 500, 100, 2, **{"Sequence number": at, "Fwd thread id": 1})]
        events += product(at + 510, (TENSOR_CORES, kernel_us), tid=2)
    return events


def test_mfu_leaves_out_what_hfu_counts_twice(tmp_path):
    summary = made.load(tmp_path, training()).summary(peak=PEAK)
    assert (summary.mfu, summary.hfu) == pytest.approx((3 * 20 / 1000, 4 * 20 / 1000))
    assert (summary.flops_per_step, summary.flops_coverage) == (8e9, 1)
    assert "MFU 6.0% and HFU 8.0%" in " ".join(str(summary).split())


def test_a_device_that_falls_behind_the_host_sets_the_time(tmp_path):
    """The device is done with the steps after about 2 and 4 ms."""
    assert made.load(tmp_path, training((1480, 2480))).summary(peak=PEAK).hfu == pytest.approx(80 / 2000, rel=0.01)


@pytest.mark.slow
def test_the_peak_comes_from_the_trace_and_is_never_guessed(tmp_path):
    assert made.load(tmp_path, training(), deviceProperties=A100).summary().hfu == pytest.approx(8e9 / 312e12 / 1e-3)
    profile = made.load(tmp_path, training(), deviceProperties=[{"id": 0, "name": "Acme Z9"}])
    for summary in (profile.summary(), profile.summary(peak="fp32=1T")):
        assert (summary.mfu, summary.hfu, summary.flops_per_step) == (None, None, 8e9)
        assert any("--peak" in each["message"] for each in summary.warnings)
    impossible = profile.summary(peak="bf16=1T")
    assert "above_peak" in warning_counts(impossible) and (impossible.mfu, impossible.hfu) == (None, None)
    assert {row["lost_ns"] for row in profile.ops().rows} == {None}


def test_without_shapes_all_work_is_null_and_the_text_says_why(tmp_path):
    profile = made.load(tmp_path, [op("aten::mm", 0, 10), op("aten::view", 20, 1)])
    ops = profile.ops()
    assert ({row["flops"] for row in ops.rows}, ops.total_flops, profile.summary().mfu) == ({None}, None, None)
    assert "record_shapes=True" in str(ops)
    assert "no_kernels" in warning_counts(profile.kernels())


@pytest.mark.parametrize(
    "shapes", [[[2, 3], [4, 5]], [[-2, 3], [3, 5]], [["a"], [1]], [[2**40] * 2] * 2, 7, [None], "x"]
)
def test_shapes_that_make_no_sense_cost_nothing_known(tmp_path, shapes):
    events = [op(name, 20 * at, 10, **{"Input Dims": shapes}) for at, name in enumerate(("aten::mm", "aten::conv2d"))]
    assert {row["flops"] for row in made.load(tmp_path, events).ops().rows} == {None}


def test_the_commands(tmp_path):
    trace = made.write(tmp_path / "trace.json", training(), deviceProperties=A100)
    for arguments in (["ops"], ["ops", "--by-shape"], ["kernels"], ["kernels", "--by-launch"]):
        status, out, _ = command(*arguments, trace)
        assert status == 0 and widest(out) <= 80 and "A100" in out
    assert "Of peak" in command("ops", trace, "--sort", "efficiency").out
    assert "h200" in refusal("ops", trace, "--peak", "nonsense")


@pytest.mark.parametrize(
    ("name", "short", "tensor_cores", "dtype"),
    [
        ("volta_sgemm_128x64_nn", "volta_sgemm_128x64_nn", False, "float32"),
        ("volta_fp16_s884gemm_fp16_128x128_ldg8_f2f_nn", None, True, "float16"),
        ("nvjet_tst_192x8_64x8_4x1_v_bz_TNT", None, True, "bfloat16"),
        (
            "sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize64x64x8_stage3_warpsize1x4x1_ffma_aligna4",
            None,
            False,
            "float32",
        ),
        ("Cijk_Alik_Bljk_BBS_BH_MT64x64x64_MI16x16x16x1_SN", None, True, "bfloat16"),
        (
            "void cutlass::Kernel2<cutlass_80_simt_sgemm_64x64_8x5_nn>(P)",
            "cutlass_80_simt_sgemm_64x64_8x5_nn",
            False,
            "float32",
        ),
        ("void at::native::(anonymous namespace)::soft<c10::Half, float>(float*, int)", "soft", False, "float16"),
        ("std::enable_if<(8>0), void>::type my::norm<double>(double*)", "norm", None, "float64"),
        ("someones_kernel", None, None, None),
    ],
)
def test_kernel_names(name, short, tensor_cores, dtype):
    found = kernel_names.short_name(name), kernel_names.uses_tensor_cores(name), kernel_names.element_type(name)
    assert found == (short or name, tensor_cores, dtype)


@pytest.mark.parametrize(
    "name", ["CheckpointFunction", "CheckpointFunctionBackward", "PythonDispatchMode", "PythonSubclass"]
)
def test_torchs_own_wrappers_need_no_formula(tmp_path, name):
    ops = made.load(tmp_path, [op(name, 0, 100), *product(10)]).ops(peak=PEAK)
    assert (ops.total_flops, ops.flops_coverage, warning_counts(ops)) == (2e9, 1, {})


def test_work_that_ran_on_no_device_is_pointed_out(tmp_path):
    events = product(0, (TENSOR_CORES, 80))
    assert warning_counts(made.load(tmp_path, events).ops(peak=PEAK)) == {}
    (tmp_path / "captured").mkdir()
    ops = made.load(tmp_path / "captured", events + product(100) + product(200) + product(300)).ops(peak=PEAK)
    (message,) = (each["message"] for each in ops.warnings if each["code"] == "flops_without_kernels")
    assert (ops.total_flops, message[:16]) == (8e9, "75% of the FLOPs")
    assert {row["name"]: row["flops_per_second"] for row in ops.rows}["aten::mm"] == 25e12
