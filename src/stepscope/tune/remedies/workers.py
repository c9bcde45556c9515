"""Gives a loader that keeps the loop waiting more workers, or none where they cost more than they do."""

import math
from collections.abc import Iterator

from stepscope.contract.trials import Scalar, SeenLoader
from stepscope.diagnose.remedies import WorkerCount
from stepscope.tune.editing.edits import argument_of, set_arguments
from stepscope.tune.remedies.change import WORTH_A_TRIAL, Change, Program, Way, edited, trainer_change
from stepscope.tune.remedies.persistent_workers import (
    CAUTION,
    changes_its_dataset,
    if_it_has_workers,
    keeping_the_order,
)

_MOST_WORKERS = 16
_MOSTLY = 0.5


def changes(program: Program) -> Iterator[Change]:
    # Each worker of an iterable dataset would go through all of it.
    loaders = [each for each in program.survey.loaders if not each.is_iterable and "num_workers" in each.made.settings]
    for loader in loaders:
        if loader.wait_share < 2 * WORTH_A_TRIAL:
            continue
        present = int(loader.made.settings["num_workers"] or 0)
        for count in dict.fromkeys(_counts(program, loader, present)):
            if count != present:
                yield _change(program, loader, count)


def _counts(program: Program, loader: SeenLoader, present: int) -> Iterator[int]:
    """Enough workers make a batch in the time that the rest of the step takes. Those that only wait need no core."""
    needed = math.ceil(max(present, 1) * (loader.wait_share if not present else 1) / max(1 - loader.wait_share, 0.01))
    computes = loader.cpu_share > _MOSTLY
    if loader.start_share < _MOSTLY * loader.wait_share or not present:
        yield min(max(needed + 1, 2 * present), program.cores_per_rank, _MOST_WORKERS)
        if not computes:
            yield min(max(needed + 1, 2 * present), _MOST_WORKERS)
    is_advised = any(isinstance(each, WorkerCount) and not each.wanted for each, _ in program.findings)
    if present and (is_advised or computes or loader.start_share > _MOSTLY * loader.wait_share):
        yield 0


def _change(program: Program, loader: SeenLoader, count: int) -> Change:
    made = loader.made
    persists = bool(count) and loader.is_reused and not changes_its_dataset(program, made)
    values: dict[str, Scalar] = {"num_workers": count}
    if not count:  # A loader without workers refuses their other settings.
        values["prefetch_factor"] = None
    if (persists or not count) and persists != made.settings["persistent_workers"]:
        values["persistent_workers"] = persists
    group, promise = f"loader {made.number}", loader.wait_share * (0.8 if count else 0.4)
    if program.trainer and not made.is_direct:
        settings = {f"dataloader_{key}": value for key, value in values.items()}
        return trainer_change(program, promise, settings, group=group)
    edit, override = program.with_arguments([made], **values)
    cautions = ["torch will warn that there are more workers than cores."] if count > program.survey.cores else []
    if values.get("persistent_workers"):
        cautions.append(CAUTION)
        edit = _with_persistence(program, loader, count, edit)
    arguments = ", ".join(f"{key}={value}" for key, value in values.items() if value is not None)
    return Change(
        label=f"num_workers={count}, persistent" if persists else f"num_workers={count}",
        instruction=f"Pass {arguments} to the DataLoader.",
        ways=[edit, override],
        caution=" ".join(cautions),
        promise=promise,
        site=made.site,
        group=group,
    )


def _with_persistence(program: Program, loader: SeenLoader, count: int, edit: Way | None) -> Way | None:
    made, at = loader.made, program.located(loader.made)
    given = argument_of(at.call, "num_workers", made.parameters) if at else None
    if at and given and at.file.flag_in(given.value):
        counted = set_arguments(at, {"num_workers": str(count)}, made.parameters)
        edit = edited([counted, if_it_has_workers(program, made, "persistent_workers", "True")])
    return edit and edited([*edit.edits, *keeping_the_order(program, loader)])
