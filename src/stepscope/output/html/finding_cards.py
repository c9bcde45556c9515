"""Findings with their source, and the sorts of evidence that bear them out."""

from pathlib import Path

from stepscope.diagnose.rules import RULES
from stepscope.diagnose.summary import Summary
from stepscope.output.html.names import place
from stepscope.output.html.source_text import SourceText
from stepscope.output.text.diagnosis import change_sentence
from stepscope.store.database import Row

_LEFT_OUT = ("file", "line", "lines", "lines_to_change")


def finding_cards(source: Path, summary: Summary, is_shared: bool) -> list[Row]:
    text = SourceText(source, summary)
    return [
        {
            **{key: value for key, value in finding.items() if key not in _LEFT_OUT},
            "place": place(finding["file"], finding["line"]),
            "change": change_sentence(finding),
            "excerpt": None if is_shared else text.excerpt(finding, before=3, after=2),
            "seen_in": RULES[finding["kind"]].seen_in,
        }
        for finding in summary["findings"]
    ]
