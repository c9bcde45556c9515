"""One frame of `stepscope top`. What matters most comes first, since a small terminal cuts the rest."""

import os

from stepscope.analyses.live.frame import TopResult
from stepscope.analyses.live.ranks import LiveRank
from stepscope.analyses.live.recent import RecentSteps
from stepscope.analyses.steps import in_phase_order
from stepscope.contract.counters import COUNTERS, reading
from stepscope.contract.results import Located
from stepscope.contract.units import KIND_NAMES, UNKNOWN, counted, duration, percent, rate, size, wait
from stepscope.launch.hangs.verdict import headline
from stepscope.output.document import BLANK, BLOCKS, Document, Paragraph, TextColumn, TextTable
from stepscope.output.terminal import shortened
from stepscope.store.schema import PHASES

_ROWS = 3  # of each list
_RANKS = 4
_NOTICEABLE_TREND = 0.03
_NOTICEABLE_SILENCE_NS = 5 * 10**9
_NAME_CELLS = 36


def top_text(frame: TopResult, rows: int = _ROWS) -> Document:
    """`rows` is the length of each list."""
    yield Paragraph(
        f"{shortened(os.path.basename(os.path.abspath(frame['run'])), _NAME_CELLS)}: {_state(frame)}", "bold"
    )
    if silence := frame["hang"] or frame["pause"]:
        yield Paragraph(headline(silence), "bold red" if frame["hang"] else "yellow")
    if recent := frame["recent"]:
        yield from _steps_text(recent, f"Rank {frame['rank']}: " if len(frame["rows"]) > 1 else "")
    elif frame["state"] != "ended":
        yield Paragraph(f"No step has ended {'lately' if any(row['steps'] for row in frame['rows']) else 'yet'}.")
    if counters := _counters(frame):
        yield Paragraph(counters, indent="  ")
    if frame["rows"]:
        yield BLANK
        yield from _ranks_text(frame, rows + _RANKS - _ROWS)
    if recent:
        lines = [f"{percent(each['share']):>4}  {_at(each)}" for each in recent["lines"]]
        yield from _listed("Busiest lines, on the host", lines[:rows], "no samples yet")
        findings = [
            f"{percent(each['share']):>4}  {each['title']}{_at(each, ', ')}" for each in frame["findings"] or ()
        ]
        absent = "none" if frame["findings"] == [] else "not ready; `stepscope summary` waits for them"
        yield from _listed("Findings so far", findings[:rows], absent)
        stalls = [
            f"{duration(each['duration_ns'])} {'lately' if each['step'] is None else f'''in step {each['step']:,}'''}"
            f"{_at(each, ' at ')}: {each['cause']}"
            for each in frame["stalls"][-rows:]
        ]
        yield from _listed(f"Stalls ({len(frame['stalls']):,})" if stalls else "Stalls", stalls, "none seen")


def _state(frame: TopResult) -> str:
    rows = frame["rows"]
    state = {"ended": f"ended ({frame['ending']})", "silent": "nothing is being written"}.get(
        frame["state"], frame["state"]
    )
    if not rows:
        return state
    return ", ".join(
        [state, *[counted(len(rows), "rank")] * (len(rows) > 1), counted(max(e["steps"] for e in rows), "step")]
    )


def _steps_text(recent: RecentSteps, prefix: str) -> Document:
    parts = [f"{KIND_NAMES[recent['kind']]} {duration(recent['step_ns'])}", f"p95 {duration(recent['step_p95_ns'])}"]
    if per_second := recent["samples_per_second"]:
        parts.append(f"{rate(per_second)} {'tokens' if recent['kind'] == 'decode' else 'samples'}/s")
    if (trend := recent["trend"]) is not None:
        parts.append("level" if abs(trend) < _NOTICEABLE_TREND else f"{'up' if trend > 0 else 'down'} {abs(trend):.0%}")
    text = ", ".join(parts)
    yield Paragraph(prefix + text if prefix else text[0].upper() + text[1:])
    history = recent["history_ns"]
    bars = "".join(BLOCKS[max(round((len(BLOCKS) - 1) * each / (max(history) or 1)), 1)] for each in history)
    scale = f"0 to {duration(max(history))}, last {wait(recent['history_span_ns'])}"
    yield TextTable([TextColumn(bars, [], is_text=True), TextColumn(scale, [], is_text=True)])
    times = in_phase_order(recent["phases"])
    shares = (f"{phase} {percent(time, sum(times))}" for phase, time in zip(PHASES, times, strict=True))
    yield Paragraph(", ".join(shares) + (" (GPU)" if recent["clock"] == "device" else ""))


def _counters(frame: TopResult) -> str:
    values = frame["machine"]
    shown = (each for each in COUNTERS if each.name in values and (values[each.name] or not each.is_trouble))
    return ", ".join(
        f"{each.label} {reading(each, values[each.name])}" for each in shown if each.name != "gpu_memory_mhz"
    )


def _ranks_text(frame: TopResult, most: int) -> Document:
    """Of many ranks, show the odd one of a hang, those that have fallen silent, and those that lag most."""
    odd = frame["hang"]["rank"] if frame["hang"] else None

    def urgency(row: LiveRank) -> tuple[bool, int, int]:
        return row["rank"] == odd, row["unheard_ns"] // _NOTICEABLE_SILENCE_NS, row["lag_ns"] or 0

    rows = frame["rows"] if len(frame["rows"]) <= most else sorted(frame["rows"], key=urgency, reverse=True)[:most]
    is_running = frame["state"] != "ended"
    columns = {
        "Rank" if rows is frame["rows"] else f"Rank ({most} of {len(frame['rows']):,})": [str(e["rank"]) for e in rows],
        "Steps": [f"{row['steps']:,}" for row in rows],
        "Last step": [_ago(row["since_step_ns"]) if is_running else UNKNOWN for row in rows],
        "Lag": [duration(row["lag_ns"]) for row in rows],
        "Memory": [size(row["resident_bytes"]) for row in rows],
        "On the GPU": [size(row["device_bytes"]) for row in rows],
        "Unheard for": [
            wait(ns) if is_running and (ns := e["unheard_ns"]) > _NOTICEABLE_SILENCE_NS else UNKNOWN for e in rows
        ],
    }
    yield TextTable([TextColumn(title, cells) for title, cells in columns.items() if set(cells) != {UNKNOWN}])


def _listed(title: str, items: list[str], absent: str) -> Document:
    yield TextTable([TextColumn(title, items, is_text=True)]) if items else Paragraph(f"{title}: {absent}")


def _ago(ns: int | None) -> str:
    return UNKNOWN if ns is None else f"{wait(ns)} ago"


def _at(place: Located, prefix: str = "") -> str:
    function = f" in {place['function']}" if not (prefix or (place["function"] or "<").startswith("<")) else ""
    return f"{prefix}{os.path.basename(place['file'])}:{place['line']}{function}" if place["file"] else ""
