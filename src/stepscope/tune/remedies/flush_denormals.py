"""Has a CPU treat numbers below 1e-38 as zero, since it computes with them far more slowly."""

from collections.abc import Iterator

from stepscope.diagnose.remedies import Switch
from stepscope.tune.remedies.change import Change, Program


def changes(program: Program) -> Iterator[Change]:
    if not program.on_gpu and program.survey.models:
        yield Change(
            label="flush denormals",
            instruction="Call torch.set_flush_denormal(True) before any other use of torch.",
            ways=program.with_call("torch.set_flush_denormal", True),
            promise=max(program.found(Switch.FLUSH_DENORMALS), 0.01),
        )
