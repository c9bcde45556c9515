"""Uses fused attention in a Hugging Face model, and in a `MultiheadAttention` whose weights are thrown away."""

from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import SeenCall
from stepscope.tune.editing.edits import argument_of, set_arguments
from stepscope.tune.remedies.change import Change, Program, edited, first_site, whole

_PROMISE = 0.1
_OPTION = "attn_implementation"
_DISCARDS_THE_SECOND = m.Assign([m.AssignTarget(m.Tuple([m.Element(), m.Element(m.Name("_"))]))])
_TAKES_THE_FIRST = m.Subscript(slice=[m.SubscriptElement(m.Index(m.Integer("0")))])


def changes(program: Program) -> Iterator[Change]:
    if models := [each for each in program.survey.models if each.attention == "eager"]:
        made = [program.sources.call_at(first_site(each.made)) for each in models]
        asking = [at if at and argument_of(at.call, _OPTION) else None for at in made]
        method, override = program.with_method([whole(each) for each in models], "set_attn_implementation", "sdpa")
        yield Change(
            label=f'{_OPTION}="sdpa"',
            instruction=f'Load the model with {_OPTION}="sdpa".',
            ways=[edited(set_arguments(at, {_OPTION: '"sdpa"'}) for at in asking) or method, override],
            promise=_PROMISE,
            site=first_site(models[0].made),
        )
    if calls := [each for each in program.calls("multihead_attention") if _wastes_weights(program, each)]:
        yield Change(
            label="need_weights=False",
            instruction="Pass need_weights=False to the attention.",
            ways=[
                edited(set_arguments(program.sources.call_at(each.site), {"need_weights": "False"}) for each in calls)
            ],
            promise=_PROMISE,
            site=calls[0].site,
        )


def _wastes_weights(program: Program, call: SeenCall) -> bool:
    at = program.sources.call_at(call.site) if call.settings.get("need_weights", True) else None
    user: cst.CSTNode | None = at.file.parent(at.call) if at else None
    return user is not None and m.matches(user, _DISCARDS_THE_SECOND | _TAKES_THE_FIRST)
