"""FLOPs, MFU and slow operators in the drop-in for `xformers.profiler`."""

import gzip
import json
import logging
import os
import socket
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepscope
import stepscope.compat.xformers as xprof
from profiles import Training, calls, multiply
from stepscope.capture import current
from stepscope.capture.torch_internals.kineto import Kineto
from stepscope.compat.xformers.profiler import analysis
from stepscope.compat.xformers.profiler.session import _Profiler
from stepscope.peaks import measuring
from stepscope.peaks.measuring import MeasuredPeak, measured_peak
from stepscope.peaks.peak import NoPeak

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the figures are worked out for a CPU")

PEAK, BANDWIDTH = 1e12, 1e13  # beyond any CPU, so that no share is capped at 1
BOTH = [(xprof.PyTorchProfiler, 0, 1), (xprof.DetectSlowOpsProfiler, 1, 2)]
KEYS = {"agg", "path", "name", "op", "num", "total_time_ms", "total_flop_count", "total_io_bytes", "Tflops"}
KEYS |= {"is_exact_flop", "mem_bound", "compute_bound"}


@pytest.fixture(autouse=True)
def probes(tmp_path, monkeypatch):
    """An empty cache, and a measurement that takes no time. Gives the session that was running at each."""
    sessions = []

    def probe(hardware, python):
        sessions.append(current.session)
        figures = {"flops": {"fp32": PEAK}, "bandwidth": BANDWIDTH}
        return MeasuredPeak(**hardware._asdict(), **figures, torch_version=str(torch.__version__))

    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(measuring, "_probe", probe)
    return sessions


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


def run(output, schedule, work=multiply):
    with xprof.profile(output, schedule=schedule) as profiler:
        for _ in range(schedule[-1][-1]):
            work()
            xprof.step()
    return profiler


def rows_of(profiler):
    rows = json.loads(Path(dict(profiler.summary)["OpsSummary"]).read_text())
    assert all(row.keys() == KEYS for row in rows)
    return {row["op"] or ".".join(row["path"]): row for row in rows}


def slow_ops(output, work):
    measured_peak(None)
    return rows_of(run(output, [(xprof.DetectSlowOpsProfiler, 0, 1)], work))


def test_the_class_is_where_xformers_had_it():
    from stepscope.compat.xformers.profiler.slow_ops_profiler import DetectSlowOpsProfiler

    assert DetectSlowOpsProfiler is xprof.DetectSlowOpsProfiler is xprof.profiler.DetectSlowOpsProfiler


def test_operators_and_modules_have_their_work_and_their_shares_of_the_peaks(output):
    rows = slow_ops(output, Training())
    assert [path.name for path in output.iterdir()] == ["000001_ops.json"]
    first, flops, moved = rows["addmm_8x16x4"], 2 * 8 * 16 * 4, 4 * (16 + 8 * 4 + 4 * 16 + 8 * 16)
    seconds = first["total_time_ms"] / 1000
    assert [first[key] for key in ("agg", "path", "name", "num")] == ["opname", "Global.0 (x1)", "", 1]
    assert (first["total_flop_count"], first["total_io_bytes"], first["is_exact_flop"]) == (flops, moved, True)
    assert first["Tflops"] == pytest.approx(flops / seconds / 1e12)
    assert first["compute_bound"] == pytest.approx(flops / PEAK / seconds)
    assert first["mem_bound"] == pytest.approx(moved / BANDWIDTH / seconds)
    # Forward, the gradients of the input and of the weight, and the sum that is the gradient of the bias.
    assert rows["Global.2"]["total_flop_count"] == 3 * flops + 8 * 4
    assert [rows["Global.2"][key] for key in ("agg", "path", "name", "op")] == ["module", ["Global", "2"], "2", ""]
    operators = [row for row in rows.values() if row["agg"] == "opname"]
    for key in ("num", "total_flop_count", "total_io_bytes", "total_time_ms"):
        assert rows["Global"][key] == pytest.approx(sum(row[key] or 0 for row in operators))
    assert operators == sorted(operators, key=lambda row: -row["total_time_ms"])


def test_an_operator_without_a_formula_is_listed_with_unknown_work(output):
    @torch.library.custom_op("xformers_test::mystery", mutates_args=())
    def mystery(x: torch.Tensor) -> torch.Tensor:
        return torch.bmm(x, x)

    rows = slow_ops(output, lambda: [mystery(torch.ones(5, 3, 3)) for _ in range(2)])
    row = rows["xformers_test::mystery"]
    assert (row["num"], row["path"], row["is_exact_flop"]) == (2, "Global (x2)", False)
    assert row["total_time_ms"] > 0
    assert all(row[key] is None for key in ("total_flop_count", "total_io_bytes", "Tflops", "mem_bound"))
    assert rows["bmm_15x3x3"]["total_flop_count"] == rows["Global"]["total_flop_count"] == 2 * 2 * 15 * 3 * 3
    assert not rows["Global"]["is_exact_flop"]


def test_several_models_are_kept_apart_and_containers_include_their_modules(output):
    class Critic(nn.Sequential):
        pass

    first, second = nn.Sequential(nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))), Critic(nn.Linear(4, 1))
    rows = slow_ops(output, lambda: second(first(torch.ones(1, 2))))
    assert {name: row["total_flop_count"] for name, row in rows.items() if row["agg"] == "module"} == {
        "Global": 44,
        "Global.Critic": 8,
        "Global.Critic.0": 8,
        "Global.Sequential": 36,
        "Global.Sequential.0": 36,
        "Global.Sequential.0.0": 12,
        "Global.Sequential.0.1": 24,
    }


def test_windows_without_operators(output, probes):
    profiler = run(output, BOTH, lambda: None)
    assert rows_of(profiler) == {}
    assert [value for _, value in profiler.summary[1:5]] == ["unknown"] * 4
    assert probes == []


def test_the_summary_counts_whole_steps_and_mfu_leaves_out_recomputation(output):
    measured_peak(None)
    weight = torch.ones(512, 512, requires_grad=True)
    with xprof.profile(output, schedule=[(xprof.PyTorchProfiler, 0, 9)]) as profiler:
        for _ in range(2):
            result = checkpoint(torch.mm, weight, weight, use_reentrant=True)
            result.backward(result.detach())
            time.sleep(0.01)  # after the last operator, and still part of the step
            xprof.step()
        torch.mm(weight, weight)
    assert [title for title, _ in profiler.summary] == ["Step time (ms)", "TFlop/step", "TFlops", "HFU", "MFU"]
    milliseconds, teraflop, rate, hfu, mfu = (float(value) for _, value in profiler.summary)
    product = 2 * 512**3
    assert teraflop == pytest.approx(4 * product / 1e12, rel=0.01)
    assert 0.99 * milliseconds <= 1000 * teraflop / rate <= 1.01 * (milliseconds + 1)
    assert hfu == pytest.approx(rate * 1e12 / PEAK, abs=0.001)
    assert mfu == pytest.approx(hfu * 3 / 4, abs=0.001)


def test_a_peak_is_measured_only_after_the_stop_and_completes_the_results(output, probes):
    with xprof.profile(output, schedule=[*BOTH, (xprof.PyTorchProfiler, 2, 3)]) as profiler:
        for times in (1, 1, 3):
            multiply(times)
            xprof.step()
        before, row = list(profiler.summary), rows_of(profiler)["mm_4x4x4"]
        assert [value for title, value in before if title in ("HFU", "MFU")] == ["unknown"] * 4
        assert (row["total_flop_count"], row["mem_bound"], row["compute_bound"]) == (128, None, None)
        assert rows_of(profiler)["Global"]["compute_bound"] is None
        assert probes == []
    assert probes == [None]
    for (title, earlier), (also_title, later) in zip(before, profiler.summary, strict=True):
        assert title == also_title
        assert float(later) > 0 if earlier == "unknown" else later == earlier
    assert "unknown" not in profiler.format_summary()
    assert rows_of(profiler)["mm_4x4x4"]["compute_bound"] == pytest.approx(128 / PEAK / row["total_time_ms"] * 1000)

    with xprof.profile(output, schedule=BOTH[:1]) as again:
        multiply()
        xprof.step()
        assert float(dict(again.summary)["MFU"]) > 0
    assert probes == [None]


def test_an_interrupted_job_is_not_kept_waiting_for_a_measurement(output, probes):
    with pytest.raises(KeyboardInterrupt), xprof.profile(output, schedule=BOTH) as profiler:
        multiply()
        xprof.step()
        raise KeyboardInterrupt
    assert (probes, dict(profiler.summary)["MFU"]) == ([], "unknown")


def test_a_failed_measurement_leaves_the_shares_unknown(output, monkeypatch):
    def fail(hardware, python):
        raise NoPeak("no luck")

    monkeypatch.setattr(measuring, "_probe", fail)
    with pytest.warns(stepscope.StepscopeWarning, match="no luck"):
        assert run(output, BOTH[:1]).summary[-2:] == [("HFU", "unknown"), ("MFU", "unknown")]


def test_a_rank_names_its_file_and_measures_nothing(output, monkeypatch, probes):
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    with pytest.warns(stepscope.StepscopeWarning, match="other ranks"):
        profiler = run(output, BOTH[1:])
    name = f"000002_rank1_{socket.gethostname()}_{os.getpid()}.json"
    assert (profiler.summary, probes) == ([("OpsSummary", str(output / "ops" / name))], [])


def test_an_analysis_that_throws_does_not_reach_the_job(output, monkeypatch, caplog):
    monkeypatch.setattr(analysis, "slow_ops_rows", lambda *_: 1 / 0)
    profiler = run(output, BOTH[1:])
    assert profiler.summary == [("TraceAnalysis", "Error")]
    assert [record.exc_info[0] for record in caplog.records if record.levelno == logging.WARNING] == [ZeroDivisionError]
    assert calls(profiler)["aten::mm"] == 1


def test_a_file_that_cannot_be_written_is_a_warning(output):
    (output / "000002_ops.json").mkdir(parents=True)
    with pytest.warns(stepscope.StepscopeWarning, match="Cannot write"):
        assert run(output, BOTH[1:]).summary == []


def as_if_on(monkeypatch, gpu):
    """Every trace has one fp16 product of 4096 cubed, whose kernel takes 0.2 ms, and spans 2 ms with another kernel."""
    inputs = {"Input Dims": [[4096, 4096]] * 2, "Input type": ["c10::Half"] * 2}
    host, device = {"ph": "X", "pid": 1, "tid": 1}, {"ph": "X", "cat": "kernel", "pid": 0, "tid": 7}
    events = [
        host | {"cat": "cpu_op", "name": "aten::mm", "ts": 10, "dur": 9, "args": {"External id": 1, **inputs}},
        host | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": 12, "dur": 1, "args": {"correlation": 5}},
        device | {"name": "gemm", "ts": 100, "dur": 200, "args": {"device": 0, "correlation": 5, "External id": 1}},
        device | {"name": "stray", "ts": 2000, "dur": 100, "args": {"device": 0, "correlation": 6}},
    ]
    trace = json.dumps({"deviceProperties": [{"id": 0, "name": gpu}], "traceEvents": events}).encode()
    monkeypatch.setattr(Kineto, "save", lambda self, path: Path(path).write_bytes(trace))


def test_a_listed_gpu_has_its_published_peaks(output, monkeypatch, probes, caplog):
    as_if_on(monkeypatch, "NVIDIA H200")
    profiler = run(output, BOTH)
    # 0.137 TFLOP in 2 ms, at a peak of 989 TFLOP/s.
    assert [value for _, value in profiler.summary[:5]] == ["2", "0.137", "68.7", "0.069", "0.069"]
    assert any("FLOPs are unknown for 33% of the time" in message for message in caplog.messages)
    rows = rows_of(profiler)
    product = rows["mm_4096x4096x4096"]
    assert product["total_time_ms"] == 0.2
    assert product["compute_bound"] == pytest.approx(2 * 4096**3 / 989e12 / 0.2e-3)
    assert product["mem_bound"] == pytest.approx(3 * 2 * 4096**2 / 4.8e12 / 0.2e-3)
    assert (rows["stray"]["num"], rows["stray"]["total_time_ms"], rows["stray"]["Tflops"]) == (1, 0.1, None)
    assert probes == []


def test_an_unlisted_gpu_has_unknown_shares(output, monkeypatch, probes):
    as_if_on(monkeypatch, "Abacus 9000")
    with pytest.warns(stepscope.StepscopeWarning, match="Abacus 9000.*stepscope peaks --measure"):
        profiler = run(output, BOTH[:1])
    assert [value for _, value in profiler.summary] == ["2", "0.137", "68.7", "unknown", "unknown"]
    assert probes == []


def test_launches_alone_are_not_held_against_the_cpus_peak(output, monkeypatch):
    measured_peak(None)
    monkeypatch.setattr(_Profiler, "has_model_on_a_gpu", True)
    with pytest.warns(stepscope.StepscopeWarning, match="GPU's work was not recorded"):
        assert dict(run(output, BOTH[:1]).summary)["MFU"] == "unknown"


def test_the_rows_of_a_real_gpu_trace_add_up_to_its_work(output, monkeypatch):
    (path,) = (Path(__file__).parent.parent / "fixtures").glob("demo-on-h200/processes/*/window-0.trace.json.gz")
    trace = gzip.decompress(path.read_bytes())
    monkeypatch.setattr(Kineto, "save", lambda self, path: Path(path).write_bytes(trace))
    whole = rows_of(run(output, BOTH[1:]))["Global"]
    events = json.loads(trace)["traceEvents"]
    microseconds = sum(each["dur"] for each in events if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"))
    assert whole["total_time_ms"] == pytest.approx(microseconds / 1000)
    assert 0 < whole["mem_bound"] < 1 and 0 < whole["compute_bound"] < 1


@pytest.mark.parametrize(
    ("value", "decimals", "digits", "text"),
    [(312.46, 1, 3, "312.5"), (0.011, 1, 3, "0.0110"), (0.0456, 3, 1, "0.046"), (0.00004, 3, 1, "0.00004")],
)
def test_a_small_figure_is_not_rounded_to_nothing(value, decimals, digits, text):
    assert analysis.format_figure(value, decimals, digits) == text
