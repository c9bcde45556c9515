"""Keeps the workers of a loader alive from one epoch to the next."""

from collections.abc import Iterator

import libcst as cst

from stepscope.contract.trials import SeenCall
from stepscope.tune.editing.edits import Edit, argument_of, set_arguments
from stepscope.tune.remedies.change import WORTH_A_TRIAL, Change, Program, edited, trainer_change


def changes(program: Program) -> Iterator[Change]:
    for loader in program.survey.loaders:
        made, group = loader.made, f"loader {loader.made.number}"
        restarts = loader.starts > 1 and made.settings.get("num_workers") and not made.settings["persistent_workers"]
        if not restarts or loader.start_share < WORTH_A_TRIAL:
            continue
        if program.trainer and not made.is_direct:
            yield trainer_change(program, loader.start_share, {"dataloader_persistent_workers": True}, group=group)
            continue
        yield Change(
            label="persistent_workers=True",
            instruction="Pass persistent_workers=True to the DataLoader.",
            ways=[
                edited([if_it_has_workers(program, made, "persistent_workers", "True")]),
                program.with_arguments([made], persistent_workers=True)[1],
            ],
            promise=loader.start_share,
            site=made.site,
            group=group,
        )


def if_it_has_workers(program: Program, made: SeenCall, name: str, code: str) -> Edit | None:
    """Set an option that a loader without workers refuses, in such a way that a flag can still turn them off."""
    if not (at := program.located(made)):
        return None
    given = argument_of(at.call, "num_workers", made.parameters)
    if given and isinstance(given.value, cst.Name | cst.Attribute | cst.Subscript):
        count = at.file.code(given.value)
        code = f"{count} > 0" if code == "True" else f"{code} if {count} else None"
    return set_arguments(at, {name: code}, made.parameters)
