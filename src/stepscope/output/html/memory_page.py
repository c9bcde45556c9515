"""The result of `memory` as one HTML page, which has no scripts and loads nothing."""

from html import escape

from stepscope.analyses.table import Data
from stepscope.contract.units import duration, percent, size
from stepscope.output.html.palette import CATEGORY_COLOURS
from stepscope.output.text.memory import headline, line_of, module_of
from stepscope.store.database import Row
from stepscope.store.schema import CATEGORIES

_WIDTH, _HEIGHT, _MARGIN = 1000, 380, 24
_MOST_ROWS = 200
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto; padding: 0 1rem }
svg text { fill: currentColor; font-size: 13px }
table { border-collapse: collapse; margin: 1.5rem 0 }
th, td { padding: .15rem .6rem; text-align: left; border-bottom: 1px solid #8884; overflow-wrap: anywhere }
:is(th, td):nth-child(-n+3) { white-space: nowrap }
:is(th, td):is(:nth-child(2), :nth-child(3)) { text-align: right; font-variant-numeric: tabular-nums }
"""


def memory_page(data: Data) -> str:
    by_category = [{"category": name, "bytes": amount} for name, amount in data["categories"].items()]
    texts = {
        "Module": module_of,
        "Line": line_of,
        "Largest block": lambda row: row["name"] or row["operator"] or "",
    }
    rows, left_out = data["rows"][:_MOST_ROWS], data["rows"][_MOST_ROWS:]
    notes = [f"{len(left_out):,} smaller rows hold {size(sum(row['bytes'] for row in left_out))}."] if left_out else []
    notes += [warning["message"] for warning in data["warnings"]]
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
            f"<title>Memory</title><style>{_STYLE}</style><h1>Memory</h1><p>{escape(headline(data))}</p>",
            _chart(data),
            _table(by_category, data["peak_bytes"], {}),
            "<h2>Alive at the peak</h2>",
            _table(rows, data["peak_bytes"], {title: list(map(text, rows)) for title, text in texts.items()}),
            *(f"<p>{escape(note)}</p>" for note in notes),
        ]
    )


def _chart(data: Data) -> str:
    points, start = data["timeline"], data["timeline"][0]["time_ns"]
    span = points[-1]["time_ns"] - start
    top = max(data["peak_bytes"], data["peak_reserved_bytes"] or 0, 1)

    def across(time: int) -> str:
        return f"{_WIDTH * (time - start) / (span or 1):.1f}"

    def outline(levels: list[int]) -> str:
        steps = zip(points, levels, strict=True)
        return "".join(f"H{across(point['time_ns'])}V{_HEIGHT * (1 - level / top):.1f}" for point, level in steps)

    # Each category is drawn with all those beneath it, and then covered by them.
    shapes, levels = [], [point["allocated_bytes"] for point in points]
    for name in reversed(CATEGORIES):
        path = f"M0 {_HEIGHT}{outline(levels)}H{_WIDTH}V{_HEIGHT}Z"
        shapes.append(f'<path d="{path}" fill="{CATEGORY_COLOURS[name]}"><title>{name}</title></path>')
        levels = [level - point[f"{name}_bytes"] for level, point in zip(levels, points, strict=True)]
    if data["peak_reserved_bytes"]:
        path = f"M0 {_HEIGHT}{outline([point['reserved_bytes'] or 0 for point in points])}H{_WIDTH}"
        shapes.append(f'<path d="{path}" fill="none" stroke="currentColor"><title>reserved</title></path>')
    return (
        f'<svg viewBox="0 {-_MARGIN} {_WIDTH} {_HEIGHT + 2 * _MARGIN}" role="img" aria-label="Live bytes over time">'
        f"{''.join(shapes)}"
        f'<path d="M{across(data["peak_ns"])} 0V{_HEIGHT}" stroke="currentColor" stroke-dasharray="4"/>'
        f'<text y="-8">{size(top)}{" reserved" if data["peak_reserved_bytes"] else ""}</text>'
        f'<text x="{_WIDTH}" y="{_HEIGHT + 18}" text-anchor="end">{duration(span)}</text></svg>'
    )


def _table(rows: list[Row], peak_bytes: int, texts: dict[str, list[str]]) -> str:
    lines = ["<table><tr>" + "".join(f"<th>{title}" for title in ("Category", "Alive", "Share", *texts))]
    for number, row in enumerate(rows):
        category = f'<span style="color: {CATEGORY_COLOURS[row["category"]]}">■</span> {row["category"]}'
        cells = (size(row["bytes"]), percent(row["bytes"], peak_bytes), *(column[number] for column in texts.values()))
        lines.append(f"<tr><td>{category}" + "".join(f"<td>{escape(cell)}" for cell in cells))
    return "\n".join([*lines, "</table>"])
