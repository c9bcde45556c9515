"""The operators of inference servers against figures worked out by hand, with arguments in their signatures' order."""

import pytest

from reading import made_traces as made
from reading.made_traces import annotation, call, kernel, op, select
from support import warning_counts

BF16, FP8, F32, I32, I64, U8 = "c10::BFloat16", "c10::Float8_e4m3fn", "float", "int", "long int", "unsigned char"
PEAK = "fp32=10T,bf16=100T,fp8=200T,bandwidth=1T"


def t(*shape, dtype=BF16):
    return shape, dtype


def called(name, at, length, *arguments):
    """A tensor is a tuple, and anything else is a value."""
    rows = [
        (list(each[0]), each[1], "") if isinstance(each, tuple) else ([], "", "") if each is None else scalar(each)
        for each in arguments
    ]
    shapes, types, values = zip(*rows, strict=True)
    return op(name, at, length, **{"Input Dims": shapes, "Input type": types, "Concrete Inputs": values})


def scalar(value):
    return [], "ScalarList" if isinstance(value, list) else "Scalar", str(value)


def run(name, *arguments, at=0, label=None, inside=(), kernel_us=10):
    events = [called(name, at + 1, 80, *arguments), call(at + 70, 1, at + 1), kernel(at + 75, kernel_us, at + 1)]
    events += [called(each[0], at + 2 + 2 * place, 1, *each[1:]) for place, each in enumerate(inside)]
    return [*events, annotation(label, at, 90)] if label else events


def label(*, prompts=(), running=()):
    """Each sequence is a pair of its new tokens and its whole length."""

    def sums(pairs):
        figures = [sum(each) for each in zip(*((q, k, q * q, q * k) for q, k in pairs), strict=True)] or [0] * 4
        return "{}(sq{}sk{}sqsq{}sqsk{})".format(len(pairs), *figures)

    return f"execute_{sum(q for q, _ in (*prompts, *running))}_context_{sums(prompts)}_generation_{sums(running)}"


def flash_3(queries, sequences, longest, longest_key, *, window=-1, causal=True, latent=None, more=()):
    tensors = t(queries, 4, 8), CACHE, CACHE, None, None, latent, t(queries, 4, 8), t(sequences + 1, dtype=I32)
    lengths = None, None, None, t(sequences, dtype=I32), longest, longest_key, t(sequences, 9, dtype=I32)
    return *tensors, *lengths, *[None] * 8, 0.1, causal, window, -1, *more


def aiter_prefill(queries, longest, longest_key):
    tensors = t(queries, 4, 8), t(999, 2, 8), t(999, 2, 8), t(3, dtype=I32), t(3, dtype=I32), t(50, dtype=I32)
    return "aiter::mha_batch_prefill", *tensors, longest, longest_key, 0.0, 0.1, 0.0, False, True, -1, -1


def empty(dtype, *shape):
    return "aten::empty", list(shape), {"uint8": 0, "int32": 3, "bfloat16": 15, "fp8": 24}[dtype]


def in_triton(rows, experts=4):
    weights = ("aten::view", t(experts, 32, 64, dtype=U8), [1]), ("aten::view", t(experts, 16, 64, dtype=U8), [1])
    return {"inside": [empty("int32", 2, 2), empty("bfloat16", 1, rows, 32), *weights]}


X, W, SCALE, CACHE = t(3, 8), t(8), t(1, dtype=F32), t(100, 16, 2, 8)
DECODING, MIXED = label(running=[(1, 10), (1, 30)]), label(prompts=[(3, 5)], running=[(1, 10)])
CELL, QUERY, KEY = 4 * 2 * (8 + 8), 4 * (8 + 8) * 2, 2 * (8 + 8) * 2  # FLOPs of a cell, and bytes, over all heads
ROUTED = t(2, 2, dtype=F32), t(2, 2, dtype=I32)  # Two tokens choose two of four experts, so three are expected to run.
LAYER = "vllm::moe_forward", t(2, 64), t(2, 4)
IN_FLASHINFER = [empty("fp8", 2, 64), empty("uint8", 4), empty("int32", 2, 2), empty("uint8", 16, 32)]
IN_FLASHINFER += [empty("bfloat16", 16, 64), empty("bfloat16", 2, 64)]
MXFP4_EXPERT = 3 * 64 * 32 * 17 // 32
MARLIN = t(2, 64, dtype=I32), None, t(1, 32), None, None, None, t(9, dtype=I32)
PACKED = t(8, 4, 8), t(8, 2, 8), t(8, 2, 8)
STARTS = t(3, dtype=I32), t(3, dtype=I32)
PAGES = t(2, dtype=I32), None, t(2, 9, dtype=I32)

# Name: the call, what surrounds it, its FLOPs and its bytes.
CASES = {
    "norm": (("_C::rms_norm", X, X, W, 1e-5), {}, 4 * 24, (24 + 8 + 24) * 2),
    "norm that returns": (("aiter::rms_norm", X, W, 1e-5, 0), {}, 4 * 24, (24 + 8 + 24) * 2),
    "norm with a residual": (("_C::fused_add_rms_norm", X, X, W, 1e-5), {}, 5 * 24, (4 * 24 + 8) * 2),
    "the same out of place": (("aiter::add_rmsnorm", X, X, X, X, W, 1e-5), {}, 5 * 24, (4 * 24 + 8) * 2),
    "norm into fp8": (("_C::rms_norm_static_fp8_quant", t(3, 8, dtype=FP8), X, W, SCALE, 1e-5), {}, 120, 64 + 24),
    "gated activation": (("sgl_kernel::silu_and_mul", X, t(3, 16)), {}, 5 * 24, (48 + 24) * 2),
    "quantise": (("_C::static_scaled_fp8_quant", t(3, 8, dtype=FP8), X, SCALE), {}, 24, 48 + 4 + 24),
    "find scales": (("_C::per_token_group_fp8_quant", X, t(3, 8, dtype=FP8), t(3, 1, dtype=F32), 8), {}, 72, 84),
    "rotate half of each head": (
        ("_C::rotary_embedding", t(3, dtype=I64), t(3, 32), t(3, 16), 8, t(9999, 4), True),
        {},
        3 * 72,
        24 + 3 * 4 * 2 + 2 * 72 * 2,
    ),
    "store three of four in fp8": (
        ("_C_cache_ops::reshape_and_cache_flash", *[t(4, 2, 8)] * 2, *[t(99, 16, 2, 8, dtype=U8)] * 2, t(3, dtype=I64)),
        {},
        0,
        24 + 96 * (2 + 1),
    ),
    "scaled product": (
        ("_C::cutlass_scaled_mm", t(3, 32), t(3, 16, dtype=FP8), t(16, 32, dtype=FP8), SCALE, SCALE, None),
        {},
        2 * 3 * 16 * 32,
        48 + 512 + 8 + 192,
    ),
    "int4 product": (
        ("_C::gptq_marlin_gemm", t(3, 32), t(3, 32), *MARLIN, 1125899907892224, 3, 32, 32, True),
        {},
        2 * 3 * 32 * 32,
        192 + 512 + 64 + 192,
    ),
    "all-reduce": (("_C_custom_ar::all_reduce", 1234, X, X, 0, 0), {}, 24, 48),
    "route": (("_moe_C::topk_softmax", *ROUTED, t(2, 2, dtype=I32), t(2, 4, dtype=F32)), {}, 7 * 8, 16 + 16 + 32),
    "combine": (("_moe_C::moe_sum", t(3, 2, 8), X), {}, 48, 96 + 48),
    "experts": (
        ("vllm::inplace_fused_experts", t(2, 8), t(4, 32, 8), t(4, 8, 16), *ROUTED, None, False),
        {},
        4 * 2 * 384,
        64 + 3 * 384 * 2,
    ),
    "half of the experts in int4": (
        (
            "vllm::outplace_fused_experts",
            t(2, 8),
            t(2, 32, 4, dtype=U8),
            t(2, 8, 8, dtype=U8),
            *ROUTED,
            t(4, dtype=I32),
        ),
        {},
        2 * 2 * 384,
        64 + 1.5 * 192,
    ),
    "one product of int4 experts": (
        (
            "_moe_C::moe_wna16_marlin_gemm",
            t(2, 32),
            None,
            t(4, 2, 32, dtype=I32),
            t(4, 1, 16),
            16,
            2,
            True,
            7,
            2,
            16,
            32,
        ),
        {},
        4 * 2 * 32 * 16,
        128 + 128 + 3 * (256 + 32),
    ),
    "layer in Triton": (LAYER, in_triton(rows=4), 4 * 2 * 3 * 64 * 32, 512 + 3 * MXFP4_EXPERT),
    "the same with one expert a token": (LAYER, in_triton(rows=2), 2 * 2 * 3 * 64 * 32, 512 + 1.75 * MXFP4_EXPERT),
    "layer in FlashInfer": (LAYER, {"inside": IN_FLASHINFER}, 4 * 2 * 3 * 64 * 32, 512 + 3 * MXFP4_EXPERT),
    "layer of another backend": (LAYER, {"inside": IN_FLASHINFER[2:]}, None, None),
    "decode": (("_vllm_fa3_C::fwd", *flash_3(2, 2, 1, 30)), {"label": DECODING}, 40 * CELL, 2 * QUERY + 40 * KEY),
    "padded decode": (
        ("sgl_kernel::fwd", *flash_3(4, 4, 1, None)),
        {"label": DECODING},
        40 * CELL,
        2 * QUERY + 40 * KEY,
    ),
    "a later chunk beside a decode": (
        ("_vllm_fa3_C::fwd", *flash_3(4, 2, 3, 10)),
        {"label": MIXED},
        (3 + 4 + 5 + 10) * CELL,
        4 * QUERY + 15 * KEY,
    ),
    "the chunk alone": (("_vllm_fa3_C::fwd", *flash_3(3, 1, 3, 5)), {"label": MIXED}, 12 * CELL, 3 * QUERY + 5 * KEY),
    "a window that cuts nothing": (
        ("_vllm_fa3_C::fwd", *flash_3(2, 2, 1, 30, window=29)),
        {"label": DECODING},
        40 * CELL,
        2 * QUERY + 40 * KEY,
    ),
    "a window that cuts": (("_vllm_fa3_C::fwd", *flash_3(2, 2, 1, 30, window=28)), {"label": DECODING}, None, None),
    "chunked": (("sgl_kernel::fwd", *flash_3(2, 2, 1, 30, more=[16])), {"label": DECODING}, None, None),
    "latent": (("_vllm_fa3_C::fwd", *flash_3(2, 2, 1, 30, latent=t(2, 4, 64))), {"label": DECODING}, None, None),
    "only a suffix": (("_vllm_fa3_C::fwd", *flash_3(2, 2, 1, 6)), {"label": DECODING}, None, None),
    "another batch": (("_vllm_fa3_C::fwd", *flash_3(9, 2, 5, 30)), {"label": MIXED}, None, None),
    "no lengths": (("_vllm_fa3_C::fwd", *flash_3(2, 2, 1, 30)), {}, None, None),
    "no window": (
        ("vllm::unified_attention_with_output", *PACKED, PACKED[0]),
        {"label": label(prompts=[(8, 8)])},
        None,
        None,
    ),
    "equal prompts": (aiter_prefill(8, 4, 4), {}, 2 * 10 * CELL, 8 * QUERY + 8 * KEY),
    "prompts after a prefix": (aiter_prefill(8, 4, 6), {}, None, None),
    "FlashAttention 2 with a cache": (
        (
            "_vllm_fa2_C::varlen_fwd",
            t(2, 4, 8),
            CACHE,
            CACHE,
            None,
            *STARTS,
            *PAGES,
            None,
            1,
            30,
            0.0,
            0.1,
            False,
            True,
            -1,
            -1,
        ),
        {"label": DECODING},
        40 * CELL,
        2 * QUERY + 40 * KEY,
    ),
    "pages in fp8": (
        ("_C::paged_attention_v1", t(2, 4, 8), t(2, 4, 8), t(99, 2, 1, 16, 8, dtype=U8), t(99, 2, 8, 16, dtype=U8)),
        {"label": DECODING},
        40 * CELL,
        2 * QUERY + 20 * KEY,
    ),
    "a numbered wrapper": (
        ("sglang_profiler::attention_paged_attention_ragged_7", t(2, 4, 8), t(9, dtype=U8), t(2, 4, 8), t(99, 1, 2, 8)),
        {"label": DECODING},
        40 * CELL,
        2 * QUERY + 40 * KEY,
    ),
    "packed": (
        ("flash_attn::_flash_attn_varlen_forward", *PACKED, *STARTS, 4, 4, 0.0, 0.1, True, -1, -1),
        {},
        20 * CELL,
        8 * QUERY + 8 * KEY,
    ),
    "packed, backward": (
        (
            "flash_attn::_flash_attn_varlen_backward",
            PACKED[0],
            *PACKED,
            *[None] * 5,
            *STARTS,
            4,
            4,
            0.0,
            0.1,
            True,
            -1,
            -1,
        ),
        {},
        50 * CELL,
        16 * QUERY + 16 * KEY,
    ),
}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    events = [
        event
        for place, (arguments, around, *_) in enumerate(CASES.values())
        for event in run(*arguments, at=100 * place, **around)
    ]
    profile = made.load(tmp_path_factory.mktemp("serving"), events)
    rows = select(profile, "SELECT flops, traffic_bytes FROM device_events ORDER BY start_ns")
    return dict(zip(CASES, rows, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_flops_and_bytes(work, name):
    assert work[name] == CASES[name][2:]


def test_a_layer_leaves_its_work_to_an_operator_that_has_the_weights(tmp_path):
    layer = [called(*LAYER[:1], 0, 90, *LAYER[1:]), *run(*CASES["experts"][0])]
    assert select(made.load(tmp_path, layer), "SELECT name, assumed FROM costs") == [(CASES["experts"][0][0], True)]


def test_attention_takes_over_the_operators_inside_it(tmp_path):
    events = run(*CASES["decode"][0], label=DECODING, inside=[("aten::fill_", X, 0)])
    assert select(made.load(tmp_path, events), "SELECT name, assumed FROM costs") == [("_vllm_fa3_C::fwd", True)]


@pytest.mark.parametrize(("kernel_us", "is_refuted"), [(700, False), (500, True)])
def test_an_assumption_that_beats_the_peak_gives_no_mfu(tmp_path, kernel_us, is_refuted):
    """Three of four experts of 201 MB take 604 us to read."""
    weights = t(4, 16384, 4096), t(4, 4096, 8192)
    events = run("vllm::inplace_fused_experts", t(2, 4096), *weights, *ROUTED, kernel_us=kernel_us)
    summary = made.load(tmp_path, events).summary(peak=PEAK)
    assert ("above_peak" in warning_counts(summary), summary.mfu is None) == (is_refuted, is_refuted)
    assert any("chosen evenly" in each["message"] for each in summary.warnings)
