"""The examples of CONTRIBUTING.md, applied as they stand to a copy of the package."""

import json
import os
import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from made_steps import US, profile_of
from report.conftest import browser, show  # noqa: F401
from support import ROOT, stepscope

BLOCKS = re.findall(r"^```\w+\n(?:#|//|---) (\S+)\n(.*?)^```", (ROOT / "CONTRIBUTING.md").read_text(), re.S | re.M)


def apply_examples(root, folder):
    """A block is a new file, or changes to one that exists."""
    for name, text in BLOCKS:
        if not name.startswith(folder):
            continue
        if (path := root / name).exists():
            hunks, text = text.split("@@\n"), path.read_text()
            for lines in (hunk.splitlines(keepends=True) for hunk in hunks):
                old = "".join(line[1:] for line in lines if line[0] == " ")
                assert text.count(f"\n{old}") == 1, f"{name} has changed around {old!r}"
                text = text.replace(f"\n{old}", "\n" + "".join(line[1:] for line in lines))
        path.write_text(text)


def extended_copy(root):
    shutil.copytree(ROOT / "src", root / "src")
    apply_examples(root, "src/")
    return root


def answer(root, *arguments):
    settings = {"PYTHONPATH": str(root / "src"), "STEPSCOPE_CACHE": str(root / "cache")}
    finished = stepscope(*arguments, env=os.environ | settings)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    return extended_copy(tmp_path_factory.mktemp("extended"))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A trace as the package reads it without the examples."""

    def step(timeline):
        timeline.launch("aten::linalg_cross", 10, 50, **{"Input Dims": [[100, 3]] * 2, "Input type": ["float"] * 2})
        timeline.launch("aten::sort", 10, 10_000, "radix_sort")
        timeline.copy("aten::copy_", 20)
        timeline.backward()

    return profile_of(tmp_path_factory.mktemp("trace"), step, steps=5)


def test_the_importer(extended, tmp_path):
    lines = ["# op log"]
    for step, start in enumerate((1000, 2000, 3000)):
        lines += [f"range {start} {start + 1000} 0 ProfilerStep#{step}", f"op {start + 100} {start + 400} 0 lib::mm"]
        lines += [
            f"launch {start + 200} {start + 250} {step + 1} run",
            f"kernel {start + 300} {start + 900} {step + 1} k",
        ]
    (tmp_path / "log").write_text("\n".join(lines))
    row = json.loads(answer(extended, "ops", tmp_path / "log", "--format", "json"))["rows"][0]
    assert (row["name"], row["self_cpu_ns"], row["self_device_ns"]) == ("lib::mm", 3 * 250, 3 * 600)
    summary = answer(extended, "summary", tmp_path / "log", "--format", "json")
    assert (json.loads(summary)["steps"], json.loads(summary)["step_ns"]) == (3, 1000)
    assert "with_stack" not in summary and "record_shapes" not in summary


def test_the_formula(extended, plain):
    def work(rows):
        return next((row["flops"], row["bytes"]) for row in rows if row["name"] == "aten::linalg_cross")

    rows = json.loads(answer(extended, "ops", plain.source, "--format", "json"))["rows"]
    assert (work(plain.ops().rows), work(rows)) == ((None, None), (5 * 900, 5 * 3 * 1200))


def test_the_finding(extended, plain):
    (found,) = json.loads(answer(extended, "summary", plain.source, "--format", "json"))["findings"]
    assert (plain.summary().findings, found["kind"]) == ([], "sorting")
    assert found["saving_ns"] == pytest.approx(8000 * US, rel=0.01)


@pytest.mark.slow
def test_the_view_needs_no_new_bundle(extended, plain, show, tmp_path):  # noqa: F811
    answer(extended, "report", plain.source, "-o", tmp_path / "page.html")
    report = show(tmp_path / "page.html")
    report.go("Copies")
    assert (report.column("calls"), report.column("time_ns")) == (["5"], ["100 us"])


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / "web" / "node_modules").is_dir(), reason="needs the packages of `make install`")
def test_the_view_with_a_drawing_of_its_own(plain, show, tmp_path):  # noqa: F811
    web = shutil.copytree(ROOT / "web", extended_copy(tmp_path) / "web", symlinks=True)
    apply_examples(tmp_path, "web/")
    for script in ("build", "check"):
        subprocess.run(["npm", "run", "--silent", script], cwd=web, check=True, timeout=120)
    answer(tmp_path, "report", plain.source, "-o", tmp_path / "page.html")
    expect(show(tmp_path / "page.html").go("Copies").locator("h2")).to_have_text("Kinds of copy: 1")
