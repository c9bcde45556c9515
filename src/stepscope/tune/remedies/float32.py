"""Computes in float32 where a model is float64."""

from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import Override
from stepscope.diagnose.remedies import Float32
from stepscope.tune.editing.edits import Edit, Rewrite, call_method, replace_node, with_method
from stepscope.tune.remedies.change import Change, Program, edited, first_site, overridden

_TYPE = m.Attribute(m.Name("torch"), m.Name("float64") | m.Name("double"))
_CAST = m.Call(m.Attribute(attr=m.Name("double")), [])


def changes(program: Program) -> Iterator[Change]:
    models = [each for each in program.survey.models if each.dtype == "float64"]
    if not models:
        return
    arrays = program.calls("from_numpy")
    yield Change(
        label="float32",
        instruction=Float32("float64").sentence,
        ways=[
            edited(_where_it_is_made(program)),
            edited(_around_the_models(program)),
            overridden(*(Override("around", "float32", number=each.number) for each in models)),
        ],
        promise=max(program.found(Float32), 0.4),
        site=first_site([*(each.site for each in arrays), *models[0].made]),
        group="precision",
        lowers_precision=True,
    )


def _where_it_is_made(program: Program) -> Iterator[Edit | None]:
    for call in program.calls("from_numpy"):
        if at := program.located(call):
            yield Rewrite(at.file, at.call, rewrite=lambda old: with_method(old, "float"))
    for file, node in program.mentions(_TYPE):
        yield replace_node(file, node, "torch.float32")
    for file, node in program.mentions(_CAST):
        yield replace_node(file, cst.ensure_type(cst.ensure_type(node, cst.Call).func, cst.Attribute).attr, "float")


def _around_the_models(program: Program) -> Iterator[Edit | None]:
    """Convert the model and its one input. Unlike a change of types at their source, this keeps the random numbers."""
    for model in program.survey.models:
        if model.dtype == "float64":
            yield call_method(program.sources.binding(model.made), "float()")
            for at in (program.sources.call_at(call.site) for call in model.calls):
                is_simple = at and len(at.call.args) == 1 and not at.call.args[0].star
                yield (
                    Rewrite(at.file, at.call.args[0].value, rewrite=lambda old: with_method(old, "float"))
                    if at and is_simple
                    else None
                )
