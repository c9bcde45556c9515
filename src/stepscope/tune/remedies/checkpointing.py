"""Turns off activation checkpointing, which computes forward twice. It is kept if memory would run short."""

from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import CHECKPOINT_OPTIONS, Override, SeenCall
from stepscope.diagnose.remedies import Switch
from stepscope.tune.editing.edits import Edit, Rewrite, remove_call, set_arguments
from stepscope.tune.editing.source import Located
from stepscope.tune.remedies.change import Change, Program, edited, overridden, trainer_change

_PROMISE = 0.25
# These are the methods of transformers, diffusers and timm. peft's function turns it on unless it is told not to.
_METHODS = ("gradient_checkpointing_enable", "enable_gradient_checkpointing", "set_grad_checkpointing")
_QLORA, _QLORA_OPTION = m.Name("prepare_model_for_kbit_training"), "use_gradient_checkpointing"
_PREPARES_FOR_QLORA = m.Call(_QLORA | m.Attribute(attr=_QLORA))
_SWITCH = m.Call(m.Attribute(attr=m.OneOf(*map(m.Name, _METHODS)))) | _PREPARES_FOR_QLORA


def changes(program: Program) -> Iterator[Change]:
    calls = program.calls("checkpoint", "checkpoint_sequential")
    if not (calls and program.trains):
        return
    promise = max(program.found(Switch.CHECKPOINTING_OFF), _PROMISE)
    switches = program.calls("enable_checkpointing")
    edits = [*_without_switches(program), *(_plain_call(program, each) for each in calls if each.is_direct)]
    if program.trainer and program.trainer.settings.get("gradient_checkpointing"):
        if not edits:
            yield trainer_change(program, promise, {"gradient_checkpointing": False})
            return
        edits.append(set_arguments(program.located(program.trainer), {"gradient_checkpointing": "False"}))
    yield Change(
        label="checkpointing off",
        instruction="Do not turn checkpointing on, or call the checkpointed modules directly.",
        ways=[edited(edits), overridden(Override("skip", "checkpoint"), Override("skip", "checkpoint_sequential"))],
        promise=promise,
        site=(switches or calls)[0].site,
    )


def _without_switches(program: Program) -> Iterator[Edit | None]:
    """Undo each of the program's calls that turn checkpointing on in a library's model. It may make several."""
    sites = [each.site for each in program.calls("enable_checkpointing")]
    for file in dict.fromkeys([*program.sources.files(sites), *(file for file, _ in program.mentions(_SWITCH))]):
        for call in file.find(_SWITCH):
            at = Located(file, cst.ensure_type(call, cst.Call))
            if m.matches(call, _PREPARES_FOR_QLORA):
                yield set_arguments(at, {_QLORA_OPTION: "False"}, ("model", _QLORA_OPTION))
            else:
                yield remove_call(at)


def _plain_call(program: Program, call: SeenCall) -> Edit | None:
    at = program.located(call)
    is_sequential = call.name == "checkpoint_sequential"
    if not at or any(each.keyword or each.star for each in at.call.args[: 3 if is_sequential else 1]):
        return None

    def rewrite(old: cst.Call) -> cst.Call:
        given = old.args[2:3] if is_sequential else old.args[1:]
        kept = [
            cst.Arg(each.value, each.keyword, each.equal, star=each.star)
            for each in given
            if not (each.keyword and each.keyword.value in CHECKPOINT_OPTIONS)
        ]
        function = old.args[0].value
        if isinstance(function, cst.Lambda) and not function.lpar:
            function = function.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
        return cst.Call(function, kept)

    return Rewrite(at.file, at.call, rewrite=rewrite)
