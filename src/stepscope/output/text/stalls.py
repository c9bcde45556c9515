"""Stalls as text."""

from collections.abc import Iterator

from rich.console import Console

from stepscope.analyses.table import Data
from stepscope.contract.units import counted, duration, location
from stepscope.output.terminal import print_line
from stepscope.store.database import Row

_MOST_SHOWN = 10


def print_stalls(console: Console, data: Data) -> None:
    if not (stalls := data["stalls"]):
        return
    print_line(console, headline(stalls), "bold")
    for stall in shown(stalls):
        print_line(console, f"  {stall_sentence(stall, data)}", indent="    ")
        if stall["file"]:
            print_line(console, "    " + location(stall["file"], stall["line"], stall["function"]), "cyan", "    ")
    for sentence in remarks(data):
        print_line(console, f"  {sentence}", "dim", "  ")
    console.print()


def headline(stalls: list[Row]) -> str:
    lost = sum(stall["duration_ns"] - stall["usual_ns"] for stall in stalls)
    return f"{counted(len(stalls), 'stall')} cost {duration(lost)}"


def shown(stalls: list[Row]) -> list[Row]:
    """In the order of their steps. Those with a ring are preferred, and then the longest."""
    chosen = sorted(stalls, key=lambda stall: (not stall["ring"], -stall["duration_ns"]))[:_MOST_SHOWN]
    return sorted(chosen, key=lambda stall: stall["step"])


def stall_sentence(stall: Row, data: Data) -> str:
    took = "took" if stall["has_ended"] else "had not ended after"
    on_rank = f" on rank {stall['rank']}" * ((data["ranks"] or {}).get("ranks", 1) > 1)
    saved = f" {counted(stall['operators'], 'operator')} saved." * bool(stall["ring"])
    return (
        f"Step {stall['step']} {took} {duration(stall['duration_ns'])} (usually {duration(stall['usual_ns'])})"
        f"{on_rank}: {stall['cause']}.{saved}"
    )


def remarks(data: Data) -> Iterator[str]:
    stalls = data["stalls"]
    if len(stalls) > _MOST_SHOWN:
        yield f"`stepscope summary --format json` has the other {len(stalls) - _MOST_SHOWN:,}."
    if any(process["tool"] == "ring" for process in data["processes"]):
        return
    if with_rings := [stall for stall in stalls if stall["ring"]]:
        step = max(with_rings, key=lambda stall: stall["duration_ns"])["step"]
        yield f"For a stall's operators or timeline, add `--stall {step}` to `stepscope ops` or `stepscope report`."
    elif any(process["command"] and not process["flight_recorder"] for process in data["processes"]):
        yield "With `stepscope run --flight-recorder`, a stall's operators are saved too."
