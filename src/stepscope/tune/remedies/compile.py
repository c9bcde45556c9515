"""Turns `torch.compile` on or off, makes its shapes dynamic, or adds CUDA graphs."""

from collections.abc import Iterator

from libcst import matchers as m

from stepscope.analyses.compile.overview import COMPILE_OFF, COMPILE_ON
from stepscope.contract.trials import ModelPart, Override, Scalar, SeenCall, SeenModel
from stepscope.diagnose.remedies import Compile
from stepscope.tune.editing.edits import Edit, Insert, call_method
from stepscope.tune.remedies.change import Change, Program, edited, first_site, overridden, trainer_change

_GRAPHS = "reduce-overhead"
_CHECKPOINTS = m.Name(m.MatchRegex(r"(?i).*(state_dict|save|checkpoint|ckpt|export).*"))


def changes(program: Program) -> Iterator[Change]:
    if calls := program.calls("compile_in_place") or program.calls("compile"):
        yield from _with_other_settings(program, [each for each in calls if each.is_direct])
    elif program.survey.models:
        yield _switched_on(program, None)
        if program.on_gpu:
            yield _switched_on(program, _GRAPHS)


def _switched_on(program: Program, mode: str | None) -> Change:
    promise = max(program.found(Compile), 0.2 if program.on_gpu else 0.1) * (0.8 if mode else 1)
    if program.trainer:
        values: dict[str, Scalar] = {"torch_compile_mode": mode} if mode else {"torch_compile": True}
        return trainer_change(program, promise, values, group="compile", compiles=True)
    parts = [(model, part) for model in program.survey.models for part in model.parts]
    arguments = f'mode="{mode}"' if mode else ""
    return Change(
        label=f"torch.compile({arguments})" if mode else COMPILE_ON,
        instruction=f"Call the model through torch.compile({', '.join(filter(None, ['model', arguments]))}).",
        ways=[
            edited(_edit(program, model, part, arguments) for model, part in parts),
            overridden(*(Override("around", "compile", (mode,), {}, model.number, part.path) for model, part in parts)),
        ],
        promise=promise,
        site=first_site(program.survey.models[0].made),
        group="compile",
        compiles=True,
    )


def _edit(program: Program, model: SeenModel, part: ModelPart, arguments: str) -> Edit | None:
    """The wrapper that `torch.compile` returns renames a checkpoint's keys, which `Module.compile` does not.

    That method does nothing for torch's own classes, so they get the wrapper, in a program that has no checkpoints.
    """
    binding = program.sources.part_binding(model.made, part)
    if not (binding and part.is_torchs):
        return call_method(binding, f"compile({arguments})")
    if not binding.name.isidentifier() or any(program.mentions(_CHECKPOINTS)):
        return None
    code = f"{binding.name} = torch.compile({', '.join(filter(None, [binding.name, arguments]))})"
    return Insert(binding.file, binding.statement, ("torch",), code=code)


def _with_other_settings(program: Program, calls: list[SeenCall]) -> Iterator[Change]:
    recompiles, site = program.survey.recompilations > 1, calls[0].site if calls else None
    promise = max(program.found(Compile), 0.3) if recompiles else 0.02
    if calls and recompiles and not any(each.settings.get("dynamic") for each in calls):
        yield Change(
            label="dynamic=True",
            instruction="Pass dynamic=True to torch.compile.",
            ways=program.with_arguments(calls, dynamic=True),
            promise=promise,
            site=site,
            group="compile",
            compiles=True,
        )
    if calls and program.on_gpu and not any({"mode", "backend"} & each.settings.keys() for each in calls):
        yield Change(
            label=f'mode="{_GRAPHS}"',
            instruction=f'Pass mode="{_GRAPHS}" to torch.compile.',
            ways=program.with_arguments(calls, mode=_GRAPHS),
            promise=0.1,
            site=site,
            group="compile",
            compiles=True,
        )
    # This leaves the wrappers in place, and with them the keys of the program's checkpoints.
    yield Change(
        label=COMPILE_OFF,
        instruction='Call torch.compiler.set_stance("force_eager").',
        ways=program.with_call("torch.compiler.set_stance", "force_eager"),
        promise=0.9 * promise,
        site=site,
        group="compile",
    )
