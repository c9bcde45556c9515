"""The examples of the Python interface do what they say."""

import runpy
import sysconfig

import pytest
import torch

from profiles import calls, sql
from support import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def run(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_a_custom_function(capsys):
    example = run("custom_function")
    assert (calls(example["profile"])["Swish.forward"], calls(example["profile"])["Swish.backward"]) == (10, 10)
    assert "Swish.backward" in capsys.readouterr().out


def test_traced_and_scripted_models(capsys):
    counted, printed = calls(run("torchscript")["profile"]), capsys.readouterr().out
    for name in ("scripted model", "traced model", "scripted function", "traced function"):
        assert counted[name] == 5
        assert name in printed


@pytest.mark.slow
def test_a_compiled_extension(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=":")  # for ninja
    example = run("fused_operator")
    query = "SELECT name, count(*), min(shapes), min(line) FROM events WHERE name LIKE 'fused%' GROUP BY 1 ORDER BY 1"
    assert sql(example["profile"], query) == [
        ("fused_operator.adam", 5, "[[256, 256], [256, 256], [256, 256], [256, 256], [], []]", 23),
        ("fused_operator.layer_norm", 5, "[[512, 256], []]", 22),
    ]
    fused, x = example["fused"], example["x"]
    torch.testing.assert_close(fused.layer_norm(x, 1e-5), torch.nn.functional.layer_norm(x, [256]))

    ours, theirs = torch.ones(3), torch.ones(3, requires_grad=True)
    theirs.grad = torch.tensor([1.0, -2, 0.5])
    fused.adam(ours, theirs.grad, torch.zeros(3), torch.zeros(3), 1, 0.1)
    torch.optim.Adam([theirs], lr=0.1).step()
    torch.testing.assert_close(ours, theirs.detach())


@pytest.mark.slow
def test_pausing_across_epochs(capsys):
    profile = run("pause_resume")["profile"]
    assert sql(profile, "SELECT list(step ORDER BY step) FROM steps") == [([*range(8, 16), *range(24, 32)],)]
    assert sql(profile, "SELECT list(arguments) FROM annotations") == [(["[1]", "[3]"],)]
    assert calls(profile)["Optimizer.step#Adam.step"] == 16
    assert "16 training steps" in capsys.readouterr().out
