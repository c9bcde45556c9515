"""Runs forward and the loss under bfloat16 autocast, on a GPU or a CPU that has the instructions."""

from collections.abc import Iterator

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import ModelCall, Override, Scalar, Site
from stepscope.diagnose.remedies import Autocast
from stepscope.tune.editing.edits import Edit, Rewrite, Wrap, with_method
from stepscope.tune.remedies.change import Change, Program, edited, overridden, trainer_change

_MOST_STATEMENTS = 8
_LEAVES_FORWARD = m.Attribute(attr=m.OneOf(*map(m.Name, ("backward", "step", "zero_grad", "numpy")))) | m.Yield()


def changes(program: Program) -> Iterator[Change]:
    survey = program.survey
    models = [each for each in survey.models if each.dtype == "float32"]
    if not (survey.has_bfloat16 and models) or survey.precision.autocast:
        return
    promise, device = max(program.found(Autocast), 0.25), survey.device_type
    if program.trainer:
        settings: dict[str, Scalar] = {"bf16": True}
        if not (program.on_gpu or program.trainer.settings.get("use_cpu")):  # Trainer refuses bf16 on a CPU without it.
            settings["use_cpu"] = True
        caution = "With use_cpu=True the program leaves a GPU unused." if "use_cpu" in settings else ""
        yield trainer_change(program, promise, settings, group="precision", lowers_precision=True, caution=caution)
        return
    context = f'torch.autocast("{device}", torch.bfloat16)'
    if program.lightning:
        instruction, site = 'Pass precision="bf16-mixed" to the Trainer.', program.lightning.site
        ways = program.with_arguments([program.lightning], precision="bf16-mixed")
    else:
        # Evaluation keeps its precision, since the trial may never reach the code that takes its results.
        calls = [call for model in models for call in model.calls if call.differentiated or not program.trains]
        sites = [call.site for call in calls]
        if not sites:
            return
        instruction, site = f"Run forward and the loss under {context}.", sites[0]
        around = (
            Override("around", "autocast", (device,), {"dtype": "torch.bfloat16"}, each.number) for each in models
        )
        ways = [edited([*_blocks(program, sites, context), *_casts(program, calls)]), overridden(*around)]
    yield Change(
        label="bf16 autocast",
        instruction=instruction,
        ways=ways,
        promise=promise,
        site=site,
        group="precision",
        lowers_precision=True,
    )


def _casts(program: Program, calls: list[ModelCall]) -> Iterator[Edit | None]:
    """NumPy has no bfloat16, so a program that uses it gets the outputs in float32, as it did."""
    for call in calls if any(program.mentions(m.Name("numpy"))) else ():
        at = program.sources.call_at(call.site) if call.returns_a_tensor else None
        yield at and Rewrite(at.file, at.call, rewrite=lambda old: with_method(old, "float"))


def _blocks(program: Program, sites: list[Site | None], context: str) -> Iterator[Edit | None]:
    """In training a block goes on to the statement before backward, so that the loss is computed in float32."""
    covered: set[cst.BaseStatement] = set()
    for site in sorted(sites, key=lambda each: (each.file, each.line) if each else ("", 0)):
        if not (at := program.sources.call_at(site)):
            yield None
            return
        first = at.file.statement_of(at.call)
        if first in covered:
            continue
        siblings = at.file.siblings(first)
        block = [first]
        for later in siblings[siblings.index(first) + 1 :][:_MOST_STATEMENTS] if program.trains else ():
            if not isinstance(later, cst.SimpleStatementLine) or at.file.find(_LEAVES_FORWARD, later):
                break
            block.append(later)
        covered.update(block)
        is_plain = isinstance(first, cst.SimpleStatementLine) and not at.file.find(_LEAVES_FORWARD, first)
        yield Wrap(at.file, first, ("torch",), last=block[-1], context=context) if is_plain else None
