"""What a command prints, as HTML without scripts: for notebooks, and for a report whose viewer runs none."""

from collections.abc import Iterable, Sequence
from html import escape

from stepscope.contract.units import printable
from stepscope.output.document import BLANK, Block, Paragraph, TextColumn
from stepscope.output.html.palette import PHASE_COLOURS
from stepscope.output.terminal import shortened

_MOST_ROWS = 60
_WIDEST_CELL = 100
# Colours are inherited or translucent, because the notebook's theme is not known.
_STYLES = {
    "bold": "font-weight:600;margin-top:.7em",
    "dim": "opacity:.75",
    "cyan": "font-family:monospace",
    "yellow": "border-left:3px solid #d9a400;padding-left:.5em",
    "red": "border-left:3px solid #d64545;padding-left:.5em",
}
_CELL = "padding:.15em .7em;border-bottom:1px solid #8883;white-space:pre"


def static_html(document: Iterable[Block]) -> str:
    blocks = (
        _paragraph(each) if isinstance(each, Paragraph) else _table(each.columns) for each in document if each != BLANK
    )
    # The classes keep a notebook from typesetting what stands between two dollar signs.
    return f'<div class="stepscope tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def _paragraph(paragraph: Paragraph) -> str:
    style = ";".join(_STYLES[word] for word in paragraph.style.split() if word in _STYLES)
    return f'<p style="margin:.2em 0;max-width:60em;{style}">{escape(printable(paragraph.text.strip()))}</p>'


def _table(columns: Sequence[TextColumn]) -> str:
    rows = list(zip(*(column.cells for column in columns), strict=True))
    head = "".join(_cell("th", column, column.title.strip(), None) for column in columns)
    body = "".join(
        f"<tr>{''.join(_cell('td', column, cell, row[0]) for column, cell in zip(columns, row, strict=True))}</tr>"
        for row in rows[:_MOST_ROWS]
    )
    table = f'<table style="border-collapse:collapse;margin:.8em 0"><thead><tr>{head}</tr></thead><tbody>{body}</tbody>'
    more = Paragraph(f"The first {_MOST_ROWS} of {len(rows):,} rows. `.rows` and `.to_pandas()` have all.", "dim")
    return f'<div style="overflow-x:auto">{table}</table></div>{_paragraph(more) if len(rows) > _MOST_ROWS else ""}'


def _cell(tag: str, column: TextColumn, text: str, subject: str | None) -> str:
    style = f"{_CELL};text-align:{'left' if column.is_text else 'right'}"
    if column.style == "cyan" and subject is not None:  # a bar or a sparkline
        style += f";font-family:monospace;color:{PHASE_COLOURS.get(subject, 'inherit')}"
    return f'<{tag} style="{style}">{escape(shortened(printable(text), _WIDEST_CELL))}</{tag}>'
