"""Narrows a run to one stall or one triggered window."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from stepscope.contract import layout
from stepscope.contract.errors import StepscopeError
from stepscope.contract.run_folder import is_run_folder, read_manifest
from stepscope.ingest.formats.run.excerpts import read_stall, read_triggered
from stepscope.ingest.sources.recognition import Source
from stepscope.store.database import Database

_MOST_LISTED = 12

Narrow = Callable[[Source], Source]


def narrowing(run: Path, stall: int | None, trigger: int | None, overview: Callable[[], Database]) -> Narrow:
    """Return the function that narrows a run's source as `--stall` or `--trigger` asks.

    `overview` opens the whole run, whose tables say where its stalls are.
    """
    if stall is None and trigger is None:
        return lambda whole: whole
    if stall is not None and trigger is not None:
        raise StepscopeError("--stall and --trigger choose different parts of a run; give one of them")
    if run.exists() and not is_run_folder(run):
        raise StepscopeError(f"{run}: --{'trigger' if stall is None else 'stall'} needs a run folder")
    return _to_stall(run, stall, overview()) if stall is not None else _to_trigger(run, trigger or 0)


def _to_stall(run: Path, step: int, database: Database) -> Narrow:
    rows = database.rows(
        """
        SELECT step, origin, ring, stalls.start_ns, stalls.end_ns FROM stalls JOIN processes USING (process)
        WHERE ring IS NOT NULL
        """
    )
    stalls = {row["origin"]: (row["ring"], row["start_ns"], row["end_ns"]) for row in rows if row["step"] == step}
    if not stalls:
        if rows:
            others = f"these are: {_listed({row['step'] for row in rows})}"
        elif "flight_recorder" in read_manifest(run):
            others = "there is none"
        else:
            others = "record with --flight-recorder"
        raise StepscopeError(f"{run}: step {step} is not a stall that the flight recorder saved; {others}")
    return lambda whole: replace(
        whole,
        parts=[part for part in whole.parts if part.name in stalls],
        read=partial(read_stall, stalls),
        variant=f"-stall{step:d}",
    )


def _to_trigger(run: Path, number: int) -> Narrow:
    def narrow(whole: Source) -> Source:
        made = {int(each.name) for each in (run / layout.TRIGGERS).glob("*") if each.name.isdecimal()}
        if number not in made:
            others = f"it has {_listed(made)}" if made else "none was made"
            raise StepscopeError(f"{run}: has no trigger {number}; {others}")
        request = run / layout.TRIGGERS / str(number)
        parts = [part for part in whole.parts if (request / layout.trigger_answer(part.name)).exists()]
        if not parts:
            raise StepscopeError(f"{run}: no process has answered trigger {number}")
        return replace(whole, parts=parts, read=partial(read_triggered, number), variant=f"-trigger{number:d}")

    return narrow


def _listed(numbers: set[int]) -> str:
    return ", ".join(map(str, sorted(numbers)[:_MOST_LISTED])) + (", ..." if len(numbers) > _MOST_LISTED else "")
