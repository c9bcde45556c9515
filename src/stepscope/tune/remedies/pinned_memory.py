"""Pins a loader's batches on a GPU, and copies them without blocking."""

from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import SeenLoader
from stepscope.diagnose.remedies import Switch
from stepscope.tune.editing.edits import Edit, set_arguments
from stepscope.tune.editing.source import Located
from stepscope.tune.remedies.change import Change, Program, edited, trainer_change


def changes(program: Program) -> Iterator[Change]:
    loaders = [each for each in program.survey.loaders if each.starts and "pin_memory" in each.made.settings]
    if not (program.on_gpu and loaders):
        return
    unpinned = [each.made for each in loaders if not each.made.settings["pin_memory"]]
    copies = [edit for each in loaders for edit in _without_blocking(program, each)]
    promise = max(program.found(Switch.PINNED_MEMORY), 0.05)
    if unpinned and program.trainer:
        yield trainer_change(program, promise, {"dataloader_pin_memory": True})
    elif unpinned or copies:
        pinning = [set_arguments(program.located(made), {"pin_memory": "True"}, made.parameters) for made in unpinned]
        yield Change(
            label="pin_memory=True" if unpinned else "non_blocking=True",
            instruction=Switch.PINNED_MEMORY.sentence,
            ways=[
                edited([*pinning, *copies]),
                program.with_arguments(unpinned, pin_memory=True)[1] if unpinned else None,
            ],
            promise=promise,
            site=loaders[0].made.site,
        )


def _without_blocking(program: Program, loader: SeenLoader) -> Iterator[Edit | None]:
    """Only copies of the loop's own variables qualify, before they are given another value.

    Those come from the host. A copy to the host that does not block could be read before it has arrived.
    """
    for file, loop in program.loops_over(loader):
        fresh = {file.code(name) for name in file.find(m.Name(), loop.target)}
        for statement in loop.body.body:
            batch = m.Name(m.MatchIfTrue(fresh.__contains__))
            method = m.Attribute(batch | m.Subscript(batch), m.Name("to") | m.Name("cuda"))
            for call in file.find(m.Call(method, [m.AtMostN(m.Arg(keyword=None, star=""), n=1)]), statement):
                if isinstance(call, cst.Call) and not any(word in file.code(call) for word in ("cpu", "float", "long")):
                    yield set_arguments(Located(file, call), {"non_blocking": "True"})
            targets = file.find(m.AssignTarget(), statement)
            fresh -= {file.code(name) for target in targets for name in file.find(m.Name(), target)}
