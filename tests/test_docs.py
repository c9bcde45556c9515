"""The manual says what the product does."""

import re

import pytest

import reference
from support import PAGES, ROOT, stepscope, stepscope_json


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_reference_page_is_what_the_source_declares(name):
    assert (ROOT / "docs" / name).read_text() == reference.PAGES[name](), "run `make docs`"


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_files_that_the_guides_name_exist():
    source = [str(path) for folder in ("src", "tests", "benchmarks") for path in (ROOT / folder).rglob("*")]
    text = (ROOT / "docs" / "architecture.md").read_text() + (ROOT / "CONTRIBUTING.md").read_text()
    named = re.findall(r"`([\w/]+\.(?:py|h))`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in source)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"{page.name}) |" not in readme] == []
