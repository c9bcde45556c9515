"""What the before-and-after page shows."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from stepscope.analyses.diff.comparison import SIDES, DiffResult, NamedRun, SideName, limit_rows
from stepscope.analyses.diff.parts import PartChange, PartTable
from stepscope.diagnose.summary import Summary
from stepscope.output.columns import ColumnSpec
from stepscope.output.document import with_warnings
from stepscope.output.exports.results import map_strings
from stepscope.output.html.finding_cards import finding_cards
from stepscope.output.html.names import place
from stepscope.output.html.page import PageContent, page
from stepscope.output.html.privacy import without_folders, without_source
from stepscope.output.html.static import static_html
from stepscope.output.html.tables import PageTable, table
from stepscope.output.html.view import Budget, as_notes
from stepscope.output.text import diff as wording
from stepscope.output.text.diff import diff_text
from stepscope.store.database import Row
from stepscope.store.schema import PHASES

_OF_A_PART = (
    ColumnSpec("before_ns", "Before", "ns"),
    ColumnSpec("after_ns", "After", "ns"),
    ColumnSpec("change_ns", "Change", "+ns", has_bar=True),
    ColumnSpec(
        "stands_out",
        "Stands out",
        "yes",
        "It changed unlike the rest of its table, which a slower machine does not explain",
    ),
    ColumnSpec("calls", "Calls", "text"),
    ColumnSpec("line", "Line that changed most", "text"),
)
_MEMORY = (
    ColumnSpec("name", "Memory", "text"),
    ColumnSpec("before_bytes", "Before", "bytes"),
    ColumnSpec("after_bytes", "After", "bytes"),
    ColumnSpec("change_bytes", "Change", "+bytes", has_bar=True),
)

_PLAIN_ROWS = 10


def diff_page(result: DiffResult, runs: Sequence[NamedRun], summaries: Sequence[Summary], is_shared: bool) -> bytes:
    """Make the page. `summaries` are those of each side's first run."""
    scrub: Callable[[str], str] = str
    if is_shared:
        scrub = without_folders((Path(run.name), run.database) for run in runs)
        summaries = [without_source(each) for each in summaries]
    brief: DiffResult = map_strings(limit_rows(result, _PLAIN_ROWS), scrub)
    plain = static_html(with_warnings(diff_text(brief), brief["warnings"]))
    return page(partial(_content, result, summaries, is_shared), plain, scrub)


def _content(result: DiffResult, summaries: Sequence[Summary], is_shared: bool, budget: Budget) -> PageContent:
    headline, *details = (paragraph.text for paragraph in wording.verdict_paragraphs(result))
    if gate := result["gate"]:
        details.append(wording.gate_sentence(gate))
    sides = [_side(result, name, summary, is_shared) for name, summary in zip(SIDES, summaries, strict=True)]
    tables = [_parts(result, key, title, budget) for key, title in wording.TITLES.items() if result[key]]
    if rows := wording.memory_rows(result["memory"]):
        tables.append(_to_scale(table("Memory", rows, _MEMORY, budget.rows), rows, "bytes"))
    view = {
        "verdict": result["verdict"],
        "change": result["change"],
        "change_low": result["change_low"],
        "change_high": result["change_high"],
        "confidence": result["confidence"],
        "per_step": result["per_step"],
        "headline": headline,
        "details": details,
        "threshold": gate["threshold"] if gate else None,
        "sides": sides,
        "tables": tables,
        "caveat": wording.WINDOW_CAVEAT if result["per_step"] else "Figures are totals over each whole capture.",
        "notes": as_notes(result["warnings"]),
    }
    return PageContent(" to ".join(side["name"] for side in sides), {"diff": view}, is_shared=is_shared)


def _side(result: DiffResult, name: SideName, summary: Summary, is_shared: bool) -> Row:
    first, *others = result[name]["sources"]
    phases = {row["name"]: row["before_ns"] if name == "before" else row["after_ns"] for row in result["phases"]}
    return {
        "title": name.title(),
        "name": Path(first).resolve().name + (f" and {len(others)} more" if others else ""),
        "phases": [phases.get(phase, 0) for phase in PHASES],
        "run_means_ns": result[name]["run_means_ns"],
        "findings": finding_cards(Path(first), summary, is_shared),
    }


def _parts(result: DiffResult, key: PartTable, title: str, budget: Budget) -> PageTable:
    rows = [
        {
            **row,
            "label": _function_name(row) if key == "lines" else wording.part_label(row),
            "before_ns": None if row["status"] == "new" else row["before_ns"],
            "after_ns": None if row["status"] == "gone" else row["after_ns"],
            "stands_out": row["stands_out"] or None,
            "calls": wording.calls_text(row),
            "line": row.get("line") and str(row["line"]),
        }
        for row in result[key]
    ]
    title = "Function" if key == "lines" else title
    label = ColumnSpec("label", title, "phase" if key == "phases" else "code")
    return _to_scale(table(title, rows, (label, *_OF_A_PART), budget.rows), rows, "ns")


def _function_name(row: PartChange) -> str:
    return f"{'the top level' if row['function'] == '<module>' else row['function']} in {place(row['file'], None)}"


def _to_scale(shown: PageTable, rows: Sequence[Mapping[str, Any]], unit: str) -> PageTable:
    """A change is drawn against the largest part, so that a trifle does not fill its bar."""
    return {**shown, "full_bar": max(row[f"{side}_{unit}"] or 0 for row in rows for side in SIDES)}
