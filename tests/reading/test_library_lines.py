"""The time of a call into a library goes on to that library's lines, and stops short of torch."""

import pytest

import stepscope
from made_logs import MS, Part, run_of, step
from properties.one_clock import assert_one_clock
from reading.made_traces import PID, US, annotation, call, frame, kernel, load, op
from stepscope.analyses.common.stacks import StackFrame, library_line
from stepscope.contract.layout import Call
from support import TRACES, needs_traces

MODEL = "transformers/models/toy/modeling_toy.py"


def training_step(number, backward_thread):
    """1000 us in one call. Attention has 100 and the Mlp 200, and their backward 150 and 450 with the kernels below."""
    at, link = 1000 * number, 10 * number

    def layer(name, line, start, length, sequence, on_device):
        return [
            frame(f"nn.Module: {name}_0", start, length),
            frame("torch/nn/modules/module.py(1): _call_impl", start, length),
            frame(f"{MODEL}({line}): forward", start, length),
            frame("torch/nn/functional.py(7): linear", start + 10, length - 20),
            op("aten::mm", start + 20, length - 40, **{"Sequence number": link + sequence}),
            call(start + 30, 5, link + sequence),
            kernel(start + 40, on_device, link + sequence),
        ]

    def node(start, length, sequence, on_device):
        numbers = {"Sequence number": link + sequence, "Fwd thread id": 1}
        return [
            op("autograd::engine::evaluate_function: MmBackward0", start, length, backward_thread, **numbers),
            call(start + 10, 5, link + 2 + sequence, tid=backward_thread),
            kernel(start + 20, on_device, link + 2 + sequence),
        ]

    return [
        annotation(f"ProfilerStep#{number}", at, 1000),
        frame("train.py(3): main", at, 1000),
        frame("transformers/trainer.py(50): train", at, 1000),
        *layer("Attention", 10, at, 100, 1, 30),
        *layer("Mlp", 20, at + 100, 200, 2, 10),
        frame("accelerate/accelerator.py(9): backward", at + 300, 600),
        frame("torch/autograd/__init__.py(5): backward", at + 300, 600),
        *node(at + 300, 450, 2, 20),
        *node(at + 750, 150, 1, 60),
        call(at + 880, 5, link + 5, tid=backward_thread),
        kernel(at + 900, 40, link + 5, "ncclKernel_AllReduce", stream=9),
    ]


def trace(folder, backward_thread=PID):
    return load(folder, [event for number in range(3) for event in training_step(number, backward_thread)])


@pytest.mark.parametrize("backward_thread", [PID, PID + 1])
def test_a_trace_gives_backward_and_kernels_to_the_librarys_forward(tmp_path, backward_thread):
    profile = trace(tmp_path, backward_thread)
    result = profile.lines(libraries=True)
    found = {row["function"]: (row["per_step_ns"], row["backward_ns"], row["device_ns"]) for row in result.rows}
    assert found == {  # The all-reduce is in none of them.
        "Mlp.forward": (650 * US, 3 * 450 * US, 3 * 30 * US),
        "Attention.forward": (250 * US, 3 * 150 * US, 3 * 90 * US),
        "train": (100 * US, 0, 0),
    }
    assert result.libraries == {"share": 1, "backward_share": 0, "lacks_device": False, "samples": None}
    assert [(row["file"], row["time_ns"]) for row in profile.lines().rows] == [("train.py", result.total_ns)]


@pytest.mark.slow
def test_the_summary_and_the_report_go_on_into_the_library(tmp_path):
    profile = trace(tmp_path)
    summary = profile.summary()
    assert [(row["line"], row["phase"], row["share"]) for row in summary.library_calls] == [
        (20, "forward", 0.65),
        (10, "forward", 0.25),
        (50, "other", 0.1),
    ]
    assert [(row["line"], row["amount_ns"]) for row in summary.device_library_calls] == [(10, 90 * US), (20, 30 * US)]
    assert "Lines in transformers, by device time" in str(summary) and "cannot" not in str(summary)
    profile.report(page := tmp_path / "report.html")
    assert "modeling_toy.py:20 in Mlp.forward" in page.read_text()
    assert_one_clock(profile)


@pytest.mark.parametrize("device", ["CPU", "NVIDIA H100"])
def test_a_run_says_what_its_samples_cannot_split(tmp_path, device):
    parts = [Part(Call.FORWARD, "library", 30, 1), Part(None, "python", 10, 1), Part(Call.BACKWARD, "backward", 60, 1)]
    profile = run_of(tmp_path, [parts] * 20, device_name=device)
    rows = profile.lines(libraries=True).rows
    assert [(row["library"], row["function"], row["per_step_ns"]) for row in rows] == [
        (None, "<module>", 60 * MS),
        ("store", "retry", 30 * MS),
        (None, "encode", 10 * MS),
    ]
    summary = profile.summary()
    assert [(row["library"], row["share"]) for row in summary.library_calls] == [("store", 0.3)]
    text = " ".join(str(summary).split())
    assert "Samples cannot split backward (60%)" in text and ("the GPU's work" in text) == (device != "CPU")


def test_a_program_that_calls_only_torch_has_no_list_of_libraries(tmp_path):
    summary = run_of(tmp_path, [step()] * 20).summary()
    assert summary.lines[0]["share"] == 1 and (summary.library_calls, summary.libraries) == ([], None)


@pytest.mark.parametrize(
    "inner",
    [
        StackFrame("linear", "/env/lib/python3.11/site-packages/torch/nn/functional.py"),
        StackFrame("deepcopy", "/usr/lib/python3.11/copy.py"),
        StackFrame("__exit__", "contextlib.py"),
        StackFrame("get", "<frozen os>"),
        StackFrame("<built-in function linear>"),
        StackFrame("call", f"ab/c{'a' * 51}.py"),
        StackFrame("Parameter.__torch_function__", "vllm/parameter.py"),
    ],
)
def test_internals_count_for_the_librarys_line_that_called_them(inner):
    model, own = StackFrame("forward", f"/env/lib/python3.11/site-packages/{MODEL}"), StackFrame("f", "a.py", 1, True)
    assert library_line([own, model, inner]) == model
    assert library_line([model, own, inner]) is None


@needs_traces
def test_qwens_library_lines_agree_with_its_classes():
    profile = stepscope.load(TRACES / "kineto" / "tl-h100-qwen.json.gz")
    by_line = {row["function"]: row["device_ns"] for row in profile.lines(libraries=True).rows}
    by_class = {row["type"]: row["forward_device_ns"] for row in profile.modules(by="class").rows}
    assert [by_line[f"{name}.forward"] for name in ("Qwen2MLP", "Qwen2RMSNorm")] == [
        by_class["Qwen2MLP"],
        by_class["Qwen2RMSNorm"],
    ]
