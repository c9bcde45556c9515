"""Has `DistributedDataParallel` reduce gradients only after the last batch that a step accumulates."""

from collections.abc import Iterator
from typing import Any

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import Override, SeenModel
from stepscope.diagnose.remedies import NoSync
from stepscope.tune.editing.edits import Edit, Wrap
from stepscope.tune.editing.source import SourceFile
from stepscope.tune.remedies.change import Change, Program, edited, overridden

_STEPS = m.Call(m.Attribute(attr=m.Name("step")))
_OPTIMIZER_STEPS = m.Call(
    m.Attribute(m.MatchIfTrue(lambda node: "sched" not in cst.Module([]).code_for_node(node)), m.Name("step"))
)
_CONDITION = m.If(~m.Comparison(m.Name("__name__"))) | m.IfExp()
_COUNTING_LOOP = m.For(m.Name(), m.Call(m.Name("range"), [m.Arg(m.Name() | m.Attribute() | m.Integer())]))


def changes(program: Program) -> Iterator[Change]:
    batches = round(program.survey.backwards_per_step)
    models = [each for each in program.survey.models if each.is_data_parallel]
    # Trainer and Lightning do this by themselves.
    if len(models) != 1 or batches < 2 or not program.survey.always_reduces or program.trainer or program.lightning:
        return
    yield Change(
        label="no_sync()",
        instruction=NoSync(batches).sentence,
        ways=[
            edited([_edit(program, models[0])]),
            overridden(Override("around", "no_sync", (batches,), {}, models[0].number)),
        ],
        promise=max(program.found(NoSync), 0.15),
        site=program.survey.backward,
    )


def _edit(program: Program, model: SeenModel) -> Edit | None:
    """Wrap the statements from forward to backward, if the loop shows which batch is the last."""
    sites = [call.site for call in model.calls if call.differentiated]
    forward = program.sources.call_at(sites[0]) if len(sites) == 1 else None
    backward = program.sources.call_at(program.survey.backward)
    if not (forward and backward and forward.file is backward.file):
        return None
    file = forward.file
    loop = next((each for each in file.ancestors(backward.call) if isinstance(each, cst.For | cst.While)), None)
    if loop is None or loop not in file.ancestors(forward.call):
        return None
    # A second place that steps, as for the batches left over in an epoch, would use gradients that were not reduced.
    if len(file.find(_OPTIMIZER_STEPS)) > 1:
        return None
    body = list(loop.body.body)
    first, last = (
        next(place for place, each in enumerate(body) if each in file.ancestors(at.call)) for at in (forward, backward)
    )
    if not (is_last := _last_batch_test(file, loop, body[first : last + 1], body[last + 1 :])):
        return None
    name = file.code(forward.call.func)
    wrapping = filter(None, map(program.located, program.calls("data_parallel")))
    # Under other flags the model may not be wrapped.
    if any(m.matches(each, _CONDITION) for at in wrapping for each in at.file.ancestors(at.call)):
        is_last += f' or not hasattr({name}, "no_sync")'
    context = f"contextlib.nullcontext() if {is_last} else {name}.no_sync()"
    return Wrap(file, body[first], ("contextlib",), last=body[last], context=context)


def _last_batch_test(file: SourceFile, loop: cst.CSTNode, wrapped: list[Any], later: list[Any]) -> str | None:
    for place, statement in enumerate(later):
        if isinstance(statement, cst.If) and file.find(_STEPS, statement.body):
            # The test is to be made earlier than now, so nothing in between may change what it reads.
            targets = (
                node
                for each in (*wrapped, *later[:place])
                for node in file.find(m.AssignTarget() | m.AugAssign(), each)
            )
            changed = {file.code(name) for node in targets for name in file.find(m.Name(), node.target)}  # type: ignore[attr-defined]
            read = {file.code(name) for name in file.find(m.Name(), statement.test)}
            return None if changed & read else file.code(statement.test)
    if isinstance(loop, cst.For) and m.matches(loop, _COUNTING_LOOP) and not file.find(_STEPS, loop):
        return f"{file.code(loop.target)} == {file.code(cst.ensure_type(loop.iter, cst.Call).args[0].value)} - 1"
    return None
