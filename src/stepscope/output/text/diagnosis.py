"""Findings as text."""

from collections.abc import Iterator

from stepscope.analyses.table import Data
from stepscope.contract.units import counted, duration, location, percent
from stepscope.contract.warnings import KERNELS_LOST, WORK_OUTSIDE_WINDOW
from stepscope.output.document import BLANK, Document, Paragraph
from stepscope.store.database import Row

_MARGIN = " " * 3
_MUCH_OF_THE_TIME = 0.05


def has_failed(data: Data) -> bool:
    return any(each["code"] == KERNELS_LOST for each in data["warnings"])


def nothing_found(data: Data) -> str:
    if has_failed(data):
        return "The recording failed: it has none of the GPU's kernels, so they could not be looked into."
    if not data["findings_basis"]["has_operators"]:
        return "Nothing worth fixing was found, though no operators were recorded to look into."
    if any(each["code"] == WORK_OUTSIDE_WINDOW for each in data["warnings"]):
        return "Nothing worth fixing was found, but the window missed a large cost; see the note."
    lost = sum(stall["duration_ns"] - stall["usual_ns"] for stall in data["stalls"])
    is_much = lost > _MUCH_OF_THE_TIME * (data["step_mean_ns"] or 0) * (data["steady_steps"] or 0)
    return f"Nothing worth fixing was found{', apart from the stalls' * is_much}."


def _amount(finding: Data, is_per_step: bool) -> str:
    saving, low, high = (duration(finding[f"saving{part}_ns"]) for part in ("", "_low", "_high"))
    saving, share = saving + " a step" * is_per_step, percent(finding["share"])
    if not finding["one_off_ns"]:
        return f"{saving} ({low} to {high}, {share})"
    once = f"{duration(finding['one_off_ns'])} once ({share} of all steps' time)"
    return f"{saving} ({low} to {high}) and {once}" if finding["saving_ns"] else once


def findings_text(data: Data) -> Document:
    basis = data["findings_basis"]
    if basis is None:
        return
    if not data["findings"]:
        yield Paragraph(nothing_found(data), "bold red" if has_failed(data) else "bold green")
        yield BLANK
    for number, finding in enumerate(data["findings"], 1):
        is_of_one_rank = len(data["processes"]) > 1 and finding["kind"] not in ("straggler", "communication")
        on_rank = f" on rank {basis['rank']}" * is_of_one_rank
        amount = _amount(finding, is_per_step=bool(data["kinds"]))
        yield Paragraph(f"{number}. Save about {amount}{on_rank}: {finding['kind']}", "bold", _MARGIN)
        yield Paragraph(f"{_MARGIN}{finding['title']}.", "bold", _MARGIN)
        if finding["file"]:
            yield Paragraph(_MARGIN + location(finding["file"], finding["line"], finding["function"]), "cyan", _MARGIN)
        yield Paragraph(_MARGIN + " ".join(finding["evidence"]), "dim", _MARGIN)
        yield Paragraph(f"{_MARGIN}Fix: {finding['fix']}", "", _MARGIN)
        yield BLANK


# MERGED Stalls as text.

_MOST_SHOWN = 10


def stalls_text(data: Data) -> Document:
    if not (stalls := data["stalls"]):
        return
    yield Paragraph(stalls_headline(stalls), "bold")
    for stall in listed_stalls(stalls):
        yield Paragraph(f"  {stall_sentence(stall, data)}", indent="    ")
        if stall["file"]:
            yield Paragraph("    " + location(stall["file"], stall["line"], stall["function"]), "cyan", "    ")
    for sentence in stall_remarks(data):
        yield Paragraph(f"  {sentence}", "dim", "  ")
    yield BLANK


def stalls_headline(stalls: list[Row]) -> str:
    lost = sum(stall["duration_ns"] - stall["usual_ns"] for stall in stalls)
    return f"{counted(len(stalls), 'stall')} cost {duration(lost)}"


def listed_stalls(stalls: list[Row]) -> list[Row]:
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


def stall_remarks(data: Data) -> Iterator[str]:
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
