"""Turns off activation checkpointing, which computes forward twice. It is kept if memory would run short."""

from collections.abc import Iterator

import libcst as cst

from stepscope.contract.trials import CHECKPOINT_OPTIONS, Override, SeenCall
from stepscope.tune.editing.edits import Edit, Rewrite, remove_call
from stepscope.tune.remedies.change import Change, Program, edited, overridden, trainer_change

_PROMISE = 0.25


def changes(program: Program) -> Iterator[Change]:
    calls = program.calls("checkpoint", "checkpoint_sequential")
    if not (calls and program.trains):
        return
    if program.trainer and program.trainer.settings.get("gradient_checkpointing"):
        yield trainer_change(program, _PROMISE, {"gradient_checkpointing": False})
        return
    switches = program.calls("enable_checkpointing")
    direct = [each for each in calls if each.is_direct]
    edits = [
        *(remove_call(program.located(each)) for each in switches),
        *(_plain_call(program, each) for each in direct),
    ]
    yield Change(
        label="checkpointing off",
        instruction="Call the checkpointed modules directly.",
        ways=[edited(edits), overridden(Override("skip", "checkpoint"), Override("skip", "checkpoint_sequential"))],
        promise=_PROMISE,
        site=(switches or calls)[0].site,
    )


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
