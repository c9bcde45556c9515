"""Another tool's trace gets what it holds: compilations by stage, regions and guards."""

import json

import pytest

import stepscope
from support import TRACES, needs_traces

US = 1000


def event(name, start, length, category="cpu_op"):
    return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": start, "dur": length, "args": {}}


@pytest.fixture(params=["cpu_op", "user_annotation"])
def trace(request, tmp_path):
    """Twelve steps, of which every other compiles for 1.5 s. torch has written those ranges in both categories."""
    events, now = [], 0
    for step in range(12):
        compiling = 1_500_000 * (step % 2)
        events += [event(f"ProfilerStep#{step}", now, compiling + 1000, "user_annotation")]
        if compiling:
            stages = {
                "_compile.compile_inner": 0,
                "OutputGraph.call_user_compiler": 1,
                "compile_fx_inner": 3,
                "GraphLowering.compile_to_module": 6,
            }
            events += [
                event(f"{name} (dynamo_timed)", now + 1 + 100_000 * at, compiling - 100_000 * at - at, request.param)
                for name, at in stages.items()
            ]
        now += compiling
        events += [event("TorchDynamo Cache Lookup", now + 10, 30), event("Torch-Compiled Region: 0/0", now + 50, 900)]
        events += [event("## Call CompiledFxGraph key ##", now + 100, 800), event("aten::mm", now + 200, 600)]
        now += 1000
    (file := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    return stepscope.load(file)


def test_compiling_is_split_into_its_stages(trace):
    result = trace.compile()
    assert (result.compilations, result.duration_ns) == (6, 6 * 1_500_000 * US)
    stages = [result[key] / 6 / US for key in ("tracing_ns", "autograd_ns", "lowering_ns", "kernels_ns")]
    assert stages == pytest.approx([100_000, 200_000, 300_000, 900_000], abs=10)


def test_regions_have_their_guards_wrappers_and_share(trace):
    result = trace.compile()
    assert (result.regions, result.guards_ns, result.wrappers_ns, result.step_ns) == (1, 30 * US, 50 * US, 1000 * US)
    assert result.compiled_share == pytest.approx(0.8, abs=0.01)


def test_compiling_is_not_called_python(trace):
    assert [each["kind"] for each in trace.summary().findings] == ["recompile"]


@needs_traces
def test_a_real_gpu_trace_has_its_region_and_triton_kernels():
    result = stepscope.load(TRACES / "kineto/tl-compile-triton.json.gz").compile()
    assert [row["region"] for row in result.rows] == ["0"] and result.duration_ns is None
    assert {each["name"][:10] for each in result.fused_kernels} == {"triton_poi", "triton_red"}
    assert all(each["bytes"] and each["flops"] is None and not each["sources"] for each in result.fused_kernels)


@needs_traces
def test_kernels_that_a_graph_replays_show_that_a_trace_was_compiled():
    result = stepscope.load(TRACES / "kineto/tl-vllm-decode-fullgraph.json.gz").compile()
    assert sum(each["calls"] for each in result.fused_kernels) == 48 and "triton_poi" in str(result)
