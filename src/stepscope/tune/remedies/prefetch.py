"""Lets workers prepare more batches ahead, which evens out batches that take unequally long."""

from collections.abc import Iterator

from stepscope.tune.remedies.change import WORTH_A_TRIAL, Change, Program, edited, trainer_change
from stepscope.tune.remedies.persistent_workers import if_it_has_workers

_BATCHES = 6


def changes(program: Program) -> Iterator[Change]:
    for loader in program.survey.loaders:
        made, wait_share = loader.made, loader.wait_share - loader.start_share
        ahead, group = made.settings.get("prefetch_factor"), f"loader {made.number}"
        if not isinstance(ahead, int) or ahead >= _BATCHES or wait_share < 2 * WORTH_A_TRIAL:
            continue
        if program.trainer and not made.is_direct:
            yield trainer_change(program, wait_share / 5, {"dataloader_prefetch_factor": _BATCHES}, group=group)
            continue
        yield Change(
            label=f"prefetch_factor={_BATCHES}",
            instruction=f"Pass prefetch_factor={_BATCHES} to the DataLoader.",
            ways=[
                edited([if_it_has_workers(program, made, "prefetch_factor", str(_BATCHES))]),
                program.with_arguments([made], prefetch_factor=_BATCHES)[1],
            ],
            promise=wait_share / 5,
            site=made.site,
            group=group,
        )
