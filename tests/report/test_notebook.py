"""What a notebook shows, and conversion to Arrow and pandas."""

import json
import sys

import pytest
from IPython.core.formatters import DisplayFormatter

import stepscope
from made_steps import US, profile_of
from report.pages import MARKUP, waiting_for_the_gpu
from support import ROOT


@pytest.fixture
def profile(tmp_path):
    return waiting_for_the_gpu(tmp_path)


def displayed(show, folder, value):
    formats, _ = DisplayFormatter().format(value)
    (folder / "cell.html").write_text(f'<meta charset="utf-8">{formats["text/html"]}')
    return show(folder / "cell.html").page


@pytest.mark.slow
def test_a_profile_shows_its_summary_with_findings_and_tables(show, tmp_path, profile):
    page = displayed(show, tmp_path, profile)
    assert page.locator("p").first.inner_text().startswith("Verdict: ")
    assert "5 training steps, 3.21 ms each" in page.inner_text("body")
    assert "input_wait" in page.inner_text("body")
    assert page.locator("tbody tr").first.locator("td").all_inner_texts()[:3] == ["input", "1.00 ms", "31%"]


def test_a_long_table_is_cut_and_names_stay_text(show, tmp_path):
    profile = profile_of(tmp_path, lambda timeline: [timeline.host(100 - n, f"{MARKUP}{n}") for n in range(70)])
    page = displayed(show, tmp_path, profile.ops())
    assert page.locator("td").first.inner_text() == f"{MARKUP}0"
    assert page.locator("tbody tr").count() == 60 and "The first 60 of 71 rows" in page.inner_text("body")


def test_results_and_tables_convert_without_loss(profile):
    steps = profile.steps().to_pandas()
    assert steps["duration_ns"].tolist() == [3206 * US] * 5
    assert str(profile.ops().to_pandas()["flops"].dtype) == "Int64"  # though no value is known
    assert list(steps.columns) == profile.steps().columns
    assert profile.summary().to_pandas()["kind"].tolist() == [each["kind"] for each in profile.summary().findings]
    assert profile.to_arrow("device_events")["duration_ns"].to_pylist() == [2000 * US, 100 * US] * 5
    assert profile.diff(profile).to_arrow()["section"][0].as_py() == "step"
    odd = profile.sql("FROM (VALUES (1700000000000000001, 1::HUGEINT << 70), (NULL, NULL)) odd(ns, flops)").to_pandas()
    assert (odd["ns"][0], odd["flops"][0]) == (1700000000000000001, 2.0**70)


def test_every_result_of_a_gpu_run_converts():
    profile = stepscope.load(ROOT / "tests" / "fixtures" / "demo-on-h200")
    for name in ("steps", "ops", "modules", "kernels", "lines", "device", "memory", "whatif"):
        result = getattr(profile, name)()
        assert result.to_pandas().shape == (len(result.rows), len(result.columns)), name
    by_shape = profile.ops(by_shape=True)
    assert json.loads(by_shape.to_arrow()["input_shapes"][0].as_py()) == by_shape.rows[0]["input_shapes"]
    assert len(profile.to_pandas()) == profile.sql("SELECT count(*) AS events FROM events").rows[0]["events"]


def test_what_cannot_be_converted_says_why(profile, monkeypatch):
    with pytest.raises(stepscope.StepscopeError, match=r"no table 'event'; use one of .*events"):
        profile.to_arrow("event")
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(stepscope.StepscopeError, match="pip install pandas"):
        profile.steps().to_pandas()
