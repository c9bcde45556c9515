"""Builds no graph for a forward call that backward never goes through."""

from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import ModelCall, Override
from stepscope.diagnose.remedies import Switch
from stepscope.tune.editing.edits import Edit, Wrap, replace_node
from stepscope.tune.remedies.change import Change, Program, edited, overridden

_NO_GRAD = m.Attribute(m.Name("torch"), m.Name("no_grad"))


def changes(program: Program) -> Iterator[Change]:
    def is_needless(call: ModelCall) -> bool:
        # A call that is no part of an evaluation may join the loss later in the job, when the trial has long ended.
        evaluates = program.survey.backward and call.in_a_row and not call.in_training
        return bool(call.with_graph and not call.differentiated and (evaluates or not program.trains))

    every_call = [(model, call) for model in program.survey.models for call in model.calls]
    used = {call.site for _, call in every_call if call.differentiated}
    calls = [(model, call) for model, call in every_call if is_needless(call) and call.site not in used]
    if calls:
        # Training cannot save the results of inference mode for backward.
        contexts = ["torch.no_grad()"] if program.trains else ["torch.inference_mode()", "torch.no_grad()"]
        numbers = {model.number for model, _ in calls}
        yield Change(
            label=contexts[0],
            instruction=f"Call the model under {contexts[0]}.",
            ways=[
                *(edited(_wrapped(program, call, context) for _, call in calls) for context in contexts),
                overridden(*(Override("around", "no_grad", (not program.trains,), number=each) for each in numbers)),
            ],
            promise=max(program.found(Switch.INFERENCE_MODE), 0.08),
            site=calls[0][1].site,
        )
    elif every_call and not program.trains and not any(call.in_inference_mode for _, call in every_call):
        edits = [replace_node(file, node, "torch.inference_mode") for file, node in program.mentions(_NO_GRAD)]
        if edits:
            yield Change(
                label="torch.inference_mode()",
                instruction="Use torch.inference_mode() in place of torch.no_grad().",
                ways=[edited(edits)],
                promise=0.03,
                site=every_call[0][1].site,
            )


def _wrapped(program: Program, call: ModelCall, context: str) -> Edit | None:
    if not (at := program.sources.call_at(call.site)):
        return None
    statement = at.file.statement_of(at.call)
    is_plain = isinstance(statement, cst.SimpleStatementLine) and not at.file.find(m.Yield() | m.Await(), statement)
    return Wrap(at.file, statement, ("torch",), last=statement, context=context) if is_plain else None
