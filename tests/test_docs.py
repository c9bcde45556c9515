"""The manual says what the product does."""

import re

import pytest

from stepscope.store.schema import OWNER, TABLES
from support import PAGES, ROOT, stepscope, stepscope_json


def tables_page():
    def rows(columns):
        lines = (f"| `{column.name}` | {column.type} | {column.meaning} |\n" for column in columns)
        return "| Column | Type | Meaning |\n|---|---|---|\n" + "".join(lines)

    sections = (
        f"\n## {name}\n\n{table.meaning}\n\n{rows(table.columns[len(OWNER) :])}" for name, table in TABLES.items()
    )
    introduction = "`stepscope sql` queries these, and `stepscope export` writes them. Every table begins with:"
    return f"# Tables\n\n{introduction}\n\n{rows(OWNER)}{''.join(sections)}"


def test_the_tables_page_is_the_schema():
    remedy = "run `PYTHONPATH=tests python tests/test_docs.py > docs/tables.md`"
    assert (ROOT / "docs" / "tables.md").read_text() == tables_page(), remedy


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


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"{page.name}) |" not in readme] == []


if __name__ == "__main__":
    print(tables_page(), end="")
