"""Tries other numbers of threads for torch's operators on the CPU."""

from collections.abc import Iterator

from stepscope.contract.trials import Override
from stepscope.diagnose.remedies import ThreadCount
from stepscope.tune.editing.edits import after_imports, set_arguments
from stepscope.tune.remedies.change import Change, Program, edited, overridden


def changes(program: Program) -> Iterator[Change]:
    present, cores = program.survey.threads, program.cores_per_rank
    advised = {each.threads: share for each, share in program.findings if isinstance(each, ThreadCount)}
    if present > cores:
        promises = {cores: 0.3, max(cores // 2, 1): 0.1}
    elif program.on_gpu:
        promises = {}
    else:  # Small operators lose more by waking threads than they gain.
        promises = {1: 0.04, max(cores // 2, 1): 0.05, cores: 0.2}
    setters = program.calls("set_threads")
    for count, promise in (promises | advised).items():
        if count == present:
            continue
        edits = [set_arguments(program.located(each), {"count": str(count)}, ["count"]) for each in setters]
        yield Change(
            label=f"set_num_threads({count})",
            instruction=ThreadCount(count).sentence,
            ways=[
                edited(edits or [after_imports(program.main_file, f"torch.set_num_threads({count})", "torch")]),
                overridden(Override("call", "torch.set_num_threads", (count,))),
            ],
            promise=promise,
            site=setters[0].site if setters else None,
            group="threads",
        )
