"""Keeps the workers of a loader alive from one epoch to the next."""

from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import SeenCall, SeenLoader
from stepscope.tune.editing.edits import Edit, Insert, argument_of, set_arguments, with_method
from stepscope.tune.remedies.change import WORTH_A_TRIAL, Change, Program, edited, trainer_change

CAUTION = "Persistent workers keep their own copy of the dataset, and do not see later changes to it."


def changes(program: Program) -> Iterator[Change]:
    for loader in program.survey.loaders:
        made, group = loader.made, f"loader {loader.made.number}"
        restarts = loader.is_reused and made.settings.get("num_workers") and not made.settings["persistent_workers"]
        if not restarts or loader.start_share < WORTH_A_TRIAL or changes_its_dataset(program, made):
            continue
        if program.trainer and not made.is_direct:
            yield trainer_change(program, loader.start_share, {"dataloader_persistent_workers": True}, group=group)
            continue
        yield Change(
            label="persistent_workers=True",
            instruction="Pass persistent_workers=True to the DataLoader.",
            ways=[
                edited(
                    [
                        if_it_has_workers(program, made, "persistent_workers", "True"),
                        *keeping_the_order(program, loader),
                    ]
                ),
                program.with_arguments([made], persistent_workers=True)[1],
            ],
            promise=loader.start_share,
            site=made.site,
            caution=CAUTION,
            group=group,
        )


def if_it_has_workers(program: Program, made: SeenCall, name: str, code: str) -> Edit | None:
    """Set an option that a loader without workers refuses, in such a way that a flag can still turn them off."""
    if not (at := program.located(made)):
        return None
    given = argument_of(at.call, "num_workers", made.parameters)
    mappings = [each.value for each in at.call.args if each.star == "**"]
    if given and not isinstance(given.value, cst.Integer):
        count = at.file.code(given.value)
        count = f"({count})" if isinstance(given.value, cst.IfExp | cst.BooleanOperation) else count
    elif not given and mappings:
        count = at.file.code(with_method(mappings[-1], "get")).removesuffix(")") + '"num_workers", 0)'
    else:
        return set_arguments(at, {name: code}, made.parameters)
    return set_arguments(
        at, {name: f"{count} > 0" if code == "True" else f"{code} if {count} else None"}, made.parameters
    )


def keeping_the_order(program: Program, loader: SeenLoader) -> Iterator[Edit]:
    """Draw the number that new workers would take for their seed, without which later epochs shuffle otherwise."""
    at = program.located(loader.made)
    if at and program.survey.is_seeded:
        given = argument_of(at.call, "generator", loader.made.parameters)
        for file, loop in program.loops_over(loader):
            generator = f"generator={at.file.code(given.value)}" if given else ""
            code = f"torch.empty((), dtype=torch.int64).random_({generator})  # Keeps the next epoch's order as it was."
            yield Insert(file, loop, ("torch",), code=code)


def changes_its_dataset(program: Program, made: SeenCall) -> bool:
    """Look for code that sets something in a dataset between epochs, which lasting workers would never hear of."""
    at = program.located(made)
    given = argument_of(at.call, "dataset", made.parameters) if at else None
    name = at.file.code(given.value) if at and given else None
    dataset: m.MatchIfTrue[cst.BaseExpression] = m.MatchIfTrue(
        lambda node: (code := cst.Module([]).code_for_node(node)) == name or "dataset" in code
    )
    setting = m.Attribute(dataset)
    change = m.AssignTarget(setting) | m.AugAssign(setting) | m.Expr(m.Call(setting))
    between_epochs = m.For() | m.While() | m.FunctionDef(m.Name(m.MatchRegex(r"\w*epoch\w*")))
    return any(
        m.matches(each, between_epochs) for file, node in program.mentions(change) for each in file.ancestors(node)
    )
