"""The before-and-after page."""

from collections.abc import Sequence
from pathlib import Path

from stepscope.analyses.diff.runs import SIDES
from stepscope.analyses.table import Data
from stepscope.output.html.finding_cards import finding_cards
from stepscope.output.html.sentences import printed_by
from stepscope.output.html.tables import PageColumn, table
from stepscope.output.html.view import Budget, as_notes
from stepscope.output.text import diff as wording
from stepscope.store.database import Row
from stepscope.store.schema import PHASES

_OF_A_PART = (
    PageColumn("before_ns", "Before", "ns"),
    PageColumn("after_ns", "After", "ns"),
    PageColumn("change_ns", "Change", "+ns", has_bar=True),
    PageColumn("stands_out", "Stands out", "yes", "It moved against the rest of its table, which drift does not do"),
    PageColumn("calls", "Calls", "text"),
)
_MEMORY = (
    PageColumn("name", "Memory", "text"),
    PageColumn("before_bytes", "Before", "bytes"),
    PageColumn("after_bytes", "After", "bytes"),
    PageColumn("change_bytes", "Change", "+bytes", has_bar=True),
)
_OF_THE_CHANGE = ("verdict", "change", "change_low", "change_high", "confidence", "per_step")


def diff_content(result: Data, summaries: Sequence[Data], is_shared: bool, budget: Budget) -> Data:
    headline, *details = printed_by(wording.verdict_text, result)
    sides = [_side(result, name, summary, is_shared) for name, summary in zip(SIDES, summaries, strict=True)]
    tables = [_parts(result, key, title, budget) for key, title in wording.TITLES.items() if result[key]]
    if rows := wording.memory_rows(result["memory"]):
        tables.append({"title": "Memory", "table": table(rows, _MEMORY, budget.rows)})
    view = {key: result[key] for key in _OF_THE_CHANGE} | {
        "headline": headline,
        "details": details + ([wording.gate_sentence(result)] if result["gate"] else []),
        "threshold": result["gate"] and result["gate"]["threshold"],
        "sides": sides,
        "tables": tables,
        "caveat": wording.WINDOW_CAVEAT if result["per_step"] else "Figures are totals over each whole capture.",
        "notes": as_notes(result["warnings"]),
    }
    title = " to ".join(side["name"] for side in sides)
    return {
        "title": title,
        "setting": "",
        "command": None,
        "source": None,
        "is_shared": is_shared,
        "views": {"diff": view},
    }


def _side(result: Data, name: str, summary: Data, is_shared: bool) -> Row:
    first, *others = result[name]["sources"]
    phases = {row["name"]: row[f"{name}_ns"] for row in result["phases"]}
    return {
        "title": name.title(),
        "name": Path(first).resolve().name + f" and {len(others)} more" * bool(others),
        "phases": [phases.get(phase, 0) for phase in PHASES],
        "run_means_ns": result[name]["run_means_ns"],
        "findings": finding_cards(Path(first), summary, is_shared, {}),
    }


def _parts(result: Data, key: str, title: str, budget: Budget) -> Row:
    rows = [
        row
        | {
            "label": wording.part_label(key, row),
            "calls": wording.calls_text(row),
            "stands_out": row["stands_out"] or None,
        }
        | {"new": {"before_ns": None}, "gone": {"after_ns": None}}.get(row["status"], {})
        for row in result[key]
    ]
    label = PageColumn("label", title, "phase" if key == "phases" else "code")
    return {"title": title, "table": table(rows, (label, *_OF_A_PART), budget.rows)}
