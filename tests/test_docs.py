"""The manual says what the product does."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import reference
from reading.terminal import command, widest
from stepscope.cli.main import TASKS, _parser
from support import PAGES, ROOT, SKILL, stepscope, stepscope_json


@pytest.mark.parametrize("name", reference.NAMES)
def test_a_reference_page_is_what_the_source_declares(name):
    assert (reference.FOLDER / name).read_text() == reference.text_of(name), "run `make docs`"


def test_the_site_builds_without_a_broken_link_and_can_be_searched(tmp_path):
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    configuration = Path(shutil.copy(ROOT / "mkdocs.yml", tmp_path)).read_text()
    build = [sys.executable, "-m", "zensical", "build", "--strict"]
    finished = subprocess.run(build, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    index = json.loads((tmp_path / "site" / "search.json").read_text())["items"]
    assert "recipes/slow-rank/" in {each["location"] for each in index if "straggler" in each["text"]}
    pages = {str(page.relative_to(ROOT / "docs")) for page in (ROOT / "docs").rglob("*.md")}
    assert set(re.findall(r"- (\S+\.md)", configuration)) == pages


def test_the_help_lists_every_command_once_under_a_task(capsys):
    with pytest.raises(SystemExit):
        _parser().parse_args(["--help"])
    text = capsys.readouterr().out
    listed = re.findall(r"^  (\w+)  +[A-Z]", text, re.MULTILINE)
    assert sorted(listed) == sorted(_parser().commands) and widest(text) < 80
    assert re.findall(r"^(\S.*):$", text, re.MULTILINE) == list(TASKS)


def test_the_skill_is_printed_in_the_common_form():
    status, out, err = command("skill")
    assert (status, out, err) == (0, SKILL.read_text(), "")
    header = yaml.safe_load(out.split("---\n")[1])
    assert header.keys() == {"name", "description"} and len(header["description"]) <= 1024
    assert header["name"] == SKILL.parent.name


@pytest.mark.slow
def test_the_demo_shows_its_planted_fault(tmp_path):
    demo = ROOT / "examples" / "train.py"
    assert stepscope("run", "-o", tmp_path / "run", demo, "--epochs", "1").returncode == 0
    summary = stepscope_json("summary", tmp_path / "run")
    assert [(kind["kind"], kind["steps"]) for kind in summary["kinds"]] == [("train", 30), ("eval", 4)]
    lines = stepscope_json("lines", tmp_path / "run")["rows"]
    assert any("ord(character)" in demo.read_text().splitlines()[row["line"] - 1] for row in lines)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_as_plain_markdown(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_files_that_the_guides_name_exist():
    source = [str(path) for folder in ("src", "tests", "benchmarks") for path in (ROOT / folder).rglob("*")]
    text = (ROOT / "docs" / "architecture.md").read_text() + (ROOT / "CONTRIBUTING.md").read_text()
    named = re.findall(r"`([\w/]+\.(?:py|h))`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in source)] == []


def test_the_readme_leads_to_every_page_of_the_manual():
    index = (ROOT / "README.md").read_text() + (ROOT / "docs" / "index.md").read_text()
    manual = [page for page in PAGES if "docs" in page.relative_to(ROOT).parts and page.parent != reference.FOLDER]
    assert manual and [page.name for page in manual if f"{page.name})" not in index] == []


def test_the_benchmarks_that_the_figures_name_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "figures.md").read_text())
    assert named and [name for name in named if not (ROOT / "benchmarks" / name).exists()] == []
