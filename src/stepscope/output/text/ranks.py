"""The comparison of ranks as text."""

from collections.abc import Iterator

from stepscope.analyses.ranks.collectives import CollectiveRow
from stepscope.analyses.ranks.comparison import LateRanks, RanksResult, RanksSummary, rank_ranges
from stepscope.analyses.ranks.last_places import LastPlace
from stepscope.contract.units import UNKNOWN, amount, counted, duration, location, percent, size
from stepscope.output.document import BLANK, Document, Paragraph, TextColumn, TextTable
from stepscope.output.text.tables import table_text

_MOST_COLLECTIVES = 8
_MOST_PLACES = 6
_STUCK_NS = 2_000_000_000


def ranks_text(result: RanksResult) -> Document:
    yield from places_text(result["last_places"])
    if verdict := verdict_sentence(result):
        yield Paragraph(verdict, "bold")
        yield BLANK
    yield from table_text(result, _columns(result))
    yield from _collectives_text(result)


def _columns(result: RanksResult) -> list[TextColumn]:
    rows = result["rows"]
    table = [TextColumn("Rank", [str(row["rank"]) for row in rows])]
    times = {
        "Step": [row["step_ns"] for row in rows],
        "Late by": [row["late_ns"] for row in rows],
        "Waiting": [row["wait_ns"] for row in rows],
        "Transfer": [row["transfer_ns"] for row in rows],
        "Exposed": [row["exposed_ns"] for row in rows],
        "Hidden": [row["overlapped_ns"] for row in rows],
        "Clock": [row["clock_offset_ns"] for row in rows],
    }
    for title, cells in times.items():
        if any(ns is not None for ns in cells):
            table.append(TextColumn(title, list(map(_signed, cells)), is_optional=title == "Clock"))
    if any(row["last_share"] is not None for row in rows):
        table.append(TextColumn("Last", [percent(row["last_share"]) for row in rows], is_optional=True))
    return table


def _collectives_text(result: RanksResult) -> Document:
    if not (rows := result["collectives"][:_MOST_COLLECTIVES]):
        return
    yield BLANK
    yield TextTable(
        [
            TextColumn("Collective", [row["name"] for row in rows], is_text=True),
            TextColumn("Phase", [row["phase"] for row in rows], is_text=True, is_optional=True),
            TextColumn("Size", [size(row["bytes"]) for row in rows]),
            TextColumn("Calls", [f"{round(row['calls'], 1):,g}" for row in rows]),
            TextColumn("Exposed", [duration(row["exposed_ns"]) for row in rows]),
            TextColumn("Waiting", [duration(row["wait_ns"]) for row in rows]),
            TextColumn("Bus speed", list(map(_bus_speed, rows))),
        ]
    )
    text = "Calls and times are means per rank and step." if result["kind"] else "Calls and times are means per rank."
    if more := len(result["collectives"]) - len(rows):
        text += f" JSON has {more:,} more collectives."
    yield Paragraph(text, "dim")


def places_text(places: list[LastPlace]) -> Document:
    if places:
        yield Paragraph("Where each rank last was", "bold red")
        for sentence in place_sentences(places):
            yield Paragraph(f"  {sentence}", indent="    ")
        yield BLANK


def ranks_sentence(ranks: RanksSummary | None) -> str:
    return f"{verdict_sentence(ranks)} {communication_sentence(ranks)}".strip() if ranks else ""


def verdict_sentence(ranks: RanksSummary) -> str:
    """Name the straggler, or say why there is none. A single rank gets no verdict."""
    if ranks["ranks"] < 2:
        return ""
    if ranks["late"]:
        return _straggler_sentence(ranks["late"], per_step=bool(ranks["kind"]))
    if not ranks["compared_steps"]:
        return "The ranks have no steps or collectives in common, so no straggler can be named."
    span = counted(ranks["compared_steps"], "step") if ranks["kind"] else "the capture"
    if uneven := ranks["uneven"]:
        return (
            f"No rank is surely a straggler, over {span}, but on average rank {uneven['slowest']} works "
            f"{duration(uneven['difference_ns'])} longer than rank {uneven['fastest']}."
        )
    return f"No rank is a straggler, over {span}."


def communication_sentence(ranks: RanksSummary) -> str:
    times = ranks["communication"]
    if times["exposed_ns"] is None:
        return ""
    text = "Communication"
    if ranks["kind"]:
        text += " per step and rank" if ranks["ranks"] > 1 else " per step"
    text += f": {duration(times['exposed_ns'])} exposed and {duration(times['overlapped_ns'])} hidden behind "
    text += "computation."
    if times["wait_ns"] is not None:
        text += f" Waiting for other ranks takes {duration(times['wait_ns'])}, "
        text += f"and transfer {duration(times['transfer_ns'])}."
    return text


def place_sentences(places: list[LastPlace]) -> Iterator[str]:
    for place in places[:_MOST_PLACES]:
        text = f"{'Ranks' if len(place['ranks']) > 1 else 'Rank'} {rank_ranges(place['ranks'])}: "
        text += f"after {counted(place['steps'], 'step')}, "
        if place["error"]:
            text += f"raised {place['error']}"
        elif place["waits_in"]:
            text += f"waiting in {place['waits_in']}"
        else:
            text += "last seen" + (f" in {place['phase']}" if place["phase"] not in (None, "other") else "")
        if place["file"]:
            text += f" at {location(place['file'], place['line'], place['function'])}"
        if place["still_ns"] >= _STUCK_NS:
            text += f", for {duration(place['still_ns'])}"
        fate = "It did not exit by itself" if place["run_has_ended"] else "It is still running, or was killed"
        yield text + ("." if place["finished"] else f". {fate}.")
    if rest := places[_MOST_PLACES:]:
        yield f"{counted(sum(len(place['ranks']) for place in rest), 'other rank')} were at {len(rest):,} more places."


def _straggler_sentence(late: LateRanks, per_step: bool) -> str:
    straggler, *others = late["ranks"]
    text = f"Rank {straggler} is the straggler: {duration(late['late_ns'])} {'late a step' if per_step else 'late'}"
    if late["phase"] and late["phase"] != "other":  # That name would say nothing.
        text += f", in {late['phase']}"
    if late["on_device"]:
        text += " on the device"
    if late["file"]:
        text += f" at {location(late['file'], late['line'], late['function'])}"
    return f"{text}. Also late: {rank_ranges(others)}." if others else f"{text}."


def _signed(ns: int | None) -> str:
    return "-" + duration(-ns) if ns and ns < 0 else duration(ns)


def _bus_speed(row: CollectiveRow) -> str:
    if not row["bus_bandwidth"]:
        return UNKNOWN
    speed = amount(row["bus_bandwidth"], "B/s")
    return f">{speed}" if row["includes_waiting"] else speed
