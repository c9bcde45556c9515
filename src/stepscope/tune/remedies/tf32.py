"""Lets a GPU multiply float32 matrices in TF32."""

from collections.abc import Iterator

from stepscope.diagnose.remedies import Autocast
from stepscope.tune.remedies.change import Change, Program, trainer_change


def changes(program: Program) -> Iterator[Change]:
    survey = program.survey
    is_float32 = any(model.dtype == "float32" for model in survey.models) and not survey.precision.autocast
    if not (survey.has_tf32 and is_float32) or survey.precision.matmul:
        return
    promise = max(0.8 * program.found(Autocast), 0.15)
    if program.trainer:
        yield trainer_change(program, promise, {"tf32": True}, group="precision", lowers_precision=True)
        return
    yield Change(
        label="TF32",
        instruction='Call torch.set_float32_matmul_precision("high").',
        ways=program.with_call("torch.set_float32_matmul_precision", "high"),
        promise=promise,
        group="precision",
        lowers_precision=True,
    )
