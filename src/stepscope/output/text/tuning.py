"""What `stepscope tune` has measured, as text. The report's overview uses the same sentences."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from stepscope.analyses.tuning import Measurement, PatchRow, TrialRow, Tuning
from stepscope.contract import layout
from stepscope.contract.units import counted, duration, location, size
from stepscope.output.document import BLANK, Document, Paragraph, TextColumn, TextTable, caveats_text

_OUTCOMES = {
    "slower": "SLOWER",
    "no_gain": "no gain",
    "unknown": "cannot tell",
    "failed": "failed",
    "timed_out": "timed out",
    "out_of_memory": "out of memory",
}
_ENDINGS = {
    "budget": "for lack of time; raise --budget",
    "interrupt": "because of the interrupt",
    "failure": "because of a failure",
    "done": "for lack of time",
}
_PATCH_NAMES = {layout.FIX_PATCH: "Patched program", layout.PRECISION_PATCH: f"With {layout.PRECISION_PATCH}"}


def tuning_text(result: Tuning, run: Path) -> Document:
    yield from caveats_text(result["warnings"])
    yield from trials_text(result, run)


def trials_text(result: Tuning, run: Path | None = None) -> Document:
    """With `run`, the commands that apply the patches name that folder."""
    if not (basis := result["tuning"]):
        return
    if basis["ended_by"] == "interrupt":
        yield Paragraph("Caution: The search was interrupted, so these figures rest on fewer runs.", "yellow", "  ")
    for patch in patches(result):
        is_good = patch["status"] == "faster" and patch["results"] in ("same", "close")
        yield Paragraph(patch_sentence(patch), "bold green" if is_good else "bold", "  ")
        for sentence in patch["remarks"]:
            yield Paragraph(f"  {sentence}", "yellow", "  ")
        if patch["file"] != layout.GIVEN_PATCH:
            yield Paragraph(f"Apply it: {_apply_command(basis['folder'], run, patch)}", wraps=False)
    if not patches(result):
        yield Paragraph(why_no_patch(result), "bold")
    yield BLANK
    yield Paragraph(baseline_sentence(result))
    if rows := tried(result):
        yield TextTable(
            [
                TextColumn("Measured speed-up", [outcome(row) for row in rows], is_text=True),
                TextColumn("Change", [row["label"] for row in rows], is_text=True),
                TextColumn("Where", [_place(row) for row in rows], is_text=True, style="cyan"),
                TextColumn("Results", [results_phrase(row) for row in rows], is_text=True),
                TextColumn("Memory", [size(row["peak_bytes"]) for row in rows], is_optional=True),
            ]
        )
    for sentence in remarks(result):
        yield Paragraph(sentence, "dim", "  ")


def tried(result: Tuning) -> list[TrialRow]:
    return [row for row in result["trials"] if row["status"] != "not_tried"]


def patches(result: Tuning) -> list[PatchRow]:
    return list(filter(None, (result["patch"], result["precision_patch"])))


def baseline_sentence(result: Tuning) -> str:
    basis = result["tuning"]
    if not (basis and basis["step_ns"]):
        return "The unchanged program was not measured."
    checked = f"Results are the losses, model outputs and weights of the first {counted(basis['steps'], 'step')}."
    return (
        f"Unchanged program: {duration(basis['step_ns'])} from step to step, {size(basis['peak_bytes'])} of "
        f"memory. {checked}"
    )


def outcome(row: Measurement) -> str:
    if row["status"] in ("faster", "slower") and row["speedup"] is not None:
        return _interval(row)
    return _OUTCOMES.get(row["status"], "not tried")


def results_phrase(row: Measurement) -> str:
    if row["speedup"] is None and row["results"] == "unverified":
        return ""
    amount = row["difference"] and (f"{row['difference']:.1%}" if row["difference"] >= 0.001 else "0.1%")
    if row["results"] == "close" and not row["differs_in"]:
        return "same but for random numbers"
    if row["results"] == "close":
        return f"{row['differs_in']} within {amount or '0.1%'}"
    return row["results"]


def patch_sentence(patch: PatchRow) -> str:
    name = _PATCH_NAMES.get(patch["file"], "Your patch")
    results = {
        "same": "same results",
        "different": f"DIFFERENT results{_difference(patch)}",
        "unverified": "results UNVERIFIED",
    }.get(patch["results"], results_phrase(patch))
    if patch["speedup"] is None:
        return f"{name}: {outcome(patch)}" + (f", {results}." if patch["results"] != "unverified" else ".")
    verdict = "faster" if patch["status"] == "faster" else _OUTCOMES.get(patch["status"], "not tried")
    figures = f"A step takes {duration(patch['step_ns'])}, a speed-up of {_interval(patch)}."
    return f"{name}: {verdict}, {results}. {figures}{_payback(patch)}"


def remarks(result: Tuning) -> Iterator[str]:
    """Say what a row has no room for, where it bears on what the user should do."""
    for row in tried(result):
        gains = row["status"] == "faster"
        notes = row["remarks"] if gains or row["speedup"] is None else []
        notes = [*(_advice(row) if gains else ()), *notes] if row["patch"] is None else list(_advice(row))
        if notes and row["remedy"] != "patch":  # A patch's remarks stand under its own figure.
            yield f"{row['label']}: {' '.join(notes)}"
    untried = [row["label"] for row in result["trials"] if row["status"] == "not_tried"]
    if untried and (basis := result["tuning"]):
        yield f"Not tried, {_ENDINGS[basis['ended_by']]}: {', '.join(untried)}."


def why_no_patch(result: Tuning) -> str:
    rows = tried(result)
    if not result["trials"]:
        return "No patch: none of the remedies applies to this program."
    if not rows:
        return "No patch: nothing was tried."
    if any(row["status"] == "faster" for row in rows):
        return "No patch: the changes that gain are listed below, each with the reason why it was left out."
    if all(row["status"] == "unknown" for row in rows if row["speedup"] is not None or row["status"] == "unknown"):
        return "No patch: tune cannot tell whether anything gains."
    return "No patch: nothing that was tried makes this program faster."


def _advice(row: TrialRow) -> Iterator[str]:
    if row["on_top_of"]:
        yield f"Its gain shows only on top of {' and '.join(row['on_top_of'])}."
    if payback := _payback(row).strip():
        yield payback
    if row["results"] == "different":
        yield f"It changes the results{_difference(row)}."
    elif row["is_by_hand"]:
        yield f"It cannot be patched safely, so make it by hand. {row['instruction']}"
    elif any("no patch" in remark for remark in row["remarks"]):
        yield row["instruction"]


def _interval(row: Measurement) -> str:
    return f"{row['speedup']:.2f}x ({row['speedup_low']:.2f} to {row['speedup_high']:.2f})"


def _difference(row: Measurement) -> str:
    if not row["differs_in"]:
        return ""
    return f" ({row['differs_in']} by {row['difference']:.1%})" if row["difference"] else f" ({row['differs_in']})"


def _payback(row: Measurement) -> str:
    if not row["payback_step"]:
        return ""
    return f" It costs {duration(row['one_off_ns'])} once, which it has paid back by step {row['payback_step']:,}."


def _place(row: TrialRow) -> str:
    return location(row["file"], row["line"], None) if row["file"] else ""


def _apply_command(folder: str, run: Path | None, patch: PatchRow) -> str:
    file = (run or Path("RUN")) / patch["file"]
    if run is None or folder == os.path.realpath(os.curdir):
        return shlex.join(["git", "apply", str(file)])
    return shlex.join(["git", "-C", folder, "apply", str(file.absolute())])
