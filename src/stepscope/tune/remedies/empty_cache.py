"""Removes `torch.cuda.empty_cache()` from the loop."""

from collections.abc import Iterator

from stepscope.contract.trials import Override
from stepscope.tune.editing.edits import remove_call
from stepscope.tune.remedies.change import Change, Program, edited, overridden, trainer_change

_PROMISE = 0.15


def changes(program: Program) -> Iterator[Change]:
    calls = [each for each in program.calls("empty_cache") if each.calls_in_loop > 1]
    if not (calls and program.on_gpu):
        return
    if program.trainer and program.trainer.settings.get("torch_empty_cache_steps"):
        yield trainer_change(program, _PROMISE, {"torch_empty_cache_steps": None})
        return
    yield Change(
        label="no empty_cache()",
        instruction="Remove torch.cuda.empty_cache() from the loop.",
        ways=[
            edited(remove_call(program.located(each)) for each in calls),
            overridden(*(Override("skip", "empty_cache", number=each.number) for each in calls)),
        ],
        promise=_PROMISE,
        site=calls[0].site,
    )
