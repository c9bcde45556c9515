"""No saving exceeds its cause or takes the device's own work, and `whatif` accepts every place that is named."""

import random
import shutil
from collections import Counter

import pytest

import stepscope
from findings.promises import ROUNDING, check_promises
from made_steps import US, Timeline
from reading import made_traces as made
from stepscope.contract.units import duration
from support import ROOT, TRACES, needs_traces

PUBLIC = [path for part in ("pairs", "kineto", "nsys", "nvprof", "other") for path in sorted(TRACES.glob(f"{part}/*"))]
PUBLIC += [path for part in ("awkward", "et", "memory", "mxnet") for path in sorted(TRACES.glob(f"{part}/*"))]


def generated(seed):
    """A job whose parts vary from step to step. Returns its timeline, its steps, and each part's time in all."""
    draw, t, spent = random.Random(seed), Timeline(), Counter()

    def upload(length):
        t.copy("aten::to", length, "HtoD (Pageable -> Device)", size=50_000_000)

    def launches(length):
        for number in range(40):
            t.launch(f"my::op{number}", 3 + length // 40, 5)

    parts = {"input_wait": t.load, "python": t.host, "copy": upload, "tiny_ops": launches}
    parts |= {"host_op": lambda length: t.host(length, "aten::randn"), "sync": lambda _: t.copy("aten::item", 2)}
    chosen = {name: draw.choice([500, 5000, 20_000]) for name in parts if draw.random() < 0.6}
    steps, kernel, has_device = draw.randint(3, 12), draw.choice([300, 8000, 30_000]), seed % 4 != 3
    for step in range(steps):
        for line, (name, usual) in enumerate(chosen.items(), 1):
            if (has_device or name in ("input_wait", "python")) and (draw.random() < 0.8 or step == steps // 2):
                began = t.now
                parts[name](round(usual * draw.uniform(0.5, 1.5)))
                t.events.append(made.frame(f"train.py({10 * line}): part{line}", began, t.now - began))
                spent[name] += t.now - began
        t.launch("my::model", 10, kernel) if has_device else t.host(kernel, "my::model")
        spent["model"] += kernel
        t.backward()
        t.end_step()
    return t, steps, spent


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("seed", range(60))
def test_generated_jobs(tmp_path, seed):
    t, steps, spent = generated(seed)
    step_ns = max(t.now, *t.busy_until.values(), 0) * US / steps
    findings = check_promises(made.load(tmp_path, t.events), step_ns)
    for kind in ("input_wait", "python", "host_op"):
        promised = sum(each["saving_high_ns"] for each in findings if each["kind"] == kind)
        assert promised <= spent[kind] * US / steps * ROUNDING + 5 * US, kind
    assert sum(each["saving_high_ns"] for each in findings) <= step_ns * ROUNDING - spent["model"] * US / steps


@needs_traces
@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("path", PUBLIC, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_public_captures(path):
    try:
        profile = stepscope.load(path)
        basis = profile.summary().findings_basis
    except stepscope.StepscopeError:
        pytest.skip("it is refused, as the importers' tests expect")
    findings = check_promises(profile)
    if inputs := [each["saving_high_ns"] for each in findings if each["kind"] == "input_wait"]:
        query = f"""
        SELECT sum(phases.duration_ns) FILTER (phase = 'input') / count(DISTINCT step) AS ns
        FROM phases JOIN steps USING (process, step) WHERE steps.rank = {basis["rank"]} AND steady
        """
        assert sum(inputs) <= profile.sql(query).rows[0]["ns"] * ROUNDING


@pytest.mark.slow
def test_a_run_on_a_gpu(tmp_path):
    profile = stepscope.load(shutil.copytree(ROOT / "tests" / "fixtures" / "demo-on-h200", tmp_path / "run"))
    waiting, launching = check_promises(profile)
    assert waiting["evidence"][0] == f"The host spends {duration(waiting['saving_high_ns'])} a step on input."
    assert launching["kind"] == "tiny_ops"


@needs_traces
@pytest.mark.parametrize(("name", "true_ms"), [("sum-synced", 90), ("copies-blocking", 77)])
@pytest.mark.slow(keep=1)
def test_the_first_finding_of_a_pair_is_what_its_twin_saves(name, true_ms):
    """`PROFILER_SHARE_OF_A_VIEW` was fitted to the first pair, so only the second is independent evidence."""
    first = stepscope.load(TRACES / "pairs" / f"{name}.json.gz").summary().findings[0]
    assert (first["kind"], first["saving_ns"] / 1e6) == ("sync", pytest.approx(true_ms, rel=0.05))
    assert "a step" not in " ".join(first["evidence"]).lower()  # it has none
    assert first["saving_low_ns"] < true_ms * 1e6 < first["saving_high_ns"]
