"""Stops computing gradients for weights that no optimizer has."""

from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from stepscope.diagnose.remedies import FreezeWeights
from stepscope.tune.remedies.change import Change, Program, first_site

_CLASS = m.Name(m.MatchRegex(r"\w*(SGD|Ada[a-z]+W?|RMSprop|Rprop|LBFGS|Muon|Lion)(8bit)?"))
_MAKES_AN_OPTIMIZER = m.Call(_CLASS | m.Attribute(attr=_CLASS), [m.AtLeastN(n=1)])


def changes(program: Program) -> Iterator[Change]:
    parts = [(model, part) for model in program.survey.models for part in model.untrained]
    if parts:
        edit, override = program.with_method(parts, "requires_grad_", False)
        yield Change(
            label="requires_grad_(False)",
            instruction="Call requires_grad_(False) on the weights that no optimizer has.",
            ways=[None if _may_train_them_later(program) else edit, override],
            promise=max(program.found(FreezeWeights), 0.15),
            site=first_site([*parts[0][0].made, *parts[0][1].made]),
            caution="The frozen weights need requires_grad_(True) again if the job trains them later.",
        )


def _may_train_them_later(program: Program) -> bool:
    """Look for an optimizer that was not made during the recording, and takes other weights than those that were."""
    made = filter(None, (program.located(each.made) for each in program.survey.optimizers))
    trained = {at.file.code(at.call.args[0].value) for at in made if at.call.args}
    calls = ((file, cst.ensure_type(node, cst.Call)) for file, node in program.mentions(_MAKES_AN_OPTIMIZER))
    adds_groups = any(program.mentions(m.Name("add_param_group")))
    return adds_groups or any(file.code(call.args[0].value) not in trained for file, call in calls)
