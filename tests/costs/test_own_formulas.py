"""Formulas that users register."""

import json
import types

import pytest
import torch

import stepscope
from reading import made_traces as made
from reading.terminal import command, refusal
from stepscope.costs.user import REGISTERED
from support import stepscope as run_command
from support import stepscope_json, warning_counts

PEAK = "fp32=1T,bandwidth=100G"
FORMULA = """
import stepscope

@stepscope.formula("my::scale")
def scale(x, times):
    return stepscope.Cost(flops=times * x.numel(), bytes=2 * x.nbytes)
"""
PROGRAM = """
import torch

@torch.library.custom_op("my::scale", mutates_args=())
def operator(x: torch.Tensor, times: int) -> torch.Tensor:
    return x * times

operator(torch.ones(5, 2), 3)
operator(torch.ones(7), 1)
"""


@pytest.fixture(autouse=True)
def forgotten_afterwards():
    yield
    REGISTERED.clear()


def work(result):
    return {row["name"]: (row["flops"], row["bytes"]) for row in result["rows"] if row["flops"]}


def scaling(folder):
    inputs = {"Input Dims": [[5, 2], []], "Input type": ["float", "Scalar"], "Concrete Inputs": ["", "3"]}
    return made.write(folder / "trace.json", [made.op("my::scale", 0, 10, **inputs)])


@pytest.mark.slow
def test_a_run_keeps_what_the_programs_formulas_gave(tmp_path):
    (tmp_path / "program.py").write_text(FORMULA + PROGRAM)
    assert run_command("run", "-o", tmp_path / "run", "--window-start", "0", tmp_path / "program.py").returncode == 0
    (tmp_path / "program.py").unlink()
    assert work(stepscope_json("ops", tmp_path / "run")) == {"my::scale": (37, 136)}  # and not the mul inside it


def test_a_wrapped_extension_can_count_towards_mfu(tmp_path):
    extension = types.ModuleType("größe")
    extension.project = lambda x, weight, label: torch.from_numpy(x.numpy() @ weight.numpy())

    @stepscope.formula("größe.project", matrix=True)
    def project(x, weight, label):
        return 2 * x.shape[0] * weight.numel(), None

    with stepscope.wrap(extension, "project"), stepscope.profile(tmp_path / "run") as profile:
        extension.project(torch.ones(3, 4), torch.ones(4, 5), 'a "label" {')
    for _ in ("registered here", "stored by the job"):
        loaded = profile.load()
        assert work(loaded.ops(peak=PEAK)) == {"größe.project": (120, None)}
        assert loaded.summary(peak=PEAK).mfu > 0
        REGISTERED.clear()


def test_keyword_arguments_reach_a_formula_in_their_own_places(tmp_path):
    extension = types.ModuleType("extension")
    extension.attend = lambda query, key, dropout=0.5, causal=False: None

    @stepscope.formula("extension.attend")
    def attend(query, key, dropout=0.5, causal=False):
        return query.numel() * (10 if causal else 20), key.numel() * dropout

    with stepscope.wrap(extension, "attend"), stepscope.profile(tmp_path / "run") as profile:
        extension.attend(torch.ones(3), torch.ones(8), causal=True)
        extension.attend(key=torch.ones(8), query=torch.ones(3))
    for _ in ("registered here", "stored by the job"):
        assert made.select(profile.load(), "SELECT flops, bytes FROM costs WHERE family = 'user'") == [(30, 4), (60, 4)]
        REGISTERED.clear()


def test_keywords_that_no_signature_places_get_a_warning():
    extension = types.ModuleType("extension")
    extension.largest = max
    stepscope.formula("extension.largest")(lambda *_: None)
    with stepscope.wrap(extension, "largest"), pytest.warns(stepscope.StepscopeWarning, match="'default'"):
        assert extension.largest([], default=3) == 3


def test_an_annotation_without_arguments_can_have_a_formula(tmp_path):
    stepscope.formula("solve")(lambda: stepscope.Cost(700, 10))
    with stepscope.profile(tmp_path / "run") as profile:
        for annotate in (stepscope.annotate, torch.profiler.record_function):
            with annotate("solve"):
                torch.ones(3).neg()
    for _ in ("registered here", "stored by the job"):
        assert work(profile.load().ops(peak=PEAK)) == {"solve": (1400, 20)}
        REGISTERED.clear()


def test_a_formula_that_fails_costs_only_its_own_figures(tmp_path):
    stepscope.formula("aten::mul")(lambda x, y: 1 / 0)
    stepscope.formula("aten::neg")(lambda x: (-1, 0))
    with pytest.warns(stepscope.StepscopeWarning, match="aten::mul"), stepscope.profile(tmp_path / "run") as profile:
        (-(torch.ones(6) * 2)).abs_()
    REGISTERED.clear()
    ops = profile.load().ops(peak=PEAK)
    assert work(ops) == {"aten::abs": (6, 48)}
    messages = " ".join(each["message"] for each in ops.warnings)
    assert "aten::mul failed: ZeroDivisionError" in messages and "-1 is not an amount" in messages


def test_formulas_from_a_file_apply_to_any_trace_and_are_not_cached(tmp_path):
    (tmp_path / "formulas.py").write_text(FORMULA + "print('noise')")
    trace = scaling(tmp_path)
    assert work(stepscope.load(trace).ops()) == {}
    printed = command("ops", trace, "--formulas", tmp_path / "formulas.py", "--format", "json").out
    assert work(json.loads(printed)) == {"my::scale": (30, 80)}
    REGISTERED.clear()
    assert work(stepscope.load(trace).ops()) == {}


def test_bad_formulas_are_named(tmp_path):
    trace = scaling(tmp_path)
    (tmp_path / "empty.py").write_text("")
    (tmp_path / "broken.py").write_text("def")
    assert "registers no formula" in refusal("ops", trace, "--formulas", tmp_path / "empty.py")
    assert "SyntaxError" in refusal("ops", trace, "--formulas", tmp_path / "broken.py")
    assert "No such file" in refusal("ops", trace, "--formulas", tmp_path / "absent.py")
    with pytest.raises(TypeError, match="name the operator"):
        stepscope.formula(len)
    stepscope.formula("my::scale")(lambda x, times: 30)
    assert warning_counts(stepscope.load(trace).ops()) == {"formula_failed": 1}
