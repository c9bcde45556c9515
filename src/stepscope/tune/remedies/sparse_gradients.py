"""Gives a large embedding sparse gradients, where its optimizer then makes the same updates: plain SGD and Adagrad."""

from collections.abc import Iterator

from stepscope.contract.trials import Override
from stepscope.diagnose.remedies import SparseGradients
from stepscope.tune.editing.edits import set_arguments
from stepscope.tune.remedies.change import Change, Program, edited, first_site, overridden


def changes(program: Program) -> Iterator[Change]:
    tables = [(model, part) for model in program.survey.models for part in model.sparse_candidates]
    if not tables:
        return
    sites = [first_site(part.made) for _, part in tables]
    made = [program.sources.call_at(site) for site in sites]
    constructors = [at if at and "Embedding" in at.file.code(at.call.func) else None for at in made]
    yield Change(
        label="sparse=True",
        instruction="Pass sparse=True to the embedding.",
        ways=[
            edited(set_arguments(at, {"sparse": "True"}) for at in constructors),
            overridden(
                *(
                    Override("method", "__setattr__", ("sparse", True), {}, model.number, part.path)
                    for model, part in tables
                )
            ),
        ],
        promise=max(program.found(SparseGradients), 0.2),
        site=sites[0],
        group="optimizer",
    )
