"""What `stepscope tune` has measured, as a run folder stores it and a summary gives it."""

from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict

import msgspec

from stepscope.contract import layout
from stepscope.contract.results import SourceFile, SourceLine, Warnings
from stepscope.contract.warnings import TUNING_UNREADABLE, warning
from stepscope.store.memo import depends_on

Status = Literal["faster", "no_gain", "slower", "unknown", "failed", "timed_out", "out_of_memory", "not_tried"]
Results = Literal["same", "close", "different", "unverified"]
Ending = Literal["done", "budget", "interrupt", "failure"]

_MOST_BYTES = 16 << 20


class Measurement(TypedDict):
    """One version of the program, measured against the unchanged one."""

    status: Annotated[Status, "The [outcome](trials.md#speed)"]
    speedup: Annotated[float | None, "The unchanged program's time over this one's"]
    speedup_low: Annotated[float | None, "The low end of its 95% interval"]
    speedup_high: Annotated[float | None, "The high end of its 95% interval"]
    steady_speedup: NotRequired[
        Annotated[float | None, "The same without steps that compiled, if the unchanged program had any"]
    ]
    basis: Annotated[Literal["measured"], "How the figures were found"]
    results: Annotated[Results, "The [verdict](trials.md#results) on what it computed"]
    difference: Annotated[
        float | None, "The size of a difference in the results, relative to the unchanged program's values"
    ]
    differs_in: Annotated[str | None, "`loss`, `outputs` or `weights`"]
    peak_bytes: Annotated[int | None, "Its peak of allocated memory on a GPU, or of resident memory on a CPU"]
    one_off_ns: Annotated[int, "What it costs once, as by compiling, beyond what the unchanged program does"]
    payback_step: Annotated[int | None, "The step by which the gain has paid for that"]
    rounds: Annotated[int, "The number of fresh runs that the figures rest on"]
    remarks: Annotated[list[str], "Sentences on why it failed, was left out or needs care"]


class TrialRow(Measurement):
    """A remedy that applies to the program."""

    remedy: Annotated[str, "The [remedy](remedies.md), or `patch` for a patch of your own"]
    label: Annotated[str, "The change, in a few words"]
    instruction: Annotated[str, "How to make it by hand"]
    file: SourceFile
    line: SourceLine
    patch: Annotated[str | None, "The first of the patches that has it, if any"]
    is_by_hand: Annotated[
        bool, "Whether it was made inside the running program, for want of a safe place in the source"
    ]
    on_top_of: Annotated[list[str], "The labels of changes that both sides had, where those had hidden its gain"]


class PatchRow(Measurement):
    """A patch, measured and checked as a whole."""

    file: Annotated[str, "Its name in the run folder"]
    changes: Annotated[list[str], "The labels of its changes"]
    step_ns: Annotated[int | None, "The unchanged program's step, divided by the speed-up"]
    diff: Annotated[str | None, "Its text, which a shared report leaves out"]


class TuningBasis(TypedDict):
    """What the trials were measured against."""

    step_ns: Annotated[int | None, "The unchanged program's mean step, with all that the program does between steps"]
    peak_bytes: Annotated[int | None, "The unchanged program's peak memory"]
    steps: Annotated[int, "The number of steps that each trial ran and that were checked"]
    ended_by: Annotated[Ending, "Why the search ended"]
    folder: Annotated[str, "The folder in which the patches apply"]


class Tuning(TypedDict):
    """The part of a summary that `stepscope tune` adds."""

    tuning: Annotated[TuningBasis | None, "What the trials were measured against, or null for any other source"]
    trials: Annotated[list[TrialRow], "The remedies that apply, the largest gain first"]
    patch: Annotated[PatchRow | None, "The patch with the same results, or the one given to `--patch`"]
    precision_patch: Annotated[PatchRow | None, "The patch that also has the changes that lower precision"]
    warnings: Warnings


def no_tuning() -> Tuning:
    return {"tuning": None, "trials": [], "patch": None, "precision_patch": None, "warnings": []}


def read_tuning(source: Path) -> Tuning:
    depends_on(source / layout.TUNING)
    try:
        with (source / layout.TUNING).open("rb") as file:
            return msgspec.json.decode(file.read(_MOST_BYTES), type=Tuning)
    except (FileNotFoundError, NotADirectoryError):
        return no_tuning()
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        message = f"The trials in {layout.TUNING} cannot be read, and are left out ({error})."
        return {**no_tuning(), "warnings": [warning(TUNING_UNREADABLE, message)]}


def write_tuning(run: Path, tuning: Tuning) -> None:
    draft = run / layout.PROCESSES / f".{layout.TUNING}"
    draft.write_bytes(msgspec.json.format(msgspec.json.encode(tuning)) + b"\n")
    draft.replace(run / layout.TUNING)
