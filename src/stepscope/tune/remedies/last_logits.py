"""Has a Hugging Face model compute the logits of only the last position, where the source reads no others."""

from collections.abc import Iterator

from stepscope.contract.trials import ModelCall
from stepscope.diagnose.remedies import Switch
from stepscope.tune.editing.edits import set_arguments
from stepscope.tune.remedies.change import Change, Program, edited


def changes(program: Program) -> Iterator[Change]:
    for model in program.survey.models:
        calls = [each for each in model.calls if _wastes_logits(program, each)]
        if calls and (option := model.logits_option):
            yield Change(
                label=f"{option}=1",
                instruction=f"Pass {option}=1 to the model.",
                ways=[edited(set_arguments(program.sources.call_at(each.site), {option: "1"}) for each in calls)],
                promise=max(program.found(Switch.LAST_LOGITS), 0.15),
                site=calls[0].site,
            )


def _wastes_logits(program: Program, call: ModelCall) -> bool:
    at = program.sources.call_at(call.site) if call.is_direct and call.logit_positions > 1 else None
    return bool(at and call.site and not call.returns_a_loss and at.file.flow.reads_only_the_last_logits(call.site))
