"""`stepscope.benchmark`. Times come from a clock that the functions under test move themselves."""

import dataclasses
import json
import os
import pickle
import random
import runpy
import sys
import tempfile
import time
from itertools import count, groupby

import numpy as np
import pytest
import torch
from torch import nn

import stepscope
from programs import MS, record
from results import mismatches
from stepscope import StepscopeError
from stepscope.analyses.timings import median_interval
from stepscope.benchmarking import timing
from stepscope.benchmarking.result import BenchmarkData
from stepscope.benchmarking.timing import ratio_figures, time_figures
from support import ROOT, warning_counts

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def quick(*arguments, **options):
    return stepscope.benchmark(*arguments, **{"repeats": 6, "warmup": 1, "operators": False} | options)


def leaf(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).requires_grad_()


def acting(forward=None, backward=None, gradient=lambda upstream: 2 * upstream):
    """Doubles its input, and calls these on the way."""

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            forward and forward()
            return 2 * x

        @staticmethod
        def backward(context, upstream):
            backward and backward()
            return gradient(upstream)

    return Double.apply


def failed(check):
    return [row.name for row in check.outputs + check.gradients if not row.passed]


class Clock:
    def __init__(self):
        self.now = self.cost_of_reading = 0

    def read(self):
        self.now += self.cost_of_reading
        return self.now

    def spend(self, nanoseconds):
        self.now += nanoseconds

    def taking(self, forward, backward=0):
        return acting(lambda: self.spend(forward), lambda: self.spend(backward))


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter_ns", clock.read)
    return clock


# The ranks are those of the sign test's tables.
@pytest.mark.parametrize(("size", "ranks"), [(5, None), (6, (1, 6)), (9, (2, 8)), (10, (2, 9)), (20, (6, 15))])
def test_the_interval_of_a_median(size, ranks):
    assert median_interval(range(size, 0, -1)) == ranks


def test_figures_worked_by_hand():
    rounds = [[10, 20, 30, 900], [40] * 4, [50] * 4, [60] * 4, [70] * 4, [10, 80, 80, 500]]
    assert time_figures(rounds, items=11) == {
        "median_ns": 55,
        "low_ns": 25,
        "high_ns": 80,
        "mean_ns": 105,
        "p95_ns": 500,
        "items_per_second": 2e8,
        "samples": 24,
    }
    ratios = ratio_figures([[9], [22], [36], [52], [70], [90]], [[10], [20], [30], [40], [50], [60]])
    assert ratios == {"ratio": 1.25, "ratio_low": 0.9, "ratio_high": 1.5, "within_noise": True}


def test_forward_and_backward_are_timed_apart(clock):
    result = quick(clock.taking(2 * MS, 6 * MS), leaf(8, 3), repeats=45)
    assert [result[key].median_ns for key in ("forward", "backward", "total")] == [2 * MS, 6 * MS, 8 * MS]
    assert (result.forward.items_per_second, result.total.items_per_second) == (4000, 1000)
    assert (result.forward.samples, result.rounds, result.forward.p95_ns) == (45, 20, 2 * MS)
    assert quick(clock.taking(2 * MS), leaf(8, 3), items=100).forward.items_per_second == 50_000


def test_real_sleeps_are_seen():
    result = quick(acting(lambda: time.sleep(0.002), lambda: time.sleep(0.004)), leaf(2))
    assert result.forward.low_ns >= 2 * MS
    assert result.backward.low_ns >= 4 * MS


def test_what_cannot_be_known_is_null(clock):
    result = quick(lambda: clock.spend(MS), repeats=5)
    assert result.forward.median_ns == MS
    assert {result.forward[key] for key in ("low_ns", "high_ns", "p95_ns", "items_per_second", "ratio")} == {None}
    assert (result.backward, result.total, result.check, result.passed) == (None, None, None, None)


def test_slow_first_calls_are_not_timed(clock):
    calls = count()
    result = stepscope.benchmark(lambda: clock.spend(9000 * MS if next(calls) < 5 else MS), operators=False)
    assert result.forward.mean_ns == MS


@pytest.mark.parametrize(("call", "rounds", "samples"), [(25 * MS, 20, 40), (3000 * MS, 10, 10)])
def test_the_time_budget(clock, call, rounds, samples):
    result = stepscope.benchmark(lambda: clock.spend(call), seconds=1, operators=False)
    assert (result.rounds, result.forward.samples) == (rounds, samples)


def test_a_call_as_short_as_reading_the_clock(clock):
    clock.cost_of_reading = 100
    result = quick(lambda: clock.spend(100))
    assert (result.forward.median_ns, result.calls_per_sample) == (101, 100)
    assert "mean of 100 calls" in str(result)


def test_drift_hits_all_variants_alike(clock):
    order = []

    def slowing(name, factor):
        return lambda: (order.append(name), clock.spend(factor * (20 * MS + len(order) * MS // 10)))

    result = quick({"a": slowing("a", 1), "same": slowing("same", 1), "twice": slowing("twice", 2)}, repeats=20)
    assert [name for name, _ in groupby(order[-6:])] == ["a", "same", "twice", "same", "a"]
    assert result["same"].forward.ratio == pytest.approx(1, abs=0.005)
    assert result["twice"].forward.ratio == pytest.approx(2, abs=0.02)
    assert [each.forward.within_noise for each in result.variants.values()] == [None, True, False]
    assert "Within noise of a: same\n" in f"{result}\n"


def test_every_device_in_use_is_waited_for(clock, monkeypatch):
    queued, generator = {0: 0, 1: 0, 2: 50 * MS}, []

    def launch(device, nanoseconds):
        queued[device] += nanoseconds

    def synchronize(device):
        assert device.index != 1, "this would create a context on a device that the program does not use"
        clock.spend(queued[device.index])
        queued[device.index] = 0

    stand_ins = {
        "is_initialized": lambda: True,
        "device_count": lambda: 3,
        "memory_reserved": lambda device: 0 if device == 1 else 512,
        "synchronize": synchronize,
        "get_device_name": lambda device: "Fake",
        "get_rng_state_all": lambda: "the program's",
        "set_rng_state_all": generator.append,
        "manual_seed_all": generator.append,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    result = quick(acting(lambda: launch(0, 3 * MS), lambda: launch(2, 7 * MS)), leaf(2))
    assert (result.forward.mean_ns, result.backward.mean_ns) == (3 * MS, 7 * MS)
    assert result.accelerators == ["cuda:0 (Fake)", "cuda:2 (Fake)"]
    assert (len(set(generator)), generator[-1]) == (7, "the program's")


def test_an_unused_gpu_is_left_alone(monkeypatch):
    for name in ("synchronize", "memory_reserved", "get_rng_state_all", "manual_seed_all", "is_available"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: pytest.fail(f"{name} was called"))
    assert quick(torch.relu, leaf(2), reference=torch.relu).accelerators == []


def test_the_programs_state_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    model[0].weight.grad = gradient = torch.ones(3, 3)
    x, before = leaf(4, 3), {name: value.clone() for name, value in model.state_dict().items()}
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    assert quick(model, x, reference=model, operators=True).passed
    drawn = torch.rand(()), random.random(), np.random.rand()
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    assert drawn == (torch.rand(()), random.random(), np.random.rand())
    assert model[0].weight.grad is gradient and gradient.eq(1).all()
    assert (x.grad, model[0].bias.grad) == (None, None)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_function_that_works_in_place():
    x = torch.tensor([1.0, 2.0])
    result = quick({"in place": lambda x: x.add_(1), "plain": lambda x: x + 1}, x, reference="plain")
    assert result.passed
    assert warning_counts(result) == {"input_changed": 1}
    assert x.tolist() == [1, 2]


@pytest.mark.parametrize("is_captured", [False, True])
def test_backward_ends_at_a_tensor_with_a_history(clock, is_captured):
    weight = leaf(3)
    hidden = clock.taking(0, 500 * MS)(weight).exp()
    own = clock.taking(MS, 2 * MS)
    result = quick(lambda: own(hidden)) if is_captured else quick(lambda batch: own(batch["x"]), {"x": hidden})
    assert result.backward.mean_ns == 2 * MS
    hidden.sum().backward()
    torch.testing.assert_close(weight.grad, 2 * (2 * weight).exp())


def test_backward_reaches_captured_parameters_and_leaves_made_in_the_call(clock):
    weight, step = nn.Parameter(torch.ones(2)), clock.taking(MS, 2 * MS)

    @dataclasses.dataclass
    class Output:
        parts: object

    result = quick(lambda: Output({"a": [step(weight)], "b": (None, step(leaf(2)), torch.ones(1))}))
    assert result.backward.median_ns == 4 * MS


def test_without_backward():
    result = quick(acting(backward=lambda: pytest.fail("backward ran")), leaf(2), backward=False)
    assert result.backward is None
    assert warning_counts(result) == {"graph_recorded": 1}


def test_stochastic_variants_draw_the_same_numbers(clock):
    drawn = {"a": [], "b": []}

    def noisy(name):
        def function(x):
            drawn[name].append(random.random())
            clock.spend(20 * MS)
            return nn.functional.dropout(x) * np.random.rand()

        return function

    assert quick({name: noisy(name) for name in drawn}, leaf(50), reference="a").passed
    assert drawn["a"][-6:] == drawn["b"][-6:]
    assert len(set(drawn["a"][-6:])) == 6


def test_a_wrong_output_is_reported():
    def wrong(x):
        return {"same": x, "off": x + torch.tensor([0, 0.25, 0])}

    result = quick({"[bold]x": wrong}, torch.ones(3), reference=lambda x: {"off": x, "same": x})
    assert (result.passed, failed(result.check), result.check.max_output_error) == (False, ["output['off']"], 0.25)
    assert "FAILED" in str(result)
    with pytest.raises(AssertionError, match=r"\[bold\]x, output\['off'\]: 1 of 3 values differ, by up to 0.25"):
        result.assert_close()
    assert quick(wrong, torch.ones(3), reference=lambda x: (x, x), atol=0.3).assert_close().passed
    with pytest.raises(AssertionError, match="nothing was checked"):
        quick(wrong, torch.ones(3)).assert_close()


@pytest.mark.parametrize(
    ("actual", "expected", "problem"),
    [
        (torch.ones(3, 1), torch.ones(3), "shape [3, 1], but the reference has [3]"),
        ((torch.ones(3), torch.ones(3)), torch.ones(3), "2 values, but the reference has 1"),
        (torch.tensor([torch.nan, 1]), torch.tensor([torch.nan, 1]), "1 of 2 values differ, 1 by NaN or infinity"),
        (torch.ones(1), torch.tensor([torch.inf]), "1 of 1 values differ, 1 by NaN or infinity"),
        (torch.tensor([2**60]), torch.tensor([2**60 + 1]), "1 of 1 values differ"),
        (torch.full([2], 2e-9), torch.full([2], 1e-9), "2 of 2 values differ"),
        (torch.tensor([-1e9, 2]), torch.tensor([-1e9, 1]), "1 of 2 values differ"),
        (torch.tensor([1.01]), torch.ones(1), "1 of 1 values differ"),
        (torch.tensor([1.01]).bfloat16(), torch.ones(1), None),
        (torch.tensor([-torch.inf, 1]), np.array([-np.inf, 1]), None),
        (torch.eye(2).to_sparse(), torch.eye(2), None),
        (torch.tensor(1j), 1j, None),
        (torch.ones(0), torch.ones(0), None),
    ],
)
def test_what_counts_as_close(actual, expected, problem):
    result = quick(lambda: actual, reference=lambda: expected)
    assert (result.check.outputs[0].problem, result.passed) == (problem, problem is None)
    json.dumps(result, allow_nan=False)


def test_a_wrong_gradient_that_ones_would_hide():
    variants = {"right": acting(), "wrong": acting(gradient=lambda upstream: 2 * upstream.flip(0))}
    result = quick(variants, leaf(5), reference=lambda x: 2 * x)
    assert (failed(result["right"].check), failed(result["wrong"].check)) == ([], ["args[0]"])
    assert (result["wrong"].check.max_output_error, result["right"].check.max_gradient_error) == (0, 0)
    assert "wrong, gradient of args[0]: 4 of 5 values differ" in str(result)


def test_gradients_that_are_missing_or_of_captured_tensors():
    x, weight = leaf(3), leaf(2, 3)
    assert failed(quick(lambda a, b: a * b.detach(), x, weight, reference=torch.mul).check) == ["args[1]"]
    wrong = acting(gradient=lambda upstream: upstream)
    result = quick(lambda: wrong(weight), reference=lambda: 2 * weight)
    assert failed(result.check) == ["captured tensor [2, 3]"]


def test_copies_of_a_module_are_compared_by_parameter_name():
    def model():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))

    x, tampered = leaf(4, 3, 8, 8), model()
    tampered[1].weight.register_hook(lambda gradient: gradient * 1.01)
    variants = {
        "eager": model(),
        "channels last": (model(), x.to(memory_format=torch.channels_last)),
        "scripted": torch.jit.script(model()),
        "double": (model().double(), x.double()),
        "tampered": tampered,
    }
    result = quick(variants, x, reference="eager")
    assert [failed(each.check) for each in list(result.variants.values())[1:]] == [[], [], [], ["1.weight"]]
    assert [row.name for row in result["double"].check.gradients] == [
        "args[0]",
        "0.weight",
        "0.bias",
        "1.weight",
        "1.bias",
    ]
    assert result.warnings == []


def test_a_numpy_reference_with_its_own_backward():
    def forward(x, *, power):
        assert type(x) is np.ndarray
        return x**power, x.sum(0)

    def check(backward):
        options = {"kwargs": {"power": 3}, "reference": forward, "reference_backward": backward, "numpy": True}
        return quick(lambda x, *, power: (x**power, x.sum(0)), leaf(4, 3), **options)

    assert check(lambda upstream, x, power: upstream[0] * power * x**2 + upstream[1]).passed
    assert failed(check(lambda upstream, x, power: upstream[0] * power * x**2).check) == ["args[0]"]
    unchecked = check(None)
    assert (unchecked.check.gradients, warning_counts(unchecked)) == ([], {"gradients_unchecked": 1})
    with pytest.raises(StepscopeError, match=r"returned 2 gradients.*args\[0\]"):
        check(lambda upstream, x, power: (x, x))


def test_operator_tables_are_per_call_and_per_direction(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path / "cache"))
    weight = torch.ones(3, 3)
    variants = {"two": lambda x: (x @ weight @ weight).tanh(), "sine": torch.sin}
    result = quick(variants, leaf(5, 3), operators=True, by_shape=True)

    def calls(rows):
        return {row.name: row.calls for row in rows}

    forward, backward = calls(result["two"].forward.operators), calls(result["two"].backward.operators)
    assert (forward["aten::mm"], forward["aten::tanh"]) == (2, 1)
    assert (backward["aten::mm"], backward["aten::tanh_backward"]) == (2, 1)
    assert not {"aten::tanh", "aten::matmul", "aten::randn", "aten::cos"} & set(backward)
    assert [(row.name, row.input_shapes) for row in result["sine"].forward.operators] == [("aten::sin", [[5, 3]])]
    assert not any(name.startswith("stepscope") for name in os.listdir(tmp_path))
    assert not (tmp_path / "cache").exists()


def test_timed_calls_are_not_profiled_and_slowed_tables_say_so(clock):
    def function(x):
        clock.spend(500 * MS if torch.autograd._profiler_enabled() else 1)
        return x.sin()

    result = quick(function, torch.ones(3), operators=True)
    assert result.forward.mean_ns == 1
    assert warning_counts(result) == {"operators_slowed": 1}


def test_the_result_is_data_and_prints_within_80_columns(clock):
    variants = {"[red]first": clock.taking(2 * MS, MS), "long " * 20: clock.taking(3 * MS, MS)}
    result = quick(variants, leaf(8), reference="[red]first", repeats=20, operators=True)
    assert json.loads(json.dumps(result)) == pickle.loads(pickle.dumps(result)) == result
    assert mismatches(result, BenchmarkData) == []
    assert not hasattr(result, "forward")
    lines = str(result).splitlines()
    assert max(map(len, lines)) <= 80
    assert " ".join(lines[3].split()) == "[red]first 2.00 ms 2.00-2.00 ms 2.00 ms 4,000"
    assert lines[4].endswith("1.50x (1.50-1.50)")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backward": True}, "backward cannot be timed for 'relu': no output requires grad"),
        ({"repeats": 0}, "repeats must be a whole number, 1 or more"),
        ({"seconds": 1}, "seconds or repeats, not both"),
        ({"items": "many"}, "items must be a number"),
        ({"atol": 1}, "need a reference"),
        ({"reference": "eager"}, "'eager' is none of the variants: relu"),
        ({"reference": 3}, "'reference' must be a function"),
        ({"reference": lambda x: None}, "returned no tensor"),
        ({"reference": lambda x: x.astype(float)}, "pass numpy=True"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(StepscopeError, match=message):
        quick(torch.relu, torch.ones(2), **options)


def test_an_error_names_its_variant_and_leaves_the_profiler_free():
    def under_the_profiler(x):
        return x / 1 if not torch.autograd._profiler_enabled() else 1 / 0

    for broken in (lambda x: 1 / 0, acting(backward=lambda: 1 / 0), under_the_profiler):
        with pytest.raises(StepscopeError, match="'broken' raised ZeroDivisionError") as caught:
            quick({"fine": torch.relu, "broken": broken}, leaf(2), operators=True)
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert not torch.autograd._profiler_enabled()


def test_a_function_that_runs_backward_itself():
    def step(x):
        loss = x.exp().sum()
        loss.backward()
        return loss

    with pytest.raises(StepscopeError, match="pass backward=False"):
        quick(step, leaf(2))
    assert quick(step, leaf(2), backward=False).forward.samples == 6


def test_a_running_profile_is_an_error():
    with stepscope.profile(), pytest.raises(stepscope.ProfilerBusy):
        quick(torch.relu, torch.ones(2))


@pytest.mark.slow
def test_under_stepscope_run(tmp_path):
    run = record(
        tmp_path,
        """
        import stepscope
        from stepscope.capture import current
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for number, (batch,) in enumerate(batches(12)):
            model(batch).sum().backward()
            optimizer.step()
            if number == 5:
                def function(x):
                    assert "duckdb" not in sys.modules and "rich" not in sys.modules
                    return model(x).sin()
                result = stepscope.benchmark(function, batch, repeats=6)
                assert {row.name: row.calls for row in result.forward.operators}["aten::addmm"] == 2
        stepscope.pause()
        stepscope.benchmark(model, batch, repeats=1, operators=False)
        assert current.watch.paused
        """,
        *("--window-start", "4", "--window-steps", "4"),
    )
    assert run.kinds == "t" * 12
    assert (run.calls("aten::addmm"), run.calls("aten::sin")) == (8, 0)


def example(name, flags, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, "--seconds", "0.02", *flags.split()])
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["result"]


def test_the_layer_norm_example(monkeypatch, capsys):
    result = example("layer_norm", "--rows 16 --width 32", monkeypatch)
    assert [[row.passed for row in each.check.gradients] for each in result.variants.values()] == [[True] * 3] * 2
    assert "aten::native_layer_norm_backward" in capsys.readouterr().out


def test_the_cpu_inference_example(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "intel_extension_for_pytorch", None)
    result, printed = example("cpu_inference", "--batch 2 --size 16", monkeypatch), capsys.readouterr().out
    assert "Skipped intel_bf16" in printed
    assert ("mkldnn" in result.variants) == torch.backends.mkldnn.is_available()
    assert {"eager", "channels_last", "frozen", "bf16"} <= set(result.variants)
    assert {(each.items_per_call, each.backward) for each in result.variants.values()} == {(2, None)}
