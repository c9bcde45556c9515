"""Lets cuDNN time its convolution algorithms, unless the program asks for deterministic ones."""

from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import Override
from stepscope.tune.editing.edits import after_imports, replace_node
from stepscope.tune.remedies.change import Change, Program, edited, overridden

_SWITCH = "torch.backends.cudnn.benchmark"
_CUDNN = m.Name("cudnn") | m.Attribute(attr=m.Name("cudnn"))
_ASSIGNMENT = m.Assign([m.AssignTarget(m.Attribute(_CUDNN, m.Name("benchmark")))])


def changes(program: Program) -> Iterator[Change]:
    survey = program.survey
    if not program.on_gpu or survey.tunes_cudnn or not any(model.kernel_ranks for model in survey.models):
        return
    present = [
        replace_node(file, cst.ensure_type(node, cst.Assign).value, "True")
        for file, node in program.mentions(_ASSIGNMENT)
    ]
    edit = edited(present or [after_imports(program.main_file, f"{_SWITCH} = True", "torch")])
    if program.lightning:
        edit = program.with_arguments([program.lightning], benchmark=True)[0]
    yield Change(
        label="cudnn.benchmark",
        instruction=f"Set {_SWITCH} = True.",
        ways=[edit, overridden(Override("assign", _SWITCH, (True,)))],
        promise=0.1,
    )
