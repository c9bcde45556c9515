"""The comparison of ranks as text."""

from collections.abc import Iterator

from stepscope.analyses.ranks.comparison import rank_ranges
from stepscope.analyses.table import Data
from stepscope.contract.units import amount, counted, duration, location, percent, size
from stepscope.output.document import BLANK, Document, Paragraph, TextColumn, TextTable
from stepscope.store.database import Row

_MOST_COLLECTIVES = 8
_MOST_PLACES = 6
_STUCK_NS = 2_000_000_000
TIMES = {
    "step_ns": "Step",
    "late_ns": "Late by",
    "wait_ns": "Waiting",
    "transfer_ns": "Transfer",
    "exposed_ns": "Exposed",
    "overlapped_ns": "Hidden",
    "clock_offset_ns": "Clock",
}


def verdict(data: Data) -> str:
    if not (late := data["late"]):
        if not data["compared_steps"]:
            return "The ranks have no steps or collectives in common, so no straggler can be named."
        span = counted(data["compared_steps"], "step") if data["kind"] else "the capture"
        if uneven := data["uneven"]:
            return (
                f"No rank is surely a straggler, over {span}, but on average rank {uneven['slowest']} works "
                f"{duration(uneven['difference_ns'])} longer than rank {uneven['fastest']}."
            )
        return f"No rank is a straggler, over {span}."
    text = (
        f"Rank {data['straggler']} is the straggler: {duration(late['late_ns'])} late{' a step' * bool(data['kind'])}"
    )
    if late["phase"]:
        text += f", in {late['phase']}{' on the device' * late['on_device']}"
    if late["file"]:
        text += f" at {location(late['file'], late['line'], late['function'])}"
    return text + "." + (f" Also late: {rank_ranges(late['ranks'][1:])}." if len(late["ranks"]) > 1 else "")


def ranks_sentence(data: Data | None) -> str:
    if not data:
        return ""
    return f"{verdict(data) if data['ranks'] > 1 else ''} {communication_sentence(data)}".strip()


def communication_sentence(data: Data) -> str:
    if data["communication"]["exposed_ns"] is None:
        return ""
    usual = {key.removesuffix("_ns"): duration(ns) for key, ns in data["communication"].items()}
    text = (
        f"Communication{' per step' * bool(data['kind'])}{' and rank' if data['kind'] and data['ranks'] > 1 else ''}: "
    )
    text += f"{usual['exposed']} exposed and {usual['overlapped']} hidden behind computation."
    if data["communication"]["wait_ns"] is not None:
        text += f" Waiting for other ranks takes {usual['wait']}, and transfer {usual['transfer']}."
    return text


def place_sentences(places: list[Row]) -> Iterator[str]:
    for place in places[:_MOST_PLACES]:
        text = f"Rank{'s' * (len(place['ranks']) > 1)} {rank_ranges(place['ranks'])}: "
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


def places_text(places: list[Row]) -> Document:
    if places:
        yield Paragraph("Where each rank last was", "bold red")
        for sentence in place_sentences(places):
            yield Paragraph(f"  {sentence}", indent="    ")
        yield BLANK


def verdict_text(data: Data) -> Document:
    yield from places_text(data["last_places"])
    if data["ranks"] > 1:
        yield Paragraph(verdict(data), "bold")
        yield BLANK


def signed(ns: int | None) -> str:
    return "-" + duration(-ns) if ns and ns < 0 else duration(ns)


def columns(data: Data) -> list[TextColumn]:
    rows = data["rows"]
    found = [TextColumn("Rank", [str(row["rank"]) for row in rows])]
    found += [
        TextColumn(title, [signed(row[key]) for row in rows], is_optional=key == "clock_offset_ns")
        for key, title in TIMES.items()
        if any(row[key] is not None for row in rows)
    ]
    if any(row["last_share"] is not None for row in rows):
        found.append(
            TextColumn(
                "Last",
                ["-" if row["last_share"] is None else percent(row["last_share"]) for row in rows],
                is_optional=True,
            )
        )
    return found


def collectives_text(data: Data) -> Document:
    if not (rows := data["collectives"][:_MOST_COLLECTIVES]):
        return
    bandwidths = [
        (">" * row["includes_waiting"] + amount(row["bus_bandwidth"], "B/s")) if row["bus_bandwidth"] else "-"
        for row in rows
    ]
    yield BLANK
    yield TextTable(
        [
            TextColumn("Collective", [row["name"] for row in rows], is_text=True),
            TextColumn("Phase", [row["phase"] for row in rows], is_text=True, is_optional=True),
            TextColumn("Size", ["-" if row["bytes"] is None else size(row["bytes"]) for row in rows]),
            TextColumn("Calls", [f"{round(row['calls'], 1):,g}" for row in rows]),
            TextColumn("Exposed", [duration(row["exposed_ns"]) for row in rows]),
            TextColumn("Waiting", [duration(row["wait_ns"]) for row in rows]),
            TextColumn("Bus speed", bandwidths),
        ],
    )
    more = len(data["collectives"]) - len(rows)
    text = "Calls and times are means per rank and step." if data["kind"] else "Calls and times are means per rank."
    yield Paragraph(text + f" JSON has {more:,} more collectives." * bool(more), "dim")
