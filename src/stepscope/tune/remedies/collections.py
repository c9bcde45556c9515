"""Removes `gc.collect()` from the loop, or has the collector pass over what set-up has made."""

from collections.abc import Iterator

import libcst as cst

from stepscope.contract.trials import Override
from stepscope.diagnose.remedies import Switch
from stepscope.tune.editing.edits import Edit, Insert, remove_call
from stepscope.tune.remedies.change import Change, Program, edited, overridden


def changes(program: Program) -> Iterator[Change]:
    calls = [each for each in program.calls("collect") if each.calls_in_loop > 1]
    if calls:
        yield Change(
            label="no gc.collect()",
            instruction=Switch.SKIP_COLLECTIONS.sentence,
            ways=[
                edited(remove_call(program.located(each)) for each in calls),
                overridden(*(Override("skip", "collect", number=each.number) for each in calls)),
            ],
            promise=max(program.found(Switch.SKIP_COLLECTIONS), 0.2),
            site=calls[0].site,
        )
    if promise := program.found(Switch.FREEZE_HEAP):
        yield Change(
            label="gc.freeze()",
            instruction="Call gc.freeze() and gc.set_threshold(100_000) just before the loop.",
            ways=[
                edited([_before_the_loop(program)]),
                overridden(Override("call", "gc.freeze"), Override("call", "gc.set_threshold", (100_000,))),
            ],
            promise=promise,
            site=next(iter(program.survey.loop), None),
        )


def _before_the_loop(program: Program) -> Edit | None:
    """Find the outermost loop around a step's end, or else the call of the framework that has the loop."""
    found = list(filter(None, map(program.sources.call_at, program.survey.loop)))
    for at in found:
        loops = [each for each in at.file.ancestors(at.call) if isinstance(each, cst.For | cst.While)]
        if loops or at is found[-1]:
            statement = at.file.statement_of(loops[-1] if loops else at.call)
            return Insert(at.file, statement, ("gc",), code="gc.freeze()\ngc.set_threshold(100_000)\n", is_before=True)
    return None
