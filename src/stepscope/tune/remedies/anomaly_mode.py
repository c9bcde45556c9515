"""Turns off autograd's anomaly detection."""

from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import Override, SeenCall
from stepscope.diagnose.remedies import Switch
from stepscope.tune.editing.edits import Edit, Splice, remove_call, replace_node, set_arguments
from stepscope.tune.remedies.change import Change, Program, edited, overridden

_BLOCK = m.Call(m.Name("detect_anomaly") | m.Attribute(attr=m.Name("detect_anomaly")))


def changes(program: Program) -> Iterator[Change]:
    calls = [each for each in program.calls("anomaly_switch", "anomaly_block") if each.settings.get("mode", True)]
    if not (calls and program.trains):
        return
    off = overridden(Override("skip", "anomaly_block"), Override("skip", "anomaly_switch"))
    lightning = program.lightning
    if lightning and lightning.settings.get("detect_anomaly"):
        ways, site = program.with_arguments([lightning], detect_anomaly=False), lightning.site
    else:
        ways, site = [edited(_edit(program, each) for each in calls), off], calls[0].site
    yield Change(
        label="anomaly mode off",
        instruction=Switch.ANOMALY_MODE_OFF.sentence,
        ways=ways,
        promise=max(program.found(Switch.ANOMALY_MODE_OFF), 0.3),
        site=site,
    )


def _edit(program: Program, call: SeenCall) -> Edit | None:
    if call.name == "anomaly_switch":
        at = program.located(call)
        return remove_call(at) or set_arguments(at, {"mode": "False"}, ["mode"])
    if not (call.site and (file := program.sources.file(call.site.file))):
        return None
    for block in file.find(m.With([m.ZeroOrMore(), m.WithItem(_BLOCK), m.ZeroOrMore()])):
        if isinstance(block, cst.With) and file.line(block) <= call.site.line <= file.line(block.items[-1]):
            if len(block.items) == 1 and isinstance(block.body, cst.IndentedBlock):
                return Splice(file, block, replace=_unwrapped)
            return replace_node(file, file.find(_BLOCK, block)[0], "torch.autograd.set_detect_anomaly(False)", "torch")
    return None


def _unwrapped(block: cst.With) -> list[cst.BaseStatement]:
    first, *others = cst.ensure_type(block.body, cst.IndentedBlock).body
    return [first.with_changes(leading_lines=[*block.leading_lines, *getattr(first, "leading_lines", ())]), *others]
