"""Findings as text."""

from rich.console import Console

from stepscope.analyses.table import Data
from stepscope.contract.units import duration, location, percent
from stepscope.contract.warnings import KERNELS_LOST, WORK_OUTSIDE_WINDOW
from stepscope.output.terminal import print_line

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


def print_findings(console: Console, data: Data) -> None:
    basis = data["findings_basis"]
    if basis is None:
        return
    if not data["findings"]:
        print_line(console, nothing_found(data), "bold red" if has_failed(data) else "bold green")
        console.print()
    for number, finding in enumerate(data["findings"], 1):
        is_of_one_rank = len(data["processes"]) > 1 and finding["kind"] not in ("straggler", "communication")
        on_rank = f" on rank {basis['rank']}" * is_of_one_rank
        amount = _amount(finding, is_per_step=bool(data["kinds"]))
        print_line(console, f"{number}. Save about {amount}{on_rank}: {finding['kind']}", "bold", _MARGIN)
        print_line(console, f"{_MARGIN}{finding['title']}.", "bold", _MARGIN)
        if finding["file"]:
            print_line(
                console, _MARGIN + location(finding["file"], finding["line"], finding["function"]), "cyan", _MARGIN
            )
        print_line(console, _MARGIN + " ".join(finding["evidence"]), "dim", _MARGIN)
        print_line(console, f"{_MARGIN}Fix: {finding['fix']}", "", _MARGIN)
        console.print()
