"""Raises the batch size of a pipeline, `encode()`, Trainer's evaluation or a loader, where nothing is trained."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import Batching, SeenCall, SeenLoader, SeenModel
from stepscope.diagnose.remedies import Switch
from stepscope.tune.editing.edits import argument_of
from stepscope.tune.measuring.schedule import Reshaping, most_steps_in_a_batch
from stepscope.tune.remedies.change import Change, Program

_LARGEST_ON_A_CPU, _LARGEST_ON_A_GPU = 32, 128
_SMALLER = 4  # A larger batch also holds more padding, so one that is this many times smaller is tried too.
_FULL_BATCHES = 0.75
_FOR_INFERENCE = re.compile(r"eval|test|val|infer|predict|encod|embed", re.IGNORECASE)
_TRAINS = m.Attribute(attr=m.Name("backward") | m.Name("fit")) | m.Name("optim") | m.Name("train")
_PER_STEP = "The time of a step is that of the samples which a step had before."
_AVERAGED_LOSS = "A loss that is averaged over each batch's tokens will weigh the samples a little differently."


class _Setting(NamedTuple):
    call: SeenCall
    name: str = "batch_size"
    results: tuple[str, ...] | None = None  # Of the program's own loop. None says that a library takes batches apart.
    may_train: bool = False  # It may also feed training that the recording did not reach.


def changes(program: Program) -> Iterator[Change]:
    survey = program.survey
    if program.trains or survey.world_size > 1 or program.calls("generate") or not survey.models:
        return
    model = max(survey.models, key=lambda each: each.samples)
    present = model.batch_size
    # Each step must be one call of the model, or its samples would come in another order.
    is_one_call = _FULL_BATCHES * present * survey.steps <= model.samples <= present * (survey.steps + 1)
    if not (present and is_one_call and (setting := _setting(program, model))):
        return
    largest = _LARGEST_ON_A_GPU if program.on_gpu else _LARGEST_ON_A_CPU
    most = min(largest // present, most_steps_in_a_batch(survey, model.samples // present))
    factor = 1 << most.bit_length() >> 1
    for each in (factor, factor // _SMALLER):
        if each >= (2 if each == factor else _SMALLER):
            yield _change(
                program, setting, Batching(model.number, present, present * each, model.samples), each == factor
            )


def _change(program: Program, setting: _Setting, batching: Batching, is_first: bool) -> Change:
    label = f"{setting.name}={batching.wanted}"
    edit, override = program.with_arguments([setting.call], **{setting.name: batching.wanted})
    may_train = setting.may_train or _reads_a_shared_flag(program, setting)
    has_loss = any(
        call.returns_a_loss and call.logit_positions for each in program.survey.models for call in each.calls
    )
    cautions = [
        _PER_STEP,
        _AVERAGED_LOSS if has_loss else "",
        "Keep training's batch size as it is." if may_train else "",
    ]
    return Change(
        label=label,
        instruction=f"Pass {label}.",
        ways=[override] if may_train else [edit, override],
        promise=max(program.found(Switch.LARGER_BATCHES), 0.5 if batching.present == 1 else 0.15)
        / (1 if is_first else 2),
        site=setting.call.site,
        caution=" ".join(filter(None, cautions)),
        group="batch size",
        reshaping=Reshaping(setting.results, batching),
    )


def _setting(program: Program, model: SeenModel) -> _Setting | None:
    feeding = (each for each in program.survey.loaders if 2 * each.batches >= program.survey.steps)
    loader = max(feeding, key=lambda each: each.batches, default=None)
    sites = {loader and loader.made.site, *(each.site for each in model.calls)}
    for call in program.calls("pipeline", "encode"):
        if call.site in sites and call.most_items > model.batch_size:
            # That pipeline would hand the padding on with its results.
            return None if call.settings.get("class") == "FeatureExtractionPipeline" else _Setting(call)
    if loader and loader.made.is_direct:
        setting = _Setting(loader.made, results=_results(program, loader), may_train=_may_train(program, loader))
    elif loader and program.trainer:
        setting = _Setting(program.trainer, "per_device_eval_batch_size")
    else:
        return None
    settings = setting.call.settings
    drops_samples = settings.get("drop_last") or settings.get("dataloader_drop_last")
    return setting if settings.get(setting.name) == model.batch_size and not drops_samples else None


def _results(program: Program, loader: SeenLoader) -> tuple[str, ...]:
    for file, statement in program.loops_over(loader):
        if (loop := file.flow.loop_around(file.line(statement))) and not file.flow.counts_passes(loop):
            return file.flow.results_of(loop)
    return ()


def _may_train(program: Program, loader: SeenLoader) -> bool:
    """In a program that can train, a loader must be made for the one loop, or be named for inference."""
    files = program.sources.files([loader.made.site, *program.survey.loop])
    if not any(file.find(_TRAINS) for file in files):
        return False
    if any(file.line(loop) == loader.made.site.line for file, loop in program.loops_over(loader) if loader.made.site):
        return False
    binding = program.sources.binding([loader.made.site]) if loader.made.site else None
    return not (binding and _FOR_INFERENCE.search(binding.name) and "train" not in binding.name)


def _reads_a_shared_flag(program: Program, setting: _Setting) -> bool:
    """The edit would change the flag's default, for training too."""
    at = program.located(setting.call)
    given = argument_of(at.call, setting.name, setting.call.parameters) if at else None
    found = at.file.flag_in(given.value) if at and given else None
    if not (found and given and isinstance(given.value, cst.Attribute)):
        return False
    flag = given.value.attr.value
    is_read_elsewhere = len(list(program.mentions(m.Attribute(attr=m.Name(flag))))) > 1
    is_shared = is_read_elsewhere or found[0] is not program.main_file or any(program.mentions(_TRAINS))
    return is_shared and not _FOR_INFERENCE.search(flag)
