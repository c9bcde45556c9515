"""Has an optimizer update all its weights in one kernel, if its class can."""

from collections.abc import Iterator

from stepscope.diagnose.remedies import OptimizerOption
from stepscope.tune.remedies.change import WORTH_A_TRIAL, Change, Program, trainer_change

_FLOAT16_EPSILON = 2.0**-10


def changes(program: Program) -> Iterator[Change]:
    optimizers = [
        each for each in program.survey.optimizers if "fused" in each.accepts and not each.made.settings["fused"]
    ]
    # On a GPU the loop's own clock misses the optimizer's kernels.
    promise = max(
        program.found(OptimizerOption), 0.7 * sum(each.share for each in optimizers), 0.05 if program.on_gpu else 0
    )
    if not optimizers or promise < WORTH_A_TRIAL or _is_refused_by_lightning(program):
        return
    if program.trainer and not optimizers[0].made.is_direct:
        if program.trainer.settings.get("optim") == "adamw_torch":
            yield trainer_change(program, promise, {"optim": "adamw_torch_fused"}, group="optimizer")
        return
    made = [each.made for each in optimizers]
    edit, override = program.with_arguments(made, fused=True, foreach=None)
    # An older checkpoint switches `fused` off again, but a gradient scaler still takes the optimizer for a fused one.
    would_raise = program.may_resume and program.survey.precision.autocast == _FLOAT16_EPSILON
    ending = ", and then raises under a GradScaler." if would_raise else "."
    caution = f"An optimizer that resumes from an older checkpoint is unfused again{ending}"
    yield Change(
        label="fused=True",
        instruction=OptimizerOption(optimizers[0].kind, "fused").sentence,
        ways=[None if would_raise else edit, override],
        caution=caution if program.may_resume else "",
        promise=promise,
        site=made[0].site,
        group="optimizer",
    )


def _is_refused_by_lightning(program: Program) -> bool:
    """In mixed precision, Lightning raises when it is to clip the gradients of a fused optimizer."""
    settings = program.lightning.settings if program.lightning else {}
    return "mixed" in str(settings.get("precision")) and bool(settings.get("gradient_clip_val"))
