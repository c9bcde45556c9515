"""Stores the weights of 2D or 3D convolutions channels-last, which the activations then follow."""

import dataclasses
from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import SeenModel
from stepscope.diagnose.remedies import Switch
from stepscope.tune.editing.edits import Edit, replace_node
from stepscope.tune.remedies.change import Change, Program, first_site, whole

_LAYOUTS = {4: "channels_last", 5: "channels_last_3d"}
_FLATTENING_VIEW = m.Call(m.Attribute(attr=m.Name("view")), [m.AtLeastN(n=2)])


def changes(program: Program) -> Iterator[Change]:
    for rank, layout in _LAYOUTS.items():
        # `to` raises for a model that has kernels of both ranks.
        if models := [
            each for each in program.survey.models if each.kernel_ranks == [rank] and not each.is_channels_last
        ]:
            yield _change(program, models, layout)


def _change(program: Program, models: list[SeenModel], layout: str) -> Change:
    edit, override = program.with_method([whole(each) for each in models], "to", memory_format=f"torch.{layout}")
    reshapes = list(_views_as_reshapes(program))
    with_reshapes = dataclasses.replace(edit, edits=[*edit.edits, *reshapes]) if edit and reshapes else None
    caution = _hazard(program)
    return Change(
        label=layout,
        instruction=f"Call model.to(memory_format=torch.{layout}) before the optimizer is made.",
        ways=[override] if caution else [edit, with_reshapes, override],
        caution=caution,
        promise=max(program.found(Switch.CHANNELS_LAST), 0.15),
        site=first_site(models[0].made),
    )


def _hazard(program: Program) -> str:
    if any(program.mentions(m.Name("safetensors"))):
        return "safetensors refuses to save such weights, so make them contiguous first."
    if program.may_resume and any(each.made.settings["fused"] for each in program.survey.optimizers):
        return "A fused optimizer must not resume from a checkpoint that was saved in the other layout."
    return ""


def _views_as_reshapes(program: Program) -> Iterator[Edit]:
    """`view` raises where it would flatten a channels-last tensor, and `reshape` copies it."""
    for file, node in program.mentions(m.FunctionDef(m.Name("forward"))):
        for call in file.find(_FLATTENING_VIEW, node):
            yield replace_node(
                file, cst.ensure_type(cst.ensure_type(call, cst.Call).func, cst.Attribute).attr, "reshape"
            )
