"""What the formulas leave uncovered is named, with its reason, on made-up traces and on every public one."""

import pytest

import stepscope
from costs.test_roofline import PEAK, TENSOR_CORES, launched, product
from reading import made_traces as made
from reading.made_traces import call, kernel, op, select
from stepscope.output.text.summary import utilisation_sentence
from support import TRACES, needs_traces, warning_counts

PATTERNS = ("kineto/*", "pairs/*", "other/*", "nsys/*", "nvprof/*.*", "nvprof/*/net.sql")
PUBLIC = [str(path.relative_to(TRACES)) for pattern in PATTERNS for path in sorted(TRACES.glob(pattern))]
VLLM, SGLANG = "tl-vllm-decode-fullgraph", "tl-sglang-decode"


def reasons(summary):
    return {
        part["reason"]: [(each["name"], round(each["share"], 3)) for each in part["largest"]]
        for part in summary.uncovered
    }


def test_each_reason_is_told_apart(tmp_path):
    events = product(0, (TENSOR_CORES, 100))
    events += launched("my::secret", 200, [[10]], "float", ("secret", 250))
    events += launched("vllm::unified_attention", 500, [[2, 4, 8]] * 3, "float", ("attend", 200))
    events += [call(800, 1, 800, "cudaGraphLaunch"), kernel(810, 110, 800, "void my::replayed<float>(float*)")]
    events += [kernel(920, 40, 800, "triton_poi_fused_0")]
    events += launched("triton_poi_fused_add_1", 1000, [[10]], "float", ("triton_poi_fused_add_1", 90))
    events += [call(1200, 1, 1200), kernel(1210, 80, 1200, "extension"), kernel(1300, 60, 1300, "stray")]
    events += [op("aten::mm", 1400, 10), call(1401, 1, 1400), kernel(1410, 40, 1400)]
    events += launched("aten::_fused_adam_", 1500, [[]], "TensorList", ("adam", 30))
    summary = made.load(tmp_path, events).summary(peak=PEAK)
    assert list(reasons(summary).items()) == [
        ("no_formula", [("my::secret", 0.25)]),
        ("device_sizes", [("vllm::unified_attention", 0.2)]),
        ("graph_replay", [("replayed", 0.11), ("triton_poi_fused_0", 0.04)]),
        ("compiled", [("triton_poi_fused_add_1", 0.09)]),
        ("no_operator", [("extension", 0.08)]),
        ("no_launch", [("stray", 0.06)]),
        ("no_shapes", [("aten::mm", 0.04)]),
        ("no_arguments", [("aten::_fused_adam_", 0.03)]),
    ]
    text = " ".join(str(summary).split())
    assert (
        "known for 10% of device time. 25% is in operators that have no formula: my::secret (25%). stepscope.formula"
        in text
    )
    assert (
        "no operator: replayed (11%), triton_poi_fused_0 (4%). Give a trace of their capture to --graph-capture" in text
    )


@pytest.mark.parametrize(("known_us", "is_said"), [(79, True), (81, False)])
def test_only_a_large_gap_is_in_the_text(tmp_path, known_us, is_said):
    events = product(0, (TENSOR_CORES, known_us)) + launched("my::secret", 200, [[1]], "float", ("k", 100 - known_us))
    summary = made.load(tmp_path, events).summary(peak=PEAK)
    assert ("my::secret" in utilisation_sentence(summary), list(reasons(summary))) == (is_said, ["no_formula"])


def test_a_trace_without_shapes_is_told_how_to_record_them(tmp_path):
    summary = made.load(tmp_path, [op("my::secret", 0, 10), call(1, 1, 1), kernel(20, 5, 1)]).summary()
    assert utilisation_sentence(summary) == (
        "FLOPs are known for none of device time. 100% is in operators whose shapes were not recorded: my::secret "
        "(100%). Record them with record_shapes=True."
    )


@needs_traces
@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_trace_is_covered_or_names_what_is_not(name):
    summary = stepscope.load(TRACES / name).summary()
    coverage, text = summary.flops_coverage or 0, utilisation_sentence(summary)
    if not summary.devices and not any(row["kind"] == "operator" for row in summary.ops):
        pytest.skip("it has neither device work nor operators")
    assert coverage + sum(part["share"] for part in summary.uncovered) == pytest.approx(1)
    if coverage < 0.8:
        largest = summary.uncovered[0]
        assert largest["largest"][0]["name"][:20] in text and (largest["remedy"] or "") in text
        assert largest["remedy"] or "mxnet" in name


def serving(name):
    capture = TRACES / "kineto" / f"{name}-capture.json.gz"
    return stepscope.load(TRACES / "kineto" / f"{name}.json.gz", graph_capture=capture if capture.exists() else None)


@needs_traces
@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("name", "device", "least"),
    [
        (VLLM, "mi300x", 0.89),
        (SGLANG, "mi300x", 0.99),
        ("tl-sglang-prefill-decode", "mi300x", 0.99),
        ("tl-b200-eager", "b200", 0.95),
    ],
)
def test_serving_traces_are_covered_and_no_call_beats_the_roofline(name, device, least):
    profile = serving(name)
    summary = profile.summary(peak=device)
    assert summary.flops_coverage > least and "above_peak" not in warning_counts(summary)
    (peak,) = summary.peaks
    calls = "SELECT precision, flops, bytes, time_ns FROM costs WHERE time_ns > 0 AND name NOT LIKE 'aten::%'"
    calls += " AND family NOT IN ('fused', 'collective')"
    shares = [
        1e9 * max(flops / peak["flops"][precision], moved / peak["bandwidth"]) / time_ns
        for precision, flops, moved, time_ns in select(profile, calls)
    ]
    assert len(shares) > 100 and max(shares) < 1


@needs_traces
@pytest.mark.slow(keep=1)
@pytest.mark.parametrize(
    ("name", "layers", "tokens", "experts", "intermediate"),
    [(VLLM, 24, 32, 32, 2944), ("tl-b200-eager", 36, 888, 128, 512)],
)
def test_the_experts_of_gpt_oss(name, layers, tokens, experts, intermediate):
    """A token goes to 4 experts of three matrices. Their sides of 2,880 are padded, and on the B200 split in eight."""
    profile = serving(name)
    query = "SELECT count(*), flops, sizes->>'experts' FROM costs WHERE name = 'vllm::moe_forward' GROUP BY ALL"
    assert select(profile, query) == [(layers, 2 * tokens * 4 * 3 * 3072 * intermediate, str(experts))]
    working = "SELECT DISTINCT device_events.name FROM device_events JOIN costs ON event = charged_to "
    working += "WHERE family = 'mixture_of_experts' AND device_events.flops > 0"
    assert [each.startswith(("_matmul_ogs", "bmm_")) for (each,) in select(profile, working)] == [True, True]
