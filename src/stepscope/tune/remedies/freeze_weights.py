"""Stops computing gradients for weights that no optimizer has."""

from collections.abc import Iterator

from stepscope.diagnose.remedies import FreezeWeights
from stepscope.tune.remedies.change import Change, Program, first_site


def changes(program: Program) -> Iterator[Change]:
    parts = [(model, part) for model in program.survey.models for part in model.untrained]
    if parts:
        yield Change(
            label="requires_grad_(False)",
            instruction="Call requires_grad_(False) on the weights that no optimizer has.",
            ways=program.with_method(parts, "requires_grad_", False),
            promise=max(program.found(FreezeWeights), 0.15),
            site=first_site([*parts[0][0].made, *parts[0][1].made]),
        )
