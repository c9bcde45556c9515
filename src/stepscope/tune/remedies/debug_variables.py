"""Unsets a variable that a finding blames, such as `CUDA_LAUNCH_BLOCKING`."""

from collections.abc import Iterator

from stepscope.diagnose.remedies import UnsetVariable
from stepscope.tune.remedies.change import Change, Program, Way


def changes(program: Program) -> Iterator[Change]:
    for remedy, share in program.findings:
        if isinstance(remedy, UnsetVariable):
            way = Way(environment={remedy.name: None})
            yield Change(label=f"{remedy.name} unset", instruction=remedy.sentence, ways=[way], promise=share)
